"""Reading the parts of any factorisation by name, and storing them in an AnnData."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from dask_rff.factors.from_rows.on_sample import Factored, Factoring
from dask_rff.inputs.annotated import is_annotated
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Names
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

LOSSES = ("squared", "poisson")


@saved_as(None, "basis_ objective_ objective_history_ n_iter_ converged_ stability_")
class Parts:
    """A model with a `basis_` of P×Q."""

    rank: Any
    n_init: Any
    tol: Any
    max_iter: Any
    random_state: Any
    basis_: Array

    @property
    def rank_(self) -> int:
        return self.basis_.shape[1]

    def top_features(self, n: int = 10) -> pd.DataFrame:
        """Return the columns of Y that most set each part apart from the others, by name.

        They are ranked by w·log(w / m), for a column's weight w in the part and its mean weight m
        in all parts. By w alone, the same loud columns would lead every part.

        Parameters
        ----------
        n : int

        Returns
        -------
        pandas.DataFrame
            A column for each part, with n rows or P if that is less.
        """
        check_is_fitted(self)
        W = np.maximum(self.basis_ / self.basis_.sum(axis=0), 1e-300)
        scores = W * np.log(W / W.mean(axis=1, keepdims=True)) if self.rank_ > 1 else W
        order = np.argsort(-scores, axis=0, kind="stable")[: arguments.integer("n", n)]
        names = np.array(self._output_names or range(len(W)), object)
        return pd.DataFrame(names[order]).rename_axis(columns="part")

    def _store(self, adata: Any, amounts: Any, key: str) -> None:
        adata.obsm[f"X_{key}"], adata.varm[key] = np.asarray(amounts), self.basis_.copy()

    def _require_own_columns(self, adata: Data) -> None:
        check_is_fitted(self)
        if not (is_annotated(adata) and hasattr(adata, "obsm")):
            raise TypeError(f"annotate takes an AnnData, got {type(adata).__name__}.")
        if adata.n_vars != len(self.basis_) or self._output_names not in (
            None,
            tuple(adata.var_names),
        ):
            raise ValueError(
                "The var_names of this AnnData are not those of the fit, in its order."
            )

    @property
    def _output_names(self) -> Names:
        raise NotImplementedError

    @property
    def _n_features_out(self) -> int:
        return self.rank_

    def _keep_arguments(self, given: dict[str, Any]) -> None:
        """Store each of a constructor's arguments under its own name."""
        self.__dict__.update({name: value for name, value in given.items() if name != "self"})

    def _factoring(self, *, is_poisson: bool) -> Factoring:
        is_given = not (self.rank is None or (isinstance(self.rank, str) and self.rank == "auto"))
        return Factoring(
            is_poisson,
            arguments.integer("rank", self.rank) if is_given else None,
            arguments.integer("n_init", self.n_init),
            arguments.number("tol", self.tol),
            arguments.integer("max_iter", self.max_iter),
            arguments.seed(self.random_state),
        )

    def _shown(self, found: Factored) -> tuple[Array, dict[str, Any]]:
        """Return the order of the parts, and the attributes of a fit by passes."""
        if not found.converged:
            warn(
                f"The objective was still changing after max_iter={self.max_iter} steps. Raise "
                "max_iter or tol.",
                ConvergenceWarning,
            )
        W, losses = found.point[1], np.array(found.losses, float)
        order = np.argsort(np.arange(1, len(W) + 1) @ W, kind="stable")
        shown = {
            "basis_": W[:, order],
            "objective_": float(losses[-1]),
            "objective_history_": losses,
        }
        shown |= {"n_iter_": len(losses), "converged_": found.converged}
        return order, shown | (
            {} if found.stability is None else {"stability_": found.stability[order]}
        )
