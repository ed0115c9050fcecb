"""The kinds of model that `dask-rff fit` offers, and how each is built from the flags.

To add a kind, write one function that fits it, and add it to `MODEL_KINDS` and to
`options.MODEL_NAMES`.

A *summary* is a saved `Gram`: the sums of products of the features and the targets, which
`dask-rff gram` computes in one pass over the rows. Ridge and NMF models need nothing else.

`commands.py` calls this, and `options.py` lists the kinds.
"""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

import dask_rff as rff
from dask_rff.cli import maps
from dask_rff.cli.flags import (
    given_flags,
    reject_flags,
    resolve_path,
    seed_flag,
    single_valued_flag,
)
from dask_rff.cli.sources import INPUT_FLAGS, batch_option, open_inputs
from dask_rff.inputs.opening import holds_text, open_targets
from dask_rff.inputs.selection import Selection
from dask_rff.storage.location import Location
from dask_rff.utils.warning import warn

# The flags that choose how features are computed and summed, without changing the model.
COMPUTE_FLAGS = ("precision", "method", "device")
# The flags of any model that computes a feature map in passes over the rows.
_PASS_FLAGS = (*maps.MAP_FLAGS, *COMPUTE_FLAGS, "map_from", "checkpoint")
# The flags of any model that is fitted from a summary.
_GRAM_FLAGS = (*_PASS_FLAGS, "alpha", "search", "cv")
_NMF_FLAGS = ("rank", "l1", "probability", "tol", "max_iter", "n_init")
# The penalties that --search tries without --alpha: half decades from 1e-4 to 100. A heuristic.
_DEFAULT_ALPHAS = np.logspace(-4, 2, 13).tolist()
# Targets come back from their sums or their scaling with at least this many correct decimals.
_N_DECIMALS = 5
# The ways of writing a boolean class in --positive-class, in lower case.
_BOOLEAN_WORDS = {"true": True, "false": False, "1": True, "0": False}


class GramEstimators(NamedTuple):
    """The two estimators of a kind of model that is fitted from a summary."""

    regressor: type[BaseEstimator]
    classifier: type[BaseEstimator]


@dataclass(frozen=True)
class ModelKind:
    """One family of models that the command can fit."""

    # Fits a model on the rows that the arguments name, and returns it.
    fit: Callable[[Namespace], BaseEstimator]
    # The flags that it accepts, among those that some other kind does not.
    flags: tuple[str, ...]
    # Its estimators, if it can also be fitted from a saved summary.
    gram_estimators: GramEstimators | None = None


def fit_on_rows(args: Namespace) -> BaseEstimator:
    """Fit the model that the flags describe on the inputs that the arguments name."""
    model = _choose_kind(args).fit(args)
    if not args.loss and _has_fitted_zeros_and_ones(model):
        warn("y holds only 0 and 1, and is fitted as a number. If these are classes, add --labels.")
    return model


def _has_fitted_zeros_and_ones(model: BaseEstimator) -> bool:
    """Whether a regression's one target is binary. No row is read again to find out."""
    if isinstance(model, rff.AutoKernelRegressor):
        return "y" in model.held_out_ and set(model.held_out_["y"].round(_N_DECIMALS)) == {0, 1}
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, rff.KernelRidge) or not hasattr(model, "gram_"):
        return False
    moments = model.gram_._moments
    if moments.y_mean.size > 1:
        return False
    # Between 0 and 1, only a binary variable has the variance p(1 - p).
    share = moments.y_mean.item()
    variance = moments.yy.item() / moments.weight
    return 0 < share < 1 and round(variance / (share * (1 - share)), _N_DECIMALS) == 1


def fit_on_summary(args: Namespace, load_summary: Callable[[], rff.Gram]) -> BaseEstimator:
    """Fit a ridge or NMF model on a summary, which is loaded only once the flags are checked."""
    flags_for_rows = (*_PASS_FLAGS, *INPUT_FLAGS, "weights", "search", "cv", "loss", "auto")
    reject_flags(args, *flags_for_rows, context="on a saved summary")
    estimators = _choose_kind(args).gram_estimators if args.y is None else None
    if estimators is None:
        raise ValueError("A saved summary already includes y, and serves only ridge and nmf.")

    summary = load_summary()
    is_classifier = bool(args.labels) or summary.classes is not None
    model = _build_gram_model(args, estimators, features=None, is_classifier=is_classifier)
    return model.fit_gram(summary)


def open_map_and_inputs(
    args: Namespace, *, non_negative: bool = False
) -> tuple[BaseEstimator, Selection]:
    """Return the feature map and the inputs, each of which may depend on the other.

    A saved map chooses the columns of a table, and the table tells a new encoder which are text.
    """
    features = maps.build_feature_map(args, non_negative=non_negative)
    data = open_inputs(args, model=features if args.map_from else None)
    if args.encode:
        features.encoder.set_params(categorical=maps.categorical_columns(args, data))
    return features, data


