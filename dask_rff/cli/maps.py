"""Building a feature map, and its table encoder, from a command's flags. `models.py` calls this.

A *feature map* is the transformer that turns each row into the features whose inner products
approximate the kernel, such as `RandomFourierFeatures`.
"""

from argparse import Namespace

from sklearn.base import BaseEstimator, clone

import dask_rff as rff
from dask_rff.cli.flags import (
    given_flags,
    reject_flags,
    resolve_path,
    seed_flag,
    single_valued_flag,
)
from dask_rff.inputs.selection import Selection

_ENCODER_FLAGS = ("categorical", "max_categories", "target_means")
_KERNEL_FLAGS = ("n_components", "gamma", "kernel", "nu", "standardize", "no_whiten")
# Every flag that describes a new feature map.
MAP_FLAGS = ("features", "encode", *_ENCODER_FLAGS, *_KERNEL_FLAGS, "seed")


def build_feature_map(args: Namespace, *, non_negative: bool = False) -> BaseEstimator:
    """Return the fitted map that --map-from names, or else a new one as the flags describe it.

    `non_negative` is for kernel NMF, which needs features that are never negative. The default is
    then unwhitened Nyström features, instead of random Fourier features.
    """
    if args.map_from:
        reject_flags(args, *MAP_FLAGS, context="with --map-from")
        return _load_feature_map(args)

    if args.features == "identity":
        # The identity map draws nothing at random, but its encoder may.
        unused_flags = _KERNEL_FLAGS if args.encode else (*_KERNEL_FLAGS, "seed")
        reject_flags(args, *unused_flags, context="with --features identity")
        return rff.IdentityFeatures(encoder=_build_encoder(args))

    if args.kernel != "matern":
        reject_flags(args, "nu", context="without --kernel matern")
    settings = given_flags(args, "n_components", "kernel", "nu", "standardize")
    settings |= seed_flag(args)
    settings |= single_valued_flag(args, "gamma")
    settings["encoder"] = _build_encoder(args)

    if non_negative and args.features != "fourier":
        return rff.NystromFeatures(**settings, whiten="shares" if args.loss else False)
    if args.features == "nystrom":
        return rff.NystromFeatures(**settings, whiten=not args.no_whiten)
    reject_flags(args, "no_whiten", context="without --features nystrom")
    return rff.RandomFourierFeatures(**settings)


def categorical_columns(args: Namespace, data: Selection) -> list[str] | None:
    """Return the columns to encode as categories even if they look like numbers.

    They are those of --categorical, and the features that --text names.
    """
    if not data.text:
        return args.categorical
    return sorted({*(args.categorical or ()), *data.text})


def prepare_gamma_search(args: Namespace, features: BaseEstimator, data: Selection) -> list[float]:
    """Return values of gamma around the median heuristic's, for --search without --gamma.

    They suit the rows as the kernel will see them. So that the search does not depend on the units
    of the columns, any more than a plain fit does, this also sets `features` to standardise them,
    unless an encoder scales them already.
    """
    X = clone(features.encoder).fit_transform(data.X, data.y) if args.encode else data.X
    standardize = not args.encode
    features.set_params(standardize=standardize)
    settings = given_flags(args, "kernel") | seed_flag(args)
    bandwidth = rff.bandwidth(X, sample_weight=data.weights, standardize=standardize, **settings)
    return bandwidth.candidates.tolist()


def _load_feature_map(args: Namespace) -> BaseEstimator:
    """Return the map of the summary, model or search in --map-from, or the map saved there."""
    saved = rff.load(resolve_path(args, args.map_from))
    saved = getattr(saved, "best_estimator_", saved)
    if isinstance(saved, rff.Gram):
        return saved.features
    return getattr(saved, "features_", saved)


def _build_encoder(args: Namespace) -> rff.TableEncoder | None:
    """Return the encoder that --encode asks for, or None without that flag."""
    if not args.encode:
        reject_flags(args, *_ENCODER_FLAGS, context="without --encode")
        return None
    return rff.TableEncoder(**given_flags(args, *_ENCODER_FLAGS), **seed_flag(args))
