"""The PyTorch route. Tests that take `gpu` run on the CPU in its place, and on CUDA if present."""

import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel

import dask_rff as rff
from dask_rff import GramSearchCV, KernelRidge, RandomFourierFeatures, gram
from dask_rff.features.base import FeatureMap
from dask_rff.features.routes.pytorch import devices, products
from dask_rff.features.routes.pytorch.route import TorchRoute
from dask_rff.features.transformer import map_of
from tests.support import (
    FixedFourier,
    FixedNystrom,
    assert_close,
    chunkings,
    explicit,
    labelled,
    one_hot,
    regression,
    relative_error,
)

X, Y = regression(700)
WEIGHTS = np.arange(700) % 4 * 0.7
FEATURES = RandomFourierFeatures(50, gamma=0.2).fit(X)
MAPS = {
    "cos": RandomFourierFeatures(50, standardize=True),
    "several tiles": RandomFourierFeatures(1100, variant="cos_sin"),
    "heavy tails": RandomFourierFeatures(50, kernel="laplacian"),
    "nystrom": FixedNystrom(20, gamma=0.5),
    "narrow nystrom": FixedNystrom(20, gamma=1e9),
    "laplacian nystrom": FixedNystrom(20, kernel="laplacian", length_scales=[1, 2, 3, 4]),
    **{f"matern {nu}": FixedNystrom(20, kernel="matern", nu=nu) for nu in (0.5, 1.5, 2.5)},
    "unwhitened": FixedNystrom(20, gamma=0.5, whiten=False),
    "shares": FixedNystrom(20, gamma=0.5, whiten="shares"),
    "narrow shares": FixedNystrom(20, gamma=1e4, whiten="shares"),
    "length scales": RandomFourierFeatures(50, length_scales=[1, 2, 3, 4]),
    "identity": rff.IdentityFeatures(),
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Resident(np.lib.mixins.NDArrayOperatorsMixin):
    """Like a CuPy array, this refuses to become a NumPy array except by `get`."""

    __cuda_array_interface__ = None

    def __init__(self, values):
        self._values = values
        self.shape, self.dtype = values.shape, values.dtype
        self.ndim, self.size = values.ndim, values.size

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, function, types, arguments, options):
        arrays, *rest = arguments
        plain = [a.get() for a in arrays] if isinstance(arrays, list | tuple) else arrays.get()
        result = function(plain, *rest, **options)
        return Resident(result) if isinstance(result, np.ndarray) else result

    def __array_ufunc__(self, ufunc, method, *arrays):
        return Resident(np.asarray(ufunc(*(a if np.isscalar(a) else a.get() for a in arrays))))

    def __getitem__(self, index):
        return Resident(np.asarray(self._values[index]))

    def __bool__(self):
        return bool(self._values)

    def __len__(self):
        return len(self._values)

    def __dlpack__(self, **options):
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    def min(self, axis=None):
        return Resident(np.asarray(self._values.min(axis)))

    def max(self, axis=None):
        return Resident(np.asarray(self._values.max(axis)))

    def get(self):
        return self._values


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_cuda)])
def gpu(request, monkeypatch):
    """The device's name."""
    if request.param == "stand-in":
        monkeypatch.setattr(devices, "find_device", lambda name: torch.device("cpu"))
    return "cuda"


@pytest.fixture
def resident(request, gpu):
    """A function that puts an array on the device."""
    real = request.node.callspec.params["gpu"] == "cuda"
    return pytest.importorskip("cupy").asarray if real else Resident


