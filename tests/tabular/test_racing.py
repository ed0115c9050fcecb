"""Members of an ensemble that cannot win stop early, and the others are not affected."""

import numpy as np

from dask_rff.fit.losses import Squared
from dask_rff.tabular.cells.axes import Axes, ColumnRoles
from dask_rff.tabular.cells.boosting import BinnedRows, Booster, BoostingParams
from dask_rff.tabular.racing import race
from dask_rff.tabular.schedule import Member
from dask_rff.tabular.split import ValidationRows

RATE = 0.1


def test_stumps_drop_out_of_a_race_on_interactions():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (4000, 3))
    Y = (X[:, :1] + 0.5) * X[:, 1:2] * 4 + rng.normal(0, 0.1, (4000, 1))
    axes = Axes.learn(X, Y, ColumnRoles(range(3), [], [], 3))
    blocks = np.arange(0, 4000, 500)[:, None] + [0, 500]
    data = BinnedRows(axes, axes(X), Y, np.ones(4000), Squared(), blocks)
    fold = ValidationRows([0], np.arange(500), np.arange(500) % 2 == 1)

    def start(member):
        params = BoostingParams(RATE, 200, member.depth, max_proposals=0, max_cells=0)
        return Booster(data, np.zeros_like(Y), fold, params, seed=0)

    stumps, trees = Member(0, 1, False), Member(0, 4, False)
    runs = race({stumps: start(stumps), trees: start(trees)}, [], data, fold, RATE)
    assert list(runs) == [trees]
    alone = start(trees).advance()
    assert len(runs[trees].rounds) == len(alone.rounds) > 100
    np.testing.assert_array_equal(runs[trees].validation_scores, alone.validation_scores)
