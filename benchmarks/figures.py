"""The README's figures of ridge regression, NMF and diffusion, each on real data."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import RocCurveDisplay
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

from benchmarks import long_data, real_counts
from benchmarks.tools import timed
from dask_rff import DiffusionClassifier, KernelNMF, KernelRidge, RandomFourierFeatures, plot

_FOLDER = Path(__file__).parents[1] / "docs/figures"


def ridge():
    training_path, test_path = long_data.paths("relief", 2_000_000)
    model = KernelRidge(RandomFourierFeatures(4096))
    _, seconds = timed(model.fit, training_path, "target")
    places = pd.read_parquet(test_path)
    brightness = places.pop("target")
    print(f"Relief: {seconds:.0f} s, and a test R² of {model.score(places, brightness):.2f}.")

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    panels = {"100,000 held-out points": brightness, "their predictions": model.predict(places)}
    for ax, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        ax.scatter(*places.T.to_numpy(), c=values, s=1, cmap="terrain", vmin=0, vmax=255)
        ax.set(title=title, xticks=[], yticks=[])
        ax.margins(0)
    figure.savefig(_FOLDER / "relief.jpg", dpi=90)


def nmf():
    places, counts = real_counts.read_slide("mob")
    model = KernelNMF(loss="poisson").fit(places, counts)
    panels = plot.parts(model, places, counts)
    for part, ax in enumerate(panels):
        ax.set_title(f"part {part}")
    figure = panels[0].figure
    figure.set_size_inches(9, 6)
    figure.savefig(_FOLDER / "olfactory_bulb.png", dpi=90)


def diffusion():
    arrays = real_counts.read("gevers_ileum")
    counts = arrays["Y"].astype(float)
    labels = np.where(arrays["label"], "disease", "control")
    model = DiffusionClassifier().fit(counts, labels)
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    splits = folds.split(counts, labels, arrays["group"])
    scores = cross_val_predict(model, counts, labels, cv=splits, method="decision_function")

    figure = Figure(figsize=(9, 3.3), layout="constrained")
    left, right = figure.subplots(1, 2)
    strongest = np.argsort(-np.abs(model.head_.coef))[:2]
    plot.embedding(model, counts, labels, components=tuple(strongest), ax=left)
    is_positive = labels == model.classes_[1]
    RocCurveDisplay.from_predictions(is_positive, scores, name="cross-validated", ax=right)
    right.set(xlabel="false positive rate", ylabel="true positive rate")
    figure.savefig(_FOLDER / "ileum.png", dpi=90)


def main():
    if long_data.are_fetched():
        ridge()
    if real_counts.FOLDER.exists():
        nmf()
        diffusion()
