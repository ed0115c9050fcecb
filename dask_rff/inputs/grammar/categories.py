"""Decide when two pieces of text are the same category.

There are three keys, each of which merges more values than the one before:

- `normalize` gives the name under which a category is stored. It merges " 1.0" with "1".
- `typing_keys` also ignores how the text was typed. It merges "New York" with "new york.".
- `loose_keys` also ignores what a round trip through a file changes. It merges "007" with "7".

`TableEncoder` uses them to merge variants in a fit, and to match new values to fitted categories.
Classifiers use them to warn of labels that seem to be the same.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.grammar.column_format import MISSING_MARKERS, ColumnFormat
from dask_rff.inputs.raw import TEXT, as_text

# Categories that are all this short, such as genotypes, may well depend on case. A heuristic.
_MAX_CODE_LENGTH = 2
# What no rule below changes but for case and spaces: a count without leading zeros, or words with a
# letter that no number or timestamp has.
_PLAIN_TEXT = re.compile(
    r"0|[1-9]\d{0,17}|(?=.*[a-df-su-z])\w+([ /-]\w+)*", re.ASCII | re.IGNORECASE
)


def normalize(texts: pa.Array) -> pa.Array:
    """Return each category's canonical name: "1" for " 1.0", "true" for "True", "" if missing."""
    texts = ColumnFormat("text").read(texts).fill_null("")
    texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")
    lower_case = pc.ascii_lower(texts)
    is_boolean = pc.is_in(lower_case, pa.array(["true", "false"], TEXT))
    return pc.if_else(is_boolean, lower_case, texts)


def typing_keys(texts: pa.Array) -> pa.Array:
    """Return keys that ignore case, spacing, width, kinds of quotes and dashes, and a full stop."""
    keys = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    # Spaces and invisible formatting characters.
    keys = pc.replace_substring_regex(keys, r"[\pZ\s\p{Cf}]", "")
    keys = pc.replace_substring_regex(keys, '[‘’“”"]', "'")
    keys = pc.replace_substring_regex(keys, r"\p{Pd}", "-")
    # Quotes around the whole text, or one full stop at its end.
    return pc.replace_substring_regex(keys, r"^'(.+)'$|^(.*[^.])\.$", r"\1\2")


def loose_keys(texts: pa.Array) -> pa.Array:
    """Return `typing_keys` of normalised categories, without what files often lose or add."""
    # A spreadsheet's formula, as in ="007". Its quotes are single by now.
    keys = pc.replace_substring_regex(typing_keys(texts), "^='(.*)'$", r"\1")

    # Scientific notation, as in 1e+06.
    has_exponent = pc.match_substring_regex(keys, r"^-?\d(\.\d+)?e[-+]\d\d?$")
    expanded = as_text(pc.if_else(has_exponent, keys, None).cast(pa.float64()))
    keys = pc.coalesce(expanded, keys)

    # The T and a zero fraction in a timestamp, and then midnight after a date.
    timestamp = r"^(\d{4}-\d\d-\d\d)t?(\d\d:\d\d:\d\d)(\.0+)?$"
    keys = pc.replace_substring_regex(keys, timestamp, r"\1 \2")
    keys = pc.replace_substring_regex(keys, " 00:00:00$", "")

    # Leading zeros of integers, and trailing zeros of decimals.
    keys = pc.replace_substring_regex(keys, r"^0+(\d+)$", r"\1")
    keys = pc.replace_substring_regex(keys, r"^(-?\d+\.\d*[1-9])0+$", r"\1")

    # Booleans that have become integers.
    keys = pc.replace_substring_regex(keys, "^true$", "1")
    return pc.replace_substring_regex(keys, "^false$", "0")


class CategoryKeys(NamedTuple):
    """What `normalize` and `loose_keys` give for one value."""

    name: str
    loose_key: str


def plain_keys(value: object) -> CategoryKeys | None:
    """Return the keys of a boolean, a count or simple words, and None for any other value.

    Arrow compiles each regular expression on every call, which takes milliseconds for one value.
    """
    if isinstance(value, bool | np.bool_):
        return CategoryKeys("true", "1") if value else CategoryKeys("false", "0")
    text = str(value) if isinstance(value, int | np.int64 | np.int32) else value
    if not (isinstance(text, str) and _PLAIN_TEXT.fullmatch(text)):
        return None
    key = text.lower().replace(" ", "")
    is_special = key in ("true", "false") or text.lower() in MISSING_MARKERS
    return None if is_special else CategoryKeys(text, key)


def is_missing_marker(texts: pa.Array) -> pa.Array:
    """Return which texts would mark a missing value among numbers, as NA and null do."""
    return pc.is_in(pc.ascii_lower(texts), pa.array(MISSING_MARKERS, texts.type))


def find_variants(categories: Iterable[str]) -> dict[str, str]:
    """Map each category that has the typing key of an earlier one to the first with that key."""
    names = list(categories)
    keys = typing_keys(pa.array(names, TEXT)).to_pylist()
    first_by_key: dict[str, str] = {}
    variants = {}
    for name, key in zip(names, keys, strict=True):
        first = first_by_key.setdefault(key, name)
        if first != name:
            variants[name] = first
    return variants


def may_be_case_sensitive(categories: Iterable[str], variants: dict[str, str]) -> bool:
    """Whether letter case may carry meaning, as it does in AA, Aa and aa, or in xQz7.

    `variants` is the result of `find_variants` for the categories.
    """
    differing_in_case = []
    for variant, first in variants.items():
        if variant.lower() == first.lower():
            differing_in_case += [variant, first]
    if not differing_in_case:
        return False
    if not all(map(_has_ordinary_case, differing_in_case)):
        return True
    return all(len(category) <= _MAX_CODE_LENGTH for category in categories)


def _has_ordinary_case(text: str) -> bool:
    return text in (text.lower(), text.upper(), text.title(), text.capitalize())
