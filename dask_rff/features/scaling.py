"""The bandwidth and column scales of a kernel map: their settings, and `bandwidth` itself."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_rff import arguments
from dask_rff.arrays import Array, Data, Matrix
from dask_rff.engine.inputs import open_inputs, open_vector
from dask_rff.engine.running import Runner
from dask_rff.engine.sampling import draw_sample
from dask_rff.engine.table import Table
from dask_rff.features.base import SAMPLE_SIZE
from dask_rff.maps.bandwidth import RULES, choose_gamma, column_scales, scale_ratio
from dask_rff.maps.spectra import KERNELS
from dask_rff.warning import warn

# All pairs of a sample are compared, which at this size takes 1.2 GB.
_LARGEST_SAMPLE = 10_000
# A column this many times wider than most leaves them a ten-thousandth of its share of a distance.
_WIDEST_COLUMN = 100


@dataclass(frozen=True)
class Scaling:
    """The checked `gamma`, `standardize` and `kernel` of a map."""

    gamma: float | str
    standardize: bool
    kernel: str

    @classmethod
    def checked(cls, gamma: Any, standardize: Any, kernel: Any = "rbf") -> Self:
        if isinstance(gamma, str):
            arguments.choice("gamma, unless a number,", gamma, RULES)
        else:
            gamma = arguments.number("gamma", gamma, positive=True)
        kernel = arguments.choice("kernel", kernel, KERNELS)
        return cls(gamma, arguments.flag("standardize", standardize), kernel)

    @property
    def sample_size(self) -> int:
        return SAMPLE_SIZE if self.standardize or isinstance(self.gamma, str) else 0

    def fit(self, sample: Matrix) -> tuple[float, Array | None, Array | None]:
        """gamma, and the columns' means and scales if they are standardised."""
        sample = sample[:SAMPLE_SIZE] if self.sample_size else None
        mean, scale = column_scales(sample) if self.standardize else (None, None)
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
    rule : "median", "nearest" or "scale"
        1 / (2 · median squared distance between rows); 1 / (2 d²), with d the median distance
        to the nearest other row; or 1 / (p · variance of all entries). Where duplicate rows are
        common, their zero distances are left out.
    kernel : "rbf", "laplacian" or "matern"
        For "laplacian", "median" and "nearest" are 1 over the median L1 distance.
    standardize : bool
        Measure distances as a map with `standardize=True` does.
    sample_size : int
        Rows to draw, at most 10,000. Time and memory grow with its square.
    random_state : int
        The same seed draws the same rows for any chunking.
    sample_weight : N, optional
        Rows of weight zero are left out. The others count alike.

    Examples
    --------
    >>> from dask_rff import bandwidth
    >>> bandwidth([[0.0], [1.0], [3.0]]).gamma
    0.125
    """
    scaling = Scaling.checked(arguments.choice("rule", rule, RULES), standardize, kernel)
    size, seed = arguments.integer("sample_size", sample_size, 2), arguments.seed(random_state)
    inputs = open_inputs(X)
    sources = {"X": inputs.values}
    if sample_weight is not None:
        sources["sample_weight"] = open_vector(sample_weight, "sample_weight")
    table = Table(sources, inputs.labels)
    if min(size, table.n_rows or size) > _LARGEST_SAMPLE:
        raise ValueError(f"sample_size must be at most {_LARGEST_SAMPLE:,}, got {size:,}.")
    _, sample = draw_sample(table, size, seed, Runner())
    assert sample is not None
    scale = column_scales(sample.X)[1] if scaling.standardize else None
    gamma = _by_rule(sample.X, rule, kernel, scale)
    return Bandwidth(gamma, gamma * 10 ** (-2 * np.linspace(-1, 1, 7)))


def _by_rule(sample: Matrix, rule: str, kernel: str, scale: Array | None) -> float:
    if scale is None and (ratio := scale_ratio(sample)) > _WIDEST_COLUMN:
        warn(
            f"One column of X varies {ratio:,.0f} times as much as half of them, which the kernel "
            "will all but ignore. If their units differ, pass standardize=True; if this is meant, "
            "pass gamma as a number."
        )
    return choose_gamma(sample, rule, kernel, scale)
