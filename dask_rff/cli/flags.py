"""Reading the flags that a command was given, and naming them in the library's messages.

Flags are referred to by their attribute in the `Namespace`, as `n_components` for --n-components.
That attribute is None if the flag was not given, and is absent if the command has no such flag. So
defaults are left to the library, and a flag that would have no effect can be rejected.

The other modules of `cli/` call this.
"""

import re
import shlex
from argparse import Namespace
from typing import Any

from dask_rff.storage.location import Location

# Phrases of the library's messages, and what each becomes on the command line. These are the
# remedies that are not simply a keyword argument with a flag of the same name.
_REPLACEMENT_PHRASES = {
    "Fit one map, or take g.features, and pass it to every call of gram()": "Use gram --map-from",
    "Drop or impute such rows first": (
        "Impute such rows first or, for a table, pass --dropna, or --dropna-y if only y is missing"
    ),
    "drop such rows, or give them a label": "for a table, pass --dropna-y",
    "TableEncoder(categorical=[...])": "--categorical when fitting",
    " Keywords go to open_table; in a frame, convert the column with pandas.": "",
    "encoder=TableEncoder()": "--encode",
    "preprocess=None": "--no-rclr",
    "whiten=False": "--no-whiten",
    "header=False": "--no-header",
    "quoted=False": "--no-quoted",
}

# Regular expressions for the Python literals that a message may give as a keyword's value.
_STRING = r"""(?:'[^']*'|"[^"]*")"""
_LIST_OF_STRINGS = rf"\[{_STRING}(?:, {_STRING})*\]"
# A number must end in a digit, so that it does not take the full stop of its sentence.
_NUMBER = r"\d[\d.e+-]*(?<=\d)"
_LITERAL = rf"True\b|{_STRING}|{_LIST_OF_STRINGS}|{_NUMBER}"
# `name=value` at the start of the message, or after a space or an opening parenthesis.
_KEYWORD_ARGUMENT = rf"(?<![^\s(])(?P<name>\w+)=(?P<value>{_LITERAL})"
# Quoted text is matched too, and then left alone, since it may be a value from the user's data that
# only looks like a keyword argument.
_QUOTED_TEXT_OR_KEYWORD = re.compile(rf"(?<!\w){_STRING}|{_KEYWORD_ARGUMENT}")


def resolve_path(args: Namespace, path: str) -> Location:
    """Return the location of a path or URL. --storage-options applies only to URLs."""
    return Location.of(path, args.storage_options if "://" in path else None)


def given_flags(args: Namespace, *names: str) -> dict[str, Any]:
    """Return the value of each of these flags that the user gave, for use as keyword arguments."""
    values = {name: getattr(args, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def single_valued_flag(args: Namespace, name: str) -> dict[str, Any]:
    """Like `given_flags`, for a flag such as --alpha that takes several values only with --search.

    With --search this gives the first value, which the search then varies.
    """
    values = getattr(args, name)
    if not values:
        return {}
    if len(values) > 1 and not getattr(args, "search", False):
        raise ValueError(f"Several values of --{name} need fit --search.")
    return {name: values[0]}


def seed_flag(args: Namespace) -> dict[str, Any]:
    """Like `given_flags`, for --seed, which the library calls `random_state`."""
    return {} if args.seed is None else {"random_state": args.seed}


def reject_flags(args: Namespace, *names: str, context: str) -> None:
    """Raise if any of these flags was given, since it would have no effect.

    `context` completes the sentence "--flag cannot be used ...", as "without --search" does.
    """
    flags = []
    for name, value in given_flags(args, *names).items():
        # A value of False comes from the negative form of a flag, such as --no-header.
        flags.append(_spell_flag(f"no_{name}" if value is False else name))
    if flags:
        raise ValueError(f"{', '.join(flags)} cannot be used {context}.")


def keywords_to_flags(message: str, args: Namespace) -> str:
    """Rewrite a message of the library for the command line: `skip_rows=2` as `--skip-rows 2`.

    A keyword argument is rewritten only if the current command has a flag of that name.
    """

    def rewrite(match: re.Match[str]) -> str:
        name = match["name"]
        # X and y are positional arguments.
        is_flag = name is not None and name in args and name not in ("X", "y")
        return _spell_flag_with_value(name, match["value"]) if is_flag else match[0]

    for phrase, replacement in _REPLACEMENT_PHRASES.items():
        message = message.replace(phrase, replacement)
    return _QUOTED_TEXT_OR_KEYWORD.sub(rewrite, message)


def _spell_flag_with_value(name: str, literal: str) -> str:
    """Return what a user would type in a shell to give a flag the value of this Python literal."""
    flag = _spell_flag(name)
    if literal == "True":
        return flag

    strings = [quoted[1:-1] for quoted in re.findall(_STRING, literal)]
    value = ",".join(strings) if strings else literal
    # A lone comma or full stop needs no quotes in a shell, but would be lost in the sentence.
    quoted_value = f"'{value}'" if value in ",." else shlex.quote(value)
    # After a space, argparse would take a value that starts with a dash for another flag.
    separator = "=" if value.startswith("-") else " "
    return f"{flag}{separator}{quoted_value}"


def _spell_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
