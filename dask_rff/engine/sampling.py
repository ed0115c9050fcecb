"""The one sampling read, which gathers on the driver the rows that any step asks for."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import Task

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import counted, merge_tree
from dask_rff.engine.rows import Rows, checked_weights
from dask_rff.engine.runner import Runner
from dask_rff.engine.walk import Wish, drawn_numbers, firsts_of_classes
from dask_rff.inputs.opening import is_lazy, join
from dask_rff.utils.arrays import Array, Matrix, RowError, finite_numbers, on_host
from dask_rff.utils.keys import task_name
from dask_rff.utils.warning import warn

EVERY_INPUT = ("X", "y", "sample_weight")


@dataclass(frozen=True, eq=False)
class RowDraw:
    """Up to `size` random rows of the inputs in `names`, or else the rows that are `given`.

    A seed draws the same rows for any chunking, and a smaller draw is the start of a larger one.
    They are the rows that the table would give without those of weight zero or, where a
    table may lack targets, without one.
    """

    size: int
    seed: int = 0
    names: tuple[str, ...] = ("X",)
    given: Array | None = None
    # The name by which a step finds its draw again in the sample.
    purpose: str = ""
    # What to note of all rows of X, if the draw leaves some out. Its results add up.
    census: Callable[[Matrix], Any] | None = None
    # The first so many rows of each class of y join the draw, so that no class is missed.
    per_class: int = 0


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of several draws as they were read, and the dataset that they came from."""

    dataset: Dataset
    draws: Sequence[RowDraw]
    # The row numbers of each seed's largest draw, in the order of the draw.
    drawn: dict[int, Array]
    # The numbers of all rows that were read, ascending, and each input's values in them.
    numbers: Array
    values: dict[str, Matrix]
    census: Any = None
    # The first rows of each class.
    firsts: Any = ()

    def largest(self, purpose: str) -> RowDraw | None:
        own = (draw for draw in self.draws if draw.purpose == purpose)
        return max(own, key=lambda draw: draw.size, default=None)

    def numbers_of(self, draw: RowDraw) -> Array:
        own = self.drawn[draw.seed][: draw.size] if draw.given is None else draw.given
        return np.append(own, np.setdiff1d(self.firsts, own)) if draw.per_class else own

    def raw(self, numbers: Array, names: Sequence[str]) -> dict[str, Matrix]:
        """Return these rows of those of these inputs that there are, unchecked."""
        wanted = {name: values for name, values in self.values.items() if name in names}
        if np.array_equal(numbers, self.numbers):
            return wanted
        places = np.searchsorted(self.numbers, numbers)
        return {name: values[places] for name, values in wanted.items()}

    def rows(self, draw: RowDraw) -> Rows:
        """Return a draw's rows as a task would get them: encoded and checked."""
        taken, encode = (
            self.raw(numbers := self.numbers_of(draw), draw.names),
            self.dataset.encoding,
        )
        with placing_errors(numbers):
            X, weights = taken["X"], taken.get("sample_weight")
            X = finite_numbers(X, "X", self.dataset.names) if encode is None else encode(X, numbers)
            return Rows(X, taken.get("y"), None if weights is None else checked_weights(weights))


def draw_sample(dataset: Dataset, draws: Sequence[RowDraw], runner: Runner) -> Sample:
    """Read the rows of all these draws at once. If there are any, the dataset comes out counted."""
    if not draws:
        return Sample(dataset, draws, {}, np.empty(0, int), {})
    random = sorted((draw for draw in draws if draw.given is None), key=lambda draw: draw.size)
    sizes, given = {d.seed: d.size for d in random}, [d.given for d in draws if d.given is not None]
    partial_draws = [draw for draw in draws if draw.size < (dataset.n_rows or math.inf)]
    census = next((draw.census for draw in partial_draws if draw.census), None)
    wish = Wish(
        sizes, census, dataset.may_lack_y, max((d.per_class for d in partial_draws), default=0)
    )
    dataset, drawn, met = drawn_numbers(
        counted(dataset, runner) if given else dataset, wish, runner
    )
    if met and met.n_without_y:
        warn(f"{met.n_without_y:,} of {sum(met.lengths):,} rows have no target, and are left out.")
    dataset = replace(dataset, lacks_y=bool(met and met.n_without_y))
    firsts = np.empty(0, int)
    if met and wish.per_class:
        firsts = met.numbers[firsts_of_classes(met.values["y"], wish.per_class)]
    numbers = np.unique(np.concatenate([*drawn.values(), *given, firsts]))
    names = {name for draw in draws for name in draw.names} & dataset.sources.keys()
    values = {}
    if met is not None and not given:
        places = np.searchsorted(met.numbers, numbers)
        values = {name: met.values[name][places] for name in names & met.values.keys()}
    if others := {name: s for name, s in dataset.sources.items() if name in names - values.keys()}:
        values |= gather(Dataset(others), numbers, runner)
    return Sample(dataset, draws, drawn, numbers, values, met and met.census, firsts)


def take_rows(dataset: Dataset, numbers: Array, runner: Runner) -> Rows:
    """Return these rows of X, encoded and checked."""
    draw = RowDraw(len(numbers), given=numbers)
    return draw_sample(dataset, [draw], runner).rows(draw)


@contextmanager
def placing_errors(numbers: Array) -> Iterator[None]:
    """Report a bad value among some rows, which have these numbers, at its place in the input."""
    try:
        yield
    except RowError as error:
        place = (
            f"row {numbers[error.row]}" if error.row < len(numbers) else "a row beyond the sample"
        )
        raise error.at(place) from None


def gather(dataset: Dataset, numbers: Array, runner: Runner) -> dict[str, Matrix]:
    """Return these rows of every source of a counted dataset, reading only their chunks."""
    lazy = {name: source for name, source in dataset.sources.items() if is_lazy(source)}
    taken = {name: source[numbers] for name, source in dataset.sources.items() if name not in lazy}
    if not lazy or len(numbers) == 0:
        return taken | {name: np.empty((0, *source.shape[1:])) for name, source in lazy.items()}
    name, (wanted, order) = task_name("sample"), np.unique(numbers, return_inverse=True)
    dataset, tasks = Dataset(lazy), list[Task]()
    for part in np.split(wanted, np.searchsorted(wanted, np.cumsum(dataset.lengths))):
        if len(part):
            span = slice(int(part[0]), int(part[-1]) + 1)
            tasks.append(Task((name, len(tasks)), _pick, dataset.read(span), part - span.start))
    tree, steps = merge_tree(tasks, _stacked), {task.key: None for task in tasks}
    gathered = runner.run(dataset.graph(tree), tree[-1].key, "Sampling", steps)
    return taken | {label: values[order] for label, values in zip(lazy, gathered, strict=True)}


def _pick(values: list[Matrix], rows: Array) -> list[Matrix]:
    return [on_host(part[rows]) for part in values]


def _stacked(first: list[Matrix], second: list[Matrix]) -> list[Matrix]:
    return [join(list(parts)) for parts in zip(first, second, strict=True)]
