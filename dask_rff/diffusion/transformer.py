"""The diffusion map on frozen landmarks."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, is_classifier
from sklearn.utils.validation import check_is_fitted

from dask_rff.diffusion.geometry import DiffusionSettings, Extension, require_abundances
from dask_rff.diffusion.method import Frozen, Landmarks, for_tasks, task_size_for
from dask_rff.encoding.estimator import EncoderSpec
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.passes import counted
from dask_rff.engine.runner import Progress, Runner, checked_progress
from dask_rff.engine.sampling import RowDraw
from dask_rff.features.routes.options import Options
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.plan import Plan
from dask_rff.inputs.columns import open_named, split_table
from dask_rff.inputs.opening import Input, is_lazy, open_targets, require_distinct
from dask_rff.inputs.schema import Estimator
from dask_rff.numerics.targets import Targets
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Shape, finite_numbers
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn


@saved_as("DiffusionMap", "landmark_indices_", geometry="_geometry")
class DiffusionMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Ψ_k(x) = λ_k^(t-1) Σ_j p_j(x) ψ_jk: diffusion coordinates from m frozen landmarks.

    p(x) is the row's Gaussian affinities to the landmarks, scaled to sum to 1, and (λ, ψ) are the
    modes of the landmarks' own diffusion. A row's coordinates do not depend on the other rows.
    Fitting reads only the chunks that hold landmarks, and takes O(m³ + m²p) time and
    40·m² + 9·m·p bytes on the driver. Transforming is one pass, a block of rows at a time.

    Named columns are matched by name, in any order, and unknown ones are ignored. If some
    features are missing, the coordinates are aligned to the training ones, with a warning.
    Abundances that detect far fewer features than the landmarks did get a warning too.

    Parameters
    ----------
    n_components : int
        The most modes to keep.
    n_landmarks : int
        m: rows drawn uniformly, or all if there are fewer.
    landmark_indices : array of row numbers, optional
        The landmarks, in place of a draw.
    gamma : float, optional
        The affinity is exp(-gamma d²). By default 1 / (2 · median d² between landmarks).
    diffusion_time : float
        t. A longer time shrinks the weaker modes.
    eig_floor : float
        Modes with an eigenvalue at or below this are dropped.
    eps : float
        The floor for the median d², the degrees and standard deviations.
    preprocess : "auto", "rclr" or None
        "rclr" takes non-negative abundances to logs, centred over each row's positive entries,
        so that a row's total does not matter. Sparse input stays sparse. "auto" is "rclr", which
        for deep counts takes only the features with at least 10 reads in most landmarks.
    random_state : int
        Seeds the landmarks, which are the same for any chunking.
    progress : "auto" or bool
        As for `gram`.

    Attributes
    ----------
    landmarks_ : array of m×p, after preprocessing
    landmark_indices_ : array of m
    features_used_ : array of p booleans
    gamma_ : float
    eigenvalues_ : array of k, descending
    eigenvectors_ : array of m×k
        ψ, the right eigenvectors of the landmarks' Markov matrix, with `Σ degrees_·ψ² = 1`.
    degrees_ : array of m
        The row sums of the landmarks' affinities.
    feature_names_in_ : array of p names, if X had any

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import DiffusionMap
    >>> counts = np.random.default_rng(0).poisson(5, size=(100, 12))
    >>> model = DiffusionMap(3).fit(counts)
    >>> np.allclose(model.transform(counts[:1] * 7), model.transform(counts)[:1])
    True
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
        progress: Progress = "auto",
    ) -> None:
        self.n_components = n_components
        self.n_landmarks = n_landmarks
        self.landmark_indices = landmark_indices
        self.gamma = gamma
        self.diffusion_time = diffusion_time
        self.eig_floor = eig_floor
        self.eps = eps
        self.preprocess = preprocess
        self.random_state = random_state
        self.progress = progress

    @atomic
    def fit(self, X: Data, y: Data = None, *, feature_names: Any = None) -> Self:
        """Draw and freeze the landmarks.

        Parameters
        ----------
        X : table, path or array of N×p
        y : ignored
        feature_names : list of p names, optional
            The names of the columns of a bare array.

        Returns
        -------
        self
        """
        rows = self._open_training(X, feature_names)
        frozen = run(job := self._job(Dataset.of(rows)), self._landmarks(job))
        if not is_lazy(rows.values):
            finite_numbers(rows.values, "X", rows.names)
            if frozen.geometry.settings.rclr:
                require_abundances(rows.values, rows.names, warn)
        if len(frozen.geometry.eigenvalues) == 0:
            message = "No diffusion mode is above eig_floor, so there are no coordinates."
            warn(message)
        return self._assign(frozen, rows)

    def plan(self, X: Data, y: Data = None) -> Plan:
        """Return what the fit will cost. Reads no rows."""
        X, y, _ = split_table(X, y, None)
        others = {"y": open_targets(y)} if is_classifier(self) else {}
        job = self._job(Dataset.of(self._open_training(X, None), None, **others))
        return self._landmarks(job).plan(job)

    def transform(self, X: Data, *, feature_names: Any = None) -> Any:
        """Each row's diffusion coordinates, Ψ.

        Parameters
        ----------
        X : table, path or array of N×p
        feature_names : list of p names, optional
            The names of the columns of a bare array.

        Returns
        -------
        array of N×k
            Lazy for Dask or Zarr input.
        """
        rows, extension = self._match(X, feature_names)
        kind = self._output_kind(rows)
        result = self._map_rows(rows, extension, (len(self.eigenvalues_),))
        if kind == "pandas" and hasattr(X, "iloc") and X.ndim == 1:
            # scikit-learn would take the index of one specimen, its features, for that of rows.
            return type(X.to_frame())(result, index=[X.name])
        return result

    def fit_transform(self, X: Data, y: Data = None, *, feature_names: Any = None) -> Any:
        """`fit`, then `transform` of the same rows."""
        return self.fit(X, y, feature_names=feature_names).transform(X, feature_names=feature_names)

    @property
    def landmarks_(self) -> Array:
        return self._geometry.landmarks

    @property
    def features_used_(self) -> Array:
        used = self._geometry.used
        return np.ones(self.n_features_in_, bool) if used is None else used

    @property
    def gamma_(self) -> float:
        return self._geometry.gamma

    @property
    def eigenvalues_(self) -> Array:
        return self._geometry.eigenvalues

    @property
    def eigenvectors_(self) -> Array:
        return self._geometry.modes

    @property
    def degrees_(self) -> Array:
        return self._geometry.degrees

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.preprocess is not None
        return tags

    def _runner(self) -> Runner:
        return Runner(checked_progress(self.progress))

    def _open_training(self, X: Data, given: Any) -> Input:
        require_distinct((rows := open_named(X, given)).names or ())
        return rows

    def _job(self, dataset: Dataset) -> Job:
        options = Options(progress=checked_progress(self.progress))
        if self.landmark_indices is not None:
            dataset = counted(dataset, self._runner())
        return Job(dataset, Targets(labels=True), options, EncoderSpec(dataset.width))

    def _landmarks(self, job: Job) -> Landmarks:
        settings = DiffusionSettings(
            n_components=arguments.integer("n_components", self.n_components),
            diffusion_time=arguments.number("diffusion_time", self.diffusion_time),
            eig_floor=arguments.number("eig_floor", self.eig_floor),
            eps=arguments.number("eps", self.eps, positive=True),
            rclr=arguments.choice("preprocess", self.preprocess, ("auto", "rclr", None))
            is not None,
        )
        gamma = None if self.gamma is None else arguments.number("gamma", self.gamma, positive=True)
        return Landmarks(
            settings, gamma, self.preprocess == "auto", self._draw(job.dataset.X.shape[0])
        )

    def _draw(self, n_rows: int) -> RowDraw:
        if self.landmark_indices is None:
            size = arguments.integer("n_landmarks", self.n_landmarks, minimum=2)
            return RowDraw(size, arguments.seed(self.random_state), ("X", "y"))
        indices = np.array(self.landmark_indices)
        listed = indices.ndim == 1 and indices.dtype.kind in "iu"
        distinct = listed and 2 <= len(indices) == len(np.unique(indices))
        if not distinct or indices.min() < 0 or indices.max() >= n_rows:
            raise ValueError(
                f"landmark_indices must be at least 2 distinct integers from 0 to {n_rows - 1}, "
                f"got {indices}."
            )
        return RowDraw(len(indices), 0, ("X", "y"), given=indices.astype(np.int64))

    def _assign(self, frozen: Frozen, rows: Input) -> Self:
        self._geometry, self.landmark_indices_ = frozen.geometry, frozen.indices
        self._set_schema(frozen.geometry.landmarks.shape[1], rows.names, rows.reading)
        return self

    def _match(self, X: Data, given: Any) -> tuple[Input, Extension]:
        """The columns of X that the model knows, and the coordinates as a function of those."""
        check_is_fitted(self)
        if hasattr(X, "dims") and len(X.dims) == 1:
            X = X.to_series()
        if hasattr(X, "iloc") and X.ndim == 1 and hasattr(self, "feature_names_in_"):
            # One specimen, as a Series over the features.
            X = X.to_frame().T
        known = {name: index for index, name in enumerate(self._names or ())}
        rows = open_named(X, given, known or None, self._wanted.reading)
        if rows.columns is None or not known:
            if (width := rows.values.shape[1]) != self.n_features_in_:
                raise ValueError(
                    f"X has {width} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input. To use another panel, name the "
                    "features both when fitting and here."
                )
            return rows, self._watched(self._geometry.extension(), rows, slice(None))
        require_distinct(rows.columns)
        order = np.array([known[name] for name in rows.columns], dtype=int)
        full = len(order) == len(known)
        extension = self._geometry.extension(order) if full else self._partial(order)
        return rows, self._watched(extension, rows, order)

    def _watched(self, extension: Extension, rows: Input, columns: Array | slice) -> Extension:
        """Return the extension for tasks, which compare abundances with the landmarks' depth."""
        detected = self._geometry.positive[:, columns].sum(axis=1) if extension.rclr else None
        return replace(for_tasks(extension, rows.names), detected=detected)

    def _partial(self, present: Array) -> Extension:
        """The coordinates where only these features are present."""
        if self._geometry.n_used(present) == 0:
            raise ValueError(f"X has none of the model's features, {self._missing(present)}.")
        self._warn_of_missing(present, "The coordinates are aligned to the training ones.")
        return self._geometry.aligned(present)

    def _missing(self, present: Array) -> str:
        return f"such as {np.delete(self.feature_names_in_, present)[:3].tolist()}"

    def _warn_of_missing(self, present: Array, consequence: str) -> None:
        warn(
            f"{self.n_features_in_ - len(present)} of the model's {self.n_features_in_} features "
            f"are missing from X, {self._missing(present)}. {consequence}"
        )

    def _map_rows(self, rows: Input, function: Any, row: Shape, dtype: Any = float) -> Any:
        return map_rows(rows, function, row, dtype, task_size_for(self._geometry), "embed")
