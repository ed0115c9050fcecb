"""`TableEncoder`, and `EncoderSpec`, through which a larger fit runs one.

An encoder is usually the `encoder=` of a feature map. It is then fitted on the same sampling read
as the map: the fit asks `encoder_spec` for an `EncoderSpec`, reads the rows that its `draws` name,
and hands them to its `fit`. `TableEncoder.fit` takes the same three steps by itself.

There are N rows and P outputs.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_rff.encoding.fitting import EncoderSettings
from dask_rff.encoding.table import Encoding
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, Sample, draw_sample
from dask_rff.engine.spans import TaskSize
from dask_rff.inputs.columns import InputRequest, open_rows
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.opening import Input, open_targets
from dask_rff.inputs.schema import Reusable, unwrap_fitted
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn


@saved_as("TableEncoder", encoding="_fitted_encoding")
class TableEncoder(OneToOneFeatureMixin, TransformerMixin, Reusable):
    """Encodes a table with text, dates and missing values as numbers, scaled to suit a kernel.

    Use it by itself, or as the `encoder=` of a feature map, with which it is then fitted, run and
    saved. Fitting is one sampling read. Later tables are matched by column name, in any order, and
    their other columns are ignored.

    A number becomes the average of its z-score, soft-clipped to ±3, and its standardised rank. A
    missing value becomes 0, with an indicator column if the sample had any. Text, categoricals and
    booleans are one-hot encoded for their frequent categories. Rare and unseen categories are all
    zeros, as is any that only one row has. A date gives its time, weekday and time of day. Text
    that mostly looks like numbers or dates is parsed, or refused at the first cell that cannot be.
    Constant columns, and text that is nearly all distinct, are dropped.

    Parameters
    ----------
    categorical : list of column names or positions, optional
        Columns that are categorical whatever their values look like, such as postcodes.
    max_categories : int
        The largest number of one-hot columns for one input column.
    target_means : bool
        Add a target encoding: the smoothed mean of y for each category, and for each value of a
        numeric column or day of a date column with many repeats. For labels, add the shares of up
        to 8 classes; outside a model, y counts as labels if it is text. Training rows, in a model's
        `fit` or in `fit_transform`, get out-of-fold means, which leave out their own y. In a
        model's `fit` the means are weighted by `sample_weight`.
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
        """Fit, and return the encoded rows. Their target means are out of fold."""
        training_rows = self._fit(X, y)
        return self._transform(training_rows)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the encoded columns, such as "age", "age:missing" or "town=Ely"."""
        input_names = super().get_feature_names_out(input_features)
        names = [f"{input_names[position]}{suffix}" for position, suffix in self._encoding.sources]
        return np.array(names, dtype=object)

    @property
    def input_columns_(self) -> Array:
        return np.array([position for position, _ in self._encoding.sources])

    @property
    def report_(self) -> pd.DataFrame:
        encoders = self._encoding.columns
        details = [encoder.describe() for encoder in encoders]
        means = self._encoding.means
        if means is not None:
            for position in means.input_positions:
                details[position] += f", target means for {encoders[position].n_groups:,}"
        report = {
            "kind": [encoder.kind for encoder in encoders],
            "width": np.bincount(self.input_columns_, minlength=len(encoders)),
            "detail": details,
        }
        return pd.DataFrame(report, index=self._names)

    @property
    def _encoding(self) -> Encoding:
        """The fitted function. Raises scikit-learn's `NotFittedError` before a fit."""
        check_is_fitted(self)
        return self._fitted_encoding

    def _set_encoding(self, encoding: Encoding) -> None:
        """Store the result of a fit, and note that it belongs to the present parameters."""
        self._fitted_encoding = encoding
        self._is_current = True

    @atomic
    def _fit(self, X: Data, y: Data) -> Input:
        """Fit, and return X with the encoding for training rows attached."""
        # A clone is unfitted, so that an earlier fit is not reused.
        unfitted = clone(self)
        table, y, _ = open_rows(X, y, table_request_of(unfitted))
        spec = encoder_spec(unfitted, table)
        sample = draw_sample(spec.dataset(table, y), spec.draws, Runner())
        fitted, sample = spec.fit(sample, None)
        assert fitted is not None
        self._set_encoding(fitted._encoding)
        self._check_schema(table, record=True)
        return with_training_encoding(table, sample.dataset, fitted)

    def _transform(self, rows: Input) -> Any:
        """Return the encoded rows, as a NumPy array or, for lazy input, as a Dask array."""
        # This raises if `set_output` asks for a container that the input cannot give.
        self._output_kind(rows)
        width = self._encoding.width
        # The engine applies the encoding that `rows` carries, so nothing is left to do for a block.
        return map_rows(rows, np.asarray, (width,), float, TaskSize.of(width), "encode")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted_encoding")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.target_tags.required = self.target_means is True
        return tags


