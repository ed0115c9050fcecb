import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.frozen import FrozenEstimator

from dask_rff import IdentityFeatures, gram
from tests.support import (
    CountingSource,
    FixedFourier,
    assert_close,
    chunkings,
    explicit,
    labelled,
    one_hot,
    regression,
    unknown_lengths,
)

X, Y = regression(90)
_, LABELS = labelled(90)
WEIGHTS = np.random.default_rng(0).exponential(size=90) * (np.arange(90) % 7 > 0)
FEATURES = FixedFourier(15, gamma=0.4).fit(X)
Z = explicit(FEATURES, X)


@given(
    st.tuples(chunkings(90), chunkings(4)),
    st.tuples(chunkings(90), chunkings(3)),
    st.none() | chunkings(90),
    st.none() | st.integers(1, 100),
    st.booleans(),
    st.sampled_from([("float64", 1e-13), ("float32", 1e-5)]),
)
def test_any_chunking_gives_the_dense_result(x_chunks, y_chunks, w_chunks, block, labels, kind):
    y = da.from_array(LABELS, chunks=y_chunks[:1]) if labels else da.from_array(Y, chunks=y_chunks)
    weights = None if w_chunks is None else da.from_array(WEIGHTS, chunks=(w_chunks,))
    lazy = da.from_array(X, chunks=x_chunks)
    g = gram(lazy, y, FEATURES, sample_weight=weights, block_size=block, precision=kind[0])
    weighted = Z if weights is None else Z * WEIGHTS[:, None]
    assert_close(g.S, Z.T @ weighted, kind[1])
    assert_close(
        g.G0, (one_hot(LABELS, ["ant", "bee", "cat"]) if labels else Y).T @ weighted, kind[1]
    )
    assert (g.n_samples, g.S.dtype, g.G0.dtype) == (90, float, float)
    np.testing.assert_array_equal(g.S, g.S.T)


def test_one_pass_finds_the_labels_too():
    sources = [CountingSource(values) for values in (X, LABELS, WEIGHTS)]
    x, y, w = (source.lazy(rows) for source, rows in zip(sources, (20, 7, 90), strict=True))
    g = gram(x, y, FixedFourier(8, gamma=1.0), sample_weight=w, block_size=2)
    assert g.classes.tolist() == ["ant", "bee", "cat"]
    assert [sorted(source.reads) for source in sources] == [list(range(90))] * 3


def test_a_rule_and_standardize_share_one_sampling_read():
    x, y = CountingSource(X), CountingSource(Y)
    gram(x.lazy(20), y.lazy(20), FixedFourier(8, standardize=True))
    assert (x.passes, y.passes) == (2, 1)


def test_columns_of_one_array_share_its_read():
    source = CountingSource(np.hstack([X, Y]))
    both = source.lazy(20)
    assert_close(gram(both[:, :4], both[:, 4:], FEATURES).G0, Y.T @ Z)
    assert source.passes == 1


def test_unknown_lengths_are_counted_only_when_needed():
    source = CountingSource(np.hstack([X, Y]))
    kept = source.lazy(20)[da.from_array(X[:, 0] > 0, chunks=20)]
    expected = Y[X[:, 0] > 0].T @ Z[X[:, 0] > 0]
    assert_close(gram(kept[:, :4], kept[:, 4:], FEATURES).G0, expected)
    assert source.passes == 1
    assert_close(gram(kept[:, :4], Y[X[:, 0] > 0], FEATURES).G0, expected)
    assert source.passes == 3
    assert np.isnan(kept.shape[0])


def test_unknown_chunks_that_do_not_line_up_are_realigned():
    g = gram(unknown_lengths(X, (40, 50)), unknown_lengths(Y, (50, 40)), FEATURES)
    assert_close(g.G0, Y.T @ Z)


def test_the_bits_do_not_depend_on_the_scheduler():
    results = []
    for config in ({"scheduler": "synchronous"}, {"num_workers": 2}, {"num_workers": 5}):
        with dask.config.set(config):
            results.append(gram(X, Y, FEATURES, block_size=2, precision="float32").S.tobytes())
    assert len(set(results)) == 1