def rounded(features, X):
    step = np.sqrt(2 / features.n_components) / 127
    return np.round(explicit(features, X) / step) * step


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    D=st.sampled_from([2, 32, 70, 600]),
    variant=st.sampled_from(["cos", "cos_sin"]),
    labels=st.booleans(),
    block_size=st.sampled_from([None, 7, 64]),
    chunks=chunkings(150),
    seed=st.integers(0, 99),
)
def test_int8_sums_the_rounded_features(gpu, D, variant, labels, block_size, chunks, seed):
    X, y = labelled(150, seed=seed) if labels else regression(150, seed=seed)
    features = RandomFourierFeatures(D, gamma=0.2, variant=variant, random_state=seed).fit(X)
    # A cosine that float32 might round the other way would hide everything else.
    scaled = explicit(features, X) * np.sqrt(D / 2) * 127
    clear = (np.abs(scaled % 1 - 0.5) > 2e-4).all(axis=1)
    source = da.from_array(X, chunks=(chunks, 4))
    g = gram(
        source,
        y,
        features,
        precision="int8",
        device=gpu,
        block_size=block_size,
        sample_weight=clear,
    )
    Z, Y = rounded(features, X[clear]), (one_hot(y, g.classes) if labels else y)[clear]
    assert (g.precision, g.n_samples) == ("int8", 150)
    assert_close(g.S, Z.T @ Z, 1e-12)
    assert_close(g.G0, Y.T @ Z, 1e-6)


def test_int8_cannot_overflow_whatever_the_block_size(gpu):
    features, n = RandomFourierFeatures(2, gamma=1.0, variant="cos_sin"), 600_000
    g = gram(np.zeros((n, 1)), np.ones(n), features, precision="int8", device=gpu, block_size=n)
    np.testing.assert_allclose(g.S, [[n, 0], [0, 0]], atol=1e-6)


# With one row this heavy the estimate of the error is cautious.
@pytest.mark.filterwarnings("ignore:The int8 summary is too coarse")
def test_int8_keeps_light_rows_beside_heavy_ones():
    weights = np.where(np.arange(700) == 0, 1e6, 1 + np.arange(700) % 7)
    exact, rough = (
        KernelRidge(FEATURES, precision=precision, alpha=30).fit(X, Y, weights)
        for precision in ("float64", "int8")
    )
    assert relative_error(rough.predict(X), exact.predict(X)) < 0.02


def test_int8_classifies_searches_saves_and_resumes_on_a_cluster(tmp_path, client):
    X, y = load_digits(return_X_y=True)
    exact, rough = (
        rff.KernelRidgeClassifier(FixedFourier(256), alpha=0.1, precision=precision)
        for precision in ("float64", "int8")
    )
    rough.fit(X[:1200], y[:1200], checkpoint=tmp_path / "work")
    with pytest.warns(UserWarning, match="Resuming from the checkpoint"):
        rough.fit(X[:1200], y[:1200], checkpoint=tmp_path / "work")
    expected = exact.fit(X[:1200], y[:1200]).predict(X[1200:])
    rff.save(rough, tmp_path / "model")
    loaded = rff.load(tmp_path / "model")
    assert loaded.partial_fit(X[:5], y[:5]).precision_ == "int8"
    assert np.mean(loaded.predict(X[1200:]) == expected) > 0.99
    scores = [GramSearchCV(m, {"alpha": [0.1, 1]}).fit(X, y).best_score_ for m in (exact, rough)]
    assert scores[1] == pytest.approx(scores[0], rel=5e-3)


def test_int8_warns_of_a_penalty_below_its_rounding():
    with pytest.warns(LinAlgWarning, match="int8 summary is too coarse .* 2%"):
        KernelRidge(FEATURES, alpha=1e-8, precision="int8").fit(X[:, :4] / 10, Y)


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-10), ("float32", 2e-5)])
def test_a_device_sums_as_the_cpu_does(gpu, name, precision, tolerance):
    options = {"sample_weight": WEIGHTS, "block_size": 100}
    expected = gram(X + 50, Y, MAPS[name], **options)
    g = gram(X + 50, Y, MAPS[name], **options, device=gpu, precision=precision)
    # Whitening amplifies rounding error.
    tolerance *= 100 if name == "nystrom" else 1
    assert_close(g.S, expected.S, tolerance)
    assert_close(g.G0, expected.G0, tolerance)


