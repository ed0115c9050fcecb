"""Rules of thumb for a kernel's bandwidth gamma, and the scaling of the columns that precedes it.

`bandwidth` is the public function. `KernelSettings` does the same work for the Fourier and Nyström
transformers: it checks the arguments that they share, says which rows must be sampled, and
estimates gamma and the column scales from those rows.

The rules themselves are in `distances.py`. gamma="auto" also looks at the targets, and is replaced
by a number beforehand, in `bandwidth_selection.py`.

N is the number of rows.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, draw_sample
from dask_rff.features.bandwidth_selection import MAX_TRIAL_ROWS
from dask_rff.features.distances import column_scales, inverse_gammas_by_rule, scale_ratio
from dask_rff.inputs.columns import split_table
from dask_rff.inputs.opening import open_input
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix
from dask_rff.utils.choices import BANDWIDTH_RULES, KERNELS
from dask_rff.utils.warning import warn

# The rows from which a rule's gamma and the column scales are estimated. A heuristic.
DEFAULT_SAMPLE_SIZE = 2000
# All pairs of a sample are compared, which at this size takes 1.2 to 2 GB, by the rule.
_MAX_SAMPLE_SIZE = 10_000
# A column with this many times the median standard deviation adds 10,000 times as much to a squared
# distance as the median column does. Beyond that, users are warned.
_MAX_SCALE_RATIO = 100
# `Bandwidth.candidates` has this many values, evenly spaced on a log scale...
_N_CANDIDATES = 7
# ...up to this many decades on each side of the rule's gamma.
_CANDIDATE_DECADES = 2


class FittedScaling(NamedTuple):
    """A kernel's bandwidth, which applies to the rows (x - mean) / scale."""

    gamma: float
    # An entry for each column, or None if the columns are not centred.
    mean: Array | None
    # An entry for each column, or None if the columns are not scaled.
    scale: Array | None


@dataclass(frozen=True)
class KernelSettings:
    """The validated arguments of a kernel map that say how it measures distances between rows."""

    # A positive number, "auto", or one of BANDWIDTH_RULES.
    gamma: float | str
    standardize: bool
    # One of KERNELS.
    kernel: str
    # A positive divisor for each column, which is applied after any standardisation.
    length_scales: Array | None = None

    @classmethod
    def checked(cls, gamma: object, standardize: object, kernel: object = "rbf") -> Self:
        """Validate a user's arguments. Raise ValueError or TypeError for the first bad one."""
        valid_gamma: float | str
        if isinstance(gamma, str):
            valid_gamma = arguments.choice(
                "gamma, unless a number,", gamma, ("auto", *BANDWIDTH_RULES)
            )
        else:
            valid_gamma = arguments.number("gamma", gamma, positive=True)
        valid_kernel = arguments.choice("kernel", kernel, KERNELS)
        return cls(valid_gamma, arguments.flag("standardize", standardize), valid_kernel)

    def with_length_scales(self, length_scales: object, n_inputs: int) -> Self:
        """Validate a user's `length_scales`, which may be None, and add them to the settings."""
        if length_scales is None:
            return self
        name = "length_scales (one for each column, after any encoding)"
        lengths = arguments.finite_array(name, length_scales, (n_inputs,))
        if (lengths <= 0).any():
            raise ValueError(
                f"length_scales must be above 0, got {lengths.min()} for column {lengths.argmin()}."
            )
        return replace(self, length_scales=lengths)

    @property
    def needs_sample(self) -> bool:
        """Whether gamma or the column scales have to be estimated from rows."""
        return self.standardize or isinstance(self.gamma, str)

    def row_draw(self, seed: int, min_rows: int = 0) -> RowDraw | None:
        """Return the request for the rows that the map must sample, or None if it needs none.

        `min_rows` is the number that the map needs for other purposes, such as its landmarks.
        """
        if self.gamma == "auto":
            # The trial fits of gamma="auto" need the targets and the weights as well as X.
            return RowDraw(max(min_rows, MAX_TRIAL_ROWS), seed, EVERY_INPUT)
        n_rows = max(min_rows, DEFAULT_SAMPLE_SIZE) if self.needs_sample else min_rows
        return RowDraw(n_rows, seed) if n_rows else None

    def estimate(self, sample: Matrix) -> FittedScaling:
        """Return gamma and the column scales. `sample` holds the rows of `row_draw`, or is None."""
        if self.needs_sample:
            sample = sample[:DEFAULT_SAMPLE_SIZE]
        mean = scale = None
        if self.standardize:
            mean, scale = column_scales(sample)
        if self.length_scales is not None:
            scale = self.length_scales if scale is None else scale * self.length_scales
        gamma = self.gamma
        if isinstance(gamma, str):
            gamma = _gamma_by_rule(sample, gamma, self.kernel, scale)
        return FittedScaling(gamma, mean, scale)


