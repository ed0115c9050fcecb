"""`DiffusionMap`, the scikit-learn transformer that gives diffusion coordinates.

It checks its arguments, runs `DiffusionMapMethod` through the fitting pipeline, and matches the
columns of later inputs with those of the fit. *Landmarks* are the training rows that it stores.
A *panel* is a subset of the features, as a cheaper assay would measure. An `Extension` is the
frozen function from rows to coordinates, which is sent to the tasks that transform them.

A *method* supplies one family's steps to `fit/pipeline.py`. N is the number of rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_rff.diffusion.abundances import require_abundances
from dask_rff.diffusion.extension import Extension
from dask_rff.diffusion.geometry import DiffusionSettings
from dask_rff.diffusion.method import DiffusionMapMethod, FittedLandmarks, for_tasks, task_size_for
from dask_rff.diffusion.selection import DEFAULT_PRESENCE, Choices
from dask_rff.encoding.estimator import EncoderSpec
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.passes import count_rows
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
from dask_rff.utils.arrays import Array, Data, Matrix, Shape, finite_numbers
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

# How many of the missing features a message names.
_N_NAMES_IN_MESSAGE = 3


@saved_as("DiffusionMap", "landmark_indices_", geometry="_geometry")
class DiffusionMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Ψ_k(x) = λ_k^(t-1) Σ_j p_j(x) ψ_jk: diffusion coordinates from m landmark rows.

    This is the diffusion map of Coifman and Lafon (2006), with the Nyström extension of Bengio et
    al. (2004). p(x) is the row's Gaussian affinities to the landmarks, scaled to sum to 1. The
    modes (λ, ψ) are the eigenpairs of the landmarks' Markov matrix, after the trivial one. A row's
    coordinates do not depend on the other rows.

    Fitting reads only the chunks that hold landmarks, and takes O(m³ + m²p) time and
    64·m² + 9·m·p bytes on the driver. Transforming is one pass, a block of rows at a time.

    Named columns are matched by name, in any order, and unknown ones are ignored. If some
    features are missing, the coordinates are aligned to the training ones, with a warning.
    Abundances that detect far fewer features than the landmarks did get a warning too.

    Parameters
    ----------
    n_components : int
        The maximum number of modes, and so of coordinates.
    n_landmarks : int
        m, the number of rows that are drawn uniformly. If X has fewer, all are used.
    landmark_indices : array of row numbers, optional
        The rows to use as landmarks, in place of a random draw.
    gamma : float, optional
        The affinity is exp(-gamma d²). By default 1 / (2 · median d² between landmarks).
    diffusion_time : float
        t. A longer time shrinks the weaker modes.
    eig_floor : float
        Modes with an eigenvalue at or below this are dropped.
    eps : float
        The floor for the median d², the degrees and standard deviations.
    preprocess : "auto", "rclr" or None
        "rclr" is the robust centred log-ratio transform. It takes non-negative abundances to logs,
        centred over each row's positive entries, so that a row's total does not matter. Sparse
        input stays sparse. "auto" adds `presence_` to the positive entries of that, so that an
        absent feature differs from an average one. Of deeply sequenced counts it uses only the
        features with at least 10 reads in most landmarks.
    random_state : int
        Seeds the landmarks, which are the same for any chunking.
    progress : "auto" or bool
        As for `gram`.

    Attributes
    ----------
    landmarks_ : array of m×p, after preprocessing
    landmark_indices_ : array of m
    features_used_ : array of p booleans
    presence_ : float
        How far an absent feature lies below the mean log of a row: 3 for "auto", unless a
        classifier chooses another value, and otherwise 0.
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
        n_components: int | None = 10,
        *,
        n_landmarks: int = 200,
        landmark_indices: ArrayLike | None = None,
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
    def fit(self, X: Data, y: Data = None, *, feature_names: ArrayLike | None = None) -> Self:
        """Draw the landmarks, and compute their diffusion modes.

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
        rows = self._open_training_rows(X, feature_names)
        job = self._make_job(Dataset.of(rows))
        landmarks = run(job, self._map_method(job))
        # The fit has seen only the landmarks. Rows in memory are cheap enough to check in full.
        if not is_lazy(rows.values):
            finite_numbers(rows.values, "X", rows.names)
            if landmarks.geometry.settings.rclr:
                require_abundances(rows.values, rows.names, warn)
        if len(landmarks.geometry.eigenvalues) == 0:
            warn("No diffusion mode is above eig_floor, so there are no coordinates.")
        self._store_landmarks(landmarks, rows)
        return self

    def plan(self, X: Data, y: Data = None) -> Plan:
        """Return what the fit will cost. Reads no rows."""
        X, y, _ = split_table(X, y, None)
        labels = {"y": open_targets(y)} if is_classifier(self) else {}
        rows = self._open_training_rows(X, feature_names=None)
        job = self._make_job(Dataset.of(rows, None, **labels))
        return self._map_method(job).plan(job)

    def transform(self, X: Data, *, feature_names: ArrayLike | None = None) -> Data:
        """Return each row's diffusion coordinates, Ψ.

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
        rows, extension = self._open_with_extension(X, feature_names)
        output_kind = self._output_kind(rows)
        coordinates = self._map_rows(rows, extension, row_shape=(len(self.eigenvalues_),))
        if output_kind == "pandas" and _is_series(X):
            # scikit-learn would take the index of one specimen, its features, for that of rows.
            frame_type = type(X.to_frame())
            return frame_type(coordinates, index=[X.name])
        return coordinates

    def fit_transform(
        self, X: Data, y: Data = None, *, feature_names: ArrayLike | None = None
    ) -> Data:
        """`fit`, then `transform` of the same rows."""
        self.fit(X, y, feature_names=feature_names)
        return self.transform(X, feature_names=feature_names)

    @property
    def landmarks_(self) -> Array:
        return self._geometry.landmarks

    @property
    def features_used_(self) -> Array:
        feature_mask = self._geometry.feature_mask
        return np.ones(self.n_features_in_, bool) if feature_mask is None else feature_mask

    @property
    def presence_(self) -> float:
        return self._geometry.settings.presence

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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.preprocess is not None
        return tags

    def _runner(self) -> Runner:
        return Runner(checked_progress(self.progress))

    def _open_training_rows(self, X: Data, feature_names: ArrayLike | None) -> Input:
        """Open X, and refuse duplicate names, which later inputs could not be matched with."""
        rows = open_named(X, feature_names)
        require_distinct(rows.names or ())
        return rows

    def _make_job(self, dataset: Dataset) -> Job:
        """Return the pipeline's description of a fit on these rows, which are not encoded."""
        options = Options(progress=checked_progress(self.progress))
        if self.landmark_indices is not None:
            # The indices are checked against the number of rows.
            dataset = count_rows(dataset, self._runner())
        return Job(dataset, Targets(labels=True), options, EncoderSpec(dataset.width))

    def _map_method(self, job: Job) -> DiffusionMapMethod:
        """Check the constructor's arguments, and return the method that fits the map."""
        preprocess = arguments.choice("preprocess", self.preprocess, ("auto", "rclr", None))
        settings = DiffusionSettings(
            n_components=self._max_modes(),
            diffusion_time=arguments.number("diffusion_time", self.diffusion_time),
            eig_floor=arguments.number("eig_floor", self.eig_floor),
            eps=arguments.number("eps", self.eps, positive=True),
            rclr=preprocess is not None,
            presence=DEFAULT_PRESENCE if preprocess == "auto" else 0.0,
        )
        gamma = None if self.gamma is None else arguments.number("gamma", self.gamma, positive=True)
        return DiffusionMapMethod(
            settings=settings,
            gamma=gamma,
            corrects_depth=preprocess == "auto",
            landmark_draw=self._landmark_draw(n_rows=job.dataset.X.shape[0]),
            choices=self._choices(),
        )

    def _max_modes(self) -> int:
        return arguments.integer("n_components", self.n_components)

    def _choices(self) -> Choices:
        """Return what labels are to choose. A transformer has none."""
        return Choices(presence=False, modes=False, penalties=False)

    def _landmark_draw(self, n_rows: int) -> RowDraw:
        """Return which rows to read as landmarks. Any labels come too, to compare their depths."""
        sources = ("X", "y")
        if self.landmark_indices is None:
            n_landmarks = arguments.integer("n_landmarks", self.n_landmarks, minimum=2)
            return RowDraw(n_landmarks, arguments.seed(self.random_state), sources)
        indices = np.array(self.landmark_indices)
        is_integer_list = indices.ndim == 1 and indices.dtype.kind in "iu"
        is_valid = (
            is_integer_list
            and len(indices) >= 2
            and len(np.unique(indices)) == len(indices)
            and indices.min() >= 0
        )
        if not is_valid or indices.max() >= n_rows:
            raise ValueError(
                f"landmark_indices must be at least 2 distinct integers from 0 to {n_rows - 1}, "
                f"got {indices}."
            )
        return RowDraw(len(indices), names=sources, given=indices.astype(np.int64))

    def _store_landmarks(self, landmarks: FittedLandmarks, rows: Input) -> None:
        """Set the fitted attributes, with the number and the names of the columns."""
        self._geometry = landmarks.geometry
        self.landmark_indices_ = landmarks.row_numbers
        self._set_schema(landmarks.geometry.landmarks.shape[1], rows.names, rows.table_format)

    def _open_with_extension(
        self, X: Data, feature_names: ArrayLike | None
    ) -> tuple[Input, Extension]:
        """Open the columns of X that the model knows. Return them, and Ψ as a function of them.

        Columns are matched by name if both the fit and X have names, and otherwise by position.
        """
        check_is_fitted(self)
        position_of_name = {name: position for position, name in enumerate(self._names or ())}
        rows = open_named(
            self._as_table(X),
            feature_names,
            position_of_name or None,
            self._input_request.table_format,
        )
        if rows.columns is None or not position_of_name:
            self._require_fitted_width(rows.values.shape[1])
            return rows, self._with_checks(self._geometry.extension(), rows, slice(None))

        require_distinct(rows.columns)
        columns = np.array([position_of_name[name] for name in rows.columns], dtype=int)
        if len(columns) == len(position_of_name):
            extension = self._geometry.extension(columns)
        else:
            extension = self._panel_extension(columns)
        return rows, self._with_checks(extension, rows, columns)

    def _as_table(self, X: Data) -> Data:
        """Return a single specimen, given as a Series or a 1-d DataArray, as a table of one row."""
        if hasattr(X, "dims") and len(X.dims) == 1:
            X = X.to_series()
        if _is_series(X) and hasattr(self, "feature_names_in_"):
            return X.to_frame().T
        return X

    def _require_fitted_width(self, width: int) -> None:
        if width != self.n_features_in_:
            raise ValueError(
                f"X has {width} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. To use another panel, name the "
                "features both when fitting and here."
            )

    def _with_checks(self, extension: Extension, rows: Input, columns: Array | slice) -> Extension:
        """Return the extension as tasks run it: it names bad columns, and warns of shallow rows."""
        extension = for_tasks(extension, rows.names)
        if not extension.uses_rclr:
            return extension
        landmark_richness = self._geometry.is_detected[:, columns].sum(axis=1)
        return replace(extension, landmark_richness=landmark_richness)

    def _panel_extension(self, columns: Array) -> Extension:
        """Return the coordinates from only the features at these positions, with a warning."""
        if self._geometry.count_used(columns) == 0:
            examples = self._missing_names(columns)
            raise ValueError(f"X has none of the model's features, such as {examples}.")
        self._warn_of_missing_features(columns, "The coordinates are aligned to the training ones.")
        return self._geometry.aligned_extension(columns)

    def _missing_names(self, columns: Array) -> list[str]:
        """Return the first few names of the features that are not at these positions."""
        return np.delete(self.feature_names_in_, columns)[:_N_NAMES_IN_MESSAGE].tolist()

    def _warn_of_missing_features(self, columns: Array, consequence: str) -> None:
        warn(
            f"{self.n_features_in_ - len(columns)} of the model's {self.n_features_in_} features "
            f"are missing from X, such as {self._missing_names(columns)}. {consequence}"
        )

    def _map_rows(
        self,
        rows: Input,
        function: Callable[[Matrix], Array],
        row_shape: Shape,
        dtype: DTypeLike = float,
    ) -> Data:
        """Apply a function to all rows, lazily if they are lazy. It gives `row_shape` for each."""
        return map_rows(rows, function, row_shape, dtype, task_size_for(self._geometry), "embed")


def _is_series(X: Data) -> bool:
    return hasattr(X, "iloc") and X.ndim == 1
