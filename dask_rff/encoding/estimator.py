"""`TableEncoder`, and the step of a fit in which the sample settles the encoding."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from dask_rff.encoding.learning import Settings
from dask_rff.encoding.table import Encoding
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, Sample, draw_sample
from dask_rff.engine.spans import TaskSize
from dask_rff.inputs.columns import Wanted, open_rows
from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.opening import Input, open_targets
from dask_rff.inputs.schema import Reusable, reused
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.atomic import atomic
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
    booleans get a 0/1 column for each frequent level; rare and unseen levels are all zeros, as is
    any that only one row has. A date gives its time, weekday and hour. Text that mostly looks like
    numbers or dates is parsed, or refused at the first cell that cannot be. Constant columns, and
    text that is nearly all distinct, are dropped.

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
    >>> table = pd.DataFrame({"size": [1.0, None, 3.0, 2.0], "town": ["Ayr", "Ely"] * 2, "n": 7})
    >>> TableEncoder().fit(table).get_feature_names_out().tolist()
    ['size', 'size:missing', 'town=Ayr', 'town=Ely']
    >>> model = KernelRidge(RandomFourierFeatures(encoder=TableEncoder())).fit(table, range(4))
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

    @atomic
    def _fit(self, X: Data, y: Data) -> Input:
        """Return X with the encoding for the rows that were fitted."""
        opened, y, _ = open_rows(X, y, wanted_by(unfitted := clone(self)))
        spec = encoder_spec(unfitted, opened)
        sample = draw_sample(spec.dataset(opened, y), spec.draws, Runner())
        fitted, sample = spec.learn(sample, None)
        self._fitted_encoding, self._is_current = fitted._encoding, True
        self._check_schema(opened, record=True)
        return fitted_rows(opened, sample.dataset, fitted)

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


@dataclass(frozen=True, eq=False)
class EncoderSpec:
    """How a job encodes X: with no encoder, with a fitted one, or with one that it is to fit."""

    # The number of columns that the map will see. It is a guess while there are `settings`.
    width: int
    encoder: Any = None
    settings: Settings | None = None

    @property
    def draws(self) -> list[RowDraw]:
        return [self.settings.draw] if self.settings else []

    @property
    def encoding(self) -> Encoding | None:
        """What encodes the rows that are being fitted, if the encoder was fitted beforehand."""
        is_fitted = self.encoder is not None and self.settings is None
        return self.encoder._encoding.out_of_fold() if is_fitted else None

    @property
    def has_target_means(self) -> bool:
        if self.settings:
            return self.settings.target_means
        return self.encoding is not None and self.encoding.means is not None

    def dataset(self, X: Input, y: Data, is_y_welcome: bool = False) -> Dataset:
        """Return the rows for a transformer's fit, with y if that can be of use."""
        needs_y = (self.settings and self.has_target_means) or (is_y_welcome and y is not None)
        others = {"y": open_targets(y)} if needs_y else {}
        return Dataset.of(replace(X, encoding=self.encoding), None, **others)

    def learn(self, sample: Sample, targets: Targets | None) -> tuple[Any, Sample]:
        """Return the fitted encoder, if any, and the sample, whose rows it now encodes."""
        if self.settings is None:
            if self.has_target_means and self.encoder._encoding.means.needs_row_numbers:
                warn(
                    "The encoder's target means were fitted earlier, on rows of which many are "
                    "alike. It cannot tell which of those it now meets, so it must withhold their "
                    "means from this fit. Fit in one call with an unfitted encoder, or set "
                    "target_means=False."
                )
            return self.encoder, sample
        fitted, (kept, fitting) = copy.copy(self.encoder), self.settings.learn(sample, targets)
        fitted._fitted_encoding, fitted._is_current = kept, True
        return fitted, replace(sample, dataset=replace(sample.dataset, encoding=fitting))


def encoder_spec(encoder: Any, X: Input) -> EncoderSpec:
    """Check what was given as `encoder=` against the columns of X. No row is read."""
    if encoder is None:
        return EncoderSpec(X.values.shape[1])
    encoder, is_fitted = reused(encoder)
    if not isinstance(encoder, TableEncoder):
        raise TypeError(f"encoder must be None or a TableEncoder(), got {encoder!r}.")
    own = copy.copy(encoder) if is_fitted else clone(encoder)
    own._check_schema(X, record=not is_fitted)
    if is_fitted:
        return EncoderSpec(own._encoding.width, own)
    settings = Settings.checked(encoder, X)
    return EncoderSpec(settings.likely_width, own, settings)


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
