"""The groups of arguments from which `parser.py` builds each subcommand, with their help.

Most flags are None unless they are given, even those that take no value. The library's default then
applies, which the help shows in parentheses, and a flag that would have no effect can be rejected.
"""

import csv
import json
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from typing import Any

from dask_rff.utils.choices import BANDWIDTH_RULES, HEADS, KERNELS, METHODS, PRECISIONS

# The choices of --model, and of --write for `predict` and for `transform`. The first is the
# default. They are the keys of tables in `models.py` and `results.py`, which are slow to import.
MODEL_NAMES = ("ridge", "nmf", "kernel-nmf", "plain-nmf", "diffusion")
PREDICTION_NAMES = (
    "predict",
    "predict_proba",
    "decision_function",
    "std",
    "interval",
    "quantiles",
    "contributions",
)
TRANSFORM_NAMES = ("transform", "memberships", "clusters")

# The settings of a flag that takes no value, and is True if it is given and otherwise None.
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
# The default of --max-rows, which is also that of the library's `importance`.
_DEFAULT_IMPORTANCE_ROWS = 2000


def add_output(parser: ArgumentParser, output_help: str) -> None:
    """Add the flags of a command that writes something."""
    parser.add_argument("-o", "--output", required=True, help=output_help)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier output")


def add_common(parser: ArgumentParser) -> None:
    """Add the flags that every command has."""
    add = parser.add_argument
    add("--scheduler", default="threads", help="threads (default), processes, or an address")
    add("--storage-options", type=json.loads, metavar="JSON", help="fsspec options for URLs")
    add("--json", action="store_true", help="print the result as JSON")
    add("--traceback", action="store_true", help="show where an error came from")


def add_checkpoint(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", help="a folder from which the same command resumes")


def add_dropna_y(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dropna-y", **_SWITCH, help="drop only the rows with a missing y or weight"
    )


def add_saved_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="what fit or save() wrote")


def add_result_choice(parser: ArgumentParser, choices: tuple[str, ...]) -> None:
    """Add the flags that say what to write for each row. The first of `choices` is the default."""
    add = parser.add_argument
    add("--write", choices=choices, default=choices[0], help=f"default: {choices[0]}")
    add("--keep", type=_name_list, metavar="A,B", help="columns of X to copy into the output table")
    add(
        "--ids",
        nargs=2,
        metavar=("COLUMN", "ARRAY"),
        help="also write this column as a Zarr array, in the order of the results",
    )


def add_uncertainty(parser: ArgumentParser) -> None:
    """Add the settings of --write interval and --write quantiles."""
    add = parser.add_argument
    add("--coverage", type=float, metavar="P", help="the coverage of --write interval (0.9)")
    add("--quantiles", type=_number_list, metavar="Q,Q", help="default: 0.05,0.5,0.95")


def add_importance_sample(parser: ArgumentParser) -> None:
    """Add the flags that choose the rows on which importance is measured."""
    parser.add_argument("--seed", type=int, default=0)
    sample_size = parser.add_mutually_exclusive_group()
    sample_size.add_argument(
        "--max-rows",
        type=int,
        default=_DEFAULT_IMPORTANCE_ROWS,
        metavar="N",
        help="the size of the sample (%(default)s)",
    )
    sample_size.add_argument("--all-rows", **_SWITCH, help="average over every row")


def add_input(parser: ArgumentParser) -> None:
    """Add X, the flags that say how to read it, and the device on which to process it."""
    parser.add_argument("X", help="a Zarr array, a table such as Parquet or CSV, or .h5ad")
    _add_column_selection(parser)
    _add_text_format(parser)
    parser.add_argument(
        "--obsm",
        metavar="KEY",
        help="for .h5ad: take this key of obsm as X, and the file's matrix as y",
    )
    parser.add_argument("--layer", help="for .h5ad: take this layer, or raw, as the file's matrix")
    parser.add_argument(
        "--batch", help="for an NMF of counts: the column or Zarr array that labels the batches"
    )
    parser.add_argument("--device", help="cpu (default), cuda or cuda:<number>")


