"""The Matérn kernel of a self-tuned model: its length scales, its width and its landmarks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.features.landmarks import local_means
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.fit.losses import Loss, Poisson
from dask_rff.numerics.flaws import clipped
from dask_rff.tabular.examples import Examples
from dask_rff.tabular.kernel.glm import features_of
from dask_rff.tabular.kernel.length_scales import learn_relevance
from dask_rff.utils.arrays import Array

# The length scales are learnt in so many steps, on an eighth of the rows within these bounds.
_STEPS, _FEWEST_ROWS, _MOST_ROWS = 20, 3000, 8000
_EXACT_ROWS, _MOST_ONE_HOT = 300, 16
# The few landmarks of that fit prefer a smoother kernel than many do. This halves the lengths.
_GAMMA = 2.0
# D grows with the root of N, which keeps a Nyström model as accurate as the exact one (Rudi,
# Camoriano and Rosasco 2015), until the features take too much memory or their products too long.
_COMPONENTS_PER_ROOT, _MOST_FEATURES, _MOST_SQUARES = 12, 10**8, 10**7
_USUAL_PENALTY = 0.05


def width_for(n_rows: int, n_outputs: int, loss: Loss) -> int:
    """Return D. It depends on the table alone, and not on the machine."""
    n_products = 2 if loss.is_quadratic else 1 + 4 * n_outputs
    bounds = _MOST_FEATURES / n_rows, math.sqrt(_MOST_SQUARES / n_products)
    return int(min(_COMPONENTS_PER_ROOT * math.sqrt(n_rows), *bounds))


@dataclass(frozen=True, eq=False)
class Kernel:
    """It works on the encoded columns in an `order` that does not depend on the table's.

    Otherwise rounding would differ by that, and trees make much of the smallest difference.
    """

    order: Array
    # These three are in that order.
    lengths: Array
    landmarks: Array
    ordered_map: Any
    # The penalty from which the search for one starts.
    penalty: float

    @classmethod
    def learn(
        cls,
        examples: Examples,
        ranks: Sequence[int],
        loss: Loss,
        n_components: int,
        *,
        is_hurried: bool = False,
    ) -> Self:
        """Learn the length scales, with every row as a landmark or with other rows as landmarks.

        If only some of the rows were landmarks, tiny length scales would explain just those rows,
        and for a rare class or an outlier that would outweigh any true signal.
        """
        n_rows, columns = len(examples), np.argsort(ranks)
        n_others = 0 if n_rows <= _EXACT_ROWS else 128 if n_rows < 15_000 or is_hurried else 256
        size = min(max(n_rows // 8 * (not is_hurried), _FEWEST_ROWS), _MOST_ROWS, n_rows - n_others)
        chosen = examples.favouring_rare(size + n_others)
        order = np.random.RandomState(0).permutation(chosen)
        rows, others = examples[order[n_others:]], examples[order[:n_others]]
        if examples.is_labelled:
            Y = rows.Y[:, np.argsort(-rows.Y.sum(axis=0), kind="stable")[:_MOST_ONE_HOT]]
        else:
            # The root of a count has about the same noise at any mean.
            Y = np.sqrt(rows.Y) if isinstance(loss, Poisson) else rows.Y
            Y = Y if loss.is_quadratic else clipped(Y)
        X, points = (own.X.take(columns, 1) for own in (rows, others if n_others else rows))
        found = learn_relevance(X, Y, rows.weights, points, _STEPS // (1 + is_hurried))
        penalty = found.penalty if loss.is_quadratic else _USUAL_PENALTY
        return cls._placed(columns, found.lengths, penalty, examples, n_components)

    def on(self, examples: Examples, n_components: int) -> Self:
        """Return the same kernel with landmarks among other rows."""
        return self._placed(self.order, self.lengths, self.penalty, examples, n_components)

    def features(self, X: Array) -> Array:
        return features_of(self.ordered_map, X, self.order)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `NystromFeatures` that give this map."""
        places = self.order.argsort()
        return _settings(self.lengths[places], self.landmarks.take(places, 1))

    @property
    def feature_map(self) -> FeatureMap:
        """The map for the columns in the table's own order."""
        given = self.settings
        own = replace(
            self.ordered_map.raw, landmarks=given["landmarks"], scale=given["length_scales"]
        )
        return replace(self.ordered_map, kernel=own)

    @classmethod
    def _placed(
        cls, order: Array, lengths: Array, penalty: float, examples: Examples, n_components: int
    ) -> Self:
        rows = np.random.RandomState(0).permutation(examples.favouring_rare(4 * n_components))
        means = local_means(examples.X[rows].take(order, 1), n_components, _GAMMA, lengths)
        landmarks = means[np.sort(np.unique(means, axis=0, return_index=True)[1])]
        built = NystromFeatures(**_settings(lengths, landmarks))._spec(len(lengths)).build(None)
        return cls(order, lengths, landmarks, built, penalty)


def _settings(lengths: Array, landmarks: Array) -> dict[str, Any]:
    kernel = {"gamma": _GAMMA, "kernel": "matern", "whiten": "damped", "length_scales": lengths}
    return kernel | {"n_components": len(landmarks), "landmarks": landmarks}
