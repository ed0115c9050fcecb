"""The subcommands of `dask-rff`: the summary, examples and arguments of each.

`options.py` has the groups of flags that they are built from, and `commands.py` what they do.
"""

import argparse
from argparse import ArgumentParser
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from dask_rff import __version__
from dask_rff.cli import options

# The exit status for bad usage. This is argparse's own.
_EXIT_BAD_USAGE = 2
# The help of --output for a command that saves a model or a summary.
_SAVES_OBJECT = "the Zarr store to write, or one file if it ends in .zip"
# The help of --output for a command that writes a result for each row.
_WRITES_ROWS = "a .parquet, .csv or .tsv file to write, or else a Zarr array"


class _Command(NamedTuple):
    """One subcommand. Its texts are plain ASCII, so that any console can print them."""

    # This is also the name of the function in `commands.py` that runs it.
    name: str
    summary: str
    # The help of --output, or None for a command that only prints.
    output_help: str | None
    # Adds the arguments that are not common to all commands.
    add_arguments: Callable[[ArgumentParser], None]
    # Command lines without the leading "dask-rff". The first also appears in the top-level help.
    examples: list[str]


class _OneLineErrorParser(ArgumentParser):
    """A parser that reports bad usage in one line, without repeating the long usage message."""

    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_BAD_USAGE, f"dask-rff: error: {message} (see {self.prog} --help)\n")


