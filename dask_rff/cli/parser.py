"""The commands' arguments and help."""

import argparse
import csv
import json
from importlib.metadata import version
from typing import Any, NoReturn

from dask_rff.cli import commands, models, results
from dask_rff.diffusion.head import HEADS
from dask_rff.features.bandwidth import RULES
from dask_rff.features.routes.options import METHODS, PRECISIONS
from dask_rff.features.spectra import KERNELS

_EXAMPLES = {
    "fit": [
        "fit homes.csv price --auto -o model.zarr",
        "fit X.zarr y.zarr -o model.zarr --n-components 2048 --checkpoint work",
        "fit homes.csv price --drop id --encode -o model.zarr",
        "fit adult.parquet income --encode --loss log -o model.zarr",
        "fit table.parquet price --drop id -o model.zarr --standardize --search",
        "fit cells.zarr/X cells.zarr/obs/disease -o model.zarr --model diffusion",
        "fit slide.h5ad --obsm spatial -o model.zarr --model kernel-nmf --loss poisson",
        "fit pooled.zarr -o model.zarr --model nmf --rank 3",
    ],
    "update": ["update model.zip new.csv price -o newer.zip"],
    "gram": [
        "gram monday/X.zarr monday/y.zarr -o monday.zarr",
        "gram tuesday/X.zarr tuesday/y.zarr -o tuesday.zarr --map-from monday.zarr",
    ],
    "merge": ["merge monday.zarr tuesday.zarr -o pooled.zarr"],
    "predict": [
        "predict model.zarr X.zarr -o shares.zarr --write predict_proba",
        "predict model.zarr new.csv -o prices.parquet --keep id,city",
        "predict model.zarr new.csv -o bounds.csv --write interval --coverage 0.8",
        "predict model.zarr table.parquet -o prices.zarr --dropna --ids id ids.zarr",
    ],
    "transform": [
        "transform model.zarr X.zarr -o B.zarr",
        "transform model.zarr cells.h5ad -o shares.csv --write memberships --keep obs_names",
    ],
    "importance": ["importance model.zarr table.parquet"],
    "errors": ["errors model.zarr table.parquet oak,ash,elm"],
    "info": ["info model.zarr", "info X.zarr y.zarr --n-components 8192"],
}
# A flag that was not given is None, whatever its kind.
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_STORE = "the Zarr store to write, or one file if it ends in .zip"
_RESULTS = "a .parquet, .csv or .tsv file to write, or else a Zarr array"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dask-rff: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    first = [lines[0] for lines in _EXAMPLES.values()]
    parser = _Parser(prog="dask-rff", **_layout("Kernel learning on arrays and tables.", first))
    parser.add_argument("--version", action="version", version=version("dask-rff"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, writes: str | None = _STORE) -> argparse.ArgumentParser:
        # argparse formats a help text with %, and a description only if it holds %(prog).
        summary = run.__doc__.replace("%", "%%")
        sub = subparsers.add_parser(name, help=summary, **_layout(run.__doc__, _EXAMPLES[name]))
        sub.set_defaults(run=run)
        if writes:
            sub.add_argument("-o", "--output", required=True, help=writes)
            sub.add_argument("--overwrite", action="store_true", help="replace an earlier output")
        _add_common(sub)
        return sub

    fit, gram = command("fit", commands.fit), command("gram", commands.gram)
    command("merge", commands.merge).add_argument("summaries", nargs="+", metavar="SUMMARY")
    predict, transform = (
        command("predict", commands.predict, _RESULTS),
        command("transform", commands.transform, _RESULTS),
    )
    importance = command("importance", commands.importance, None)
    _add_importance(importance)
    errors, update = command("errors", commands.errors, None), command("update", commands.update)
    for sub in (errors, update):
        sub.add_argument("model", metavar="MODEL", help="what fit or save() wrote")
        sub.add_argument("--weights", help="the column or array of weights")
    info = command("info", commands.info, None)
    _add_results(predict, list(results.PREDICTIONS))
    about = "the share of new values inside --write interval (0.9)"
    predict.add_argument("--coverage", type=float, metavar="P", help=about)
    predict.add_argument("--quantiles", type=_alphas, metavar="Q,Q", help="default: 0.05,0.5,0.95")
    _add_results(transform, list(results.TRANSFORMS))
    for sub in (fit, gram, predict, transform, importance, errors, update, info):
        _add_input(sub)
        about = "for .h5ad: take this key of obsm as X, and the file's matrix as y"
        sub.add_argument("--obsm", metavar="KEY", help=about)
        sub.add_argument("--device", help="cpu (default), cuda or cuda:<number>")
    for sub in (errors, update):
        sub.add_argument("y", nargs="?", help="as for fit")
    for sub in (fit, gram, info):
        _add_pass(sub, y_required=sub is gram)
    for sub in (fit, gram):
        sub.add_argument("--checkpoint", help="a folder from which the same command resumes")
    _add_model(fit)
    return parser


def _layout(description: str, examples: list[str]) -> dict[str, Any]:
    return {
        "description": description,
        "epilog": "\n  dask-rff ".join(["examples:", *examples]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--scheduler", default="threads", help="threads (default), processes, or an address")
    add("--storage-options", type=json.loads, metavar="JSON", help="fsspec options for URLs")
    add("--json", action="store_true", help="print the result as JSON")
    add("--traceback", action="store_true", help="show where an error came from")


def _add_results(parser: argparse.ArgumentParser, choices: list[str]) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="what fit or save() wrote")
    add("--write", choices=choices, default=choices[0], help=f"default: {choices[0]}")
    add("--keep", type=_names, metavar="A,B", help="columns of X to copy into the output table")
    about = "also write this column as a Zarr array, in the order of the results"
    add("--ids", nargs=2, metavar=("COLUMN", "ARRAY"), help=about)


def _add_importance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="what fit or save() wrote")
    parser.add_argument("--seed", type=int, default=0)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--max-rows", type=int, default=2000, metavar="N", help="the size of the sample (2000)")
    add("--all-rows", **_SWITCH, help="average over every row")


def _add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("X", help="a Zarr array, a table such as Parquet or CSV, or .h5ad")
    add = parser.add_argument_group("input").add_argument
    add("--samples-in-columns", **_SWITCH, help="Zarr, CSV or TSV has a column for each sample")
    add("--columns", type=_names, metavar="A,B", help="the columns of a table to use")
    add("--drop", type=_names, metavar="A,B", help="columns of a table to leave out")
    add("--dropna", **_SWITCH, help="leave out rows of a table that lack a value in use")
    add("--text", type=_names, metavar="A,B", help="columns to read as text, exactly as written")
    add = parser.add_argument_group(
        "CSV, TSV and workbooks, for what a file and a model leave open"
    ).add_argument
    add("--separator", type=_character, metavar="C", help="between fields; found if not given")
    add("--decimal", metavar="C", help="the decimal mark")
    add("--thousands", metavar="C", help="the mark between groups of digits")
    add("--missing", action="append", metavar="MARK", help="another mark for a missing value")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, where the order is open")
    add("--skip-rows", type=int, metavar="N", help="lines to pass over above the header")
    add("--skip-footer", type=int, metavar="N", help="lines to pass over at the end")
    add("--header", action=argparse.BooleanOptionalAction, help="whether line 1 names the columns")
    add("--quoted", action=argparse.BooleanOptionalAction, help="whether quotes enclose values")
    add("--sheet", metavar="NAME", help="the sheet of a workbook that has several")
    add("--encoding", help="such as cp1252; UTF-8 and marked UTF-16 need none")


def _add_pass(parser: argparse.ArgumentParser, y_required: bool) -> None:
    about = "a Zarr array, or the columns to predict, with commas between"
    parser.add_argument("y", nargs=None if y_required else "?", help=about)
    add = parser.add_argument_group("summary").add_argument
    add("--labels", **_SWITCH, help="y holds classes; text and booleans always do")
    add("--weights", help="a Zarr array or a column")
    add("--dropna-y", **_SWITCH, help="leave out only the rows that lack y or a weight")
    add("--features", choices=("fourier", "nystrom", "identity"), help="default: fourier")
    add("--map-from", metavar="SAVED", help="use the map of this summary or model")
    add("--n-components", type=int, metavar="D", help="features (1024), or diffusion modes (10)")
    add("--gamma", type=_gammas, metavar="G[,G]", help=f"a number, or auto, {', '.join(RULES)}")
    add("--kernel", choices=KERNELS, help="default: rbf")
    add("--nu", type=float, help="the smoothness of --kernel matern (1.5)")
    add("--no-whiten", **_SWITCH, help="non-negative nystrom features, as kernel-nmf needs")
    add("--standardize", **_SWITCH, help="scale the columns; for mixed units")
    add("--seed", type=int)
    add("--precision", choices=PRECISIONS, help="of the products; int8 is an approximation")
    add("--method", choices=METHODS, help="nufft serves Fourier features of 1 to 3 columns")
    add = parser.add_argument_group("encoding").add_argument
    add("--encode", **_SWITCH, help="make numbers of text, dates and gaps, and scale them")
    add("--categorical", type=_names, metavar="A,B", help="columns whose numbers are levels")
    add("--max-categories", type=int, metavar="K", help="the most 0/1 columns for one input (30)")
    add("--target-means", **_SWITCH, help="add the mean of y for each level")


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--auto", **_SWITCH, help="encode, tune and fit with no settings")
    add("--groups", metavar="COLUMN", help="for --auto: choose by holding out whole groups")
    add("--time", metavar="COLUMN", help="for --auto: choose by holding out the latest rows")
    add("--time-limit", type=float, metavar="S", help="for --auto: end within about S seconds")
    add("--model", choices=models.KINDS, default="ridge", help="default: ridge")
    add("--alpha", type=_alphas, metavar="A[,A]", help="the penalty (auto; nmf 0.1; kernel-nmf 0)")
    add("--search", **_SWITCH, help="cross-validate --gamma and --alpha, or a broad grid")
    add("--cv", type=int, metavar="K", help="folds for --search (5)")
    add("--tol", type=float, help="when to stop iterating, for --loss and the NMFs")
    add("--max-iter", type=int, metavar="N", help="the most iterations of those")
    add = parser.add_argument_group("other losses, fitted in several passes").add_argument
    add(
        "--loss",
        choices=("log", "poisson", "huber", "tweedie"),
        help="for classes, counts, outliers or costs",
    )
    add("--power", type=float, help="of the tweedie loss, above 1 and at most 2 (1.5)")
    add("--delta", type=float, help="the residual at which the huber loss turns linear (auto)")
    add("--class-weight", choices=("balanced",), help="for the log loss")
    add = parser.add_argument_group("nmf and kernel-nmf").add_argument
    add(
        "--rank",
        type=_rank,
        metavar="Q",
        help="a number or auto; by default that of up to 50 outputs",
    )
    add("--n-init", type=int, metavar="K", help="starts to try, which shows how stable parts are")
    add("--l1", type=float, help="a penalty that makes the coefficients sparse (0)")
    add("--probability", choices=("clip", "simplex"), help="how scores become shares (clip)")
    add = parser.add_argument_group("diffusion").add_argument
    add("--n-landmarks", type=int, metavar="M", help="default: 200")
    add("--head", choices=HEADS, help="default: auto")
    add("--positive-class", metavar="LABEL", help="which of two classes is the case")
    add("--no-rclr", **_SWITCH, help="for data that is not abundances")


def _names(text: str) -> list[str]:
    """A name that holds a comma goes in double quotes, as in a CSV file."""
    return next(csv.reader([text]))


def _character(text: str) -> str:
    return "\t" if text in ("tab", "\\t") else text


def _rank(text: str) -> int | str:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor auto") from None


def _alphas(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number, or numbers with commas"
        ) from None


def _gammas(text: str) -> list[float | str]:
    return [part if part in ("auto", *RULES) else _alphas(part)[0] for part in text.split(",")]