def _add_column_selection(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("--samples-in-columns", **_SWITCH, help="Zarr, CSV or TSV has a column for each sample")
    add("--columns", type=_name_list, metavar="A,B", help="the columns of a table to use")
    add("--drop", type=_name_list, metavar="A,B", help="columns of a table to leave out")
    add("--dropna", **_SWITCH, help="drop rows of a table with a missing value in a used column")
    add("--text", type=_name_list, metavar="A,B", help="columns to read as text, as written")


def _add_text_format(parser: ArgumentParser) -> None:
    title = "CSV, TSV and workbooks, where neither the file nor the model decides"
    add = parser.add_argument_group(title).add_argument
    add("--separator", type=_separator, metavar="C", help="between fields; detected if not given")
    add("--decimal", metavar="C", help="the decimal mark")
    add("--thousands", metavar="C", help="the thousands separator")
    add("--missing", action="append", metavar="MARK", help="another marker of a missing value")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, for ambiguous dates")
    add("--skip-rows", type=int, metavar="N", help="lines to skip above the header")
    add("--skip-footer", type=int, metavar="N", help="lines to skip at the end")
    add("--header", action=BooleanOptionalAction, help="whether line 1 names the columns")
    add("--quoted", action=BooleanOptionalAction, help="whether quotes enclose values")
    add("--sheet", metavar="NAME", help="the sheet of a workbook that has several")
    add("--encoding", help="such as cp1252; not needed for UTF-8, or UTF-16 with a byte-order mark")


def add_targets_and_map(parser: ArgumentParser, y_required: bool) -> None:
    """Add y, and the flags that describe the feature map and how its features are summed."""
    parser.add_argument(
        "y",
        nargs=None if y_required else "?",
        help="a Zarr array, or the columns to predict, separated by commas",
    )
    add = parser.add_argument_group("targets and feature map").add_argument
    add("--labels", **_SWITCH, help="y holds classes; text and booleans always do")
    add("--weights", help="sample weights: a Zarr array or a column")
    add_dropna_y(parser)
    add("--features", choices=("fourier", "nystrom", "identity"), help="default: fourier")
    add("--map-from", metavar="SAVED", help="use the feature map of this summary or model")
    add("--n-components", type=int, metavar="D", help="features (1024), or diffusion modes (10)")
    rules = ", ".join(BANDWIDTH_RULES)
    add("--gamma", type=_gamma_list, metavar="G[,G]", help=f"a number, or auto, {rules}")
    add("--kernel", choices=KERNELS, help="default: rbf")
    add("--nu", type=float, help="the smoothness of --kernel matern (1.5)")
    add("--no-whiten", **_SWITCH, help="non-negative nystrom features, as kernel-nmf needs")
    add("--standardize", **_SWITCH, help="scale the columns; for mixed units")
    add("--seed", type=int)
    add("--precision", choices=PRECISIONS, help="of the products; int8 is an approximation")
    add("--method", choices=METHODS, help="nufft is for Fourier features of 1 to 3 columns")
    _add_encoder_settings(parser)


def _add_encoder_settings(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("encoding").add_argument
    add("--encode", **_SWITCH, help="encode text, dates and missing values, and scale the columns")
    add("--categorical", type=_name_list, metavar="A,B", help="numeric columns that are categories")
    add("--max-categories", type=int, metavar="K", help="most one-hot columns for one input (30)")
    add("--target-means", **_SWITCH, help="add the mean of y for each category (target encoding)")


def add_model_settings(parser: ArgumentParser) -> None:
    """Add the flags of `fit` that choose the model and its hyperparameters."""
    add = parser.add_argument_group("model").add_argument
    add("--auto", **_SWITCH, help="encode, tune and fit with no settings")
    add(
        "--groups",
        metavar="COLUMN",
        help="for --auto: hold out whole groups; with --time, the series",
    )
    add(
        "--time",
        metavar="COLUMN",
        help="for --auto: forecast by it, and backtest on the latest rows",
    )
    add("--time-limit", type=float, metavar="S", help="for --auto: end within about S seconds")
    add("--model", choices=MODEL_NAMES, default="ridge", help="default: ridge")
    add(
        "--alpha",
        type=_number_list,
        metavar="A[,A]",
        help="the penalty (auto; nmf 0.1; kernel-nmf 0)",
    )
    add("--search", **_SWITCH, help="cross-validate --gamma and --alpha, or a broad grid")
    add("--cv", type=int, metavar="K", help="folds for --search (5)")
    add("--tol", type=float, help="the convergence tolerance, for --loss and the NMFs")
    add("--max-iter", type=int, metavar="N", help="the iteration limit, for --loss and the NMFs")
    _add_loss_settings(parser)
    _add_nmf_settings(parser)
    _add_diffusion_settings(parser)


def _add_loss_settings(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("other losses, fitted in several passes").add_argument
    add(
        "--loss",
        choices=("log", "poisson", "huber", "tweedie"),
        help="for classes, counts, outliers or costs",
    )
    add("--power", type=float, help="of the tweedie loss, above 1 and at most 2 (1.5)")
    add("--delta", type=float, help="the residual at which the huber loss turns linear (auto)")
    add("--class-weight", choices=("balanced",), help="for the log loss")


def _add_nmf_settings(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("nmf and kernel-nmf").add_argument
    add(
        "--rank",
        type=_integer_or_auto,
        metavar="Q",
        help="a number or auto; by default the number of outputs, if at most 50",
    )
    add("--no-dispersion", **_SWITCH, help="fit counts by the plain Poisson loss, with no weights")
    add("--n-init", type=int, metavar="K", help="starts to try, which shows how stable parts are")
    add("--l1", type=float, help="an L1 penalty, which makes the coefficients sparse (0)")
    add("--probability", choices=("clip", "simplex"), help="how scores become probabilities (clip)")


def _add_diffusion_settings(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("diffusion").add_argument
    add("--n-landmarks", type=int, metavar="M", help="default: 200")
    add("--head", choices=HEADS, help="the classifier on the coordinates (auto)")
    add("--positive-class", metavar="LABEL", help="which of two classes is the case")
    add("--no-rclr", **_SWITCH, help="skip the robust centred log-ratio, if X is not abundances")


def _name_list(text: str) -> list[str]:
    """Parse comma-separated names. A name with a comma goes in double quotes, as in a CSV file."""
    return next(csv.reader([text]))


def _separator(text: str) -> str:
    """Parse a field separator. A tab is hard to type, so it may be given as `tab` or escaped."""
    return "\t" if text in ("tab", "\\t") else text


def _integer_or_auto(text: str) -> int | str:
    """Parse a whole number, or the word "auto"."""
    if text == "auto":
        return text
    try:
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a whole number nor auto") from None


def _number_list(text: str) -> list[float]:
    """Parse comma-separated numbers."""
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number, or numbers with commas") from None


def _gamma_list(text: str) -> list[float | str]:
    """Parse comma-separated values of gamma. Each is a number, "auto", or a bandwidth rule."""
    values: list[float | str] = []
    for item in text.split(","):
        if item in ("auto", *BANDWIDTH_RULES):
            values.append(item)
        else:
            values.extend(_number_list(item))
    return values
