"""scikit-learn's own checks, on the classes as they ship, and its tools around them."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import clone, config_context
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from dask_rff import (
    NMF,
    AutoKernelClassifier,
    AutoKernelRegressor,
    DiffusionClassifier,
    DiffusionMap,
    GramSearchCV,
    IdentityFeatures,
    KernelClassifier,
    KernelNMF,
    KernelNMFClassifier,
    KernelRegressor,
    KernelRidge,
    KernelRidgeClassifier,
    NystromFeatures,
    RandomFourierFeatures,
    SignedNMF,
    SignedNMFClassifier,
    TableEncoder,
    load,
    save,
)
from dask_rff.tabular import schedule

SAMPLED = (
    "Settings are chosen on a sample, in which a repeat is a row. With fixed ones this passes."
)
WEIGHT_CHECKS = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]


def exemptions(estimator):
    if isinstance(estimator, AutoKernelClassifier | AutoKernelRegressor):
        return dict.fromkeys(
            WEIGHT_CHECKS, "Repeated rows change the encoder's ranks and the folds."
        )
    if isinstance(estimator, NMF):
        shapes = [f"check_estimator_sparse_{kind}" for kind in ("array", "matrix")]
        found = dict.fromkeys(shapes, "They take predict for a vector, and here it fills in Y.")
        return found | dict.fromkeys(WEIGHT_CHECKS, "The rank and the start depend on the rows.")
    if getattr(estimator, "loss", None) == "poisson":
        return {"check_regressor_multioutput": "It passes a negative y despite the tag."}
    features = getattr(estimator, "features", 0)
    chooses = features is None or getattr(features, "gamma", None) == "auto"
    if not (chooses or isinstance(estimator, GramSearchCV)):
        return {}
    found = dict.fromkeys(WEIGHT_CHECKS, SAMPLED)
    if isinstance(estimator, KernelNMF):
        found["check_regressor_multioutput"] = "It passes a negative y despite the tag."
    return found


@parametrize_with_checks(
    [
        RandomFourierFeatures(),
        IdentityFeatures(),
        TableEncoder(),
        TableEncoder(target_means=True),
        IdentityFeatures(encoder=TableEncoder()),
        NystromFeatures(),
        KernelRidge(RandomFourierFeatures(256)),
        KernelRidgeClassifier(RandomFourierFeatures(256)),
        KernelRidge(RandomFourierFeatures(256, gamma=0.05), alpha=0.1),
        KernelRidgeClassifier(RandomFourierFeatures(256, gamma=0.05), alpha=0.1),
        GramSearchCV(KernelRidge(RandomFourierFeatures(128)), {"alpha": [0.1, 1]}, cv=2),
        GramSearchCV(SignedNMFClassifier(RandomFourierFeatures(128)), {"alpha": [0.1, 1]}, cv=2),
        KernelClassifier(RandomFourierFeatures(256)),
        KernelClassifier(RandomFourierFeatures(64, gamma=0.05), alpha=0.1),
        KernelRegressor(RandomFourierFeatures(256)),
        KernelRegressor(RandomFourierFeatures(256, gamma=0.05), alpha=0.1, loss="huber", delta=1.0),
        KernelRegressor(RandomFourierFeatures(256, gamma=0.05), alpha=0.1, loss="poisson"),
        AutoKernelClassifier(30),
        AutoKernelRegressor(30),
        KernelNMF(),
        NMF(),
        NMF(2, loss="poisson"),
        KernelNMFClassifier(),
        SignedNMF(),
        SignedNMFClassifier(),
        SignedNMF(RandomFourierFeatures(256, gamma=0.05)),
        SignedNMFClassifier(RandomFourierFeatures(256, gamma=0.05)),
    ],
    expected_failed_checks=exemptions,
)
def test_estimator_checks(estimator, check, monkeypatch):
    # These check the interface, on hundreds of fits, for which a few rounds of boosting will do.
    monkeypatch.setattr(schedule, "_SHORT_TABLE_PACE", schedule.Pace(0.3, 8, 2))
    check(estimator)


def diffusion_exemptions(estimator):
    reason = "It passes negative values despite the tag; with preprocess=None this passes."
    found = {"check_decision_proba_consistency": reason} if estimator.preprocess else {}
    repeats = "A repeated row is a repeated landmark; with given landmarks, weights are repeats."
    return found | dict.fromkeys(WEIGHT_CHECKS, repeats)


# Most of these checks have two columns, which the default min_features refuses by design.
@pytest.mark.filterwarnings(
    "ignore:The head is diagonal LDA",
    "ignore:No diffusion mode",
    "ignore:X has a specimen",
    "ignore:The landmarks' graph",
)
@parametrize_with_checks(
    [
        DiffusionMap(),
        DiffusionMap(preprocess=None),
        DiffusionClassifier(min_features=1),
        DiffusionClassifier(min_features=1, preprocess=None),
    ],
    expected_failed_checks=diffusion_exemptions,
)
def test_diffusion_checks(estimator, check):
    check(estimator)


IRIS, SPECIES = load_iris(return_X_y=True, as_frame=True)
IRIS, SPECIES = (part.rename(index="plant {}".format) for part in (IRIS, SPECIES))


@pytest.mark.parametrize(
    "transformer", [NystromFeatures(9), DiffusionMap(3), SignedNMFClassifier()]
)
def test_pandas_output(transformer, tmp_path):
    plain = clone(transformer).fit(IRIS, SPECIES)
    save(clone(transformer).set_output(transform="pandas").fit(IRIS, SPECIES), tmp_path)
    expected = pd.DataFrame(plain.transform(IRIS), IRIS.index, plain.get_feature_names_out())
    pd.testing.assert_frame_equal(load(tmp_path).transform(IRIS), expected)

    lazy = dd.from_pandas(IRIS, npartitions=2)
    with pytest.raises(ValueError, match="lose its index"):
        load(tmp_path).transform(lazy)
    with config_context(transform_output="pandas"), pytest.raises(ValueError, match="lazy X"):
        plain.transform(lazy)


def test_pandas_output_for_one_specimen():
    model = DiffusionMap(3).set_output(transform="pandas").fit(IRIS)
    pd.testing.assert_frame_equal(model.transform(IRIS.iloc[7]), model.transform(IRIS)[7:8])


def test_a_pipeline_in_a_grid_search():
    pipeline = make_pipeline(NystromFeatures(50), KernelRidgeClassifier(IdentityFeatures()))
    search = GridSearchCV(pipeline, {"nystromfeatures__gamma": [1e-9, 0.5]}).fit(IRIS, SPECIES)
    direct = KernelRidgeClassifier(NystromFeatures(50, gamma=0.5)).fit(IRIS, SPECIES)
    np.testing.assert_allclose(
        search.decision_function(IRIS), direct.decision_function(IRIS), atol=1e-7
    )
