"""`DiffusionClassifier`: a linear classifier, called the *head*, on diffusion coordinates.

A row's coordinates are a weighted mean of values at the *landmarks*, the training rows that the
model stores, and its score is an affine function of those. So the head is applied once to the
landmarks' values, and scoring a row takes one weighted mean.

Of two classes, the *case* has the higher scores and the *control* the lower. A *panel* is a subset
of the features, as a cheaper assay would measure.

N is the number of rows.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from dask_rff.diffusion.extension import Extension
from dask_rff.diffusion.head import class_probabilities
from dask_rff.diffusion.method import DiffusionClassifierMethod, task_size_for
from dask_rff.diffusion.selection import MAX_CHOSEN_MODES, Choices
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
from dask_rff.utils.choices import HEADS
from dask_rff.utils.saved import saved_as

# The heads that refuse more than two classes. "unpenalized" falls back on the penalised one.
_TWO_CLASS_HEADS = ("glm", "lda")
# The modes of R's OmicSelector, which every head but the automatic one takes by default.
_N_REFERENCE_MODES = 10
# How many of the classes a message names.
_N_CLASSES_IN_MESSAGE = 5


class _PanelSettings(NamedTuple):
    """The checked arguments that decide how rows with missing features are scored."""

    min_features: int
    missing_features: str


@saved_as("DiffusionClassifier", "head_ classes_")
class DiffusionClassifier(ClassifierMixin, DiffusionMap):
    """A linear classifier, the head, on `DiffusionMap` coordinates, for any number of classes.

    A row scores the same alone or among others, and can be scored on fewer features than the
    model was fitted on. Fitting reads the landmarks, then X once. The head's steps reuse the
    coordinates, which go to temporary files above 256 MiB, or stay with the workers of a cluster.

    Parameters
    ----------
    n_components : int, optional
        The maximum number of modes. By default head="auto" chooses it, up to 200, and the other
        heads take 10.
    n_landmarks, landmark_indices, gamma, diffusion_time, eig_floor, eps, preprocess, random_state,
    progress
        As for `DiffusionMap`.
    min_features : int
        Specimens with fewer of the features that the model uses are refused. Under "rederive" they
        score 0, with a warning.
    head : "auto", "penalized", "glm", "lda" or "unpenalized"
        "penalized" is logistic regression with a penalty, for any number of classes. "auto" makes
        that penalty grow as a mode's eigenvalue falls, and sizes it by leaving out landmarks. For
        two classes there are also unpenalised logistic regression and diagonal LDA. "unpenalized"
        is the reference method of R's OmicSelector: "glm", or "lda" with a warning where that fit
        is unsafe, as it is for separable classes.
    alpha : float
        The penalised head minimises Σ w·log loss + (alpha/2) ‖coef‖² on standardised coordinates,
        as `LogisticRegression(C=1/alpha)` does. With head="auto" it multiplies the chosen penalty.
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
        If the classes differ in sequencing depth, the number of reads to which preprocess="auto"
        rarefies every row.
    classes_ : array of K labels
        The control and then the case; more than two are sorted.
    landmarks_, landmark_indices_, presence_, gamma_, eigenvalues_, eigenvectors_, degrees_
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
        n_components: int | None = None,
        *,
        n_landmarks: int = 200,
        landmark_indices: ArrayLike | None = None,
        gamma: float | None = None,
        diffusion_time: float = 1,
        eig_floor: float = 1e-6,
        eps: float = 1e-8,
        preprocess: str | None = "auto",
        random_state: Any = 1,
        min_features: int = 3,
        head: str = "auto",
        alpha: float = 1.0,
        positive_class: Hashable | None = None,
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
        self,
        X: Data,
        y: Data = None,
        sample_weight: Data = None,
        *,
        feature_names: ArrayLike | None = None,
    ) -> Self:
        """Fit the diffusion map on the landmarks, and the head on the coordinates of all rows.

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
        arguments.choice("head", self.head, HEADS)
        alpha = arguments.number("alpha", self.alpha, positive=True)
        min_features = self._checked_panel_settings().min_features

        X, y, sample_weight = split_table(X, y, sample_weight)
        rows = self._open_training_rows(X, feature_names)
        dataset = Dataset.of(rows, sample_weight, y=open_targets(y))
        labels = dataset.sources["y"]
        # This checks the shape of y.
        label_targets(labels, None)
        if not is_lazy(labels) and sample_weight is None:
            # Labels in memory can be refused before X is read.
            classes, _ = encode(dense(labels).ravel(), None)
            self._order_classes(classes)
        n_features = rows.values.shape[1]
        if n_features < min_features:
            raise ValueError(
                f"X has too few features: n_features={n_features}, below "
                f"min_features={min_features}."
            )

        job = self._make_job(dataset)
        method = DiffusionClassifierMethod(
            map_method=self._map_method(job),
            head_choice=self.head,
            alpha=alpha,
            order_classes=self._order_classes,
        )
        fitted = run(job, method)
        self.head_ = fitted.head
        self.classes_ = class_array(fitted.classes)
        self._store_landmarks(fitted.landmarks, rows)
        return self

    @property
    def depth_(self) -> float | None:
        target_reads = self._geometry.target_reads
        return None if target_reads is None else float(target_reads.sum())

    def decision_function(self, X: Data, *, feature_names: ArrayLike | None = None) -> Data:
        """Return the case's score, or one for each of more classes. Logistic heads give log-odds.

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
        rows, scorer = self._open_with_scorer(X, feature_names)
        return self._map_rows(rows, scorer.scores, row_shape=self.head_.coef.shape[:-1])

    def predict_proba(self, X: Data, *, feature_names: ArrayLike | None = None) -> Data:
        """Return the probability of each of `classes_`: the logistic or softmax of the scores.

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
        rows, scorer = self._open_with_scorer(X, feature_names)
        return self._map_rows(rows, scorer.probabilities, row_shape=(len(self.classes_),))

    def predict(self, X: Data, *, feature_names: ArrayLike | None = None) -> Data:
        """Return the most probable class. Of two, that is the case where the score is above 0.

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
        rows, scorer = self._open_with_scorer(X, feature_names)
        return self._map_rows(rows, scorer.labels, row_shape=(), dtype=self.classes_.dtype)

    def score(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        feature_names: ArrayLike | None = None,
    ) -> float:
        """Return the weighted accuracy, in one pass that gathers no rows.

        Parameters
        ----------
        X, y, sample_weight, feature_names
            As for `fit`.

        Returns
        -------
        float
        """
        X, y, sample_weight = split_table(X, y, sample_weight, self._input_request)
        rows, scorer = self._open_with_scorer(X, feature_names)
        dataset = Dataset.of(rows, sample_weight, y=open_targets(y))
        task_size = task_size_for(self._geometry)
        return accuracy(dataset, scorer.class_codes, self.classes_, task_size, self._runner())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.head not in _TWO_CLASS_HEADS
        # scikit-learn's benchmark has two columns, of which rCLR leaves only their ratio.
        tags.classifier_tags.poor_score = self.preprocess is not None
        return tags

    def _max_modes(self) -> int:
        if self.n_components is not None:
            return super()._max_modes()
        return MAX_CHOSEN_MODES if self.head == "auto" else _N_REFERENCE_MODES

    def _choices(self) -> Choices:
        return Choices(
            presence=self.preprocess == "auto",
            modes=self.head == "auto" and self.n_components is None,
            penalties=self.head == "auto",
        )

    def _checked_panel_settings(self) -> _PanelSettings:
        """Check these arguments anew at each use, since they may be changed after a fit."""
        mode = arguments.choice("missing_features", self.missing_features, ("align", "rederive"))
        min_features = arguments.integer("min_features", self.min_features)
        return _PanelSettings(min_features=min_features, missing_features=mode)

    def _order_classes(self, classes: Classes) -> Classes:
        """Check that the sorted classes suit the settings, and return them with the case last."""
        check_class_labels(classes)
        examples = list(classes[:_N_CLASSES_IN_MESSAGE])
        if len(classes) > 2 and self.head in _TWO_CLASS_HEADS:
            raise ValueError(
                f"Only binary classification is supported by head={self.head!r}. y has more than "
                f"two classes, among them {examples}. Pass head='penalized'."
            )
        case = self.positive_class
        if case is None:
            return classes
        if len(classes) > 2 or case not in classes:
            raise ValueError(
                f"positive_class={case!r} must be one of exactly two classes, but y has "
                f"{len(classes)}, such as {examples}. Name one of two, or leave it as None."
            )
        return classes if case == classes[1] else classes[::-1]

    def _panel_extension(self, columns: Array) -> Extension:
        """Return the coordinates from only the features at these positions, with a warning.

        Too few features are an error under "align". Under "rederive", as in R, they give every row
        the mean coordinates of the training rows.
        """
        min_features, mode = self._checked_panel_settings()
        n_used = self._geometry.count_used(columns)
        if mode == "align" and n_used < min_features:
            raise ValueError(
                f"X has {n_used} of the features that the model uses, and "
                f"min_features={min_features}. It lacks {self.n_features_in_ - len(columns)}, such "
                f"as {self._missing_names(columns)}. Give its columns the names that they had in "
                "the fit."
            )
        if len(columns) < min_features:
            self._warn_of_missing_features(
                columns, f"Fewer than min_features={min_features} are left, so every score is 0."
            )
            return self._geometry.constant_extension(columns, self.head_.center)
        self._warn_of_missing_features(
            columns, f"Scores use the other {len(columns)}, by missing_features={mode!r}."
        )
        if mode == "align":
            return self._geometry.aligned_extension(columns)
        return self._geometry.rederived_extension(columns, fallback=self.head_.center)

    def _open_with_scorer(
        self, X: Data, feature_names: ArrayLike | None
    ) -> tuple[Input, "_Scorer"]:
        """Open the columns of X that the model knows. Return them, and what scores their rows."""
        rows, extension = self._open_with_extension(X, feature_names)
        n_landmarks = len(extension.values)
        landmark_scores = self.head_.scores(extension.values).reshape(n_landmarks, -1)
        # A full set of features is always enough, even if min_features was raised after the fit.
        min_features = min(self._checked_panel_settings().min_features, self.n_features_in_)
        if rows.values.shape[1] < min_features:
            landmark_scores = np.zeros_like(landmark_scores)
        return rows, _Scorer(replace(extension, values=landmark_scores), self.classes_)


@dataclass(frozen=True, eq=False)
class _Scorer:
    """The frozen classifier that tasks apply to n raw rows."""

    # Gives the scores: n×1 for two classes, and n×K for more.
    extension: Extension
    classes: Array

    def scores(self, X: Matrix) -> Array:
        scores = self.extension(X)
        return scores[:, 0] if len(self.classes) == 2 else scores

    def probabilities(self, X: Matrix) -> Array:
        return class_probabilities(self.scores(X))

    def class_codes(self, X: Matrix) -> Array:
        """Return the position in `classes` of each row's most probable class."""
        scores = self.scores(X)
        if scores.ndim == 1:
            return (scores > 0).astype(np.intp)
        return scores.argmax(axis=1)

    def labels(self, X: Matrix) -> Array:
        return self.classes[self.class_codes(X)]
