"""A kernel's bandwidth and column scales, from a sample of rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, draw_sample
from dask_rff.features.bandwidth_selection import TRIAL_ROWS
from dask_rff.features.distances import column_scales, rule_lengths, scale_ratio
from dask_rff.features.spectra import KERNELS
from dask_rff.inputs.columns import split_table
from dask_rff.inputs.opening import open_input
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix
from dask_rff.utils.warning import warn

SAMPLE_SIZE = 2000
# All pairs of a sample are compared, which at this size takes 1.2 GB.
_LARGEST_SAMPLE = 10_000
# A column this many times wider than most leaves them a ten-thousandth of its share of a distance.
_WIDEST_COLUMN = 100


RULES = ("median", "narrow", "nearest", "scale")


@dataclass(frozen=True)
class Scaling:
    """The checked `gamma`, `standardize`, `kernel` and `length_scales` of a map."""

    gamma: float | str
    standardize: bool
    kernel: str
    lengths: Array | None = None

    @classmethod
    def checked(cls, gamma: Any, standardize: Any, kernel: Any = "rbf") -> Self:
        if isinstance(gamma, str):
            arguments.choice("gamma, unless a number,", gamma, ("auto", *RULES))
        else:
            gamma = arguments.number("gamma", gamma, positive=True)
        kernel = arguments.choice("kernel", kernel, KERNELS)
        return cls(gamma, arguments.flag("standardize", standardize), kernel)

    def with_lengths(self, length_scales: Any, n_inputs: int) -> Self:
        if length_scales is None:
            return self
        name = "length_scales (one for each column, after any encoding)"
        lengths = arguments.finite_array(name, length_scales, (n_inputs,))
        if (lengths <= 0).any():
            raise ValueError(
                f"length_scales must be above 0, got {lengths.min()} for column {lengths.argmin()}."
            )
        return replace(self, lengths=lengths)

    @property
    def sample_size(self) -> int:
        return SAMPLE_SIZE if self.standardize or isinstance(self.gamma, str) else 0

    def draw(self, seed: int, n_rows: int = 0) -> RowDraw | None:
        """Return the rows for `fit` and for a map that needs `n_rows` besides, if there are any."""
        if self.gamma == "auto":
            return RowDraw(max(n_rows, TRIAL_ROWS), seed, EVERY_INPUT)
        return RowDraw(size, seed) if (size := max(n_rows, self.sample_size)) else None

    def fit(self, sample: Matrix) -> tuple[float, Array | None, Array | None]:
        """Return gamma, and what is subtracted from each column and what divides it, if any."""
        sample = sample[:SAMPLE_SIZE] if self.sample_size else None
        mean, scale = column_scales(sample) if self.standardize else (None, None)
        if self.lengths is not None:
            scale = self.lengths if scale is None else scale * self.lengths
        if isinstance(self.gamma, str):
            return _by_rule(sample, self.gamma, self.kernel, scale), mean, scale
        return self.gamma, mean, scale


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
    sample_size: int = SAMPLE_SIZE,
    random_state: Any = 0,
    sample_weight: Data = None,
) -> Bandwidth:
    """Choose a kernel's gamma, from one sampling read of X (N×p).

    The result has `gamma`, and `candidates` for a search: seven values, from 100 times it (a narrow
    kernel) down to a hundredth (a broad one).

    Parameters
    ----------
    X : table, path or array of N×p
    rule : "median", "narrow", "nearest" or "scale"
        1 / (2 · median squared distance between rows); ten times that; 1 / (2 d²), with d the
        median distance to the nearest other row; or 1 / (p · variance of all entries). Where
        duplicate rows are common, their zero distances are left out.
    kernel : "rbf", "laplacian" or "matern"
        For "laplacian", "median" and "nearest" are 1 over the median L1 distance, and
        "narrow" is √10 times "median".
    standardize : bool
        Measure distances as a map with `standardize=True` does.
    sample_size : int
        Rows to draw, at most 10,000. Time and memory grow with its square.
    random_state : int
        The same seed draws the same rows for any chunking.
    sample_weight : N, or the name of a column of X, optional
        Rows of weight zero are left out. The others count alike.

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
    scaling = Scaling.checked(arguments.choice("rule", rule, RULES), standardize, kernel)
    size, seed = arguments.integer("sample_size", sample_size, 2), arguments.seed(random_state)
    X, _, sample_weight = split_table(X, None, sample_weight)
    dataset = Dataset.of(open_input(X), sample_weight)
    if min(size, dataset.n_rows or size) > _LARGEST_SAMPLE:
        raise ValueError(f"sample_size must be at most {_LARGEST_SAMPLE:,}, got {size:,}.")
    sample = draw_sample(dataset, [draw := RowDraw(size, seed)], Runner()).rows(draw)
    scale = column_scales(sample.X)[1] if scaling.standardize else None
    gamma = _by_rule(sample.X, rule, kernel, scale)
    return Bandwidth(gamma, gamma * 10 ** (-2 * np.linspace(-1, 1, 7)))


def _by_rule(sample: Matrix, rule: str, kernel: str, scale: Array | None) -> float:
    if scale is None and (ratio := scale_ratio(sample)) > _WIDEST_COLUMN:
        warn(
            f"One column of X varies {ratio:,.0f} times as much as half of them, which the kernel "
            "will all but ignore. If their units differ, pass gamma='auto' or standardize=True to "
            "the feature map; if this is meant, pass gamma as a number."
        )
    [length] = rule_lengths(sample, [rule], kernel, scale)
    if not 0 < length < np.inf:
        raise ValueError(
            f"gamma={rule!r} needs rows that differ by a finite distance, and a sample of "
            f"n_samples={sample.shape[0]} has none. Pass gamma as a number."
        )
    return float(1 / length)
