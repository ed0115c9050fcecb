"""`TableEncoder`, and how a job takes one that may or may not be fitted."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from dask_rff.encoding.learning import Settings
from dask_rff.encoding.table import Encoding
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.passes import counted
from dask_rff.engine.rows import Rows, checked_weights
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import checked_rows, draw_weighted, gather, placing_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.inputs.columns import Wanted, open_rows
from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.opening import Input, holds_text, open_targets
from dask_rff.inputs.schema import Reusable, reused
from dask_rff.maths.targets import Targets
from dask_rff.utils.arrays import Array, Data, Matrix
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn


@saved_as("TableEncoder", encoding="_fitted_encoding")
class TableEncoder(OneToOneFeatureMixin, TransformerMixin, Reusable):
    """Makes numbers of a table with text, dates and gaps, on a scale that suits a kernel.

    Use it by itself, or as the `encoder=` of a feature map, with which it is then fitted, run and
    saved. Fitting is one sampling read. Later tables are matched by column name, in any order, and
    their other columns are ignored.

    A number becomes the mean of its standard score, softened to stay below 3, and its standardised
    rank. A gap becomes 0, and a 0/1 column marks it if the sample had any. Text, categoricals and
    booleans get a 0/1 column for each frequent level; rare and unseen levels are all zeros. A date
    gives its time, weekday and hour. Text that mostly looks like numbers or dates is parsed, or
    refused at the first cell that cannot be. Constant columns, and text that is nearly all
    distinct, are dropped.

    Parameters
    ----------
    categorical : list of column names or positions, optional
        Columns whose values are levels whatever they look like, such as postcodes.
    max_categories : int
        The most 0/1 columns that one input column gets.
    target_means : bool
        Add the smoothed mean of y for each level, and for each value of a number column or day of
        a date column with many repeats. For labels, add the shares of up to 8 classes; outside a
        model, y counts as labels if it is text. Rows that are being fitted, in a model's `fit` or
        in `fit_transform`, get means from which their own y is left out. In a model's `fit` the
        means follow `sample_weight`.
    sample_size : int
        The number of rows from which everything is learnt.
    random_state : int
        Seeds the sample, and the folds of the target means.

    Attributes
    ----------
    report_ : pandas.DataFrame
        For each input column its `kind` ("number", "categories", "date" or "dropped"), the `width`
        of its encoding, and the `detail` of what was made of it or why it was dropped.
    input_columns_ : array of int
        For each encoded column, the position of the input column from which it comes.
    n_features_in_, feature_names_in_

    Examples
    --------
    >>> import pandas as pd
    >>> from dask_rff import KernelRidge, RandomFourierFeatures, TableEncoder
    >>> table = pd.DataFrame({"size": [1.0, None, 3.0], "town": ["Ayr", "Ely", "Ayr"], "n": 7})
    >>> TableEncoder().fit(table).get_feature_names_out().tolist()
    ['size', 'size:missing', 'town=Ayr', 'town=Ely']
    >>> model = KernelRidge(RandomFourierFeatures(encoder=TableEncoder())).fit(table, [1, 2, 3])
    >>> model.features_.encoder_.report_["kind"].tolist()
    ['number', 'categories', 'dropped']
    """

    _fitted_encoding: Encoding

    def __init__(
        self,
        *,
        categorical: Any = None,
        max_categories: int = 30,
        target_means: bool = False,
        sample_size: int = 50_000,
        random_state: Any = 0,
    ) -> None:
        self.categorical = categorical
        self.max_categories = max_categories
        self.target_means = target_means
        self.sample_size = sample_size
        self.random_state = random_state

    def fit(self, X: Data, y: Data = None) -> Self:
        """Learn the encoding from a sample of the table.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N or N×P, or the name of a column of X, optional
            It is needed for target means. A column that is y is left out.

        Returns
        -------
        self
        """
        self._fit(X, y)
        return self

    def transform(self, X: Data) -> Any:
        """Encode the rows.

        Parameters
        ----------
        X : table, path or array of N×p

        Returns
        -------
        array of float64
            With the columns of `get_feature_names_out`. Lazy for Dask or Zarr input.
        """
        return self._transform(self._open(X))

    def fit_transform(self, X: Data, y: Data = None) -> Any:
        """Fit and return the encoded rows, in which no target mean holds the row's own y."""
        return self._transform(self._fit(X, y))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the encoded columns, such as "age", "age:missing" or "town=Ely"."""
        inputs = super().get_feature_names_out(input_features)
        return np.array([f"{inputs[i]}{suffix}" for i, suffix in self._encoding.sources], object)

    @property
    def input_columns_(self) -> Array:
        return np.array([position for position, _ in self._encoding.sources])

    @property
    def report_(self) -> pd.DataFrame:
        columns, means = self._encoding.columns, self._encoding.means
        details = [column.describe() for column in columns]
        for position in means.inputs if means else ():
            details[position] += f", target means for {columns[position].n_groups:,}"
        facts = {
            "kind": [column.kind for column in columns],
            "width": np.bincount(self.input_columns_, minlength=len(columns)),
            "detail": details,
        }
        return pd.DataFrame(facts, index=self._names)

    @property
    def _encoding(self) -> Encoding:
        check_is_fitted(self)
        return self._fitted_encoding

    def _fit(self, X: Data, y: Data) -> Input:
        """Return X with the encoding for the rows that were fitted."""
        opened, y = open_rows(X, y, wanted_by(unfitted := clone(self)))
        pending = PendingEncoder(unfitted, opened)
        dataset, sample = pending.sample(pending.dataset(opened, y), 0, 0, Runner())
        self._fitted_encoding, self._is_current = sample.encoder._encoding, True
        self._check_schema(opened, record=True)
        return fitted_rows(opened, dataset, sample.encoder)

    def _transform(self, rows: Input) -> Any:
        self._output_kind(rows)
        width = self._encoding.width
        return map_rows(rows, np.asarray, (width,), float, TaskSize.of(width), "encode")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted_encoding")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.target_tags.required = self.target_means is True
        return tags


class PendingEncoder:
    """The encoder of a job, checked against X before any row is read.

    X is None for the encoder of a fitted map, which checks the columns itself.
    """

    def __init__(self, encoder: Any, X: Input | None) -> None:
        encoder, is_fitted = reused(encoder)
        if not isinstance(encoder, TableEncoder):
            raise TypeError(f"encoder must be None or a TableEncoder(), got {encoder!r}.")
        self._encoder: TableEncoder = copy.copy(encoder) if is_fitted else clone(encoder)
        if X is not None:
            self._encoder._check_schema(X, record=not is_fitted)
        self._settings = None if is_fitted or X is None else Settings.checked(encoder, X)
        self.fitted = self._encoder if is_fitted else None

    @property
    def width(self) -> int:
        """The number of encoded columns, which until the encoder is fitted is a guess."""
        return self._settings.likely_width if self._settings else self._encoder._encoding.width

    @property
    def has_target_means(self) -> bool:
        if self._settings is None:
            return self._encoder._encoding.means is not None
        return self._settings.target_means

    def dataset(self, X: Input, y: Data) -> Dataset:
        """Return the rows for a transformer's fit, which looks at y only to learn target means."""
        needs_y = self.fitted is None and self.has_target_means
        return Dataset.of(X, y=open_targets(y)) if needs_y else Dataset.of(X)

    def encoded(self, dataset: Dataset) -> Dataset:
        """Return the dataset as it is to be fitted, if the encoder is fitted already."""
        if self.fitted is None:
            return dataset
        return replace(dataset, encoding=self.fitted._encoding.out_of_fold())

    def warn_of_reuse(self) -> None:
        means = self.fitted and self.fitted._encoding.means
        if means and means.needs_row_numbers:
            warn(
                "The encoder's target means were fitted earlier, on rows of which many are alike. "
                "It cannot tell which of those it now meets, so it must withhold their means from "
                "this fit. Fit in one call with an unfitted encoder, or set target_means=False."
            )

    def sample(
        self,
        dataset: Dataset,
        size: int,
        seed: int,
        runner: Runner,
        names: tuple[str, ...] = ("X",),
        targets: Targets | None = None,
    ) -> tuple[Dataset, Rows]:
        """Fit the encoder and draw another sample, as `draw_sample` would, in the same read.

        The dataset that is returned encodes its rows, and the sample comes with the encoder.
        """
        dataset, fitted, numbers, taken = self.draw(dataset, size, seed, runner, names, targets)
        return dataset, replace(checked_rows(dataset, taken, numbers), encoder=fitted)

    def draw(
        self,
        dataset: Dataset,
        size: int,
        seed: int,
        runner: Runner,
        names: tuple[str, ...],
        targets: Targets | None,
    ) -> tuple[Dataset, TableEncoder, Array, dict[str, Matrix]]:
        """As `sample`, but return the encoder, the rows' numbers and their values as they are."""
        settings, dataset = self._settings, counted(dataset, runner)
        assert settings is not None
        draws = [(settings.sample_size, settings.seed), (size, seed)]
        own, other = draw_weighted(dataset, draws, runner)
        # In order, so that an error names the first cell at fault.
        own, rows = np.sort(own), np.union1d(own, other)
        wanted = {*names, *["y", "sample_weight"] * settings.target_means}
        sources = {name: source for name, source in dataset.sources.items() if name in wanted}
        taken = gather(Dataset(sources), rows, runner)

        def part(numbers: Array, kept: Any) -> dict[str, Matrix]:
            is_all = np.array_equal(numbers, rows)
            return {
                n: taken[n] if is_all else taken[n][np.searchsorted(rows, numbers)] for n in kept
            }

        learnt = part(own, sources)
        with placing_errors(own):
            kept = fitting = settings.learn(learnt["X"])
            if settings.target_means:
                targets = targets or Targets(labels=holds_text(learnt["y"]))
                targets = replace(targets, names=dataset.outputs)
                weights = checked_weights(learnt.get("sample_weight", np.ones(len(own))))
                sample = Rows(learnt["X"], learnt["y"], weights)
                kept, fitting = settings.add_means(kept, sample, own, targets)
        fitted, dataset = copy.copy(self._encoder), replace(dataset, encoding=fitting)
        fitted._fitted_encoding, fitted._is_current = kept, True
        return dataset, fitted, other, part(other, names)


def wanted_by(encoder: Any) -> Wanted:
    """Return what the `encoder=` of a map asks of a table, whether or not it is fitted."""
    encoder, is_fitted = reused(encoder)
    if is_fitted:
        return replace(encoder._wanted, raw=True)
    listed: Any = getattr(encoder, "categorical", None)
    return Wanted(encoder is not None, Reading.with_text(listed if np.ndim(listed) == 1 else ()))


def fitted_rows(X: Input, dataset: Dataset, encoder: TableEncoder | None) -> Input:
    """Return X as `fit_transform` maps it, given the dataset on which it has just been fitted."""
    if encoder is None or encoder._encoding.means is None:
        return replace(X, encoding=encoder and encoder._encoding)
    # Folds may go by the numbers of the rows, which only the dataset has counted.
    return replace(X, values=dataset.X, encoding=dataset.encoding)
