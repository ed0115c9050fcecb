import numpy as np
import pytest
import scipy.optimize
from sklearn.gaussian_process.kernels import Matern

from dask_rff.tabular.kernel.length_scales import learn_length_scales, negative_log_likelihood
from tests.support import assert_close, regression


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_is_that_of_finite_differences(seed):
    rng, (X, Y) = np.random.default_rng(seed), regression(60, 3, seed + 1, seed)
    logs, data = rng.normal(0, 0.5, 4), (X, Y, rng.uniform(0.5, 2, (60, 1)), X[:15])
    expected = scipy.optimize.approx_fprime(logs, lambda v: negative_log_likelihood(v, *data)[0])
    assert_close(negative_log_likelihood(logs, *data)[1], expected, 1e-4)


def test_with_every_row_a_landmark_it_is_the_exact_likelihood():
    (X, Y), lengths, penalty = regression(40, 3, 2), np.array([0.5, 1, 3]), 0.3
    K = Matern(lengths, nu=1.5)(X) / penalty + np.eye(40)
    expected = 40 * np.log(np.vdot(Y, np.linalg.solve(K, Y))) + np.linalg.slogdet(K)[1]
    found, _ = negative_log_likelihood(np.log([*lengths, penalty]), X, Y, np.ones((40, 1)), X)
    assert found == pytest.approx(expected, rel=1e-5)


def test_columns_without_an_effect_get_long_scales():
    X, _ = regression(400, 5)
    y = np.sin(2 * X[:, 3]) + np.random.default_rng(1).normal(0, 0.1, 400)
    lengths = learn_length_scales(X, y[:, None], np.ones(400), X[:50], 30).lengths
    assert np.delete(lengths, 3).min() > 10 * lengths[3]


def test_rows_of_little_weight_do_not_pass_for_observations_without_noise():
    X, _ = regression(300, 3)
    y = np.sin(2 * X[:, :1]) + np.random.default_rng(1).normal(0, 0.3, (300, 1))
    found = learn_length_scales(X, y, np.repeat([1, 1e-12], 150), X[:50], 10)
    expected = learn_length_scales(X[:150], y[:150], np.ones(150), X[:50], 10)
    assert found.lengths[0] == pytest.approx(expected.lengths[0], rel=0.1)
    # The weights that average 1 are twice as large there.
    assert found.penalty == pytest.approx(2 * expected.penalty, rel=0.1)