@dataclass(frozen=True, eq=False)
class EncoderSpec:
    """How one fit encodes X. There are three cases.

    With no `encoder`, X is numeric already. With an `encoder` but no `settings`, it was fitted
    beforehand and is used as it is. With both, it is still to be fitted on this fit's sample.
    """

    # The number of columns that the feature map will see: an estimate until the encoder is fitted.
    width: int
    # A `TableEncoder`, or None.
    encoder: Any = None
    settings: EncoderSettings | None = None

    @property
    def draws(self) -> list[RowDraw]:
        """The rows that must be sampled to fit the encoder."""
        return [] if self.settings is None else [self.settings.draw]

    @property
    def encoding(self) -> Encoding | None:
        """The encoding for the training rows, if the encoder is fitted already."""
        if self.encoder is None or self.settings is not None:
            return None
        return self.encoder._encoding.out_of_fold()

    @property
    def has_target_means(self) -> bool:
        if self.settings is not None:
            return self.settings.target_means
        return self.encoder is not None and self.encoder._encoding.means is not None

    def dataset(self, X: Input, y: Data, map_can_use_y: bool = False) -> Dataset:
        """Return the rows on which a transformer is fitted.

        They include y if target means are to be fitted, or if it is given and the map can use it.
        """
        encoder_needs_y = self.settings is not None and self.settings.target_means
        other_inputs = {}
        if encoder_needs_y or (map_can_use_y and y is not None):
            other_inputs["y"] = open_targets(y)
        return Dataset.of(replace(X, encoding=self.encoding), None, **other_inputs)

    def fit(self, sample: Sample, targets: Targets | None) -> tuple[TableEncoder | None, Sample]:
        """Fit a copy of the encoder on the sample, unless there is none or it is fitted already.

        Return the fitted encoder, and the sample with the encoding for training rows attached.
        """
        if self.settings is None:
            if self.has_target_means and self.encoder._encoding.means.needs_row_numbers:
                warn(
                    "The encoder's target means were fitted earlier, on rows of which many have "
                    "identical X. It cannot tell which fold those rows were in, so they get no "
                    "target mean in this fit. Fit in one call with an unfitted encoder, or set "
                    "target_means=False."
                )
            return self.encoder, sample

        encodings = self.settings.fit(sample, targets)
        fitted = copy.copy(self.encoder)
        fitted._set_encoding(encodings.reusable)
        dataset = replace(sample.dataset, encoding=encodings.for_training)
        return fitted, replace(sample, dataset=dataset)


def encoder_spec(encoder: object, X: Input) -> EncoderSpec:
    """Validate what was given as `encoder=` against the columns of X. No row is read.

    The result holds a copy, so the user's encoder is never changed.
    """
    if encoder is None:
        return EncoderSpec(X.values.shape[1])
    encoder, is_fitted = unwrap_fitted(encoder)
    if not isinstance(encoder, TableEncoder):
        raise TypeError(f"encoder must be None or a TableEncoder(), got {encoder!r}.")

    if is_fitted:
        fitted = copy.copy(encoder)
        fitted._check_schema(X, record=False)
        return EncoderSpec(fitted._encoding.width, fitted)

    unfitted = clone(encoder)
    unfitted._check_schema(X, record=True)
    settings = EncoderSettings.validate(encoder, X)
    return EncoderSpec(settings.estimated_width, unfitted, settings)


def table_request_of(encoder: Any) -> InputRequest:
    """Return how a table is to be opened for this `encoder=`, which has not been validated yet.

    Any encoder takes the raw columns. A fitted one also fixes their names and formats. For an
    unfitted one, a file's `categorical` columns are read as text, so that "007" keeps its zeros.
    """
    encoder, is_fitted = unwrap_fitted(encoder)
    if is_fitted:
        return replace(encoder._input_request, raw=True)
    categorical: Any = getattr(encoder, "categorical", None)
    text_columns = categorical if np.ndim(categorical) == 1 else ()
    return InputRequest(raw=encoder is not None, table_format=TableFormat.with_text(text_columns))


def with_training_encoding(X: Input, dataset: Dataset, encoder: TableEncoder | None) -> Input:
    """Return X with the encoding that `fit_transform` applies, just after a fit on `dataset`."""
    if encoder is None:
        return replace(X, encoding=None)
    if encoder._encoding.means is None:
        return replace(X, encoding=encoder._encoding)
    # The folds of target means may depend on row numbers, and only the dataset has counted those.
    return replace(X, values=dataset.X, encoding=dataset.encoding)
