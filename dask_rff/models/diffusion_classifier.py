"""A two-class head on the diffusion map."""

from dataclasses import dataclass, replace
from functools import partial
from operator import add, itemgetter
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from dask_rff.engine.cache import cached
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Progress
from dask_rff.inputs.opening import Input, is_lazy, open_targets
from dask_rff.maps.diffusion import Extension, Geometry
from dask_rff.maps.identity import IdentityMap
from dask_rff.maths import packed
from dask_rff.maths.head import HEADS, ClassSums, Head, NewtonSums, fit_head, probabilities
from dask_rff.maths.moments import Moments, merge
from dask_rff.maths.targets import Classes, Targets, class_array, encode
from dask_rff.models.diffusion import DiffusionMap, for_tasks, task_size_for
from dask_rff.models.scoring import accuracy, label_targets, require_two_classes
from dask_rff.routes.blas import BlasAccumulator
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix, dense
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn


@saved_as("DiffusionClassifier", "head_ classes_")
class DiffusionClassifier(ClassifierMixin, DiffusionMap):
    """A linear head on `DiffusionMap` coordinates, for two classes; the later one is the case.

    A row scores the same alone or among others, and can be scored on fewer features than the
    model was fitted on. Fitting reads the landmarks, then X once. The Newton steps reuse the
    coordinates, which go to temporary files above 256 MiB, or stay with the workers of a cluster.

    Parameters
    ----------
    n_components, n_landmarks, landmark_indices, gamma, diffusion_time, eig_floor, eps,
    preprocess, random_state, progress
        As for `DiffusionMap`.
    min_features : int
        With fewer of the model's features present, every score is 0, with a warning.
    head : "auto", "glm" or "lda"
        Unpenalised logistic regression, or diagonal LDA. "auto" takes LDA, with a warning, where
        the logistic fit is unsafe, as it is for separable classes.
    missing_features : "align" or "rederive"
        With features missing, the geometry is derived again from the landmarks. "align" then maps
        its coordinates onto the training ones. "rederive" uses them as they are, like R's
        OmicSelector, although modes can swap or flip and so invert the scores.

    Attributes
    ----------
    head_ : has `kind`, `reason`, `coef`, `intercept`, `center` and `scale`
    classes_ : array of the control and the case

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import DiffusionClassifier
    >>> y = np.arange(400) % 2
    >>> counts = np.random.default_rng(0).poisson(20 + 5 * np.outer(y, np.arange(8) < 3))
    >>> model = DiffusionClassifier().fit(counts[:300], y[:300])
    >>> model.head_.kind, model.score(counts[300:], y[300:]) > 0.7
    ('glm', True)
    """

    def __init__(
        self,
        n_components: int = 10,
        *,
        n_landmarks: int = 200,
        landmark_indices: Any = None,
        gamma: float | None = None,
        diffusion_time: float = 1,
        eig_floor: float = 1e-6,
        eps: float = 1e-8,
        preprocess: str | None = "rclr",
        random_state: Any = 1,
        min_features: int = 3,
        head: str = "auto",
        missing_features: str = "align",
        progress: Progress = "auto",
    ) -> None:
        super().__init__(
            n_components,
            n_landmarks=n_landmarks,
            landmark_indices=landmark_indices,
            gamma=gamma,
            diffusion_time=diffusion_time,
            eig_floor=eig_floor,
            eps=eps,
            preprocess=preprocess,
            random_state=random_state,
            progress=progress,
        )
        self.min_features = min_features
        self.head = head
        self.missing_features = missing_features

    def fit(self, X: Data, y: Data = None, *, feature_names: Any = None) -> Self:
        """Fit on X (N×p) and two classes. `feature_names` names the columns of a bare array."""
        choice, (fewest, _) = arguments.choice("head", self.head, HEADS), self._panel_settings()
        rows = self._open_training(X, feature_names)
        dataset = Dataset.of(rows, y=open_targets(y))
        label_targets(labels := dataset.sources["y"], None)
        if not is_lazy(labels):
            # Labels in memory can be refused before X is read.
            require_two_classes(_binary(encode(dense(labels).ravel(), None)[0]))
        if (width := rows.values.shape[1]) < fewest:
            raise ValueError(
                f"X has too few features: n_features={width}, below min_features={fewest}."
            )
        dataset, indices, geometry = self._fit_geometry(dataset)
        self.head_, classes = self._fit_head(dataset, geometry, choice)
        self.classes_ = class_array(classes)
        return self._assign(geometry, indices, rows.names)

    def decision_function(self, X: Data, *, feature_names: Any = None) -> Any:
        """The score (N), larger for a likelier case; log-odds for the head "glm". Lazy if X is."""
        rows, scorer = self._scorer(X, feature_names)
        return self._map_rows(rows, scorer.scores, ())

    def predict_proba(self, X: Data, *, feature_names: Any = None) -> Any:
        """The logistic function of the score, for control and case (N×2). Lazy if X is."""
        rows, scorer = self._scorer(X, feature_names)
        return self._map_rows(rows, scorer.probabilities, (2,))

    def predict(self, X: Data, *, feature_names: Any = None) -> Any:
        """The case where the score is above 0, and otherwise the control. Lazy if X is."""
        rows, scorer = self._scorer(X, feature_names)
        return self._map_rows(rows, scorer.labels, (), self.classes_.dtype)

    def score(
        self, X: Data, y: Data, sample_weight: Data = None, *, feature_names: Any = None
    ) -> float:
        """Accuracy, in one pass that gathers no rows."""
        rows, scorer = self._scorer(X, feature_names)
        dataset = Dataset.of(rows, sample_weight, y=open_targets(y))
        task_size = task_size_for(self._geometry)
        return accuracy(dataset, scorer.choices, self.classes_, task_size, self._runner())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _panel_settings(self) -> tuple[int, str]:
        mode = arguments.choice("missing_features", self.missing_features, ("align", "rederive"))
        return arguments.integer("min_features", self.min_features), mode

    def _fit_head(self, dataset: Dataset, geometry: Geometry, choice: str) -> tuple[Head, Classes]:
        embed = partial(_embed, for_tasks(geometry.extension(), dataset.names))
        k, size = len(geometry.eigenvalues), task_size_for(geometry)
        with cached(dataset, embed, 8 * (k + 1), size, self._runner(), "embed") as cache:
            moments = run_pass(Pass("moments", cache, itemgetter(1), merge, size))
            classes = _binary(moments.classes)
            require_two_classes(classes)
            counts = moments.weight * moments.y_mean
            squares = np.maximum(packed.diagonal(moments.zz, k + 1)[:k], 0)
            sums = ClassSums(
                moments.z_mean[:k], squares, counts, moments.yz[:, :k] / counts[:, None]
            )
            head, notable = fit_head(
                choice,
                sums,
                geometry.settings.eps,
                lambda head: run_pass(
                    Pass("newton", cache, partial(_newton, head, classes[1]), add, size)
                ),
            )
        if notable:
            warn(head.reason)
        return head, classes

    def _partial(self, present: Array) -> Extension:
        fewest, mode = self._panel_settings()
        if len(present) < fewest:
            self._warn_of_missing(
                present, f"Fewer than min_features={fewest} are left, so every score is 0."
            )
            return self._geometry.constant(present, self.head_.center)
        self._warn_of_missing(
            present, f"Scores use the other {len(present)}, by missing_features={mode!r}."
        )
        if mode == "align":
            return self._geometry.aligned(present)
        return self._geometry.rederived(present, self.head_.center)

    def _scorer(self, X: Data, feature_names: Any) -> tuple[Input, "_Scorer"]:
        rows, extension = self._match(X, feature_names)
        scores = self.head_.scores(extension.values)[:, None]
        neutral = rows.values.shape[1] < min(self._panel_settings()[0], self.n_features_in_)
        values = np.zeros_like(scores) if neutral else scores
        return rows, _Scorer(replace(extension, values=values), self.classes_)


