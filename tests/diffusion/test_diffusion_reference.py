"""Agreement with R's OmicSelector."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dask_rff import DiffusionClassifier
from tests.support import reference

pytestmark = pytest.mark.filterwarnings(
    "ignore:The head is diagonal LDA", "ignore:X has a specimen"
)
FORMS = {
    "dense": np.array,
    "sparse": lambda X: scipy.sparse.csr_array(np.array(X)),
    "lazy": lambda X: da.from_array(np.array(X), chunks=(17, 7)),
}


def same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["separable", "counts"])
def test_the_whole_fit(name, form):
    case, convert = reference(f"diffusion_{name}"), FORMS[form]
    model = DiffusionClassifier(
        **case["params"],
        landmark_indices=case["landmark_indices"],
        missing_features="rederive",
        head="unpenalized",
        preprocess="rclr",
    ).fit(convert(case["X"]), case["y"], feature_names=case["feature_names"])
    same(model.gamma_, case["gamma"])
    same(model.eigenvalues_, case["eigenvalues"])
    same(model.transform(convert(case["X"])), case["embedding"])
    assert model.head_.kind == case["head"]["type"]
    for field in ("coef", "intercept", "center", "scale"):
        same(getattr(model.head_, field), case["head"][field])
    same(model.decision_function(convert(case["X_test"])), case["test_scores"])

    test = pd.DataFrame(case["X_test"], columns=case["feature_names"])
    for partial in case["partial"]:
        names = partial["feature_names"]
        with pytest.warns(UserWarning, match="missing from X"):
            scores = model.decision_function(convert(test[names]), feature_names=names)
        same(scores, partial["test_scores"])
