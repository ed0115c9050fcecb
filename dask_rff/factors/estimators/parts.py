"""What all five NMF estimators share: reading their parts by name, and storing them in an AnnData.

The *parts* are the Q columns of `basis_` (P×Q), which has a row for each column of Y. A row's
*amounts* say how much of each part it holds.

P is the number of columns of Y.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from dask_rff.factors.basis import TINY
from dask_rff.factors.estimators.inputs import ColumnMatch, match_columns
from dask_rff.inputs.annotated import is_annotated
from dask_rff.inputs.opening import column_names
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Names
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

LOSSES = ("squared", "poisson")


@saved_as(None, "basis_ objective_ objective_history_ n_iter_ converged_ stability_")
class PartsMixin:
    """For an estimator with a `basis_` of P×Q."""

    # The constructor's arguments, which are checked only when the model is fitted.
    rank: int | str | None
    n_init: int
    tol: float
    max_iter: int
    random_state: Any

    basis_: Array

    @property
    def rank_(self) -> int:
        return self.basis_.shape[1]

    def top_features(self, n: int = 10) -> pd.DataFrame:
        """Return the columns of Y that most set each part apart from the others, by name.

        They are ranked by w·log(w / m), for a column's weight w in the part and its mean weight m
        in all parts. By w alone, the same large columns would lead every part.

        Parameters
        ----------
        n : int

        Returns
        -------
        pandas.DataFrame
            A column for each part, with n rows or P if that is less.
        """
        check_is_fitted(self)
        top_columns = self._top_columns(arguments.integer("n", n))
        names = np.array(self._output_names or range(len(self.basis_)), object)
        return pd.DataFrame(names[top_columns]).rename_axis(columns="part")

    def _top_columns(self, n_top: int) -> Array:
        """Return the positions (n_top × Q) of the columns that `top_features` names."""
        weights = np.maximum(self.basis_ / self.basis_.sum(axis=0), TINY)
        if self.rank_ > 1:
            scores = weights * np.log(weights / weights.mean(axis=1, keepdims=True))
        else:
            scores = weights
        return np.argsort(-scores, axis=0, kind="stable")[:n_top]

    @property
    def _output_names(self) -> Names:
        """The names of the columns of Y in the fit, if it had any."""
        raise NotImplementedError

    @property
    def _n_features_out(self) -> int:
        # From this, scikit-learn names the columns of `transform`.
        return self.rank_

    @property
    def _is_rank_auto(self) -> bool:
        return isinstance(self.rank, str) and self.rank == "auto"

    def _checked_rank(self) -> int | None:
        """Return the rank that the user gave, or None for "auto" and for None."""
        if self.rank is None or self._is_rank_auto:
            return None
        return arguments.integer("rank", self.rank)

    def _match_columns(self, names: Names, width: int) -> ColumnMatch:
        """Pair the columns of a new Y with the rows of the basis, and warn if some are absent."""
        n_fitted = len(self.basis_)
        columns = match_columns(names, width, self._output_names, n_fitted)
        if len(columns.fitted) < n_fitted:
            example = np.delete(np.array(self._output_names), columns.fitted)[0]
            warn(
                f"Y has only {len(columns.fitted):,} of the model's {n_fitted:,} columns, and "
                f"lacks {str(example)!r} for one. Results come from those that it has."
            )
        return columns

    def _check_anndata(self, adata: Data) -> None:
        check_is_fitted(self)
        if not (is_annotated(adata) and hasattr(adata, "obsm")):
            raise TypeError(f"annotate takes an AnnData, got {type(adata).__name__}.")

    def _store_in_anndata(self, adata: Data, amounts: ArrayLike, key: str) -> None:
        """Store the amounts, and the basis with NaN for any variable that the fit lacked."""
        names = column_names(adata.var_names)
        columns = match_columns(names, adata.n_vars, self._output_names, len(self.basis_))
        basis = np.full((adata.n_vars, self.rank_), np.nan)
        basis[slice(None) if columns.given is None else columns.given] = self.basis_[columns.fitted]
        adata.obsm[f"X_{key}"] = np.asarray(amounts)
        adata.varm[key] = basis
