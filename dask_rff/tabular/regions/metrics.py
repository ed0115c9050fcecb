"""The distances by which regional kernels compare rows.

A row's *coordinates* are principal components of the encoder's columns, in units of the global
kernel's length scales: first those of the numbers and dates, and then those of the categories. A
*scaling* multiplies the leading coordinates, and drops the rest. What the global model leaves may
be smooth in another distance than its own, so `search.py` tries a few scalings.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.encoding.table import Encoding
from dask_rff.numerics import lapack
from dask_rff.tabular.regions.predictor import Projection
from dask_rff.utils.arrays import Array

# This bounds the size and the time of a landmark.
_MAX_COORDINATES = 32
# A coordinate with less than this share of the largest spread moves no kernel value.
_MIN_RELATIVE_SPREAD = 1e-4
# The spreads are raised to these powers. Below 1 that partly whitens correlated columns, whose
# differences then count. Above 1 it mutes the columns that matter little.
_EXPONENTS = (1.0, 0.5, 2.0)
# If the spreads differ by less than this factor, all exponents give much the same distance.
_SIMILAR_SPREADS = 1.25


class Metrics(NamedTuple):
    projection: Projection
    # In float32. The first leaves the coordinates as they are.
    scalings: list[Array]


def learn_metrics(X: Array, encoding: Encoding, length_scales: Array) -> Metrics:
    """Return the coordinates of these encoded rows, and the scalings that are worth trying."""
    centre = X[:, : encoding.width].mean(axis=0)
    is_category = np.array(
        [isinstance(encoding.columns[j], CategoricalColumn) for j, _ in encoding.sources]
    )
    # In this order nothing depends on that of the table's columns, not even an axis's sign.
    canonical = np.argsort(encoding.ranks)
    groups = canonical[~is_category[canonical]], canonical[is_category[canonical]]
    parts = [_principal_axes(X, centre, length_scales, columns) for columns in groups]
    spreads = np.concatenate([part_spreads for part_spreads, _ in parts])
    axes = np.hstack([part_axes for _, part_axes in parts])

    largest = np.argsort(-spreads, kind="stable")[:_MAX_COORDINATES]
    unit = spreads.max()
    if unit == 0:
        return Metrics(Projection(centre, axes[:, :1].copy()), [np.ones(1, np.float32)])
    kept = np.sort(largest[spreads[largest] >= _MIN_RELATIVE_SPREAD * unit])
    spreads = spreads[kept] / unit
    exponents = _EXPONENTS[:1] if spreads.min() * _SIMILAR_SPREADS >= 1 else _EXPONENTS
    scalings = [spreads ** (exponent - 1) for exponent in exponents]
    # Trees and grids may have learnt all that the categories tell, and left a smooth remainder.
    n_numeric = np.count_nonzero(kept < len(groups[0]))
    if 0 < n_numeric < len(kept):
        scalings.append(np.ones(n_numeric))
    projection = Projection(centre, np.ascontiguousarray(axes[:, kept] / unit))
    return Metrics(projection, [scaling.astype(np.float32) for scaling in scalings])


def _principal_axes(
    X: Array, centre: Array, length_scales: Array, columns: Array
) -> tuple[Array, Array]:
    """Return the descending spreads of these columns' components, and their loadings on all."""
    loadings = np.zeros((len(centre), len(columns)))
    if len(columns) == 0:
        return np.empty(0), loadings
    in_length_scales = (X[:, columns] - centre[columns]) / length_scales[columns]
    sums_of_squares, axes = lapack.eigenpairs(lapack.column_products(in_length_scales).T)
    loadings[columns] = axes[:, ::-1] / length_scales[columns, None]
    return np.sqrt(sums_of_squares[::-1].clip(0)) / math.sqrt(len(X)), loadings