def test_inputs_and_global_random_state_are_left_alone():
    before = pickle.dumps((np.random.get_state(), X, Y, WEIGHTS))  # noqa: NPY002
    features = FixedFourier(8, standardize=True, random_state=None)
    gram(X, Y, features, sample_weight=WEIGHTS)
    gram(X, Y, IdentityFeatures(), sample_weight=WEIGHTS)
    assert pickle.dumps((np.random.get_state(), X, Y, WEIGHTS)) == before  # noqa: NPY002
    assert not hasattr(features, "gamma_")


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("f8", "float64"), (">f8", "float64"), ("f4", "float32"), ("u1", "float32")],
)
def test_auto_precision_follows_the_input(dtype, expected):
    assert gram(np.abs(X).astype(dtype), Y, FEATURES).precision == expected


@pytest.mark.parametrize(("offset", "spread"), [(1.7e9, 1), (0, 1e5)])
def test_float32_keeps_the_phase_of_large_inputs(offset, spread):
    far = X * spread + offset
    expected = gram(far, Y, FEATURES)
    assert_close(gram(far, Y, FEATURES, precision="float32").S, expected.S, 1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float32_takes_any_scale_of_y_and_weights(scale):
    g = gram(X, Y * scale, FEATURES, sample_weight=WEIGHTS * scale, precision="float32")
    assert_close(g.G0 / scale**2, Y.T @ (Z * WEIGHTS[:, None]), 1e-5)


def test_numbers_are_labels_only_on_request():
    codes = np.arange(90) % 3 * 10
    assert gram(X, codes, FEATURES).classes is None
    assert gram(X, codes, FEATURES, classes="auto").classes.tolist() == [0, 10, 20]
    listed = gram(X, codes, FEATURES, classes=[20, 5, 0, 10])
    assert_close(listed.G0, one_hot(codes, [20, 5, 0, 10]).T @ Z)


def test_adding_unites_classes_and_subtracting_undoes_it():
    order = np.argsort(LABELS)[::-1]
    parts = [gram(X[rows], LABELS[rows], FEATURES) for rows in np.split(order, [10, 50])]
    total = sum(parts)
    assert (total.n_samples, total.classes.tolist()) == (90, ["ant", "bee", "cat"])
    assert_close(total.S, Z.T @ Z)
    assert_close(total.G0, one_hot(LABELS, total.classes).T @ Z)
    rest, rows = total - parts[0], order[10:]
    assert rest.n_samples == 80
    assert_close(rest.S, Z[rows].T @ Z[rows])
    assert_close(rest.G0, one_hot(LABELS[rows], total.classes).T @ Z[rows])
    assert not (total - total).S.any()


def test_unlike_summaries_do_not_combine():
    g = gram(X, Y, FEATURES)
    with pytest.raises(ValueError, match="different feature maps"):
        g + gram(X, Y, FixedFourier(15, gamma=0.4, random_state=1))
    with pytest.raises(ValueError, match="3 numeric outputs and the other's labels"):
        g + gram(X, LABELS, FEATURES)
    with pytest.raises(ValueError, match="not a part"):
        gram(X[:10], Y[:10], FEATURES) - g
    with pytest.raises(TypeError):
        g + 1


def test_a_fitted_map_is_used_as_it_is():
    features = FixedFourier(15).fit(3 * X)
    gamma, summaries = (
        features.gamma_,
        [gram(X, Y, f) for f in (features, FrozenEstimator(features))],
    )
    features.fit(X)
    assert [g.features.gamma_ for g in summaries] == [gamma, gamma]


@pytest.mark.parametrize("source", [X, da.from_array(X, chunks=(20, 3)), unknown_lengths(X, 40)])
@pytest.mark.parametrize("rows", [slice(15, 70, 3), [80, 2, 2, -1], X[:, 0] > 0])
def test_feature_block(source, rows):
    assert_close(gram(source, Y, FEATURES).feature_block(rows), Z[rows])


def test_a_pickled_summary_holds_no_rows():
    g = pickle.loads(pickle.dumps(gram(X, Y, FEATURES)))
    assert_close(g.S, Z.T @ Z)
    with pytest.raises(ValueError, match=r"features\.transform"):
        g.feature_block([0])


def test_repr():
    assert repr(gram(X, LABELS, FEATURES, block_size=16)) == (
        "Gram(n_samples=90, n_components=15, classes=['ant', 'bee', 'cat'], "
        "features=RandomFourierFeatures, precision='float64', method='blas', n_blocks=6, "
        "block_size=16)"
    )
