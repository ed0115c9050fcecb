"""Match column names that differ only in letter case, surrounding spaces or single quotes.

Used wherever a user or a fitted model names a column of a table.
"""

import re
from collections import Counter
from collections.abc import Iterable


def match_names(requested: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map each requested name to the available name that it means. Leave out any without a match.

    An exact match always wins. A loose match counts only if it is the only one, and if that column
    is not also requested by its exact name.

    Examples
    --------
    >>> match_names(["price", "id", "size"], [" Price", "id", "ID"])
    {'price': ' Price', 'id': 'id'}
    """
    key_by_name = {name: _loose_key(name) for name in available}
    key_counts = Counter(key_by_name.values())
    name_by_unique_key = {key: name for name, key in key_by_name.items() if key_counts[key] == 1}

    requested_names = dict.fromkeys(requested)
    matches = {}
    for name in requested_names:
        if name in key_by_name:
            matches[name] = name
            continue
        loose_match = name_by_unique_key.get(_loose_key(name))
        if loose_match and loose_match not in requested_names:
            matches[name] = loose_match
    return matches


def _loose_key(name: str) -> str:
    return re.sub(r"^'(.*)'$", r"\1", name.strip().casefold())
