"""What becomes of one column of a table: learnt from a sample, and then frozen."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.encoding import cells
from dask_rff.inputs.raw import TEXT
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

_MOST_KNOTS = 256
# A softened standard score stays below this.
_SOFT_LIMIT = 3.0
_DAY = 86_400.0
# Text with more levels than this, and than this share of its cells, names rows and not groups.
_FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE = 10, 0.9
# Numbers, and calendar days, get target means if they come this many times each on average.
_REPEATS_PER_VALUE, _REPEATS_PER_DAY = 20, 10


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
    # Some of the sample's values in order, and their standardised mid-ranks. They are no array,
    # since each array is stored in files of its own and a table may have thousands of columns.
    knots: tuple[tuple[float, ...], tuple[float, ...]]

    @classmethod
    def of(cls, values: Array) -> Self | None:
        """Learn from a sample with NaN for gaps. Return None if it does not vary."""
        ordered = np.sort(values[~np.isnan(values)])
        if len(ordered) == 0 or ordered[0] == ordered[-1]:
            return None
        if len(knots := np.unique(ordered)) > _MOST_KNOTS:
            knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, _MOST_KNOTS).astype(int)])
        ranks = np.searchsorted(ordered, knots, "left") + np.searchsorted(ordered, knots, "right")
        ranked = np.interp(ordered, knots, ranks)
        # Squares of numbers near the ends of float64's range would overflow or vanish.
        unit = np.abs(knots).max()
        mean, deviation = unit * np.mean(ordered / unit), unit * np.std(ordered / unit)
        standardised = (ranks - ranked.mean()) / ranked.std()
        return cls(
            float(mean), float(deviation), (tuple(knots.tolist()), tuple(standardised.tolist()))
        )

    def __call__(self, values: Array) -> Array:
        """Return the encoded values, with a gap at the centre, which is 0."""
        with np.errstate(over="ignore"):
            result = softened((values - self.mean) / self.deviation)
        result += np.interp(values, *self.knots)
        result[np.isnan(values)] = 0
        return result / 2


class Column(ABC):
    """A function from one Arrow column to some encoded ones. Subclasses are dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    @abstractmethod
    def suffixes(self) -> list[str]:
        """What follows the input's name in the name of each encoded column."""

    @property
    def n_groups(self) -> int:
        """The number of levels or values that can have a target mean."""
        return 0

    @abstractmethod
    def fill(self, column: pa.Array, label: str, out: Array) -> Array | None:
        """Write to `out`, which holds zeros. Return each row's group, or `n_groups` for none."""

    @abstractmethod
    def describe(self) -> str:
        """Say in a few words what is made of the column."""


@saved_as("dropped_column", "reason")
@dataclass(frozen=True, eq=False)
class Dropped(Column):
    reason: str
    kind = "dropped"

    @property
    def suffixes(self) -> list[str]:
        return []

    def fill(self, column: pa.Array, label: str, out: Array) -> None:
        return None

    def describe(self) -> str:
        return self.reason


@saved_as("number_column", "scale has_gaps repeated")
@dataclass(frozen=True, eq=False)
class Numbers(Column):
    scale: Scale | None
    has_gaps: bool
    # The values that have target means, in order.
    repeated: Array | None = None
    kind = "number"

    @classmethod
    def of(cls, values: Array, *, grouped: bool) -> Self:
        repeated = _repeated(values, _REPEATS_PER_VALUE) if grouped else None
        return cls(Scale.of(values), bool(np.isnan(values).any()), repeated)

    @property
    def suffixes(self) -> list[str]:
        return [""] * (self.scale is not None) + [":missing"] * self.has_gaps

    @property
    def n_groups(self) -> int:
        return 0 if self.repeated is None else len(self.repeated)

    def fill(self, column: pa.Array, label: str, out: Array) -> Array | None:
        values = cells.read_numbers(column, label)
        if self.scale is not None:
            out[:, 0] = self.scale(values)
        if self.has_gaps:
            out[:, -1] = np.isnan(values)
        return None if self.repeated is None else _places(values, self.repeated)

    def describe(self) -> str:
        return _listed({"scaled": self.scale is not None, "gaps marked": self.has_gaps})


@saved_as("date_column", "zoned time weekday has_hours has_gaps days")
@dataclass(frozen=True, eq=False)
class Dates(Column):
    """The hour is a point on a circle, so that midnight is no edge."""

    zoned: bool
    time: Scale | None
    weekday: Scale | None
    has_hours: bool
    has_gaps: bool
    # The days since 1970 that have target means, in order.
    days: Array | None = None
    kind = "date"

    @classmethod
    def of(cls, column: pa.Array, label: str, *, grouped: bool) -> Self:
        seconds = cells.read_dates(column, label, zoned := cells.has_zone(column))
        has_hours = len(np.unique(seconds[~np.isnan(seconds)] % _DAY)) > 1
        scales = Scale.of(seconds), Scale.of(_weekdays(seconds))
        days = _repeated(np.floor(seconds / _DAY), _REPEATS_PER_DAY) if grouped else None
        return cls(zoned, *scales, has_hours, bool(np.isnan(seconds).any()), days)

    @property
    def suffixes(self) -> list[str]:
        scaled = [""] * (self.time is not None) + [":weekday"] * (self.weekday is not None)
        return scaled + [":hour_cos", ":hour_sin"] * self.has_hours + [":missing"] * self.has_gaps

    @property
    def n_groups(self) -> int:
        return 0 if self.days is None else len(self.days)

    def fill(self, column: pa.Array, label: str, out: Array) -> Array | None:
        seconds = cells.read_dates(column, label, self.zoned)
        parts = [] if self.time is None else [self.time(seconds)]
        if self.weekday is not None:
            parts.append(self.weekday(_weekdays(seconds)))
        if self.has_hours:
            angles = (seconds / _DAY - np.floor(seconds / _DAY)) * (2 * np.pi)
            parts += [np.nan_to_num(np.cos(angles)), np.nan_to_num(np.sin(angles))]
        out[...] = np.transpose(parts + [np.isnan(seconds)] * self.has_gaps)
        return None if self.days is None else _places(np.floor(seconds / _DAY), self.days)

    def describe(self) -> str:
        time = {"time in UTC" if self.zoned else "time": self.time is not None}
        others = {"weekday": self.weekday is not None, "hour": self.has_hours}
        return _listed(time | others | {"gaps marked": self.has_gaps})