def build_parser() -> ArgumentParser:
    """Return the parser. The `Namespace` that it gives has the command's name as `command`."""
    parser = _OneLineErrorParser(
        prog="dask-rff",
        description="Kernel learning on arrays and tables.",
        epilog=_format_examples([command.examples[0] for command in _COMMANDS]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    for command in _COMMANDS:
        subparser = subparsers.add_parser(
            command.name,
            # argparse always formats a help text with %, but a description only if it has %(prog).
            help=command.summary.replace("%", "%%"),
            description=command.summary,
            epilog=_format_examples(command.examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if command.output_help:
            options.add_output(subparser, command.output_help)
        options.add_common(subparser)
        command.add_arguments(subparser)
    return parser


def _format_examples(examples: list[str]) -> str:
    lines = [f"  dask-rff {example}" for example in examples]
    return "\n".join(["examples:", *lines])


def _add_fit_arguments(parser: ArgumentParser) -> None:
    options.add_input(parser)
    options.add_targets_and_map(parser, y_required=False)
    options.add_checkpoint(parser)
    options.add_model_settings(parser)


def _add_gram_arguments(parser: ArgumentParser) -> None:
    options.add_input(parser)
    options.add_targets_and_map(parser, y_required=True)
    options.add_checkpoint(parser)


def _add_merge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("summaries", nargs="+", metavar="SUMMARY")


def _add_predict_arguments(parser: ArgumentParser) -> None:
    options.add_saved_model(parser)
    options.add_result_choice(parser, options.PREDICTION_NAMES)
    options.add_uncertainty(parser)
    options.add_input(parser)


def _add_transform_arguments(parser: ArgumentParser) -> None:
    options.add_saved_model(parser)
    options.add_result_choice(parser, options.TRANSFORM_NAMES)
    options.add_input(parser)


def _add_importance_arguments(parser: ArgumentParser) -> None:
    options.add_saved_model(parser)
    options.add_importance_sample(parser)
    options.add_input(parser)


def _add_model_and_training_rows(parser: ArgumentParser) -> None:
    """Add the arguments of `errors` and `update`, which take a saved model with X and y."""
    options.add_saved_model(parser)
    parser.add_argument("--weights", help="the column or array of weights")
    options.add_dropna_y(parser)
    options.add_input(parser)
    parser.add_argument("y", nargs="?", help="as for fit")


def _add_score_arguments(parser: ArgumentParser) -> None:
    _add_model_and_training_rows(parser)
    parser.add_argument("--coverage", type=float, metavar="P", help="that of any intervals (0.9)")


def _add_info_arguments(parser: ArgumentParser) -> None:
    options.add_input(parser)
    options.add_targets_and_map(parser, y_required=False)


# In the order in which the help lists them.
_COMMANDS = (
    _Command(
        "fit",
        summary="Fit a model on rows, or on a saved summary given in place of X.",
        output_help=_SAVES_OBJECT,
        add_arguments=_add_fit_arguments,
        examples=[
            "fit homes.csv price --auto -o model.zarr",
            "fit X.zarr y.zarr -o model.zarr --n-components 2048 --checkpoint work",
            "fit homes.csv price --drop id --encode -o model.zarr",
            "fit adult.parquet income --encode --loss log -o model.zarr",
            "fit table.parquet price --drop id -o model.zarr --standardize --search",
            "fit cells.zarr/X cells.zarr/obs/disease -o model.zarr --model diffusion",
            "fit slide.h5ad --obsm spatial -o model.zarr --model kernel-nmf --loss poisson",
            "fit pooled.zarr -o model.zarr --model nmf --rank 3",
        ],
    ),
    _Command(
        "gram",
        summary="Summarise rows as a Gram matrix, to merge or to fit later.",
        output_help=_SAVES_OBJECT,
        add_arguments=_add_gram_arguments,
        examples=[
            "gram monday/X.zarr monday/y.zarr -o monday.zarr",
            "gram tuesday/X.zarr tuesday/y.zarr -o tuesday.zarr --map-from monday.zarr",
        ],
    ),
    _Command(
        "merge",
        summary="Pool summaries that share a feature map (see gram --map-from).",
        output_help=_SAVES_OBJECT,
        add_arguments=_add_merge_arguments,
        examples=["merge monday.zarr tuesday.zarr -o pooled.zarr"],
    ),
    _Command(
        "predict",
        summary="Write a model's predictions for every row.",
        output_help=_WRITES_ROWS,
        add_arguments=_add_predict_arguments,
        examples=[
            "predict model.zarr X.zarr -o probabilities.zarr --write predict_proba",
            "predict model.zarr new.csv -o prices.parquet --keep id,city",
            "predict model.zarr new.csv -o bounds.csv --write interval --coverage 0.8",
            "predict model.zarr table.parquet -o prices.zarr --dropna --ids id ids.zarr",
        ],
    ),
    _Command(
        "transform",
        summary="Write an NMF's components, diffusion coordinates, or a feature map's features.",
        output_help=_WRITES_ROWS,
        add_arguments=_add_transform_arguments,
        examples=[
            "transform model.zarr X.zarr -o B.zarr",
            "transform model.zarr cells.h5ad -o parts.csv --write memberships --keep obs_names",
        ],
    ),
    _Command(
        "score",
        summary="Print the metrics that suit a model on rows with known y, beside a constant's.",
        output_help=None,
        add_arguments=_add_score_arguments,
        examples=["score model.zip test.csv price"],
    ),
    _Command(
        "importance",
        summary="Print the permutation importance of each column, the most important first.",
        output_help=None,
        add_arguments=_add_importance_arguments,
        examples=["importance model.zarr table.parquet"],
    ),
    _Command(
        "errors",
        summary="Print an NMF's coefficients, with their standard errors and 95% intervals.",
        output_help=None,
        add_arguments=_add_model_and_training_rows,
        examples=["errors model.zarr table.parquet oak,ash,elm"],
    ),
    _Command(
        "update",
        summary="Add rows to a self-tuned, ridge or NMF model, which keeps its settings.",
        output_help=_SAVES_OBJECT,
        add_arguments=_add_model_and_training_rows,
        examples=["update model.zip new.csv price -o newer.zip"],
    ),
    _Command(
        "info",
        summary="Describe an array or a saved object; with y, plan the job without reading rows.",
        output_help=None,
        add_arguments=_add_info_arguments,
        examples=["info model.zarr", "info X.zarr y.zarr --n-components 8192"],
    ),
)
