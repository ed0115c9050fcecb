"""The candidates of a grid search, and their grouping into families that share a summary.

A *summary* is Z'Z and Y'Z for the features Z of one map, and is what costs a read of the rows.
Candidates that differ only in the solver's settings, such as alpha, share one. So do Fourier maps
that differ only in `n_components`, since a narrow one is a rescaled subset of the columns of a wide
one. `search/estimator.py` builds the candidates, and `search/method.py` groups them.

This is part of `GramSearchCV`.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import ParameterGrid

from dask_rff.features.base import FeatureMap
from dask_rff.features.transformer import copy_features_for_job
from dask_rff.fit.job import Job
from dask_rff.inputs.opening import Input
from dask_rff.linear.gram.estimator import GramModel
from dask_rff.linear.gram.system import Solver
from dask_rff.numerics.moments import Moments
from dask_rff.utils.arrays import Array

# One point of the grid, as the user gave it. Its values have not been validated.
Params: TypeAlias = dict[str, Any]
# The lists of values to try for each parameter, or several such grids.
ParamGrid: TypeAlias = Mapping[str, Iterable[object]] | Sequence[Mapping[str, Iterable[object]]]

# scikit-learn's prefix for the parameters of the estimator's `features`.
_MAP_PREFIX = "features__"


@dataclass(frozen=True, eq=False)
class Candidate:
    """One point of the grid, validated."""

    # Its position in `cv_results_`.
    index: int
    params: Params
    solver: Solver
    # The rows, with this candidate's unfitted feature map.
    job: Job

    @property
    def n_components(self) -> int:
        return self.job.map_spec.n_components


def build_candidates(
    estimator: GramModel, param_grid: ParamGrid, job: Job, X: Input
) -> list[Candidate]:
    """Validate every point of the grid, and return them in scikit-learn's order. Reads no rows."""
    if job.encoder.has_target_means:
        raise ValueError(
            "GramSearchCV cannot score an encoder with target_means=True, since the means would "
            "hold the targets of the held-out folds. Use scikit-learn's GridSearchCV."
        )
    tunable = list(estimator._tunable)
    if not isinstance(estimator.features, FrozenEstimator):
        tunable += [_MAP_PREFIX + name for name in job.features._tunable()]

    candidates = []
    for index, params in enumerate(ParameterGrid(param_grid)):
        unsupported = sorted(set(params) - set(tunable))
        if unsupported:
            raise ValueError(
                f"GramSearchCV cannot vary {unsupported} for this estimator and map; it can vary "
                f"{tunable}. Set the others on the estimator, or use scikit-learn's GridSearchCV."
            )
        solver_params, map_params = _split_params(params)
        features = job.features
        if map_params:
            features = copy_features_for_job(clone(features).set_params(**map_params), X)
        solver = estimator._copy_with_params(solver_params)._solver()
        candidates.append(Candidate(index, params, solver, job.with_map(features)))
    if not candidates:
        raise ValueError("param_grid has no candidates. Give each key a list of values.")
    return candidates


def _split_params(params: Params) -> tuple[Params, Params]:
    """Return the estimator's own parameters, and those of its feature map without their prefix."""
    solver_params = {}
    map_params = {}
    for name, value in params.items():
        if name.startswith(_MAP_PREFIX):
            map_params[name.removeprefix(_MAP_PREFIX)] = value
        else:
            solver_params[name] = value
    return solver_params, map_params


def family_key(job: Job) -> Hashable:
    """Return the settings that two jobs' maps must share for one summary to serve both."""
    return job.features._family()


def group_into_families(candidates: Iterable[Candidate]) -> dict[Hashable, list[Candidate]]:
    """Return the candidates by `family_key`, each family from its widest map to its narrowest."""
    families: dict[Hashable, list[Candidate]] = {}
    for candidate in candidates:
        families.setdefault(family_key(candidate.job), []).append(candidate)
    for family in families.values():
        family.sort(key=lambda candidate: -candidate.n_components)
    return families


def narrow_moments(moments: Moments, widest_map: FeatureMap, n_components: int) -> Moments:
    """Return the moments of a family's map of this width, from those of its widest map.

    They are the same object if that map is no wider.
    """
    if n_components >= widest_map.n_components:
        return moments
    columns, scale = widest_map.leading(n_components)
    return moments.select_features(columns, scale)


def widen_coef(coef: Array, widest_map: FeatureMap) -> Array:
    """Return coefficients for a family's widest map that predict as these do for a narrower one."""
    n_outputs, n_components = coef.shape
    if n_components == widest_map.n_components:
        return coef
    columns, scale = widest_map.leading(n_components)
    wide_coef = np.zeros((n_outputs, widest_map.n_components))
    wide_coef[:, columns] = scale * coef
    return wide_coef
