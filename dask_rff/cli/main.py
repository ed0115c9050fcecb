"""Run a command, and report its result or its error in one line."""

import json
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask
from distributed import Client

from dask_rff.cli.flags import in_flags
from dask_rff.cli.parser import build_parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), _scheduler(args.scheduler):
            warnings.showwarning = lambda message, *_, **__: _say("warning", message, args)
            report = args.run(args)
    except (Exception, KeyboardInterrupt) as error:
        # An interrupt that lands inside a lock comes out as another error.
        if KeyboardInterrupt in (type(error), type(error.__context__)):
            _say("stopped", "interrupted", args)
            # A normal exit would wait for the tasks under way.
            os._exit(130)
        if args.traceback:
            raise
        _say("error", error if str(error) else repr(error), args)
        sys.exit(1)
    if args.json:
        print(json.dumps(report, default=str))
    else:
        lines = "\n".join(f"{_text(key)}: {_text(value)}" for key, value in report.items())
        # On Windows a pipe takes a legacy encoding, which lacks most characters.
        encoding = sys.stdout.encoding or "utf-8"
        print(lines.encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def _scheduler(name: str) -> Iterator[None]:
    if name in ("threads", "synchronous"):
        with dask.config.set(scheduler=name):
            yield
    elif name == "processes":
        with Client(threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
            yield
    else:
        with Client(name):
            yield


def _say(kind: str, message: object, args: Namespace) -> None:
    text = in_flags(" ".join(str(message).split()), args)
    print(f"dask-rff: {kind}: {text}", file=sys.stderr, flush=True)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{_text(key)}={_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value[:20])) + ", ..." * (len(value) > 20)
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)
