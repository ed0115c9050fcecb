"""Plots of the fitted attributes of a factorisation or a diffusion map. None reads a row.

A non-negative matrix factorisation (NMF) here explains the outputs Y by a few components. Its
*basis* (outputs × components) says what each component consists of. In `KernelNMF` and `SignedNMF`,
the *coefficients* (components × features) give each component's amount from the features of X.
Plain `NMF` has no X, and so no coefficients.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from sklearn.base import BaseEstimator

from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.engine.threads import driver_threads
from dask_rff.factors.estimators.base import FactorModel
from dask_rff.factors.estimators.nmf import NMF
from dask_rff.factors.from_gram.rank import Spectrum
from dask_rff.factors.from_gram.solver import spectrum_of
from dask_rff.inspection.model_view import fitted_model
from dask_rff.linear.gram.system import System
from dask_rff.plot import canvas
from dask_rff.utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The labels of this many rows of a heat map fit a figure of the default size.
_MAX_LABELLED_ROWS = 30
# From this many steps on, markers would run together. A heuristic.
_MIN_STEPS_WITHOUT_MARKERS = 30


def convergence(model: BaseEstimator, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a fitted NMF's objective after each step.

    Parameters
    ----------
    model : fitted `NMF`, `SignedNMF`, `KernelNMF` or classifier of the last two
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    model = require_any_nmf(model)
    ax = canvas.axes_or_new(ax)
    history = model.objective_history_
    steps = np.arange(1, len(history) + 1)
    marker = "o" if len(history) < _MIN_STEPS_WITHOUT_MARKERS else ""
    ax.plot(steps, history, marker=marker, label=getattr(model, "solver", "objective"))
    ax.set(xlabel="step", ylabel="objective", yscale=canvas.choose_scale(history))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    # The legend covers all lines, so that several solvers can be compared on the same axes.
    handles, labels = ax.get_legend_handles_labels()
    canvas.add_legend(ax, handles, labels)
    return ax


def basis(model: BaseEstimator, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a fitted NMF's basis as a heat map: a row for each output or class, by name.

    Of more than 30 outputs, each part's `top_features` are shown.

    Parameters
    ----------
    model : fitted `NMF`, `SignedNMF`, `KernelNMF` or classifier of the last two
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    model = require_any_nmf(model)
    weights = model.basis_
    names: Sequence[object] | None = model._output_names
    if len(weights) > _MAX_LABELLED_ROWS:
        top_by_part = model._top_columns(max(1, _MAX_LABELLED_ROWS // model.rank_)).T
        outputs = list(dict.fromkeys(top_by_part.ravel().tolist()))
        weights = weights[outputs]
        names = outputs if names is None else [names[output] for output in outputs]
    return _draw_heat_map(
        canvas.axes_or_new(ax),
        weights,
        value_label="weight",
        row_label="class" if hasattr(model, "classes_") else "output",
        row_names=names,
    )


def coefficients(model: BaseEstimator, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a fitted NMF's coefficients as a heat map: a row for each feature.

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
    model = require_nmf_with_features(model)
    feature_names = model._feature_labels
    largest_first = np.argsort(-np.abs(model.coef_).max(axis=0), kind="stable")
    features = np.sort(largest_first[:_MAX_LABELLED_ROWS])
    return _draw_heat_map(
        canvas.axes_or_new(ax),
        model.coef_.T[features],
        value_label="coefficient",
        row_label="feature",
        row_names=[feature_names[feature] for feature in features],
    )


def spectrum(model: BaseEstimator, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a diffusion map's eigenvalues, or those by which an NMF's rank="auto" is chosen.

    The noise edge is the largest eigenvalue that fitting noise alone would give. For an NMF of any
    rank, the points above it are the directions of Y that the features explain.

    Parameters
    ----------
    model : fitted diffusion model or NMF
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    model = fitted_model(model)
    if isinstance(model, DiffusionMap):
        eigenvalues = model.eigenvalues_
        ax = canvas.axes_or_new(ax)
        ax.plot(eigenvalues, marker="o")
        ax.set(xlabel="mode", ylabel="eigenvalue", yscale=canvas.choose_scale(eigenvalues))
    else:
        nmf = require_nmf_with_features(model, plot_takes_diffusion_map=True)
        signal_spectrum = _signal_spectrum(nmf)
        ax = canvas.axes_or_new(ax)
        _draw_signal_spectrum(ax, signal_spectrum)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    return ax


def rank_curve(model: BaseEstimator, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the held-out error at each rank, and mark the rank that was chosen.

    Parameters
    ----------
    model : `NMF` or Poisson `KernelNMF`, fitted with rank="auto"
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    model = require_any_nmf(model)
    curve = getattr(model, "rank_curve_", None)
    if curve is None:
        raise TypeError("This plot needs an NMF or a Poisson KernelNMF that chose its rank.")
    ax = canvas.axes_or_new(ax)
    ax.plot(curve.index, curve, marker="o")
    chosen_line = ax.axvline(model.rank_, color="0.3", linestyle="--", linewidth=1)
    canvas.add_legend(ax, [chosen_line], [f"rank {model.rank_}"])
    ax.set(xlabel="rank", ylabel="relative held-out error", yscale=canvas.choose_scale(curve))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    return ax


def require_any_nmf(model: BaseEstimator) -> NMF | FactorModel:
    """Return the factorisation, with or without features, or refuse another kind of model."""
    return model if isinstance(model, NMF) else require_nmf_with_features(model)


def require_nmf_with_features(
    model: BaseEstimator, plot_takes_diffusion_map: bool = False
) -> FactorModel:
    """Return the fitted `SignedNMF` or `KernelNMF`, or refuse another kind of model.

    `plot_takes_diffusion_map` only adds that alternative to the error.
    """
    model = fitted_model(model)
    if isinstance(model, FactorModel):
        return model
    accepted = "SignedNMF or KernelNMF"
    if plot_takes_diffusion_map:
        accepted = f"DiffusionMap, {accepted}"
    raise TypeError(f"This plot needs a {accepted}, or its classifier; got {model!r}.")


def _signal_spectrum(model: FactorModel) -> Spectrum:
    """Return the spectrum that chose the rank, or compute it from the model's `gram_`."""
    if hasattr(model, "spectrum_"):
        return Spectrum(model.spectrum_, model.noise_edge_)
    if not hasattr(model, "gram_"):
        raise TypeError("A fit with loss='poisson' has no spectrum, but a plot.rank_curve.")
    with driver_threads(model.gram_.n_components):
        return spectrum_of(System.of(model.gram_._moments, model.precision_, centred=False))


def _draw_signal_spectrum(ax: "Axes", signal_spectrum: Spectrum) -> None:
    """Draw the eigenvalues, with filled markers above the dashed noise edge."""
    eigenvalues = signal_spectrum.values
    noise_edge = signal_spectrum.edge
    rank = signal_spectrum.rank
    positions = np.arange(1, len(eigenvalues) + 1)
    [curve] = ax.plot(positions, eigenvalues, marker="o", markerfacecolor="white")
    [signal_markers] = ax.plot(positions[:rank], eigenvalues[:rank], "o", color=curve.get_color())
    edge_line = ax.axhline(noise_edge, color="0.3", linestyle="--", linewidth=1)
    canvas.add_legend(ax, [signal_markers, edge_line], [f"rank {rank}", "noise edge"])

    # An eigenvalue can be zero, which a logarithmic axis cannot show. So the axis turns linear at
    # a power of ten that is at least a decade below the edge.
    linear_threshold = 10 ** np.floor(np.log10(noise_edge / 10))
    ax.set_yscale("symlog", linthresh=linear_threshold, linscale=0.5)
    ax.set(xlabel="direction of Y", ylabel="eigenvalue / noise variance")
    ax.set_ylim(0, 2 * max(eigenvalues[0], noise_edge))


def _draw_heat_map(
    ax: "Axes",
    values: Array,
    *,
    value_label: str,
    row_label: str,
    row_names: Sequence[object] | None,
) -> "Axes":
    """Draw a matrix with a column for each component. Zero is white, whatever the signs."""
    largest = np.abs(values).max() or 1.0
    has_negatives = values.min() < 0
    image = ax.imshow(
        values,
        cmap="RdBu" if has_negatives else "Blues",
        vmin=-largest if has_negatives else 0,
        vmax=largest,
        aspect="auto",
        interpolation="nearest",
    )
    ax.figure.colorbar(image, ax=ax, label=value_label)
    ax.set(xlabel="component", ylabel=row_label)
    ax.locator_params(integer=True, min_n_ticks=1)
    if row_names is not None:
        canvas.label_ticks(ax.yaxis, row_names, max_ticks=_MAX_LABELLED_ROWS)
    return ax