def checkpoint_location(args: Namespace) -> Location | None:
    """Return the folder of --checkpoint, or None if it was not given."""
    path = getattr(args, "checkpoint", None)
    return resolve_path(args, path) if path else None


def has_class_labels(args: Namespace, data: Selection) -> bool:
    """Whether y holds classes: it is text, or one column of booleans, or --labels says so."""
    y = open_targets(data.y).values
    return bool(args.labels) or holds_text(y) or (y.dtype == bool and y.ndim == 1)


def _choose_kind(args: Namespace) -> ModelKind:
    """Return the kind that the flags choose, and reject any flag that only other kinds accept."""
    # "ridge" is the default of --model, and gives way to --auto and to --loss.
    if args.model == "ridge" and args.auto:
        kind = _SELF_TUNING_KIND
        chosen_by = "--auto"
    elif args.model == "ridge" and args.loss:
        kind = _GLM_KIND
        chosen_by = f"--loss {args.loss}"
    else:
        kind = MODEL_KINDS[args.model]
        chosen_by = f"--model {args.model}"

    all_kinds = (*MODEL_KINDS.values(), _GLM_KIND, _SELF_TUNING_KIND)
    other_flags = [flag for other in all_kinds for flag in other.flags if flag not in kind.flags]
    reject_flags(args, *other_flags, context=f"with {chosen_by}")
    return kind


def _build_gram_model(
    args: Namespace,
    estimators: GramEstimators,
    features: BaseEstimator | None,
    is_classifier: bool,
) -> BaseEstimator:
    """Return an unfitted ridge or NMF estimator with the settings of the flags."""
    if not is_classifier:
        reject_flags(args, "probability", context="unless y holds classes")
    elif args.loss:
        raise ValueError(f"--loss {args.loss} needs numbers, but y holds classes.")
    settings = given_flags(args, *_NMF_FLAGS, *COMPUTE_FLAGS, "loss")
    settings |= single_valued_flag(args, "alpha") | _dispersion_setting(args)
    estimator_class = estimators.classifier if is_classifier else estimators.regressor
    return estimator_class(features, **settings)


def _dispersion_setting(args: Namespace) -> dict[str, Any]:
    if args.loss != "poisson":
        reject_flags(args, "batch", "no_dispersion", context="without --loss poisson")
    return {"dispersion": None} if args.no_dispersion else {}


def _fit_gram_model(estimators: GramEstimators, args: Namespace) -> BaseEstimator:
    """Fit a ridge or NMF model in one pass. With --search, cross-validate alpha and gamma."""
    if args.search:
        reject_flags(args, "checkpoint", context="with --search")
    else:
        reject_flags(args, "cv", context="without --search")
    features, data = open_map_and_inputs(args, non_negative=estimators.regressor is rff.KernelNMF)
    is_classifier = has_class_labels(args, data)
    model = _build_gram_model(args, estimators, features, is_classifier=is_classifier)
    if not args.search:
        checkpoint = checkpoint_location(args)
        return model.fit(data.X, data.y, data.weights, **batch_option(data), checkpoint=checkpoint)

    grid = {"alpha": args.alpha or _DEFAULT_ALPHAS}
    # A saved map has its gamma fixed, and the identity map has none.
    can_vary_gamma = not args.map_from and args.features != "identity"
    if args.gamma:
        grid["features__gamma"] = args.gamma
    elif can_vary_gamma:
        grid["features__gamma"] = maps.prepare_gamma_search(args, features, data)
    search = rff.GramSearchCV(model, grid, **given_flags(args, "cv"), **seed_flag(args))
    return search.fit(data.X, data.y, sample_weight=data.weights)


def _needs_classifier(args: Namespace, data: Selection) -> bool:
    """Whether --loss, or else y itself, calls for a classifier. Raise if the two conflict."""
    if args.loss != "tweedie":
        reject_flags(args, "power", context="without --loss tweedie")
    if args.loss in ("poisson", "huber", "tweedie"):
        reject_flags(args, "class_weight", "labels", context=f"with --loss {args.loss}")
        if holds_text(open_targets(data.y).values):
            raise ValueError(f"--loss {args.loss} needs numbers, but y is text. Use --loss log.")
        return False
    return args.loss == "log" or has_class_labels(args, data)


def _fit_glm(args: Namespace) -> BaseEstimator:
    """Fit a kernel model with the loss of --loss, by several passes over the rows."""
    if args.loss != "huber":
        reject_flags(args, "delta", context=f"with --loss {args.loss}")
    settings = given_flags(
        args, "delta", "power", "class_weight", "tol", "max_iter", *COMPUTE_FLAGS
    )
    settings |= single_valued_flag(args, "alpha")
    features, data = open_map_and_inputs(args)

    model: BaseEstimator
    if _needs_classifier(args, data):
        model = rff.KernelClassifier(features, **settings)
    else:
        model = rff.KernelRegressor(features, loss=args.loss, **settings)
    return model.fit(data.X, data.y, data.weights, checkpoint=checkpoint_location(args))


