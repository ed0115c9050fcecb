"""The fitted encoder of a categorical column: one indicator for each frequent category.

`columns.py` describes the interface, and what a group of rows is.

This is part of `TableEncoder`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.encoding.column_values import (
    MAX_QUOTED_CHARACTERS,
    CategoryLookup,
    read_categories,
)
from dask_rff.encoding.columns import MISMATCH_P_VALUE, ColumnEncoder, first_true
from dask_rff.encoding.groups import MIN_GROUPS
from dask_rff.inputs.grammar.categories import (
    CategoryKeys,
    is_missing_marker,
    loose_keys,
    normalize,
)
from dask_rff.inputs.raw import TEXT
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as


def category_hashes(texts: pa.Array) -> Array:
    """Return the distinct hashes of some categories, which do not depend on how they are spelt."""
    return np.unique(_hashes_of_texts(texts))


def _hashes_of_texts(texts: pa.Array) -> Array:
    return _hashes_of_keys(loose_keys(normalize(texts)).to_numpy(zero_copy_only=False))


def _hash_of_plain(keys: CategoryKeys) -> int:
    return int(_hashes_of_keys(np.array([keys.loose_key], object))[0])


def _first_positions(texts: Sequence[str]) -> dict[str, int]:
    return {text: position for position, text in reversed(list(enumerate(texts)))}


def _hashes_of_keys(keys: Array) -> Array:
    return (pd.util.hash_array(keys, categorize=False) >> np.uint64(1)).astype(np.int64)


@saved_as(
    "level_column",
    levels="categories",
    n_marked="n_indicators",
    n_seen="n_seen",
    coverage="coverage",
    n_singletons="n_singletons",
    other_hashes="other_hashes",
)
@dataclass(frozen=True, eq=False)
class CategoricalColumn(ColumnEncoder):
    """A categorical column, one-hot encoded for its `n_indicators` most frequent categories.

    Any other value is encoded as all zeros. Every stored category is also a group, so those after
    the first `n_indicators` have a target mean but no indicator.
    """

    # The stored categories, most frequent first. "" stands for a missing value.
    categories: tuple[str, ...]
    n_indicators: int
    # The number of distinct categories in the training sample, whether or not they are stored.
    n_seen: int
    # The share of the sample's non-missing values whose category is stored, or is among the hashes.
    coverage: float = field(compare=False)
    # The number of categories that only one row had. Storing them would identify those rows.
    n_singletons: int = field(compare=False)
    # The `category_hashes` of the repeated categories that are not stored, if there are any.
    other_hashes: Array | None = field(compare=False)
    kind = "categories"

    @property
    def has_all_repeated_categories(self) -> bool:
        """Whether every category that had at least two rows has an indicator."""
        return self.n_indicators + self.n_singletons == self.n_seen

    @property
    def suffixes(self) -> list[str]:
        one_hot_categories = self.categories[: self.n_indicators]
        return [f"={category}" if category else ":missing" for category in one_hot_categories]

    @property
    def n_groups(self) -> int:
        return len(self.categories) if len(self.categories) >= MIN_GROUPS else 0

    @property
    def sort_key(self) -> tuple[float, ...]:
        return (self.n_seen,)

    def encode_into(self, column: pa.Array, label: str, out: Array) -> Array:
        groups = self._lookup(column)
        rows = np.flatnonzero(groups < self.n_indicators)
        out[rows, groups[rows]] = 1
        return groups

    def encode_value(self, value: object, out: Array) -> int | None:
        group = self._lookup.of_value(value)
        # One new category is a mismatch only if the training rows had hardly any rare ones.
        is_suspect = group == len(self.categories) and 1 - self.coverage <= MISMATCH_P_VALUE
        if is_suspect and not self._was_repeated(value):
            return None
        if group < self.n_indicators:
            out[group] = 1
        return group

    def find(self, texts: pa.Array) -> Array:
        """Return each text's index among the stored categories, or their number if it has none.

        `texts` are a column's distinct values, ending in "" for a missing one. A text without an
        exact match is tried again after normalisation (" 1.0" as "1"), then without regard to
        case, spacing and padding zeros, and last as a marker of a missing value.
        """
        indices = pc.index_in(texts, self._exact_texts)
        # The final "" has no other form, so its lack of a match is no reason to try again.
        if indices[:-1].null_count:
            normalised = normalize(texts)
            missing_index = pa.scalar(self._missing_index, pa.int32())
            indices = pc.coalesce(
                indices,
                pc.index_in(normalised, self._exact_texts),
                pc.index_in(loose_keys(normalised), self._loose_texts),
                # A marker such as "NA" is a category only if the training sample had it as one.
                pc.if_else(is_missing_marker(normalised), missing_index, None),
            )
        return indices.fill_null(len(self.categories)).to_numpy()

    def find_plain(self, keys: CategoryKeys) -> int:
        """Do as `find` for one value."""
        if keys.name in self._index_of_name:
            return self._index_of_name[keys.name]
        return self._index_of_loose_key.get(keys.loose_key, len(self.categories))

    def _was_repeated(self, value: object) -> bool:
        """Whether this is one of the repeated categories that are not stored."""
        if self.other_hashes is None:
            return False
        return bool((self.other_hashes == self._hash_lookup.of_value(value)).any())

    def describe_mismatch(self, column: pa.Array, groups: Array | None) -> str | None:
        """Warn if no row has a known category, and the training coverage makes that implausible."""
        assert groups is not None
        n_categories = len(self.categories)
        # Missing values match however the other values are written, so they are no evidence.
        if ((groups < n_categories) & (groups != self._missing_index)).any():
            return None
        texts, text_of_row = read_categories(column)
        unknown_texts = texts.take(np.unique(text_of_row[groups == n_categories]))
        hashes = category_hashes(unknown_texts)
        if self.other_hashes is not None and np.isin(hashes, self.other_hashes).any():
            return None
        # The rows of one category are no more evidence than one, as they may be chosen for it.
        if (1 - self.coverage) ** len(hashes) > MISMATCH_P_VALUE:
            return None
        return (
            "matches no category of the fit in a whole chunk of rows, which are predicted as "
            "unseen categories. The most frequent in the fit was "
            f"{self.categories[0][:MAX_QUOTED_CHARACTERS]!r}."
        )

    def first_unrepresented_row(self, column: pa.Array, groups: Array | None) -> int | None:
        assert groups is not None
        is_unknown = groups == len(self.categories)
        if self.n_indicators == self.n_seen or self.describe_mismatch(column, groups):
            return first_true(is_unknown)
        if self.has_all_repeated_categories:
            # These may be the training rows, whose singletons are unknown by design. So only an
            # unknown category that repeats is evidence of a change.
            _, text_of_row = read_categories(column)
            is_repeated = np.bincount(text_of_row)[text_of_row] > 1
            return first_true(is_unknown & is_repeated)
        # There are too many categories for an indicator each, so any encoder loses the rare ones.
        return None

    def describe(self) -> str:
        if self.n_indicators == self.n_seen:
            return f"{self.n_seen} levels"
        return f"the {self.n_indicators} most frequent of {self.n_seen:,} levels"

    @cached_property
    def _lookup(self) -> CategoryLookup:
        return CategoryLookup(self.find, self.find_plain)

    @cached_property
    def _hash_lookup(self) -> CategoryLookup:
        return CategoryLookup(_hashes_of_texts, _hash_of_plain)

    @cached_property
    def _index_of_name(self) -> dict[str, int]:
        return _first_positions(self.categories)

    @cached_property
    def _index_of_loose_key(self) -> dict[str, int]:
        return _first_positions(self._loose_texts.to_pylist())

    @cached_property
    def _exact_texts(self) -> pa.Array:
        return pa.array(self.categories, TEXT)

    @cached_property
    def _loose_texts(self) -> pa.Array:
        return loose_keys(self._exact_texts)

    @cached_property
    def _missing_index(self) -> int:
        """The index of the category "", or the number of categories if it is not among them."""
        return self.categories.index("") if "" in self.categories else len(self.categories)
