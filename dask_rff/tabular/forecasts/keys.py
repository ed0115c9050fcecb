"""A series' *key*: a hash of its values in the columns that name the series."""

import numpy as np

from dask_rff.numerics.draws import hash_integers
from dask_rff.utils.arrays import Array


def series_keys(codes: Array) -> Array:
    """Return the key (int64) of each row of codes (n × columns). With no column, all are 0."""
    keys = np.zeros(len(codes), np.uint64)
    for column in codes.T:
        keys = hash_integers(keys ^ column.astype(np.int64).view(np.uint64), 0)
    return keys.view(np.int64)


def positions_among(known_keys: Array, keys: Array) -> Array:
    """Return each key's position among ascending ones, or -1 if it is not there."""
    if len(known_keys) == 0:
        return np.full(len(keys), -1)
    positions = known_keys.searchsorted(keys).clip(max=len(known_keys) - 1)
    return np.where(known_keys[positions] == keys, positions, -1)
