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
from dask_rff.factors.from_rows.on_sample import Settings
from dask_rff.inputs.annotated import is_annotated
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Names
from dask_rff.utils.saved import saved_as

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
        n_top = arguments.integer("n", n)
        weights = np.maximum(self.basis_ / self.basis_.sum(axis=0), TINY)
        if self.rank_ > 1:
            scores = weights * np.log(weights / weights.mean(axis=1, keepdims=True))
        else:
            scores = weights
        top_columns = np.argsort(-scores, axis=0, kind="stable")[:n_top]
        names = np.array(self._output_names or range(len(weights)), object)
        return pd.DataFrame(names[top_columns]).rename_axis(columns="part")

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

    def _row_settings(self, *, is_poisson: bool) -> Settings:
        """Check the arguments of a fit that iterates over the rows."""
        return Settings(
            is_poisson=is_poisson,
            rank=self._checked_rank(),
            n_init=arguments.integer("n_init", self.n_init),
            tol=arguments.number("tol", self.tol),
            max_iter=arguments.integer("max_iter", self.max_iter),
            seed=arguments.seed(self.random_state),
        )

    def _check_anndata(self, adata: Data) -> None:
        """Refuse anything but an AnnData whose variables are the columns of Y in the fit."""
        check_is_fitted(self)
        if not (is_annotated(adata) and hasattr(adata, "obsm")):
            raise TypeError(f"annotate takes an AnnData, got {type(adata).__name__}.")
        names_match = self._output_names in (None, tuple(adata.var_names))
        if adata.n_vars != len(self.basis_) or not names_match:
            raise ValueError(
                "The var_names of this AnnData are not those of the fit, in its order."
            )

    def _store_in_anndata(self, adata: Data, amounts: ArrayLike, key: str) -> None:
        adata.obsm[f"X_{key}"] = np.asarray(amounts)
        adata.varm[key] = self.basis_.copy()
