import numpy as np
import pytest

from dask_rff.numerics.equations import Equations
from tests.support import assert_close


@pytest.mark.parametrize("D", [1, 2, 7, 150])
@pytest.mark.parametrize("shared", [False, True])
def test_every_factorisation_whitens(D, shared):
    rng = np.random.default_rng(D)
    Z, G0 = rng.normal(size=(100, D)), rng.normal(size=(3, D))
    whitening = Equations(Z.T @ Z, G0, np.ones(3), np.zeros(D), shared).whiten(0.5)
    E, system = whitening.matrix(), Z.T @ Z + 0.5 * np.eye(D)
    assert_close(E.T @ system @ E, np.eye(D))
    assert_close(whitening.restore(whitening.target), np.linalg.solve(system, G0.T).T)
    rotation = whitening.rotate(np.eye(D))
    assert_close(rotation.T @ E.T @ E @ rotation, np.diag(whitening.inverse_eigenvalues))
    assert_close(whitening.rotate(rotation, back=True), np.eye(D))