def test_a_device_refuses_a_matern_kernel_without_a_closed_form(gpu):
    with pytest.raises(ValueError, match=r"needs nu in \[0.5, 1.5, 2.5\]; got 2"):
        gram(X, Y, FixedNystrom(20, kernel="matern", nu=2), device=gpu)


@pytest.mark.parametrize("name", ["cos", "several tiles", "matern 1.5", "identity"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-10), ("float32", 2e-5)])
def test_a_device_gives_the_dense_gradient(gpu, name, precision, tolerance):
    feature_map = map_of(clone(MAPS[name]).fit(X)).raw
    Z = feature_map.transform(X)
    coef = np.random.default_rng(0).normal(size=(3, Z.shape[1])) / 10
    gradient = TorchRoute(300, gpu, int8=False).back_projector(feature_map, precision)
    found = gradient(X, coef, lambda rows, scores: np.tanh(scores) - Y[rows])
    assert_close(found, (np.tanh(Z @ coef.T) - Y).T @ Z, tolerance)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_device_fits_by_passes(gpu, resident, on_device, monkeypatch):
    model, labels = rff.KernelClassifier(FEATURES, alpha=0.1, precision="float64"), Y[:, 0] > 0
    expected, rows = model.fit(X, labels).coef_, da.from_array(X, chunks=(400, -1))
    rows = rows.map_blocks(resident, meta=resident(X[:0])) if on_device else rows
    monkeypatch.delattr(FeatureMap, "back_project")
    assert_close(model.set_params(device=gpu).fit(rows, labels).coef_, expected, 1e-3)


def test_a_device_rounds_as_the_cpu_does(gpu):
    g, Z = gram(X, Y, FEATURES, device=gpu, precision="int8"), rounded(FEATURES, X)
    assert_close(g.S, Z.T @ Z, 2e-5)


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_a_device_predicts_as_the_cpu_does(gpu, name, offset):
    model = KernelRidge(MAPS[name], precision="float64", block_size=100).fit(X + offset, Y)
    expected = model.predict(X + offset)
    assert_close(model.set_params(device=gpu).predict(X + offset), expected, 1e-6)


@pytest.mark.parametrize("convert", [np.float16, np.int64, np.bool_, scipy.sparse.csr_array])
def test_a_device_takes_other_types_of_rows(gpu, convert):
    rows, options = convert(X.round()), {"precision": "float64"}
    assert_close(
        gram(rows, Y, FEATURES, device=gpu, **options).S, gram(rows, Y, FEATURES, **options).S
    )


@pytest.mark.parametrize("name", ["cos", "nystrom", "identity"])
@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.uint32, np.int64, np.float16])
def test_rows_on_a_device_may_have_any_type(gpu, resident, name, dtype):
    rows = abs(X).round().astype(dtype)
    model = KernelRidge(MAPS[name], precision="float64")
    expected = model.fit(rows, Y).predict(rows)
    lazy = da.from_array(rows, chunks=(400, -1)).map_blocks(resident, meta=resident(rows[:0]))
    assert_close(model.set_params(device=gpu).fit(lazy, Y).predict(lazy).compute(), expected, 1e-6)


@pytest.mark.parametrize("on_device", [True, False])
def test_rows_that_are_already_on_a_device(gpu, resident, on_device, tmp_path):
    def lazy(values):
        meta = resident(np.empty((0, *values.shape[1:])))
        return da.from_array(values, chunks=(90, -1)).map_blocks(resident, meta=meta)

    model = KernelRidge(RandomFourierFeatures(50), precision="float64")
    grid = {"alpha": [0.1, 1.0]}
    expected = GramSearchCV(model, grid).fit(X, Y, sample_weight=WEIGHTS).predict(X)
    model.set_params(device=gpu if on_device else "cpu")
    search = GramSearchCV(model, grid).fit(lazy(X), lazy(Y), sample_weight=WEIGHTS)
    assert_close(search.predict(lazy(X)).compute(), expected, 1e-8)
    model.set_params(**search.best_params_).fit(lazy(X), Y, WEIGHTS, checkpoint=tmp_path)
    assert_close(np.asarray(model.predict(resident(X))), expected, 1e-8)
    with pytest.raises(ValueError, match="NaN at column 0 in row 100"):
        model.fit(lazy(np.where(np.arange(700)[:, None] == 100, np.nan, X)), Y)


