"""What the self-tuning estimators share."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import DataConversionWarning
from sklearn.frozen import FrozenEstimator

from dask_rff.encoding.estimator import TableEncoder
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Progress
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.features.transformer import open_for
from dask_rff.fit.best_estimator import BestEstimatorMixin
from dask_rff.fit.estimator import Model
from dask_rff.fit.job import Job
from dask_rff.fit.permutation import PermutationSums
from dask_rff.fit.pipeline import Fitted, run
from dask_rff.fit.plan import Plan, as_html
from dask_rff.fit.scoring import numeric_targets, parsed_numeric_targets
from dask_rff.inputs.columns import Wanted, open_rows, output_order
from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.opening import Input, open_targets, open_vector
from dask_rff.tabular.clock import Clock
from dask_rff.tabular.columns.identifiers import MOST_MARKED
from dask_rff.tabular.held_out import HeldOutRows, HeldOutSummary
from dask_rff.tabular.method import SelfTuning
from dask_rff.tabular.partial_fit import Refresh
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Names, dense
from dask_rff.utils.atomic import atomic
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import never_written, saved_as
from dask_rff.utils.warning import warn

_IMPORTANCE_OPERATIONS = 1e10


@never_written("held_out")
@saved_as(
    None,
    "best_estimator_ feature_importances_ validation_ cut_short_",
    noises="_noises",
    evidence="_evidence",
    held_out="_held_out",
    held_out_summary="_held_out_summary",
)
class AutoModel(BestEstimatorMixin, BaseEstimator, ABC):
    """Encodes, tunes on a sample, and fits an ordinary model on all rows."""

    n_components: Any
    categorical: Any
    progress: Progress
    random_state: Any
    time_limit: Any
    _noises: Any
    _held_out: HeldOutRows

    @atomic
    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        groups: Data = None,
        time: Data = None,
        validation: tuple[Data, Data] | None = None,
        checkpoint: Any = None,
    ) -> Self:
        """Choose a model on a sample of up to 500,000 rows, and update it by passes over others.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N, or the name of a column of X; for the regressor, N×P too
        sample_weight : N, or the name of a column of X, optional
        groups, time : N, or the name of a column of X, optional
            Choose by holding out whole groups, or the latest rows. A column stays a feature.
        validation : pair of X and y, optional
            Choose on these rows, which are not fitted. Give at most one of these three.
        checkpoint : path or URL, optional
            A folder from which the passes resume. The choosing is repeated.

        Returns
        -------
        self
        """
        splits = {"groups": groups, "time": time, "given": validation}
        job, method = self._job(X, y, sample_weight, splits, checkpoint)
        tuning = run(job, method)
        self._assign(tuning.fitted, tuning.fitted.attributes, tuning.evidence, tuning.noises)
        moves = _importances(
            tuning.fitted.predictor, tuning.rows, self.n_features_in_, method.clock
        )
        self.feature_importances_ = moves / (moves.sum() or 1.0)
        self._held_out = tuning.held_out
        self._held_out_summary = tuning.held_out.summary()
        self.validation_, self.cut_short_ = tuning.validation, list(method.clock.cuts)
        return self

    @atomic
    def _add_rows(self, X: Data, y: Data, weights: Data) -> Self:
        if not hasattr(self, "best_estimator_"):
            return self.fit(X, y, weights)
        if not hasattr(self, "_evidence"):
            raise ValueError(
                "This model is of format 2, which keeps too little to go on from. Fit it again."
            )
        best, old = self._best, self._best._predictor
        rows, y, weights = best._open_with_targets(X, y, weights)
        y = _as_fitted(y, old.targets, len(old.coef))
        job = Job.open(
            rows,
            y,
            weights,
            lambda _: old.targets,
            FrozenEstimator(best.features_),
            best._options(),
        )
        new, fitted = run(job, Refresh(old, best.features_, self._evidence, self._noises))
        known = {name: getattr(best, name) for name in ("alpha_", "delta_") if hasattr(best, name)}
        return self._assign(fitted, known, new.evidence, new.noises)

    def _assign(self, fitted: Fitted, known: dict[str, Any], evidence: Any, noises: Any) -> Self:
        # The length scales belong to this encoding, so any refit must keep it.
        features = clone(fitted.features).set_params(
            encoder=FrozenEstimator(fitted.features.encoder_)
        )
        settings = {name: known.get(f"{name}_", "auto") for name in ("alpha", "delta")}
        settings["delta"] = settings["delta"] if np.ndim(settings["delta"]) == 0 else "auto"
        fitted = replace(fitted, attributes=known | fitted.attributes)
        self.best_estimator_ = self._final(features, **settings)._assign(fitted)
        self._evidence, self._noises = evidence, noises
        return self

    @property
    def held_out_(self) -> pd.DataFrame:
        targets = self._best._predictor.targets
        if not hasattr(self, "_held_out"):
            raise AttributeError(
                "held_out_ holds training targets, so it is not saved. Use held_out_summary_, or "
                "keep held_out_ of the fitted model yourself."
            )
        return self._held_out.frame(targets)

    @property
    def held_out_summary_(self) -> pd.DataFrame:
        return self._held_out_summary.frame(self._best._predictor.targets)

    @cached_property
    def _held_out_summary(self) -> HeldOutSummary:
        """A fit and a new store set this. A store of format 3 has the rows in its place."""
        return self._held_out.summary()

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """Return what the fit will cost. Reads no rows."""
        job, method = self._job(X, y, sample_weight, {}, None)
        return method.plan(job)

    @property
    def grids_(self) -> pd.DataFrame:
        predictor, names = self._best._predictor, self._best.features_.encoder_.report_.index
        cells, table = predictor.cells, pd.DataFrame(columns=["columns", "cells", "share"])
        if cells is None or not cells.grids:
            return table
        sources = [predictor.encoding.sources[axis.column] for axis in cells.axes.axes]
        labels = [
            f"{names[i]}{'' if part in (':level', ':value') else part}" for i, part in sources
        ]
        columns = [
            " × ".join(dict.fromkeys(labels[term[0]] for term in grid)) for grid in cells.grids
        ]
        shares = np.array(cells.gains) / (sum(cells.gains) or 1.0)
        table = pd.DataFrame({"columns": columns, "cells": cells.sizes, "share": shares})
        return (
            table.groupby("columns", as_index=False)
            .sum()
            .sort_values("share", ascending=False, ignore_index=True)
        )

    def predict(self, X: Data) -> Any:
        """Return the best estimator's predictions; lazy for a lazy X."""
        return self._best.predict(X)

    def _job(
        self, X: Data, y: Data, weights: Data, splits: dict[str, Any], checkpoint: Any
    ) -> tuple[Job, SelfTuning]:
        limit = math.inf if self.time_limit is None else self.time_limit
        clock = Clock(
            limit if limit == math.inf else arguments.number("time_limit", limit, positive=True)
        )
        D, seed = self.n_components, arguments.seed(self.random_state)
        D = None if D == "auto" else arguments.integer("n_components, unless 'auto',", D)
        splits = {name: given for name, given in splits.items() if given is not None}
        if len(splits) > 1:
            raise ValueError("Give only one of groups, time and validation.")
        [(split, key)] = splits.items() or [("random", None)]
        encoder = TableEncoder(
            categorical=self.categorical, max_categories=MOST_MARKED, random_state=seed
        )
        features = NystromFeatures(
            gamma=1.0, kernel="matern", whiten="damped", encoder=encoder, random_state=seed
        )
        final = self._final(features, "auto", "auto")
        X, y, weights = open_for(features, X, y, weights)
        if not is_classifier(self):
            y = parsed_numeric_targets(y, type(self).__name__)
            numeric_targets(y.values, type(self).__name__)
        others = {}
        if split in ("groups", "time") and not isinstance(key, str):
            others["folds"] = open_vector(key, split, "biufOUSTM")
        y = _one_column(y) if y.values.shape[1:] == (1,) else y
        job = final._job(X, y, weights, checkpoint=checkpoint, **others)
        settings: Any = job.encoder.settings
        job = replace(
            job, encoder=replace(job.encoder, settings=replace(settings, awaits_words=True))
        )
        column = _position(key, X.names, split) if isinstance(key, str) else None
        given = _given_rows(key, X, final) if split == "given" else None
        return job, SelfTuning(final._loss(), D, seed, clock, split, column, given)

    @abstractmethod
    def _final(self, features: Any, alpha: Any, delta: Any) -> Any:
        """Return the ordinary estimator that holds the chosen model."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        if not hasattr(self, "best_estimator_"):
            return as_html(type(self).__name__, {"state": "not fitted"})
        best, held_out, shares = self.best_estimator_, self.validation_, self.feature_importances_
        report, cells = best.features_.encoder_.report_, best._predictor.cells
        leading = (f"{report.index[i]} ({shares[i]:.0%})" for i in np.argsort(-shares)[:8])
        score = f"{np.mean(held_out['score']):.4g} on {held_out['n_rows']:,} held-out rows"
        facts = {
            "smooth part": f"{best.features_.n_components_:,} landmarks of a Matérn 3/2 kernel",
            "sparse part": f"{cells.n_trees:,} trees and {len(cells.grids):,} grids"
            if cells
            else "none",
            "grids that matter": ", ".join(self.grids_["columns"][:5]) or "none",
            "columns": f"{len(report):,}, encoded as {report['width'].sum():,}",
            "dropped": ", ".join(map(str, report.index[report["kind"] == "dropped"][:20]))
            or "none",
            "most important": ", ".join(leading),
            str(
                held_out["metric"]
            ): f"{score}, beside {np.mean(held_out['constant']):.4g} for a constant",
        }
        return as_html(type(self).__name__, facts)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags


def _importances(predictor: Any, X: Array, n_columns: int, clock: Clock) -> Array:
    """Return `importance` for encoded rows, of which a wide table can afford only a few."""
    inputs, cells = np.array([source for source, _ in predictor.encoding.sources]), predictor.cells
    each = predictor.coef.shape[1] * (2 * X.shape[1] + 100) + 500 * (
        cells.n_trees + len(cells.grids)
    )
    operations = _IMPORTANCE_OPERATIONS * min(clock.left / 10, 1)
    rows = X[: int(np.clip(operations / each / len(np.unique(inputs)), 30, 2000))]
    return PermutationSums(predictor.scores, rows, inputs, n_columns, 0)(Rows(rows))


def _position(column: str, names: Names, argument: str) -> int:
    if column not in (names or ()):
        raise ValueError(
            f"{argument}={column!r} is no feature of X, which has {list(names or ())[:30]}."
        )
    return (names or ()).index(column)


def _given_rows(validation: Any, like: Input, model: Model) -> Dataset:
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise TypeError("validation must be a pair (X, y).")
    wanted = Wanted(True, like.reading or Reading(), like.names, like.values.shape[1])
    X, y, _ = open_rows(validation[0], validation[1], wanted)
    if X.values.shape[1] != wanted.width:
        raise ValueError(
            f"The validation X has {X.values.shape[1]} columns, but X has {wanted.width}."
        )
    return Dataset.of(X, y=model._parsed_targets(open_targets(y)))


def _as_fitted(y: Input, targets: Any, n_outputs: int) -> Input:
    """Return a new y with the columns of the fit's, in their order."""
    if targets.flat or targets.labels:
        y = _one_column(y) if y.values.shape[1:] == (1,) else y
    if y.values.shape[1:] != (() if targets.flat or targets.labels else (n_outputs,)):
        raise ValueError(f"y has the shape {y.values.shape}, which is not that of the fit.")
    order = output_order(targets.names, y.names)
    return y if order is None else replace(y, values=y.values[:, order], columns=targets.names)


def _one_column(y: Input) -> Input:
    warn(
        "A column-vector y was passed when a 1d array was expected. Pass y.ravel().",
        DataConversionWarning,
    )
    return replace(y, values=dense(y.values)[:, 0], columns=None)
