"""The frozen encodings of one column of a table: numbers, dates and levels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.encoding import cells
from dask_rff.inputs.grammar import levels as level_names
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.raw import TEXT
from dask_rff.numerics.microaggregation import quantile_knots
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import fields_alone
from dask_rff.utils.saved import saved_as

_MOST_KNOTS = 256
# A softened standard score stays below this.
_SOFT_LIMIT = 3.0
_DAY = 86_400.0
# Numbers, and calendar days, get target means if they come this many times each on average.
_REPEATS_PER_VALUE, _REPEATS_PER_DAY = 20, 10
# New rows that match no level are warned of, if rows like those of the fit would do so this rarely.
_UNLIKELY = 1e-3


def softened(z: Array) -> Array:
    """Return z / sqrt(1 + (z/3)²), which is near z for small values and never reaches 3."""
    z = np.clip(z, -1e9, 1e9)
    return z / np.sqrt(1 + np.square(z / _SOFT_LIMIT))


@saved_as("number_scale", "mean deviation knots")
@dataclass(frozen=True, eq=False)
class Scale:
    """The mean of a number's softened standard score and its standardised mid-rank."""

    mean: float
    deviation: float
    # Ascending points, none of them a single row's value, and their standardised mid-ranks. They
    # are no array, since each array has files of its own and a table may have thousands of columns.
    knots: tuple[tuple[float, ...], tuple[float, ...]]

    @classmethod
    def of(cls, values: Array) -> Self | None:
        """Learn from a sample with NaN for gaps. Return None if it does not vary."""
        ordered = np.sort(values[~np.isnan(values)])
        if len(ordered) == 0 or ordered[0] == ordered[-1]:
            return None
        knots, ranks = _rank_knots(ordered)
        ranked = np.interp(ordered, knots, ranks)
        # Squares of numbers near the ends of float64's range would overflow or vanish.
        unit = np.abs(ordered[[0, -1]]).max()
        mean, deviation = unit * np.mean(ordered / unit), unit * np.std(ordered / unit)
        standardised = (ranks - ranked.mean()) / (ranked.std() or 1.0)
        return cls(
            float(mean), float(deviation), (tuple(knots.tolist()), tuple(standardised.tolist()))
        )

    @property
    def extremes(self) -> tuple[float, ...]:
        """The encoded values of the first and the last knot, which depend on no unit."""
        return tuple(self(np.array(self.knots[0])[[0, -1]]).round(6).tolist())

    __getstate__ = fields_alone

    @cached_property
    def _knots(self) -> Array:
        return np.array(self.knots)

    def __call__(self, values: Array) -> Array:
        """Return the encoded values, with a gap at the centre, which is 0."""
        with np.errstate(over="ignore"):
            result = softened((values - self.mean) / self.deviation)
        result += np.interp(values, *self._knots)
        result[np.isnan(values)] = 0
        return result / 2


def _rank_knots(ordered: Array) -> tuple[Array, Array]:
    """Return knots for a sorted sample, and twice the mid-rank that each has in it."""
    knots = quantile_knots(ordered, _MOST_KNOTS)
    ranks = np.searchsorted(ordered, knots, "left") + np.searchsorted(ordered, knots, "right")
    if len(knots) < 2:
        return knots, ranks
    # The outermost rows lie beyond the knots. Carrying the last slope on to the end of the ranks
    # keeps evenly spaced values, such as dates, evenly spaced.
    with np.errstate(over="ignore", divide="ignore"):
        first_slope, last_slope = (np.diff(knots) / np.diff(ranks))[[0, -1]]
        start = knots[0] - first_slope * ranks[0]
        end = knots[-1] + last_slope * (2 * len(ordered) - ranks[-1])
    if ordered[0] < knots[0] and np.isfinite(start):
        knots, ranks = np.r_[start, knots], np.r_[0, ranks]
    if ordered[-1] > knots[-1] and np.isfinite(end):
        knots, ranks = np.r_[knots, end], np.r_[ranks, 2 * len(ordered)]
    return knots, ranks


class Column(ABC):
    """A function from one Arrow column to some encoded ones. Subclasses are dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]
    # How text in this column is expected to be written.
    spelling = Spelling("text")

    __getstate__ = fields_alone

    @property
    @abstractmethod
    def suffixes(self) -> list[str]:
        """What follows the input's name in the name of each encoded column."""

    @property
    def n_groups(self) -> int:
        """The number of levels or values that can have a target mean."""
        return 0

    @property
    def outline(self) -> tuple[float, ...]:
        """A few numbers that tell this column from most others, whatever its name or its unit."""
        return ()

    @abstractmethod
    def fill(self, column: pa.Array, label: str, out: Array) -> Array | None:
        """Write to `out`, which holds zeros. Return each row's group, or `n_groups` for none."""

    def doubt(self, column: pa.Array, groups: Array | None) -> str | None:
        """Say why new rows, to which `fill` gave these groups, are not like any of the fit."""
        return None

    def first_lost(self, column: pa.Array, groups: Array | None) -> int | None:
        """Return the first row whose value is lost here, but that a new encoder would keep."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """Say in a few words what is made of the column."""


@saved_as("dropped_column", "reason value")
@dataclass(frozen=True, eq=False)
class Dropped(Column):
    reason: str
    # The value of a constant column, as a level.
    value: str | None = field(default=None, compare=False)
    kind = "dropped"

    @property
    def suffixes(self) -> list[str]:
        return []

    def fill(self, column: pa.Array, label: str, out: Array) -> None:
        return None

    def first_lost(self, column: pa.Array, groups: Array | None) -> int | None:
        if self.reason == "no values" or self.value is not None:
            texts, codes = cells.read_levels(column)
            is_new = ~np.isin(
                np.array(level_names.tidied(texts).to_pylist()), [self.value or "", ""]
            )
            return _first(is_new[codes])
        return None

    def describe(self) -> str:
        return self.reason


@saved_as("number_column", "scale has_gaps repeated spelling")
@dataclass(frozen=True, eq=False)
class Numbers(Column):
    scale: Scale | None
    has_gaps: bool
    # The values that have target means, in order.
    repeated: Array | None
    spelling: Spelling = field(compare=False)
    kind = "number"

    @classmethod
    def of(cls, values: Array, spelling: Spelling, *, grouped: bool) -> Self:
        repeated = _repeated(values, _REPEATS_PER_VALUE) if grouped else None
        return cls(Scale.of(values), bool(np.isnan(values).any()), repeated, spelling)

    @property
    def suffixes(self) -> list[str]:
        return [""] * (self.scale is not None) + [":missing"] * self.has_gaps

    @property
    def n_groups(self) -> int:
        return 0 if self.repeated is None else len(self.repeated)

    @property
    def outline(self) -> tuple[float, ...]:
        return self.scale.extremes if self.scale else ()

    def fill(self, column: pa.Array, label: str, out: Array) -> Array | None:
        values = cells.read_numbers(column, label, self.spelling)
        if self.scale is not None:
            out[:, 0] = self.scale(values)
        if self.has_gaps:
            out[:, -1] = np.isnan(values)
        return None if self.repeated is None else _places(values, self.repeated)

    def doubt(self, column: pa.Array, groups: Array | None) -> str | None:
        read = partial(cells.read_numbers, label="", spelling=self.spelling)
        if self.spelling.unit == "%" and self.scale:
            sizes, chance = np.abs(read(column)), np.mean(np.abs(self.scale.knots[0]) <= 1)
            if not (sizes > 1).any() and chance ** np.isfinite(sizes).sum() < _UNLIKELY:
                return "has no value above 1, but the fit had percentages. Give 65% as 65."
        return None if self.has_gaps else _only_gaps(column, read)

    def describe(self) -> str:
        return _listed({"scaled": self.scale is not None, "gaps marked": self.has_gaps})


@saved_as("date_column", "zoned time weekday has_hours has_gaps days spelling looks_back")
@dataclass(frozen=True, eq=False)
class Dates(Column):
    """The hour is a point on a circle, so that midnight is no edge."""

    zoned: bool
    time: Scale | None
    weekday: Scale | None
    has_hours: bool
    has_gaps: bool
    # The days since 1970 that have target means, in order.
    days: Array | None
    spelling: Spelling = field(compare=False)
    # Whether a day after the last of `days` takes the mean of an earlier one.
    looks_back: bool = field(default=True, compare=False)
    kind = "date"

    @classmethod
    def of(cls, seconds: Array, zoned: bool, spelling: Spelling, *, grouped: bool) -> Self:
        has_hours = len(np.unique(seconds[~np.isnan(seconds)] % _DAY)) > 1
        scales = Scale.of(seconds), Scale.of(_weekdays(seconds))
        days = _repeated(np.floor(seconds / _DAY), _REPEATS_PER_DAY) if grouped else None
        return cls(zoned, *scales, has_hours, bool(np.isnan(seconds).any()), days, spelling)

    @property
    def suffixes(self) -> list[str]:
        scaled = [""] * (self.time is not None) + [":weekday"] * (self.weekday is not None)
        return scaled + [":hour_cos", ":hour_sin"] * self.has_hours + [":missing"] * self.has_gaps

    @property
    def n_groups(self) -> int:
        return 0 if self.days is None else len(self.days)

    @property
    def outline(self) -> tuple[float, ...]:
        return self.time.extremes if self.time else ()

    def fill(self, column: pa.Array, label: str, out: Array) -> Array | None:
        seconds, zoned = cells.read_dates(column, label, self.spelling)
        if zoned != self.zoned and not np.isnan(seconds).all():
            now, then = ("have", "had none") if zoned else ("lack", "had one")
            raise ValueError(
                f"The dates in column {label} of X {now} a time zone, but those on which the "
                f"encoder was fitted {then}. Make them alike with tz_localize."
            )
        parts = [] if self.time is None else [self.time(seconds)]
        if self.weekday is not None:
            parts.append(self.weekday(_weekdays(seconds)))
        if self.has_hours:
            angles = (seconds / _DAY - np.floor(seconds / _DAY)) * (2 * np.pi)
            parts += [np.nan_to_num(np.cos(angles)), np.nan_to_num(np.sin(angles))]
        out[...] = np.transpose(parts + [np.isnan(seconds)] * self.has_gaps)
        return None if self.days is None else self._groups(np.floor(seconds / _DAY), self.days)

    def _groups(self, days: Array, known: Array) -> Array:
        """A later day stands for its weekday some years of 52 weeks before, or else the last."""
        groups, ahead = _places(days, known), days - known[-1]
        for period in (364, 7) if self.looks_back else ():
            earlier = _places(days - period * np.ceil(ahead / period), known)
            groups = np.where((ahead > 0) & (groups == len(known)), earlier, groups)
        return groups

    def doubt(self, column: pa.Array, groups: Array | None) -> str | None:
        read = partial(cells.read_dates, label="", spelling=self.spelling)
        return None if self.has_gaps else _only_gaps(column, lambda part: read(part)[0])

    def describe(self) -> str:
        time = {"time in UTC" if self.zoned else "time": self.time is not None}
        others = {"weekday": self.weekday is not None, "hour": self.has_hours}
        return _listed(time | others | {"gaps marked": self.has_gaps})


@saved_as("level_column", "levels n_marked n_seen coverage n_singletons")
@dataclass(frozen=True, eq=False)
class Levels(Column):
    """The first `n_marked` levels have a 0/1 column each. Any others have only target means."""

    # The most frequent first, with "" for a gap.
    levels: tuple[str, ...]
    n_marked: int
    n_seen: int
    # The share of the sample's values that are among `levels`.
    coverage: float = field(compare=False)
    # How many of the `n_seen` levels only one row had. They are not kept, as they would name it.
    n_singletons: int = field(compare=False)
    kind = "categories"

    @property
    def marks_all_shared_levels(self) -> bool:
        """Whether every level that several rows had has a column."""
        return self.n_marked + self.n_singletons == self.n_seen

    @property
    def suffixes(self) -> list[str]:
        return [f"={level}" if level else ":missing" for level in self.levels[: self.n_marked]]

    @property
    def n_groups(self) -> int:
        # The means of two levels would say no more than their own columns.
        return len(self.levels) * (len(self.levels) > 2)

    @property
    def outline(self) -> tuple[float, ...]:
        return (self.n_seen,)

    def fill(self, column: pa.Array, label: str, out: Array) -> Array:
        groups = self._groups(column)
        rows = np.flatnonzero(groups < self.n_marked)
        out[rows, groups[rows]] = 1
        return groups

    def doubt(self, column: pa.Array, groups: Array | None) -> str | None:
        assert groups is not None
        # Gaps match whatever the other values are, so they do not count.
        values = groups[groups != self._gap] if self._gap < len(self.levels) else groups
        by_chance = (1 - self.coverage) ** len(values) > _UNLIKELY
        if by_chance or (values < len(self.levels)).any():
            return None
        return (
            "matches no level of the fit in a whole run of rows, which are predicted as unseen "
            f"levels. The fit's commonest was {self.levels[0][:80]!r}."
        )

    def first_lost(self, column: pa.Array, groups: Array | None) -> int | None:
        assert groups is not None
        # Where there were too many levels for a column each, rare ones are lost in any case.
        is_unknown = groups == len(self.levels)
        if self.n_marked == self.n_seen or self.doubt(column, groups):
            return _first(is_unknown)
        if self.marks_all_shared_levels:
            # These may be the very rows of the fit, so a level of one row is no sign of a change.
            codes = cells.read_levels(column)[1]
            return _first(is_unknown & (np.bincount(codes)[codes] > 1))
        return None

    def describe(self) -> str:
        if self.n_marked == self.n_seen:
            return f"{self.n_seen} levels"
        return f"the {self.n_marked} most frequent of {self.n_seen:,} levels"

    def find(self, texts: pa.Array) -> Array:
        """Return the position of each text among the levels, or their number if it is none."""
        exact, loose = self._spellings
        found = pc.index_in(texts, exact)
        # The last text stands for gaps, and has no other spelling.
        if found[:-1].null_count:
            tidy = level_names.tidied(texts)
            found = pc.coalesce(
                found,
                pc.index_in(tidy, exact),
                pc.index_in(level_names.loosened(tidy), loose),
                # A mark such as NA is a level only if the fit had it as one.
                pc.if_else(level_names.is_gap_mark(tidy), pa.scalar(self._gap, pa.int32()), None),
            )
        return found.fill_null(len(self.levels)).to_numpy()

    @cached_property
    def _groups(self) -> cells.ByLevel:
        return cells.ByLevel(self.find)

    @cached_property
    def _spellings(self) -> tuple[pa.Array, pa.Array]:
        exact = pa.array(self.levels, TEXT)
        return exact, level_names.loosened(exact)

    @cached_property
    def _gap(self) -> int:
        """The position of the level that stands for gaps, or the number of levels if none does."""
        return (*self.levels, "").index("")


def _first(is_wanted: Array) -> int | None:
    return int(is_wanted.argmax()) if is_wanted.any() else None


def _only_gaps(column: pa.Array, read: Callable[[pa.Array], Array]) -> str | None:
    # The first row nearly always settles it.
    if len(column) == 0 or not all(np.isnan(read(part)).all() for part in (column[:1], column)):
        return None
    return (
        "has only gaps in a whole run of rows, and had none in the fit. They are predicted as if "
        "they had a typical value."
    )


def _repeated(values: Array, repeats: int) -> Array | None:
    """Return the values that come twice or more, if on average each comes `repeats` times."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    enough = (counts > 1).sum() > 2 and repeats * len(distinct) <= counts.sum()
    return distinct[counts > 1] if enough else None


def _places(values: Array, known: Array) -> Array:
    """Return where each value stands among the sorted `known` ones, or their number if nowhere."""
    places = np.searchsorted(known[:-1], values)
    return np.where(known[places] == values, places, len(known))


def _weekdays(seconds: Array) -> Array:
    """Monday is 0, and 1970 began on a Thursday."""
    days = np.floor(seconds / _DAY) + 3
    return days - 7 * np.floor(days / 7)


def _listed(parts: dict[str, bool]) -> str:
    return ", ".join(part for part, is_made in parts.items() if is_made)
