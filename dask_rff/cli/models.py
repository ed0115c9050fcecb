"""The kinds of model that fit offers. A new kind is one function and one entry in `KINDS`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import dask_rff as rff
from dask_rff.cli import maps
from dask_rff.cli.flags import given, location_in, one_value, refuse
from dask_rff.cli.sources import INPUT_FLAGS, open_arguments
from dask_rff.inputs.opening import holds_text, open_targets
from dask_rff.inputs.selection import Selection
from dask_rff.storage.location import Location

ROUTE_FLAGS = "precision method device"
_PASS_FLAGS = f"{maps.MAP_FLAGS} {ROUTE_FLAGS} map_from checkpoint"
_GRAM_FLAGS = f"{_PASS_FLAGS} alpha search cv"
_NMF_FLAGS = "rank l1 probability tol max_iter n_init"
_ALPHAS = np.logspace(-4, 2, 13).tolist()


@dataclass(frozen=True)
class Kind:
    """A family of models."""

    # Fits one on the rows that the flags name, and returns it.
    fit: Callable[[Namespace], Any]
    # The flags that it takes, of those that some other kind does not.
    flags: str
    # Its regressor and its classifier, if a summary is all that they need.
    from_summary: tuple[Any, Any] | None = None


def fit_rows(args: Namespace) -> Any:
    return _checked_kind(args).fit(args)


def fit_summary(args: Namespace, summary: Callable[[], rff.Gram]) -> Any:
    refuse(args, f"{_PASS_FLAGS} {INPUT_FLAGS} weights search cv loss auto", "on a saved summary")
    if args.y is not None or (classes := _checked_kind(args).from_summary) is None:
        raise ValueError("A saved summary already includes y, and serves only ridge and nmf.")
    g = summary()
    return _gram_model(args, classes, None, args.labels or g.classes is not None).fit_gram(g)


def map_and_rows(args: Namespace, *, non_negative: bool = False) -> tuple[Any, Selection]:
    features = maps.feature_map(args, non_negative=non_negative)
    data = open_arguments(args, features if args.map_from else None)
    if args.encode:
        features.encoder.set_params(categorical=maps.levels(args, data))
    return features, data


def checkpoint(args: Namespace) -> Location | None:
    return location_in(args, args.checkpoint) if getattr(args, "checkpoint", None) else None


def _checked_kind(args: Namespace) -> Kind:
    """Return the kind that the flags choose, and refuse the flags of the others."""
    kind, chosen_by = KINDS[args.model], f"--model {args.model}"
    if args.model == "ridge" and args.auto:
        kind, chosen_by = _AUTO, "--auto"
    elif args.model == "ridge" and args.loss:
        kind, chosen_by = _BY_LOSS, f"--loss {args.loss}"
    every = dict.fromkeys(" ".join(k.flags for k in (*KINDS.values(), _BY_LOSS, _AUTO)).split())
    others = " ".join(flag for flag in every if flag not in kind.flags.split())
    refuse(args, others, f"with {chosen_by}")
    return kind


def has_labels(args: Namespace, data: Selection) -> bool:
    y = open_targets(data.y).values
    return bool(args.labels) or holds_text(y) or (y.dtype == bool and y.ndim == 1)


def _gram_model(args: Namespace, classes: tuple[Any, Any], features: Any, labels: bool) -> Any:
    if not labels:
        refuse(args, "probability", "unless y holds classes")
    elif args.loss:
        raise ValueError(f"--loss {args.loss} needs numbers, but y holds classes.")
    settings = given(args, f"{_NMF_FLAGS} {ROUTE_FLAGS} loss") | one_value(args, "alpha")
    return classes[labels](features, **settings)


def _fit_in_one_pass(classes: tuple[Any, Any], args: Namespace) -> Any:
    refuse(args, *(("checkpoint", "with --search") if args.search else ("cv", "without --search")))
    features, data = map_and_rows(args, non_negative=rff.KernelNMF in classes)
    model = _gram_model(args, classes, features, has_labels(args, data))
    if not args.search:
        return model.fit(data.X, data.y, data.weights, checkpoint=checkpoint(args))
    grid = {"alpha": args.alpha or _ALPHAS}
    if args.gamma or not (args.map_from or args.features == "identity"):
        grid["features__gamma"] = args.gamma or maps.gamma_candidates(args, features, data)
    search = rff.GramSearchCV(model, grid, **given(args, "cv"), **maps.seeded(args))
    return search.fit(data.X, data.y, sample_weight=data.weights)


def _is_classified(args: Namespace, data: Selection) -> bool:
    """Whether --loss, or else y itself, calls for a classifier."""
    if args.loss != "tweedie":
        refuse(args, "power", "without --loss tweedie")
    if args.loss in ("poisson", "huber", "tweedie"):
        refuse(args, "class_weight labels", f"with --loss {args.loss}")
        if holds_text(open_targets(data.y).values):
            raise ValueError(f"--loss {args.loss} needs numbers, but y is text. Use --loss log.")
        return False
    return args.loss == "log" or has_labels(args, data)


def _fit_by_loss(args: Namespace) -> Any:
    if args.loss != "huber":
        refuse(args, "delta", f"with --loss {args.loss}")
    settings = given(args, f"delta power class_weight tol max_iter {ROUTE_FLAGS}")
    settings |= one_value(args, "alpha")
    features, data = map_and_rows(args)
    if _is_classified(args, data):
        model = rff.KernelClassifier(features, **settings)
    else:
        model = rff.KernelRegressor(features, loss=args.loss, **settings)
    return model.fit(data.X, data.y, data.weights, checkpoint=checkpoint(args))


def _fit_auto(args: Namespace) -> Any:
    data, settings = (
        open_arguments(args),
        given(args, "n_components time_limit") | maps.seeded(args),
    )
    settings["categorical"] = maps.levels(args, data)
    if _is_classified(args, data):
        model = rff.AutoKernelClassifier(**settings, **given(args, "class_weight"))
    else:
        refuse(args, "class_weight", "unless y holds classes")
        model = rff.AutoKernelRegressor(**settings, **given(args, "loss power"))
    split = given(args, "groups time")
    return model.fit(data.X, data.y, data.weights, **split, checkpoint=checkpoint(args))


def _fit_plain_nmf(args: Namespace) -> Any:
    if args.y is not None:
        raise ValueError("--model plain-nmf factorises X itself, so give no y.")
    data, settings = open_arguments(args), given(args, "rank loss tol max_iter n_init")
    model = rff.NMF(**settings, **maps.seeded(args))
    return model.fit(data.X, sample_weight=data.weights, checkpoint=checkpoint(args))


def _fit_diffusion(args: Namespace) -> Any:
    if args.head in ("glm", "lda"):
        refuse(args, "alpha", f"with --head {args.head}")
    settings = given(args, "n_components n_landmarks head") | maps.seeded(args)
    settings |= one_value(args, "gamma") | one_value(args, "alpha")
    data = open_arguments(args)
    if args.positive_class is not None:
        settings["positive_class"] = _label(args.positive_class, open_targets(data.y).values.dtype)
    model = rff.DiffusionClassifier(**settings, preprocess=None if args.no_rclr else "auto")
    return model.fit(data.X, data.y, data.weights)


def _label(text: str, dtype: np.dtype[Any]) -> Any:
    """Return a class as y holds it. What cannot be one stays text, for the model to refuse."""
    with suppress(KeyError, ValueError):
        if dtype.kind == "b":
            return {"true": True, "false": False, "1": True, "0": False}[text.lower()]
        if dtype.kind in "iuf":
            return float(text) if dtype.kind == "f" else int(text)
    return text


def _in_one_pass(regressor: Any, classifier: Any, flags: str = "") -> Kind:
    classes = (regressor, classifier)
    return Kind(partial(_fit_in_one_pass, classes), f"{_GRAM_FLAGS} {flags}", classes)


# The choices of --model, of which the first is the default.
KINDS = {
    "ridge": _in_one_pass(rff.KernelRidge, rff.KernelRidgeClassifier),
    "nmf": _in_one_pass(rff.SignedNMF, rff.SignedNMFClassifier, _NMF_FLAGS),
    "kernel-nmf": _in_one_pass(rff.KernelNMF, rff.KernelNMFClassifier, f"{_NMF_FLAGS} loss"),
    "plain-nmf": Kind(_fit_plain_nmf, "rank loss tol max_iter n_init seed checkpoint"),
    "diffusion": Kind(
        _fit_diffusion, "n_components gamma seed alpha n_landmarks head no_rclr positive_class"
    ),
}
_BY_LOSS = Kind(_fit_by_loss, f"{_PASS_FLAGS} alpha loss delta power class_weight tol max_iter")
_AUTO = Kind(
    _fit_auto,
    "auto n_components seed encode categorical loss power class_weight "
    "groups time time_limit checkpoint",
)