@dataclass(frozen=True, eq=False)
class _Scorer:
    extension: Extension
    classes: Array

    def scores(self, X: Matrix) -> Array:
        return self.extension(X)[:, 0]

    def probabilities(self, X: Matrix) -> Array:
        return probabilities(self.scores(X))

    def choices(self, X: Matrix) -> Array:
        return (self.scores(X) > 0).astype(np.intp)

    def labels(self, X: Matrix) -> Array:
        return self.classes[self.choices(X)]


def _embed(extension: Extension, rows: Rows) -> tuple[Array, Moments]:
    """The coordinates, then each row's position among the span's own classes; their moments."""
    classes, codes = encode(dense(rows.y).ravel(), None)
    classes = _binary(classes)
    kept = np.column_stack([extension(rows.X), codes])
    numbers = Targets(labels=True, classes=tuple(range(len(classes))))
    moments = BlasAccumulator(IdentityMap(kept.shape[1]), numbers, "float64", 8192)(
        kept, codes, None
    )
    return kept, replace(moments, classes=classes)


def _newton(head: Head, case: Any, embedded: tuple[Array, Moments]) -> NewtonSums:
    kept, moments = embedded
    is_case = np.array([label == case for label in moments.classes or ()])
    return NewtonSums.of(head, kept[:, :-1], is_case[kept[:, -1].astype(np.intp)])


def _binary(classes: Classes | None) -> Classes:
    assert classes is not None
    if len(classes) > 2:
        raise ValueError(
            f"Only binary classification is supported. y has more than two classes, among them "
            f"{list(classes[:5])}. Merge or drop some, or put another classifier on DiffusionMap."
        )
    return classes
