"""When two pieces of text are the same level."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.grammar.spelling import GAPS, Spelling
from dask_rff.inputs.raw import TEXT, as_text


def tidied(texts: pa.Array) -> pa.Array:
    """Spell each level in one way: " 1.0" as "1", "True" as "true", and a gap as ""."""
    texts = Spelling("text").read(texts).fill_null("")
    texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")
    lower = pc.ascii_lower(texts)
    return pc.if_else(pc.is_in(lower, pa.array(["true", "false"], TEXT)), lower, texts)


def folded(texts: pa.Array) -> pa.Array:
    """Drop what typing changes: case, spacing, width, kinds of quotes and dashes, a full stop."""
    return _replaced(
        pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")),
        (r"[\pZ\s\p{Cf}]", ""),
        ('[‘’“”"]', "'"),
        (r"\p{Pd}", "-"),
        (r"^'(.+)'$|^(.*[^.])\.$", r"\1\2"),
    )


def loosened(texts: pa.Array) -> pa.Array:
    """Fold tidied levels, and drop what files often lose: formulas, zeros, midnight and types."""
    texts = _replaced(folded(texts), ("^='(.*)'$", r"\1"))
    has_exponent = pc.match_substring_regex(texts, r"^-?\d(\.\d+)?e[-+]\d\d?$")
    numbers = as_text(pc.if_else(has_exponent, texts, None).cast(pa.float64()))
    return _replaced(
        pc.coalesce(numbers, texts),
        (r"^(\d{4}-\d\d-\d\d)t?(\d\d:\d\d:\d\d)(\.0+)?$", r"\1 \2"),
        (" 00:00:00$", ""),
        (r"^0+(\d+)$", r"\1"),
        (r"^(-?\d+\.\d*[1-9])0+$", r"\1"),
        ("^true$", "1"),
        ("^false$", "0"),
    )


def is_gap_mark(texts: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(texts), pa.array(GAPS, texts.type))


def look_alikes(levels: Iterable[str]) -> dict[str, str]:
    """Return each level that is an earlier one typed in another way, with that earlier one."""
    listed, alike = list(levels), {}
    firsts: dict[str, str] = {}
    for level, key in zip(listed, folded(pa.array(listed, TEXT)).to_pylist(), strict=True):
        if (first := firsts.setdefault(key, level)) != level:
            alike[level] = first
    return alike


def may_be_codes(levels: Iterable[str], alike: dict[str, str]) -> bool:
    """Whether letter case may carry meaning here, as it does in AA, Aa and aa, or in xQz7."""
    cased = [
        level for pair in alike.items() if pair[0].lower() == pair[1].lower() for level in pair
    ]
    usual = (str.lower, str.upper, str.title, str.capitalize)
    is_odd = any(all(level != spell(level) for spell in usual) for level in cased)
    return is_odd or bool(cased and all(len(level) <= 2 for level in levels))


def _replaced(texts: pa.Array, *rules: tuple[str, str]) -> pa.Array:
    for pattern, replacement in rules:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts
