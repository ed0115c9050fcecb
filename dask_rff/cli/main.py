"""The entry point of `dask-rff`: run one command, and print its report or a one-line error.

Only the parser is imported at the top, so that `--help` and bad usage are answered at once.
"""

from __future__ import annotations

import json
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dask_rff.cli.parser import build_parser

if TYPE_CHECKING:
    from dask_rff.cli.reports import Report

# The exit status after an error. For bad usage, argparse exits with 2.
_EXIT_ERROR = 1
# The exit status after Ctrl-C. By the shell's convention it is 128 plus the number of SIGINT.
_EXIT_INTERRUPTED = 130
# A longer list is cut short in a printed report, though not with --json. A heuristic.
_MAX_LISTED_ITEMS = 20


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, or by default in `sys.argv`. Exit the process if it fails."""
    args = build_parser().parse_args(argv)
    try:
        report = _run_command(args)
    except (Exception, KeyboardInterrupt) as error:
        if _is_interrupt(error):
            _print_message("stopped", "interrupted", args)
            # A normal exit would wait for the tasks that are still running.
            os._exit(_EXIT_INTERRUPTED)
        if args.traceback:
            raise
        _print_message("error", str(error) or repr(error), args)
        sys.exit(_EXIT_ERROR)
    _print_report(report, as_json=args.json)


def _run_command(args: Namespace) -> Report:
    """Run the command on the chosen scheduler, printing each warning as one line."""
    from dask_rff.cli import commands

    def show_warning(message: Warning | str, *_details: object, **_options: object) -> None:
        _print_message("warning", str(message), args)

    with warnings.catch_warnings(), _using_scheduler(args.scheduler):
        warnings.showwarning = show_warning
        return getattr(commands, args.command)(args)


@contextmanager
def _using_scheduler(scheduler: str) -> Iterator[None]:
    """Activate the value of --scheduler: a local scheduler, a new local cluster, or an address."""
    import dask
    from distributed import Client

    if scheduler in ("threads", "synchronous"):
        with dask.config.set(scheduler=scheduler):
            yield
    elif scheduler == "processes":
        with Client(threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
            yield
    else:
        with Client(address=scheduler):
            yield


def _is_interrupt(error: BaseException) -> bool:
    """Whether this is Ctrl-C. One that lands inside a lock comes out as another error's context."""
    return KeyboardInterrupt in (type(error), type(error.__context__))


def _print_message(severity: str, message: str, args: Namespace) -> None:
    """Print one line to standard error, with the library's keyword arguments turned into flags."""
    from dask_rff.cli.flags import keywords_to_flags

    one_line = " ".join(message.split())
    print(f"dask-rff: {severity}: {keywords_to_flags(one_line, args)}", file=sys.stderr, flush=True)


def _print_report(report: Report, as_json: bool) -> None:
    """Print a command's report to standard output, as JSON or as lines of `key: value`."""
    if as_json:
        print(json.dumps(report, default=str))
        return
    lines = [f"{_format_value(key)}: {_format_value(value)}" for key, value in report.items()]
    # On Windows a pipe has a legacy encoding that lacks most characters, so those are escaped.
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def _format_value(value: object) -> str:
    """Return a value of a report as one line of text, with any control characters escaped."""
    if isinstance(value, dict):
        pairs = [f"{_format_value(key)}={_format_value(item)}" for key, item in value.items()]
        return ", ".join(pairs)
    if isinstance(value, list):
        items = [_format_value(item) for item in value[:_MAX_LISTED_ITEMS]]
        if len(value) > _MAX_LISTED_ITEMS:
            items.append("...")
        return ", ".join(items)
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)
