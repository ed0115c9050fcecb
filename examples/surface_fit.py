"""Fit the surface sin(x·cos(y)) from 2,500 noisy points with 1,000 cos and sin pairs."""

import sys

import matplotlib.pyplot as plt
import numpy as np

from dask_rff import GramSearchCV, KernelRidge, RandomFourierFeatures


def surface(points):
    return np.sin(points[:, 0] * np.cos(points[:, 1]))


rng = np.random.default_rng(0)
X = rng.uniform(-5, 5, (2500, 2))
y = surface(X) + rng.normal(0, 0.05, len(X))

model = KernelRidge(RandomFourierFeatures(2000, variant="cos_sin"))
search = GramSearchCV(
    model, {"features__gamma": [1, 2, 4], "alpha": [1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2]}
).fit(X, y)
mesh = np.stack(np.meshgrid(*[np.linspace(-5, 5, 150)] * 2), axis=-1).reshape(-1, 2)
truth, fit = surface(mesh), search.predict(mesh)
print(f"{search.best_params_}: mean absolute error {np.abs(fit - truth).mean():.3f}")

figure, axes = plt.subplots(
    2, 2, figsize=(7.5, 6.2), layout="constrained", sharex=True, sharey=True
)
signed, frame = (
    {"cmap": "RdBu_r", "vmin": -1, "vmax": 1},
    {"extent": (-5, 5, -5, 5), "origin": "lower"},
)
panels = {
    "data": axes[0, 0].scatter(*X.T, c=y, s=6, **signed),
    "truth": axes[0, 1].imshow(truth.reshape(150, 150), **frame, **signed),
    "fit": axes[1, 0].imshow(fit.reshape(150, 150), **frame, **signed),
    "absolute error": axes[1, 1].imshow(
        np.abs(fit - truth).reshape(150, 150), **frame, cmap="magma_r", vmax=0.15
    ),
}
for (title, picture), ax in zip(panels.items(), axes.flat, strict=True):
    ax.set(title=title, xlabel="x", ylabel="y", aspect="equal")
    ax.label_outer()
    figure.colorbar(picture, ax=ax, extend="max" if title == "absolute error" else "neither")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "surface_fit.png", dpi=90)
