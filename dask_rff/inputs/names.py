"""Finding a column whose name is in another letter case, padded, or in single quotes."""

import re
from collections import Counter
from collections.abc import Iterable


def own_names(wanted: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Return, for each wanted name that means one of these columns, that column's own name."""
    folded = {name: _folded(name) for name in names}
    counts = Counter(folded.values())
    unique = {key: name for name, key in folded.items() if counts[key] == 1}
    found = {name: name if name in folded else unique.get(_folded(name)) for name in wanted}
    # A column that is wanted by its own name stands for no other.
    return {n: own for n, own in found.items() if own == n or (own and own not in found)}


def _folded(name: str) -> str:
    return re.sub(r"^'(.*)'$", r"\1", name.strip().casefold())
