"""Matplotlib helpers that the plots share: axes, legends, tick labels, colours and scales.

Matplotlib is optional, so it is imported only when a plot is drawn. Names come from users and may
hold dollar signs, so every label that shows one is set with `parse_math=False`.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from dask_rff.utils.arrays import Array
from dask_rff.utils.imports import import_extra

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# The number of colours in Matplotlib's default cycle.
N_DEFAULT_COLOURS = 10
# The number of colours in its largest qualitative map, "tab20".
_N_QUALITATIVE_COLOURS = 20
# More tick labels would overlap on a figure of the default size. A heuristic.
_MAX_TICKS = 40
# Longer names, in characters, would squeeze the axes. A heuristic.
_MAX_NAME_LENGTH = 40
# A legend with more entries gets another column. A heuristic.
_MAX_LEGEND_ROWS = 20
# Positive values that span more than this factor get a logarithmic axis.
_MAX_LINEAR_RATIO = 10


def import_matplotlib(module: str = "matplotlib") -> ModuleType:
    """Import a module of Matplotlib, or raise an error that names the extra to install."""
    return import_extra(module, "plot", "Plotting")


def axes_or_new(ax: "Axes | None") -> "Axes":
    """Return the user's axes, or those of a new figure."""
    if ax is not None:
        return ax
    _, new_axes = import_matplotlib("matplotlib.pyplot").subplots(layout="constrained")
    return new_axes


def add_legend(
    ax: "Axes", handles: "Sequence[Artist]", names: Sequence[object], title: object = None
) -> None:
    """Put a legend to the right of the axes, where it hides no data."""
    legend = ax.legend(
        handles,
        [shorten(name) for name in names],
        title=None if title is None else shorten(title),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        ncols=math.ceil(len(names) / _MAX_LEGEND_ROWS),
        fontsize="small",
        frameon=False,
    )
    for text in (*legend.get_texts(), legend.get_title()):
        text.set_parse_math(False)


def label_ticks(
    axis: "Axis", names: Sequence[object], max_ticks: int = _MAX_TICKS, slanted: bool = False
) -> None:
    """Label the positions 0, 1, 2 and so on, or evenly spaced ones if there are too many."""
    positions = range(0, len(names), math.ceil(len(names) / max_ticks))
    labels = [shorten(names[position]) for position in positions]
    if slanted:
        axis.set_ticks(
            positions, labels, parse_math=False, rotation=45, ha="right", rotation_mode="anchor"
        )
    else:
        axis.set_ticks(positions, labels, parse_math=False)


def distinct_colours(count: int) -> Sequence[Array | None]:
    """Return `count` RGBA colours, or as many Nones if Matplotlib's own cycle has enough."""
    if count <= N_DEFAULT_COLOURS:
        return [None] * count
    colormaps = import_matplotlib().colormaps
    if count <= _N_QUALITATIVE_COLOURS:
        return list(colormaps["tab20"](range(count)))
    return list(colormaps["turbo"](np.linspace(0, 1, count)))


def choose_scale(values: Array) -> str:
    """Return "log" for positive values that span over an order of magnitude, or else "linear"."""
    if len(values) and 0 < _MAX_LINEAR_RATIO * values.min() < values.max():
        return "log"
    return "linear"


def shorten(name: object) -> str:
    """Return the name as text, cut off with an ellipsis if it is too long for a label."""
    text = str(name)
    if len(text) <= _MAX_NAME_LENGTH:
        return text
    return text[: _MAX_NAME_LENGTH - 1] + "…"
