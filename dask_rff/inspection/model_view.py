"""One interface to every kind of fitted model, for the functions that explain or plot one.

A *score* is a model's output before any inverse link, or a diffusion map's coordinate. *Encoded*
rows are the numbers that a model computes on. An encoder may turn one input column, such as a date,
into several encoded columns; without an encoder the two are the same.

`importance.py`, `contributions.py` and `plot/` use this, so that they need not know how each
family of models opens and scores its rows.

P is the number of outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from dask_rff.diffusion.classifier import DiffusionClassifier
from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.encoding.columns import ColumnEncoder
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner, checked_progress
from dask_rff.engine.sampling import RowDraw, Sample, draw_sample
from dask_rff.fit.estimator import Model
from dask_rff.inputs.columns import records_as_frame
from dask_rff.inputs.frames import is_frame
from dask_rff.inputs.opening import Input, column_names, open_input
from dask_rff.utils.arrays import Array, Data, Matrix, Names

# The position of a column of X that the model does not use. As an index it picks the last entry
# of an array, where callers keep a zero.
UNUSED = -1


@runtime_checkable
class TableEncoding(Protocol):
    """What the explanations need to know of a model's fitted encoder."""

    @property
    def columns(self) -> tuple[ColumnEncoder, ...]:
        """The encoder of each input column."""

    @property
    def sources(self) -> list[tuple[int, str]]:
        """For each encoded column, the position of its input column, and the suffix of its name."""


def fitted_model(model: BaseEstimator) -> Model | DiffusionMap:
    """Return the fitted model itself, or the best estimator of a search or a self-tuning model."""
    check_is_fitted(model)
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, Model | DiffusionMap):
        raise TypeError(
            f"model must be a model or search of dask_rff that predicts from an X, got {model!r}."
        )
    return model


def open_table(model: Model | DiffusionMap, X: Data) -> Data:
    """Return any kind of table as a frame, so that a file is opened only once."""
    return model._input_request.open_frame(X)


@dataclass(frozen=True, eq=False)
class ModelView:
    """A fitted model, the columns of X that it uses, and its scores as a function of those."""

    model: Model | DiffusionMap
    # X as the model opens it. No row has been read yet.
    rows: Input
    # Takes n encoded rows to their n or n×P scores. For a diffusion model it is an `Extension`.
    scores: Callable[[Matrix], Array]

    @classmethod
    def of(cls, model: BaseEstimator, X: Data, feature_names: ArrayLike | None = None) -> Self:
        """Open X as the model would to predict. Two classes have one score, their difference."""
        model = fitted_model(model)
        if isinstance(model, DiffusionClassifier):
            rows, scorer = model._open_with_scorer(X, feature_names)
            return cls(model, rows, scorer.extension)
        if isinstance(model, DiffusionMap):
            rows, extension = model._open_with_extension(X, feature_names)
            return cls(model, rows, extension)
        if feature_names is not None:
            raise TypeError("Only diffusion models take feature_names. Pass X as a DataFrame.")
        predictor = model._routed()
        is_binary = is_classifier(model) and len(predictor.coef) == 2
        return cls(model, model._open(X), predictor.margin if is_binary else predictor.scores)

    @property
    def runner(self) -> Runner:
        """What runs Dask graphs, with the model's own setting for progress bars."""
        return Runner(checked_progress(self.model.progress))

    @property
    def n_inputs(self) -> int:
        """The number of input columns that the model takes from X."""
        return self.rows.values.shape[1]

    @property
    def encoding(self) -> TableEncoding | None:
        """The model's fitted encoder, or None if it takes the numbers of X as they are."""
        encoding = self.model._encoding
        assert encoding is None or isinstance(encoding, TableEncoding)
        return encoding

    @property
    def input_of_column(self) -> Array:
        """For each encoded column, the position of the input column that it comes from."""
        encoding = self.encoding
        if encoding is None:
            return np.arange(self.n_inputs)
        return np.array([position for position, _ in encoding.sources])

    def sample(self, size: int, seed: int, y: Input | None = None) -> tuple[Sample, RowDraw]:
        """Read up to `size` random rows, with their y if given. The draw finds them again."""
        targets = {} if y is None else {"y": y}
        dataset = Dataset.of(self.rows, None, **targets)
        draw = RowDraw(size, seed, ("X", *targets))
        return draw_sample(dataset, [draw], self.runner), draw

    def match_columns(self, X: Data, feature_names: ArrayLike | None = None) -> tuple[Array, Names]:
        """Return each column of X's position among the model's inputs, or `UNUSED`; and X's names.

        A model picks its columns by name, so X may have them in another order and among others.
        The positions put a result for each input back into the order of X.
        """
        input_names = self.rows.names
        if input_names is None:
            return np.arange(self.n_inputs), None
        names = _names_of_columns(X, input_names, feature_names)
        if names is None or names == input_names:
            return np.arange(self.n_inputs), input_names
        position_of_name = {name: position for position, name in enumerate(input_names)}
        return np.array([position_of_name.get(name, UNUSED) for name in names]), names


def _names_of_columns(X: Data, input_names: Names, feature_names: ArrayLike | None) -> Names:
    """Return the names of all the columns of X, used or not, if it has any."""
    if feature_names is not None:
        return tuple(map(str, np.asarray(feature_names, dtype=object)))
    table = records_as_frame(X, input_names)
    if not is_frame(table):
        table = open_input(table, raw=True)
    return column_names(table.columns)