@saved_as("level_column", "levels n_marked n_seen")
@dataclass(frozen=True, eq=False)
class Levels(Column):
    """The first `n_marked` levels have a 0/1 column each. Any others have only target means."""

    # The most frequent first, with "" for a gap.
    levels: tuple[str, ...]
    n_marked: int
    n_seen: int
    kind = "categories"

    @property
    def suffixes(self) -> list[str]:
        return [f"={level}" if level else ":missing" for level in self.levels[: self.n_marked]]

    @property
    def n_groups(self) -> int:
        # The means of two levels would say no more than their own columns.
        return len(self.levels) * (len(self.levels) > 2)

    def fill(self, column: pa.Array, label: str, out: Array) -> Array:
        texts, codes = cells.read_levels(column)
        groups = self._find(texts)[codes]
        rows = np.flatnonzero(groups < self.n_marked)
        out[rows, groups[rows]] = 1
        return groups

    def describe(self) -> str:
        if self.n_marked == self.n_seen:
            return f"{self.n_seen} levels"
        return f"the {self.n_marked} most frequent of {self.n_seen:,} levels"

    def _find(self, texts: pa.Array) -> Array:
        exact, loose = self._spellings
        found = pc.index_in(texts, exact)
        # The last text stands for gaps, and has no other spelling.
        if found[:-1].null_count:
            tidy = cells.tidied(texts)
            found = pc.coalesce(pc.index_in(tidy, exact), pc.index_in(cells.loosened(tidy), loose))
        return found.fill_null(len(self.levels)).to_numpy()

    @cached_property
    def _spellings(self) -> tuple[pa.Array, pa.Array]:
        exact = pa.array(self.levels, TEXT)
        return exact, cells.loosened(exact)


def learn_column(
    column: pa.Array, label: str, *, categorical: bool, most_levels: int, grouped: bool
) -> Column:
    """Decide what to make of a column from a sample of it. `grouped` prepares for target means."""
    kind = "levels" if categorical else cells.kind_of(column, label)
    if kind == "levels":
        return _learn_levels(column, label, most_levels, keep=categorical, grouped=grouped)
    learnt: Numbers | Dates
    if kind == "date":
        learnt = Dates.of(column, label, grouped=grouped)
        is_empty = np.isnan(cells.read_dates(column, label, learnt.zoned)).all()
    else:
        learnt = Numbers.of(values := cells.read_numbers(column, label), grouped=grouped)
        is_empty = np.isnan(values).all()
    if is_empty:
        return Dropped("no values")
    return learnt if learnt.suffixes else Dropped("constant")


def _learn_levels(
    column: pa.Array, label: str, most_levels: int, *, keep: bool, grouped: bool
) -> Column:
    texts, codes = cells.read_levels(column)
    tidy = cells.tidied(texts).dictionary_encode()
    levels = tidy.dictionary.to_pylist()
    counts = np.bincount(tidy.indices.to_numpy()[codes], minlength=len(levels)).tolist()
    seen = sorted((-count, level) for count, level in zip(counts, levels, strict=True) if count)
    if len(seen) == 1:
        return Dropped("constant" if seen[0][1] else "no values")
    n_present = len(codes) - counts[levels.index("")]
    is_distinct = len(seen) > max(_FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE * n_present)
    # Where some levels must go, one that came just once has no claim over those that never did.
    kept = [level for count, level in seen if -count > 1 or len(seen) <= most_levels]
    if (is_distinct and not keep) or not kept:
        return Dropped("nearly all distinct")
    if not keep:
        _warn_of_look_alikes([level for _, level in seen], label)
    n_marked = min(len(kept), most_levels)
    return Levels(tuple(kept if grouped else kept[:n_marked]), n_marked, len(seen))


def _warn_of_look_alikes(levels: list[str], label: str) -> None:
    """Warn of levels that may be one word typed in two ways, or may be codes such as m and M."""
    spellings: dict[str, str] = {}
    for level in levels:
        plain = normalize("NFKC", level).casefold().removesuffix(".") or level
        if (first := spellings.setdefault(plain, level)) != level:
            warn(
                f"Column {label} of X has both {first[:80]!r} and {level[:80]!r}, which count as "
                "two levels. If they are one, spell them alike. If not, name the column in "
                "TableEncoder(categorical=[...])."
            )
            return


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
