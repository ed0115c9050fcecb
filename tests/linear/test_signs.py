"""A summary knows whether its features, or its y, were ever negative."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

from dask_rff import GramSearchCV, IdentityFeatures, KernelRidge, RandomFourierFeatures, gram
from tests.support import regression, resuming

X, Y = map(np.abs, regression(200))
FLIP = np.where(np.arange(200) == 150, -1, 1)[:, None]


def signs(g):
    return g.signed, g._signed_targets


@pytest.mark.parametrize(
    "convert", [np.asarray, scipy.sparse.csr_array, lambda a: da.from_array(a, chunks=30)]
)
def test_one_negative_row_is_noticed(convert):
    def summary(X, y, **options):
        return gram(convert(X), convert(y), IdentityFeatures(), block_size=4, **options)

    assert signs(summary(X, Y)) == (False, False)
    assert signs(summary(X * FLIP, Y)) == (True, False)
    assert signs(summary(X, Y * FLIP)) == (False, True)
    assert signs(summary(X * FLIP, Y * FLIP, sample_weight=1 + FLIP[:, 0])) == (False, False)
    assert signs(summary(X, Y) + summary(X * FLIP, Y * FLIP)) == (True, True)


def test_fourier_features_are_signed_and_labels_are_not():
    assert signs(gram(X, FLIP[:, 0], RandomFourierFeatures(4), classes="auto")) == (True, False)


@pytest.mark.parametrize(("rows", "signed"), [(X, False), (X * FLIP, True)])
def test_searches_and_checkpoints_keep_the_signs(rows, signed, tmp_path):
    search = GramSearchCV(KernelRidge(IdentityFeatures()), {"alpha": [1]}).fit(rows, Y)
    assert signs(search.best_estimator_.gram_) == (signed, False)
    gram(rows, Y, IdentityFeatures(), block_size=4, checkpoint=tmp_path)
    with resuming():
        resumed = gram(rows, Y, IdentityFeatures(), block_size=4, checkpoint=tmp_path)
    assert signs(resumed) == (signed, False)