def _fit_self_tuning(args: Namespace) -> BaseEstimator:
    """Fit the model of --auto, which encodes the table and chooses its own hyperparameters."""
    data = open_inputs(args)
    settings = given_flags(args, "n_components", "time_limit") | seed_flag(args)
    settings["categorical"] = maps.categorical_columns(args, data)

    model: BaseEstimator
    if _needs_classifier(args, data):
        model = rff.AutoKernelClassifier(**settings, **given_flags(args, "class_weight"))
    else:
        reject_flags(args, "class_weight", context="unless y holds classes")
        model = rff.AutoKernelRegressor(**settings, **given_flags(args, "loss", "power"))

    validation_split = given_flags(args, "groups", "time")
    checkpoint = checkpoint_location(args)
    return model.fit(data.X, data.y, data.weights, **validation_split, checkpoint=checkpoint)


def _fit_plain_nmf(args: Namespace) -> BaseEstimator:
    """Fit a non-negative matrix factorisation of X itself, with no kernel and no y."""
    if args.y is not None:
        raise ValueError("--model plain-nmf factorises X itself, so give no y.")
    data = open_inputs(args)
    settings = given_flags(args, "rank", "loss", "tol", "max_iter", "n_init") | seed_flag(args)
    model = rff.NMF(**settings, **_dispersion_setting(args))
    checkpoint = checkpoint_location(args)
    return model.fit(data.X, sample_weight=data.weights, batch=data.batch, checkpoint=checkpoint)


def _fit_diffusion(args: Namespace) -> BaseEstimator:
    """Fit a classifier on the coordinates of a diffusion map."""
    if args.head in ("glm", "lda"):
        reject_flags(args, "alpha", context=f"with --head {args.head}")
    settings = given_flags(args, "n_components", "n_landmarks", "head") | seed_flag(args)
    settings |= single_valued_flag(args, "gamma")
    settings |= single_valued_flag(args, "alpha")

    data = open_inputs(args)
    if args.positive_class is not None:
        label_dtype = open_targets(data.y).values.dtype
        settings["positive_class"] = _parse_class_label(args.positive_class, label_dtype)
    model = rff.DiffusionClassifier(**settings, preprocess=None if args.no_rclr else "auto")
    return model.fit(data.X, data.y, data.weights)


def _parse_class_label(text: str, dtype: np.dtype[np.generic]) -> bool | int | float | str:
    """Return a class in the type that y has. Text that does not parse is left for fit to refuse."""
    with suppress(KeyError, ValueError):
        if dtype.kind == "b":
            return _BOOLEAN_WORDS[text.lower()]
        if dtype.kind in "iu":
            return int(text)
        if dtype.kind == "f":
            return float(text)
    return text


def _gram_kind(
    regressor: type[BaseEstimator], classifier: type[BaseEstimator], extra_flags: tuple[str, ...]
) -> ModelKind:
    """Return the kind of a model that is fitted from a summary."""
    estimators = GramEstimators(regressor, classifier)
    return ModelKind(partial(_fit_gram_model, estimators), (*_GRAM_FLAGS, *extra_flags), estimators)


_COUNT_FLAGS = ("loss", "batch", "no_dispersion")
_PLAIN_NMF_FLAGS = (*_COUNT_FLAGS, "rank", "tol", "max_iter", "n_init", "seed", "checkpoint")
_DIFFUSION_FLAGS = (
    "n_components",
    "gamma",
    "seed",
    "alpha",
    "n_landmarks",
    "head",
    "no_rclr",
    "positive_class",
)
_GLM_FLAGS = (*_PASS_FLAGS, "alpha", "loss", "delta", "power", "class_weight", "tol", "max_iter")
_SELF_TUNING_FLAGS = (
    "auto",
    "n_components",
    "seed",
    "encode",
    "categorical",
    "loss",
    "power",
    "class_weight",
    "groups",
    "time",
    "time_limit",
    "checkpoint",
)

# The choices of --model.
MODEL_KINDS = {
    "ridge": _gram_kind(rff.KernelRidge, rff.KernelRidgeClassifier, extra_flags=()),
    "nmf": _gram_kind(rff.SignedNMF, rff.SignedNMFClassifier, _NMF_FLAGS),
    "kernel-nmf": _gram_kind(rff.KernelNMF, rff.KernelNMFClassifier, (*_NMF_FLAGS, *_COUNT_FLAGS)),
    "plain-nmf": ModelKind(_fit_plain_nmf, _PLAIN_NMF_FLAGS),
    "diffusion": ModelKind(_fit_diffusion, _DIFFUSION_FLAGS),
}
# The generalised linear models on kernel features, which --loss chooses.
_GLM_KIND = ModelKind(_fit_glm, _GLM_FLAGS)
# The models that --auto chooses.
_SELF_TUNING_KIND = ModelKind(_fit_self_tuning, _SELF_TUNING_FLAGS)
