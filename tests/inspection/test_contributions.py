"""Contributions add up to the score, and are the terms of a model that is a sum of them."""

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import dask_rff as rff
from dask_rff import contributions
from tests.support import assert_close, labelled

X, LABELS = labelled(200)
Y, COUNTS = np.sin(X[:, 0] * X[:, 1]) + X[:, 2], np.exp(X)
SMALL = rff.RandomFourierFeatures(40)


@pytest.mark.parametrize(
    ("model", "rows", "y", "scores"),
    [
        (rff.KernelRidge(SMALL), X, Y, "predict"),
        (rff.SignedNMF(rff.NystromFeatures(30)), X, np.c_[Y, -Y], "predict"),
        (rff.KernelClassifier(SMALL), X, LABELS, "decision_function"),
        (rff.KernelClassifier(SMALL), X, Y > 0, "decision_function"),
        (rff.GramSearchCV(rff.KernelRidge(SMALL), {"alpha": [1]}), X, Y, "predict"),
        (rff.DiffusionClassifier(3), COUNTS, Y > 0, "decision_function"),
        (rff.AutoKernelClassifier(20), X, LABELS, "decision_function"),
    ],
)
def test_they_add_up_to_the_score_less_a_constant(model, rows, y, scores):
    shares = contributions(model.fit(rows, y), rows)
    rest = getattr(model, scores)(rows) - shares.sum(axis=1)
    assert shares.shape[:2] == rows.shape
    np.testing.assert_allclose(rest - rest[0], 0, atol=1e-6)
    assert_close(contributions(model, rows[7:8]), shares[7:8], 1e-6)


@pytest.mark.slow
def test_they_recover_planted_terms_by_column():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.uniform(-2, 2, 3000), "kind": rng.choice(list("pqr"), 3000)})
    table["b"] = rng.lognormal(size=3000)
    terms = np.column_stack([np.sin(2 * table["a"]), table["kind"] == "q", np.log(table["b"]) / 2])
    model = rff.AutoKernelRegressor(200).fit(table, terms.sum(axis=1) + rng.normal(0, 0.1, 3000))
    frame = contributions(model, table.assign(other=1).set_axis(table.index + 7))
    assert (list(frame), frame.index[0]) == (list(table), 7)
    assert_close(frame.sum(axis=1) + frame.attrs["base"], model.predict(table))
    shares = frame.to_numpy()
    assert_close(shares - shares.mean(axis=0), terms - terms.mean(axis=0), 0.07)
    lazy = dd.from_pandas(table.assign(other=1)[["b", "other", "a", "kind"]], npartitions=2)
    assert_close(
        contributions(model, lazy).compute(), np.c_[shares, np.zeros(3000)][:, [2, 3, 0, 1]]
    )
    for rows, row in ((table, 5), (table.iloc[5].to_dict(), 0)):
        ax = rff.plot.contributions(model, rows, row)
        bars = {
            name.get_text().split(" = ")[0]: bar.get_width()
            for name, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)
        }
        assert bars == pytest.approx(dict(zip(table, shares[5], strict=True)))
        assert f"kind = {table['kind'][5]}" in [name.get_text() for name in ax.get_yticklabels()]
        assert ax.get_title().endswith(f"predicts {model.predict(table[5:6])[0]:.4g}")
    plt.close("all")


def test_a_frame_has_a_block_of_columns_for_each_class():
    table = pd.DataFrame(X, columns=list("abcd"))
    model = rff.KernelClassifier(SMALL).fit(table, LABELS)
    frame = contributions(model, table)
    scores = model.decision_function(table)
    for number, label in enumerate(model.classes_):
        assert list(frame[label]) == list("abcd")
        assert_close(
            frame[label].sum(axis=1) + frame.attrs["base"][number], scores[:, number], 1e-6
        )