def test_auto_is_float64_where_that_is_no_slower(gpu, monkeypatch):
    for fast, expected in ((True, "float64"), (False, "float32")):
        monkeypatch.setattr(devices, "has_fast_float64", lambda name, fast=fast: fast)
        assert gram(X.astype("f4"), Y, FEATURES, device=gpu).precision == expected


def test_reduced_float32_is_never_used_in_silence(gpu):
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(ValueError, match="PyTorch is set to multiply float32 as"):
            gram(X, Y, FEATURES, device=gpu, precision="float32")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("whole_rows", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32, torch.float64])
def test_tiles_cover_the_lower_triangle_in_shapes_that_cuda_takes(monkeypatch, dtype, whole_rows):
    def checked(A, B):
        assert all(M.is_contiguous() and M.shape[0] % 32 == M.shape[1] % 32 == 0 for M in (A, B))
        return devices.integer_product(A, B)

    monkeypatch.setattr(products, "integer_product", checked)
    Z = np.random.default_rng(0).integers(-127, 128, (1120, 64))
    zz = torch.zeros((1120, 1120), dtype=torch.float64)
    products._add_lower_tiles(zz, torch.tensor(Z, dtype=dtype), 1.0, whole_rows)
    np.testing.assert_array_equal(np.tril(zz.numpy()), np.tril(Z @ Z.T))


def test_the_user_s_own_threads_are_left_as_they_were(gpu):
    before = torch.get_num_threads()
    gram(np.tile(X, (60, 1)), np.tile(Y, (60, 1)), FEATURES, device=gpu)
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "device='cuda:99' is not available"),
        ({"device": "gpu"}, "device must be 'cpu', 'cuda'"),
        ({"precision": "int8", "device": "cuda", "features": FixedNystrom(5)}, "int8, for Random"),
        ({"precision": "int16", "device": "cuda"}, "no precision='int16'"),
    ],
)
def test_a_route_that_cannot_be_taken(options, message):
    with pytest.raises(ValueError, match=message):
        gram(X, Y, **{"features": FEATURES} | options)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"dask-rff\[torch\]"):
        gram(X, Y, FEATURES, device="cuda")


@pytest.mark.slow
def test_the_usual_route_does_not_import_pytorch():
    fit = "import sys, dask_rff; dask_rff.KernelRidge().fit([[0], [1]], [0, 1]).predict([[2]])"
    subprocess.run([sys.executable, "-c", f"{fit}; assert 'torch' not in sys.modules"], check=True)


def test_a_surrounding_autocast_changes_nothing(gpu):
    def fitted():
        return gram(X, Y, FEATURES, precision="float32", device=gpu).S

    with dask.config.set(scheduler="synchronous"):
        expected, kind = fitted(), devices.find_device(gpu).type
        with torch.autocast(kind, torch.bfloat16):
            np.testing.assert_array_equal(fitted(), expected)


def test_shares_add_up_over_several_bands(gpu, monkeypatch):
    monkeypatch.setattr("dask_rff.features.routes.pytorch.features.CPU_BAND_VALUES", 3 * len(X))
    features = FixedNystrom(20, gamma=0.5, whiten="shares").fit(X)
    Z = rbf_kernel(X, features.landmarks_, gamma=0.5)
    Z /= Z.sum(axis=1, keepdims=True)
    assert_close(gram(X, Y, features, device=gpu, precision="float64").S, Z.T @ Z)


def test_a_model_with_a_device_object_is_saved(tmp_path):
    model = KernelRidge(FEATURES).fit(X, Y).set_params(device=torch.device("cuda", 1))
    rff.save(model, tmp_path)
    assert rff.load(tmp_path).device == "cuda:1"
