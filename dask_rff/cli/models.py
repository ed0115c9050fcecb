"""Feature maps and estimators from a command's flags."""

from argparse import Namespace
from typing import Any

import numpy as np

import dask_rff as rff
from dask_rff.cli.flags import given, location_in, refuse
from dask_rff.cli.sources import INPUT_FLAGS

MAP_FLAGS = "features n_components gamma kernel standardize seed"
ROUTE_FLAGS = "precision method device"
PASS_FLAGS = f"{MAP_FLAGS} {ROUTE_FLAGS} {INPUT_FLAGS} map_from weights checkpoint"
DIFFUSION_FLAGS = "n_landmarks head no_rclr"
_ALPHAS = np.logspace(-4, 2, 13).tolist()


def feature_map(args: Namespace) -> Any:
    if args.map_from:
        refuse(args, MAP_FLAGS, "with --map-from")
        saved = rff.load(location_in(args, args.map_from))
        saved = getattr(saved, "best_estimator_", saved)
        return saved.features if isinstance(saved, rff.Gram) else getattr(saved, "features_", saved)
    if args.features == "identity":
        refuse(args, MAP_FLAGS.removeprefix("features"), "with --features identity")
        return rff.IdentityFeatures()
    settings = _given(
        n_components=args.n_components, gamma=_one(args, "gamma"), random_state=args.seed
    )
    if args.features == "nystrom":
        refuse(args, "kernel", "with --features nystrom")
        return rff.NystromFeatures(**settings, standardize=bool(args.standardize))
    return rff.RandomFourierFeatures(
        **settings, **_given(kernel=args.kernel), standardize=bool(args.standardize)
    )


def encoder_of(model: Any) -> Any:
    """Return the fitted encoder of a model or a map, if it has one."""
    for inner in ("features_", "map_"):
        model = getattr(model, inner, model)
    return getattr(model, "encoder_", None)


def route(args: Namespace) -> dict[str, Any]:
    return given(args, ROUTE_FLAGS)


def estimator(args: Namespace, features: Any, labels: bool) -> Any:
    refuse(args, DIFFUSION_FLAGS, f"with --model {args.model}")
    if not args.search:
        refuse(args, "cv", "without --search")
    settings = _given(alpha=_one(args, "alpha")) | route(args)
    if args.model == "nmf":
        return (rff.SignedNMFClassifier if labels else rff.SignedNMF)(
            features, rank=args.rank, **settings
        )
    refuse(args, "rank", "with --model ridge")
    return (rff.KernelRidgeClassifier if labels else rff.KernelRidge)(features, **settings)


def search(args: Namespace, model: Any, X: Any, weights: Any) -> Any:
    refuse(args, "checkpoint", "with --search")
    grid = {"alpha": args.alpha or _ALPHAS}
    if args.gamma:
        grid["features__gamma"] = args.gamma
    elif not args.map_from and args.features != "identity":
        settings = _given(kernel=args.kernel, random_state=args.seed)
        found = rff.bandwidth(
            X, standardize=bool(args.standardize), sample_weight=weights, **settings
        )
        grid["features__gamma"] = found.candidates.tolist()
    return rff.GramSearchCV(model, grid, **_given(cv=args.cv, random_state=args.seed))


def diffusion(args: Namespace) -> Any:
    unused = "features kernel standardize map_from weights checkpoint alpha rank search cv"
    refuse(args, f"{unused} {ROUTE_FLAGS}", "with --model diffusion")
    settings = _given(
        n_components=args.n_components,
        n_landmarks=args.n_landmarks,
        gamma=_one(args, "gamma"),
        head=args.head,
        random_state=args.seed,
    )
    return rff.DiffusionClassifier(**settings, preprocess=None if args.no_rclr else "rclr")


def _one(args: Namespace, name: str) -> Any:
    values = getattr(args, name) or [None]
    if len(values) > 1 and not getattr(args, "search", False):
        raise ValueError(f"Several values of --{name} need fit --search.")
    return values[0]


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
