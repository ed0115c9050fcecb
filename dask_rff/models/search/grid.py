"""A grid of candidates, grouped by the summary that serves them."""

from dataclasses import dataclass
from typing import Any

from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from dask_rff.inputs.opening import Input
from dask_rff.maps.features import Features, PendingFeatures
from dask_rff.models.gram_model import GramModel, Solver
from dask_rff.utils import arguments

_PREFIX = "features__"


@dataclass(frozen=True, eq=False)
class Candidate:
    """One point of the grid, checked."""

    index: int
    params: dict[str, Any]
    solver: Solver
    features: Any
    pending: PendingFeatures


def candidates(estimator: Any, param_grid: Any, inputs: Input) -> list[Candidate]:
    """The candidates in scikit-learn's order. Reads no rows."""
    if not isinstance(estimator, GramModel):
        raise TypeError(
            f"GramSearchCV needs a ridge or NMF estimator of dask_rff, got {estimator!r}. "
            "A model that is fitted by passes has no Gram: AutoKernelRegressor and "
            "AutoKernelClassifier tune one, and scikit-learn's GridSearchCV takes any estimator."
        )
    features = estimator._or_default(estimator.features)
    served = list(estimator._tunable)
    if isinstance(features, Features):
        served += [_PREFIX + name for name in features._tunable()]
    # Every map must draw the same sample, whatever kind of random_state it was given.
    seed = arguments.seed(getattr(features, "random_state", 0))
    result = []
    for index, params in enumerate(ParameterGrid(param_grid)):
        if unserved := sorted(set(params) - set(served)):
            raise ValueError(
                f"GramSearchCV cannot vary {unserved} for this estimator and map; it can vary "
                f"{served}. Set the others on the estimator, or use scikit-learn's GridSearchCV."
            )
        own = {key: value for key, value in params.items() if not key.startswith(_PREFIX)}
        changes = {key.removeprefix(_PREFIX): params[key] for key in params if key not in own}
        varied = _with(features, changes, seed)
        solver = estimator._with(own)._solver()
        result.append(Candidate(index, params, solver, varied, PendingFeatures(varied, inputs)))
    if not result:
        raise ValueError("param_grid has no candidates. Give each key a list of values.")
    if result[0].pending.has_target_means:
        raise ValueError(
            "GramSearchCV cannot score an encoder with target_means=True, since the means would "
            "hold the targets of the held-out folds. Use scikit-learn's GridSearchCV."
        )
    return result


def families(grid: list[Candidate]) -> list[list[Candidate]]:
    """Candidates that share a summary, each family with its widest map first."""
    grouped: dict[Any, list[Candidate]] = {}
    for candidate in grid:
        features = candidate.pending.features
        varied = set(features._tunable()) - ({"n_components"} if features._nests else set())
        key = tuple(getattr(features, name) for name in sorted(varied))
        grouped.setdefault(key, []).append(candidate)
    return [
        sorted(family, key=lambda c: -c.pending.spec.n_components) for family in grouped.values()
    ]


def _with(features: Any, changes: dict[str, Any], seed: int) -> Any:
    if not isinstance(features, Features) or (features._is_current and not changes):
        return features
    seeded = {"random_state": seed} if hasattr(features, "random_state") else {}
    return clone(features).set_params(**seeded | changes)
