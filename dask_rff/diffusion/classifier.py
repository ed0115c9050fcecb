"""A linear head on the diffusion map."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from dask_rff.diffusion import head as heads
from dask_rff.diffusion.geometry import Extension
from dask_rff.diffusion.method import LandmarksAndHead, task_size_for
from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Progress
from dask_rff.fit.pipeline import run
from dask_rff.fit.scoring import accuracy, check_class_labels, label_targets
from dask_rff.inputs.columns import split_table
from dask_rff.inputs.opening import Input, is_lazy, open_targets
from dask_rff.numerics.targets import Classes, class_array, encode
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix, dense
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as

_TWO_CLASS_HEADS = ("glm", "lda")


@saved_as("DiffusionClassifier", "head_ classes_")
class DiffusionClassifier(ClassifierMixin, DiffusionMap):
    """A linear head on `DiffusionMap` coordinates, for any number of classes.

    A row scores the same alone or among others, and can be scored on fewer features than the
    model was fitted on. Fitting reads the landmarks, then X once. The head's steps reuse the
    coordinates, which go to temporary files above 256 MiB, or stay with the workers of a cluster.

    Parameters
    ----------
    n_components, n_landmarks, landmark_indices, gamma, diffusion_time, eig_floor, eps,
    preprocess, random_state, progress
        As for `DiffusionMap`.
    min_features : int
        Specimens with fewer of the features that the model uses are refused. Under "rederive" they
        score 0, with a warning.
    head : "auto", "penalized", "glm", "lda" or "unpenalized"
        "auto" is "penalized": logistic regression with a penalty, for any number of classes. For
        two classes there are also unpenalised logistic regression and diagonal LDA. "unpenalized"
        is the rule of R's OmicSelector: "glm", or "lda" with a warning where that fit is unsafe.
    alpha : float
        The penalised head minimises Σ w·log loss + (alpha/2) ‖coef‖² on standardised coordinates,
        as `LogisticRegression(C=1/alpha)` does.
    positive_class : label, optional
        Which of two classes is the case, with the higher scores. By default the later in sorted
        order, which is "healthy" against "cancer".
    missing_features : "align" or "rederive"
        With features missing, the geometry is derived again from the landmarks. "align" then maps
        its coordinates onto the training ones. "rederive" uses them as they are, like R's
        OmicSelector, although modes can swap or flip and so invert the scores.

    Attributes
    ----------
    head_ : has `kind`, `reason`, `coef`, `intercept`, `center` and `scale`
    depth_ : float or None
        If the classes differ in depth, the reads to which preprocess="auto" thins every row.
    classes_ : array of K labels
        The control and then the case; more than two are sorted.
    landmarks_, landmark_indices_, gamma_, eigenvalues_, eigenvectors_, degrees_
        As for `DiffusionMap`.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import DiffusionClassifier
    >>> y = np.arange(400) % 2
    >>> counts = np.random.default_rng(0).poisson(20 + 5 * np.outer(y, np.arange(8) < 3))
    >>> model = DiffusionClassifier().fit(counts[:300], y[:300])
    >>> model.head_.kind, model.score(counts[300:], y[300:]) > 0.7
    ('penalized', True)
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
        preprocess: str | None = "auto",
        random_state: Any = 1,
        min_features: int = 3,
        head: str = "auto",
        alpha: float = 1.0,
        positive_class: Any = None,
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
        self.alpha = alpha
        self.positive_class = positive_class
        self.missing_features = missing_features

    @atomic
    def fit(
        self, X: Data, y: Data = None, sample_weight: Data = None, *, feature_names: Any = None
    ) -> Self:
        """Freeze the landmarks, and fit the head on the coordinates of all rows.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N labels, or the name of a column of X
        sample_weight : N, or the name of a column of X, optional
            The weights count in the head, and landmarks are drawn uniformly from the rows whose
            weight is above zero.
        feature_names : list of p names, optional
            The names of the columns of a bare array.

        Returns
        -------
        self
        """
        arguments.choice("head", self.head, heads.HEADS)
        alpha, fewest = (
            arguments.number("alpha", self.alpha, positive=True),
            self._panel_settings()[0],
        )
        X, y, sample_weight = split_table(X, y, sample_weight)
        rows = self._open_training(X, feature_names)
        dataset = Dataset.of(rows, sample_weight, y=open_targets(y))
        label_targets(labels := dataset.sources["y"], None)
        if not is_lazy(labels) and sample_weight is None:
            # Labels in memory can be refused before X is read.
            self._ordered(encode(dense(labels).ravel(), None)[0])
        if (width := rows.values.shape[1]) < fewest:
            raise ValueError(
                f"X has too few features: n_features={width}, below min_features={fewest}."
            )
        landmarks = self._landmarks(job := self._job(dataset))
        method = LandmarksAndHead(
            **vars(landmarks), head=self.head, alpha=alpha, ordered=self._ordered
        )
        frozen, self.head_, classes = run(job, method)
        self.classes_ = class_array(classes)
        return self._assign(frozen, rows)

    @property
    def depth_(self) -> float | None:
        return None if (reads := self._geometry.reads) is None else float(reads.sum())

    def decision_function(self, X: Data, *, feature_names: Any = None) -> Any:
        """The case's score, or each of more than two classes'. Logistic heads give log-odds.

        Parameters
        ----------
        X : table, path or array of N×p
        feature_names : list of p names, optional
            The names of the columns of a bare array.

        Returns
        -------
        array of N, or N×K for more than two classes
            Lazy for Dask or Zarr input.
        """
        rows, scorer = self._scorer(X, feature_names)
        return self._map_rows(rows, scorer.scores, self.head_.coef.shape[:-1])

    def predict_proba(self, X: Data, *, feature_names: Any = None) -> Any:
        """The probability of each of `classes_`, from the scores.

        Parameters
        ----------
        X : table, path or array of N×p
        feature_names : list of p names, optional
            The names of the columns of a bare array.

        Returns
        -------
        array of N×K
            Lazy for Dask or Zarr input.
        """
        rows, scorer = self._scorer(X, feature_names)
        return self._map_rows(rows, scorer.probabilities, (len(self.classes_),))

    def predict(self, X: Data, *, feature_names: Any = None) -> Any:
        """The likeliest class; of two, the case where the score is above 0.

        Parameters
        ----------
        X : table, path or array of N×p
        feature_names : list of p names, optional
            The names of the columns of a bare array.

        Returns
        -------
        array of N labels
            Lazy for Dask or Zarr input.
        """
        rows, scorer = self._scorer(X, feature_names)
        return self._map_rows(rows, scorer.labels, (), self.classes_.dtype)

    def score(
        self, X: Data, y: Data, sample_weight: Data = None, *, feature_names: Any = None
    ) -> float:
        """Accuracy, in one pass that gathers no rows.

        Parameters
        ----------
        X, y, sample_weight, feature_names
            As for `fit`.

        Returns
        -------
        float
        """
        X, y, sample_weight = split_table(X, y, sample_weight, self._wanted)
        rows, scorer = self._scorer(X, feature_names)
        dataset = Dataset.of(rows, sample_weight, y=open_targets(y))
        task_size = task_size_for(self._geometry)
        return accuracy(dataset, scorer.choices, self.classes_, task_size, self._runner())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.head not in _TWO_CLASS_HEADS
        # scikit-learn's benchmark has two columns, of which rCLR leaves only their ratio.
        tags.classifier_tags.poor_score = self.preprocess is not None
        return tags

    def _panel_settings(self) -> tuple[int, str]:
        mode = arguments.choice("missing_features", self.missing_features, ("align", "rederive"))
        return arguments.integer("min_features", self.min_features), mode

    def _ordered(self, classes: Classes) -> Classes:
        """Return the classes with the case last, once they are known to suit the settings."""
        check_class_labels(classes)
        listed, case = list(classes[:5]), self.positive_class
        if len(classes) > 2 and self.head in _TWO_CLASS_HEADS:
            raise ValueError(
                f"Only binary classification is supported by head={self.head!r}. y has more than "
                f"two classes, among them {listed}. Pass head='penalized'."
            )
        if case is None:
            return classes
        if len(classes) > 2 or case not in classes:
            raise ValueError(
                f"positive_class={case!r} must be one of exactly two classes, but y has "
                f"{len(classes)}, such as {listed}. Name one of two, or leave it as None."
            )
        return classes if case == classes[1] else classes[::-1]

    def _partial(self, present: Array) -> Extension:
        fewest, mode = self._panel_settings()
        if (n_used := self._geometry.n_used(present)) < fewest and mode == "align":
            raise ValueError(
                f"X has {n_used} of the features that the model uses, and min_features={fewest}. "
                f"It lacks {self.n_features_in_ - len(present)}, {self._missing(present)}. Give "
                "its columns the names that they had in the fit."
            )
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
        scores = self.head_.scores(extension.values).reshape(len(extension.values), -1)
        neutral = rows.values.shape[1] < min(self._panel_settings()[0], self.n_features_in_)
        values = np.zeros_like(scores) if neutral else scores
        return rows, _Scorer(replace(extension, values=values), self.classes_)


@dataclass(frozen=True, eq=False)
class _Scorer:
    extension: Extension
    classes: Array

    def scores(self, X: Matrix) -> Array:
        scores = self.extension(X)
        return scores[:, 0] if len(self.classes) == 2 else scores

    def probabilities(self, X: Matrix) -> Array:
        return heads.probabilities(self.scores(X))

    def choices(self, X: Matrix) -> Array:
        scores = self.scores(X)
        return (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)

    def labels(self, X: Matrix) -> Array:
        return self.classes[self.choices(X)]
