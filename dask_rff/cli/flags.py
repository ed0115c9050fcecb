"""Reading the flags that a command was given, and naming them in the library's messages."""

import re
import shlex
from argparse import Namespace
from typing import Any

from dask_rff.storage.location import Location

# The remedies that are not a keyword with a flag of the same name.
_PHRASES = {
    "Fit one map, or take g.features, and pass it to every call of gram()": "Use gram --map-from",
    "Drop or impute such rows first": "Impute such rows first or, for a table, pass --dropna",
    "drop such rows, or make the gap a label": "for a table, pass --dropna-y",
    "TableEncoder(categorical=[...])": "--categorical when fitting",
    " Keywords go to open_table; in a frame, convert the column with pandas.": "",
    "encoder=TableEncoder()": "--encode",
    "preprocess=None": "--no-rclr",
    "whiten=False": "--no-whiten",
    "header=False": "--no-header",
    "quoted=False": "--no-quoted",
}
_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
_VALUE = rf"True\b|{_QUOTED}|\[{_QUOTED}(?:, {_QUOTED})*\]|\d[\d.e+-]*(?<=\d)"
# Quoted text is matched too, so that a keyword in a user's own value stays as it is.
_KEYWORD = re.compile(rf"(?<!\w){_QUOTED}|(?<![^\s(])(\w+)=({_VALUE})")


def location_in(args: Namespace, path: str) -> Location:
    return Location.of(path, args.storage_options if "://" in path else None)


def given(args: Namespace, flags: str) -> dict[str, Any]:
    """Return the values of those flags that the user gave."""
    values = {name: getattr(args, name, None) for name in flags.split()}
    return {name: value for name, value in values.items() if value is not None}


def one_value(args: Namespace, name: str) -> dict[str, Any]:
    """Return the first value of a flag that takes several for a search, if it was given."""
    values = getattr(args, name) or []
    if len(values) > 1 and not getattr(args, "search", False):
        raise ValueError(f"Several values of --{name} need fit --search.")
    return {name: values[0]} if values else {}


def refuse(args: Namespace, flags: str, context: str) -> None:
    """A flag that would have no effect is an error."""
    if found := given(args, flags):
        listed = ", ".join(_flag(f"no_{k}" if value is False else k) for k, value in found.items())
        raise ValueError(f"{listed} cannot be used {context}.")


def in_flags(message: str, args: Namespace) -> str:
    """Return a message with each keyword argument that this command has a flag for as that flag."""

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name is None or name not in args or name in ("X", "y"):
            return match[0]
        if value == "True":
            return _flag(name)
        words = [text[1:-1] for text in re.findall(_QUOTED, value)] or [value]
        text = ",".join(words)
        # A lone comma or point would be lost in the sentence.
        quoted = f"'{text}'" if text in ",." else shlex.quote(text)
        return _flag(name) + ("=" if text.startswith("-") else " ") + quoted

    for phrase, flag in _PHRASES.items():
        message = message.replace(phrase, flag)
    return _KEYWORD.sub(as_flag, message)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