@dataclass(frozen=True, eq=False)
class Bandwidth:
    """A rule's `gamma`, and seven `candidates` around it, from 100 times it down to a hundredth."""

    gamma: float
    candidates: Array


def bandwidth(
    X: Data,
    rule: str = "median",
    *,
    kernel: str = "rbf",
    standardize: bool = False,
    sample_size: int = DEFAULT_SAMPLE_SIZE,
    random_state: Any = 0,
    sample_weight: Data = None,
) -> Bandwidth:
    """Choose a kernel's gamma by a rule of thumb, from one random sample of the rows of X (N×p).

    The result has `gamma`, and `candidates` for a search: seven values, from 100 times it (a narrow
    kernel) down to a hundredth (a broad one).

    Parameters
    ----------
    X : table, path or array of N×p
    rule : "median", "narrow", "nearest" or "scale"
        "median" is the median heuristic, 1 / (2 · median squared distance between rows), and
        "narrow" is ten times that. "nearest" is 1 / (2 d²), with d the median distance to the
        nearest other row. "scale" is 1 / (p · variance of all entries). Where duplicate rows are
        common, their zero distances are left out.
    kernel : "rbf", "laplacian" or "matern"
        For "laplacian", "median" and "nearest" are 1 over the median L1 distance, and
        "narrow" is √10 times "median".
    standardize : bool
        Measure distances between standardised columns, as a map with `standardize=True` does.
    sample_size : int
        Rows to draw, at most 10,000. Time and memory grow with its square.
    random_state : int
        The same seed draws the same rows for any chunking.
    sample_weight : N, or the name of a column of X, optional
        Rows of weight zero are left out. All others count equally.

    Returns
    -------
    Bandwidth
        With the attributes `gamma` and `candidates`.

    Examples
    --------
    >>> from dask_rff import bandwidth
    >>> bandwidth([[0.0], [1.0], [3.0]]).gamma
    0.125
    """
    settings = KernelSettings.checked(
        arguments.choice("rule", rule, BANDWIDTH_RULES), standardize, kernel
    )
    sample_size = arguments.integer("sample_size", sample_size, 2)
    seed = arguments.seed(random_state)

    X, _, sample_weight = split_table(X, None, sample_weight)
    dataset = Dataset.of(open_input(X), sample_weight)
    n_sampled = min(sample_size, dataset.n_rows or sample_size)
    if n_sampled > _MAX_SAMPLE_SIZE:
        raise ValueError(f"sample_size must be at most {_MAX_SAMPLE_SIZE:,}, got {sample_size:,}.")
    draw = RowDraw(sample_size, seed)
    sample = draw_sample(dataset, [draw], Runner()).rows(draw).X

    scale = column_scales(sample)[1] if settings.standardize else None
    gamma = _gamma_by_rule(sample, rule, kernel, scale)
    exponents = -_CANDIDATE_DECADES * np.linspace(-1, 1, _N_CANDIDATES)
    return Bandwidth(gamma, candidates=gamma * 10**exponents)


def _gamma_by_rule(sample: Matrix, rule: str, kernel: str, scale: Array | None) -> float:
    """Return a rule's gamma for the columns divided by `scale`. Raise if no two rows differ."""
    if scale is None:
        _warn_if_one_column_dominates(sample)
    [inverse_gamma] = inverse_gammas_by_rule(sample, [rule], kernel, scale)
    if not 0 < inverse_gamma < np.inf:
        raise ValueError(
            f"gamma={rule!r} needs rows that differ by a finite distance, and a sample of "
            f"n_samples={sample.shape[0]} has none. Pass gamma as a number."
        )
    return float(1 / inverse_gamma)


def _warn_if_one_column_dominates(sample: Matrix) -> None:
    """Warn if unscaled columns are so unequal that distances depend on little but the widest."""
    ratio = scale_ratio(sample)
    if ratio > _MAX_SCALE_RATIO:
        warn(
            f"One column of X varies {ratio:,.0f} times as much as half of them, so the kernel "
            "will all but ignore those. If their units differ, pass gamma='auto' or "
            "standardize=True to the feature map; if this is meant, pass gamma as a number."
        )
