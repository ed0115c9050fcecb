"""How much a fitted model's scores depend on each input column."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from dask_rff.diffusion.classifier import DiffusionClassifier
from dask_rff.diffusion.geometry import EditedRows, Extension
from dask_rff.diffusion.rarefaction import thinned
from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.runner import Runner, checked_progress
from dask_rff.engine.sampling import RowDraw, Sample, draw_sample, placing_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.estimator import Model
from dask_rff.fit.permutation import PermutationSums, Rescorer
from dask_rff.inputs.columns import records_as_frame
from dask_rff.inputs.frames import is_frame
from dask_rff.inputs.opening import Input, column_names, open_input
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix, Names

_SAMPLE_SIZE = 2000
# A row is scored once for each column, so even a few rows are worth a task.
_TASK_SIZE = TaskSize(block_size=64, shortest=256, longest=8192)


def importance(
    model: Any,
    X: Data,
    *,
    max_rows: int | None = _SAMPLE_SIZE,
    random_state: Any = 0,
    feature_names: Any = None,
) -> Array:
    """For each column of X, how far the scores move when it takes a random other row's value.

    The scores are a model's outputs before any link (of two classes' outputs, their difference),
    or a diffusion map's coordinates. Their move is its Euclidean length, averaged over the rows.
    No y is needed: this measures what the model uses, whether or not it is right to. Correlated
    columns share their importance. It costs one sampling read, and a prediction of the sample for
    each column; a diffusion model updates its distances instead, which is far quicker.

    Parameters
    ----------
    model : fitted model or search of this library
    X : table or array of N×p
        Anything that the model can score. With an encoder, a column counts as one however many
        it is encoded as.
    max_rows : int or None
        The size of the sample. None averages over every row, in one more read.
    random_state : int
        Seeds the sample and the swaps, which are the same for any chunking.
    feature_names : list of p names, optional
        For a diffusion model, the names of the columns of a bare array.

    Returns
    -------
    array of p
        In the order of X's columns and the units of the scores; 0 for a column that is not used.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import KernelRidge, importance
    >>> X = np.random.default_rng(0).normal(size=(500, 3))
    >>> model = KernelRidge().fit(X, np.sin(X[:, 2]) + 0.3 * X[:, 0])
    >>> importance(model, X).argsort()[::-1].tolist()
    [2, 0, 1]
    """
    return named_importance(model, X, max_rows, random_state, feature_names)[0]


def named_importance(
    model: Any, X: Data, max_rows: int | None = _SAMPLE_SIZE, seed: Any = 0, given: Any = None
) -> tuple[Array, Names]:
    """Return the importance of each column of X, and the columns' names if they have any."""
    size = _SAMPLE_SIZE if max_rows is None else arguments.integer("max_rows", max_rows, minimum=2)
    view, seed = View.of(model, X := table_for(fitted_model(model), X), given), arguments.seed(seed)
    drawn, draw = view.sample(size, seed)
    dataset, numbers = drawn.dataset, drawn.numbers_of(draw)
    if len(numbers) < 2:
        raise ValueError("X has 1 row, but a column needs at least 2 to take another's value.")
    sample = drawn.rows(draw).X
    with placing_errors(numbers):
        before = view.scores(sample)
    if max_rows is not None:
        # The sample's scores stand in for y, so that they are not found, or warned of, twice.
        dataset = Dataset({"X": sample, "y": before})
    kind: type[PermutationSums] = (
        _DiffusionPermutationSums if isinstance(view.scores, Extension) else PermutationSums
    )
    swaps = kind(view.scores, sample, view.inputs, view.rows.values.shape[1], seed)
    totals = run_pass(Pass("importance", dataset, swaps, add, _TASK_SIZE, view.runner))
    places, names = in_columns_of(X, given, view.rows.names, len(totals))
    return np.append(totals / dataset.X.shape[0], 0)[places], names


def in_columns_of(X: Data, given: Any, used: Names, width: int) -> tuple[Array, Names]:
    """Return the place of each column of X among those that a model picked, or -1; and its name."""
    if used is not None and given is None:
        table = records_as_frame(X, used)
        given = column_names((table if is_frame(table) else open_input(table, raw=True)).columns)
    if used is None or given is None or (names := tuple(map(str, given))) == used:
        return np.arange(width), used
    places = {name: place for place, name in enumerate(used)}
    return np.array([places.get(name, -1) for name in names]), names


@dataclass(frozen=True, eq=False)
class View:
    """Some rows as a fitted model opens them, and its scores as a function of their numbers."""

    model: Any
    rows: Input
    scores: Callable[[Matrix], Array]

    @classmethod
    def of(cls, model: Any, X: Data, feature_names: Any = None) -> Self:
        model = fitted_model(model)
        if isinstance(model, DiffusionMap):
            if isinstance(model, DiffusionClassifier):
                rows, scorer = model._scorer(X, feature_names)
                extension = scorer.extension
            else:
                rows, extension = model._match(X, feature_names)
            return cls(model, rows, extension)
        if feature_names is not None:
            raise TypeError("Only diffusion models take feature_names. Pass X as a DataFrame.")
        own = model._routed()
        scores = own.margin if is_classifier(model) and len(own.coef) == 2 else own.scores
        return cls(model, model._open(X), scores)

    @property
    def runner(self) -> Runner:
        return Runner(checked_progress(self.model.progress))

    @property
    def inputs(self) -> Array:
        """For each column that is scored, the position of the input column from which it comes."""
        if self.rows.encoding is None:
            return np.arange(self.rows.values.shape[1])
        return np.array([source for source, _ in self.model._encoding.sources])

    def sample(self, size: int, seed: int, /, **others: Input) -> tuple[Sample, RowDraw]:
        """Read up to `size` random rows, with those of any other inputs."""
        dataset, draw = Dataset.of(self.rows, None, **others), RowDraw(size, seed, ("X", *others))
        return draw_sample(dataset, [draw], self.runner), draw


def fitted_model(model: Any) -> Any:
    """Return the model itself, or the best estimator of a search or a self-tuning model."""
    check_is_fitted(model)
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, Model | DiffusionMap):
        raise TypeError(
            f"model must be a model or search of dask_rff that predicts from an X, got {model!r}."
        )
    return model


def table_for(model: Any, X: Data) -> Data:
    """Return any kind of table as a frame, so that a file is opened only once."""
    return model._wanted.frame(X)


@dataclass(frozen=True, eq=False)
class _DiffusionPermutationSums(PermutationSums):
    """Swaps values between rarefied rows, and updates the distances to the landmarks."""

    scores: Extension

    def preprocessed(self, X: Matrix) -> Matrix:
        return thinned(X, self.scores.reads)

    def rescorer(self, X: Matrix) -> Rescorer:
        return EditedRows(self.scores, X)
