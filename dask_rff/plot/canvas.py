"""What the plots share. Names come from users, so none is ever read as mathematics."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_rff.utils.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MOST_TICKS = 40
_LONGEST_NAME = 40
_LEGEND_ROWS = 20


def axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "plot", "Plotting").subplots(layout="constrained")[1]


def legend(ax: "Axes", handles: Sequence[Any], names: Sequence[Any], title: Any = None) -> None:
    """Put a legend to the right of the axes, where it hides no data."""
    box = ax.legend(
        handles,
        [shortened(name) for name in names],
        title=None if title is None else shortened(title),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        ncols=-(-len(names) // _LEGEND_ROWS),
        fontsize="small",
        frameon=False,
    )
    for text in (*box.get_texts(), box.get_title()):
        text.set_parse_math(False)


def name_ticks(axis: "Axis", names: Sequence[Any], most: int = _MOST_TICKS, **style: Any) -> None:
    """Label the positions 0, 1, 2 and so on, or evenly spaced ones if there are too many."""
    shown = range(0, len(names), -(-len(names) // most))
    axis.set_ticks(shown, [shortened(names[index]) for index in shown], parse_math=False, **style)


def colours(count: int) -> list[Any]:
    """Return colours that differ: None for Matplotlib's own cycle, where that has enough."""
    if count <= 10:
        return [None] * count
    maps = import_extra("matplotlib", "plot", "Plotting").colormaps
    return list(
        maps["tab20"](range(count)) if count <= 20 else maps["turbo"](np.linspace(0, 1, count))
    )


def scale(values: Any) -> str:
    return "log" if len(values) and 0 < 10 * values.min() < values.max() else "linear"


def shortened(name: Any) -> str:
    text = str(name)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"
