"""Pictures of what a factorisation or a diffusion map holds. None reads a row."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.engine.threads import driver_threads
from dask_rff.factors.estimators.base import Factors
from dask_rff.factors.estimators.nmf import NMF
from dask_rff.factors.from_gram.rank import Spectrum
from dask_rff.factors.from_gram.solver import spectrum_of
from dask_rff.inspection.importance import fitted_model
from dask_rff.linear.gram.system import System
from dask_rff.plot import canvas
from dask_rff.utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROWS = 30


def convergence(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted NMF's objective after each step.

    Parameters
    ----------
    model : fitted `SignedNMF`, `KernelNMF` or classifier of either
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    model, ax = model if isinstance(model, NMF) else factors(model), canvas.axes(ax)
    history = model.objective_history_
    steps, marker = np.arange(1, len(history) + 1), "o" if len(history) < 30 else ""
    ax.plot(steps, history, marker=marker, label=getattr(model, "solver", "objective"))
    ax.set(xlabel="step", ylabel="objective", yscale=canvas.scale(history))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    canvas.legend(ax, *ax.get_legend_handles_labels())
    return ax


def basis(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted NMF's basis as a heat map: a row for each output or class, by name.

    Parameters
    ----------
    model : fitted `SignedNMF`, `KernelNMF` or classifier of either
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    model = model if isinstance(model, NMF) else factors(model)
    label = "class" if hasattr(model, "classes_") else "output"
    return _heat_map(canvas.axes(ax), model.basis_, "weight", label, model._output_names)


def coefficients(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted NMF's coefficients as a heat map: a row for each feature.

    Of more than 30 features, those with the largest coefficients are shown.
    With `IdentityFeatures` the features are X's columns, and carry their names.

    Parameters
    ----------
    model : fitted `SignedNMF`, `KernelNMF` or classifier of either
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    names = (model := factors(model))._feature_labels
    shown = np.sort(np.argsort(-np.abs(model.coef_).max(axis=0), kind="stable")[:_MOST_ROWS])
    labels = [names[index] for index in shown]
    return _heat_map(canvas.axes(ax), model.coef_.T[shown], "coefficient", "feature", labels)


def spectrum(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A diffusion map's eigenvalues, or those by which an NMF's rank="auto" is chosen.

    For an NMF of any rank, the points above the noise edge are the directions of Y that the
    features explain.

    Parameters
    ----------
    model : fitted diffusion model or NMF
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if isinstance(model := fitted_model(model), DiffusionMap):
        values, ax = model.eigenvalues_, canvas.axes(ax)
        ax.plot(values, marker="o")
        ax.set(xlabel="mode", ylabel="eigenvalue", yscale=canvas.scale(values))
    else:
        found, ax = _signal(factors(model, "DiffusionMap, ")), canvas.axes(ax)
        numbers, rank = np.arange(1, len(found.values) + 1), found.rank
        (line,) = ax.plot(numbers, found.values, marker="o", markerfacecolor="white")
        signal = ax.plot(numbers[:rank], found.values[:rank], "o", color=line.get_color())[0]
        edge = ax.axhline(found.edge, color="0.3", linestyle="--", linewidth=1)
        canvas.legend(ax, [signal, edge], [f"rank {rank}", "noise edge"])
        # An eigenvalue can be zero, which a logarithmic axis cannot show.
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(found.edge / 10)), linscale=0.5)
        ax.set(xlabel="direction of Y", ylabel="eigenvalue / noise variance")
        ax.set_ylim(0, 2 * max(found.values[0], found.edge))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    return ax


def factors(model: Any, others: str = "") -> Any:
    """Return the fitted NMF, or refuse another model. `others` lists what else the plot takes."""
    if not isinstance(model := fitted_model(model), Factors):
        raise TypeError(
            f"This plot needs a {others}SignedNMF or KernelNMF, or its classifier; got {model!r}."
        )
    return model


def _signal(model: Any) -> Spectrum:
    if hasattr(model, "spectrum_"):
        return Spectrum(model.spectrum_, model.noise_edge_)
    if not hasattr(model, "gram_"):
        raise TypeError("A fit with loss='poisson' has no spectrum, since it splits its counts.")
    with driver_threads(model.gram_.n_components):
        return spectrum_of(System.of(model.gram_._moments, model.precision_, centred=False))


def _heat_map(ax: "Axes", values: Array, quantity: str, label: str, names: Any) -> "Axes":
    top = np.abs(values).max() or 1.0
    cmap, bottom = ("RdBu", -top) if values.min() < 0 else ("Blues", 0)
    image = ax.imshow(values, cmap, aspect="auto", vmin=bottom, vmax=top, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=quantity)
    ax.set(xlabel="component", ylabel=label)
    ax.locator_params(integer=True, min_n_ticks=1)
    if names is not None:
        canvas.name_ticks(ax.yaxis, names, most=_MOST_ROWS)
    return ax
