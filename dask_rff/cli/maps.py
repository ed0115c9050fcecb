"""A feature map and its encoder from a command's flags."""

from argparse import Namespace
from typing import Any

from sklearn.base import clone

import dask_rff as rff
from dask_rff.cli.flags import given, location_in, one_value, refuse
from dask_rff.inputs.selection import Selection

_ENCODER_FLAGS = "categorical max_categories target_means"
_KERNEL_FLAGS = "n_components gamma kernel nu standardize no_whiten"
MAP_FLAGS = f"features encode {_ENCODER_FLAGS} {_KERNEL_FLAGS} seed"


def feature_map(args: Namespace, *, non_negative: bool = False) -> Any:
    """Return the saved map that the flags name, or else a new one."""
    if args.map_from:
        refuse(args, MAP_FLAGS, "with --map-from")
        saved = rff.load(location_in(args, args.map_from))
        saved = getattr(saved, "best_estimator_", saved)
        return saved.features if isinstance(saved, rff.Gram) else getattr(saved, "features_", saved)
    if args.features == "identity":
        refuse(args, _KERNEL_FLAGS + " seed" * (not args.encode), "with --features identity")
        return rff.IdentityFeatures(encoder=_encoder(args))
    if args.kernel != "matern":
        refuse(args, "nu", "without --kernel matern")
    settings = given(args, "n_components kernel nu standardize") | seeded(args)
    settings |= one_value(args, "gamma") | {"encoder": _encoder(args)}
    if non_negative and args.features != "fourier":
        return rff.NystromFeatures(**settings, whiten="shares" if args.loss else False)
    if args.features == "nystrom":
        return rff.NystromFeatures(**settings, whiten=not args.no_whiten)
    refuse(args, "no_whiten", "without --features nystrom")
    return rff.RandomFourierFeatures(**settings)


def seeded(args: Namespace) -> dict[str, Any]:
    return {} if args.seed is None else {"random_state": args.seed}


def _encoder(args: Namespace) -> rff.TableEncoder | None:
    if not args.encode:
        refuse(args, _ENCODER_FLAGS, "without --encode")
        return None
    return rff.TableEncoder(**given(args, _ENCODER_FLAGS), **seeded(args))


def levels(args: Namespace, data: Selection) -> list[str] | None:
    """Return the features whose numbers are levels, which those that --text names are too."""
    return sorted({*(args.categorical or ()), *data.text}) if data.text else args.categorical


def gamma_candidates(args: Namespace, features: Any, data: Selection) -> list[float]:
    """Return bandwidths around the median rule's, for the rows as the kernel will see them."""
    X = clone(features.encoder).fit_transform(data.X, data.y) if args.encode else data.X
    # Standardised columns make the search blind to their units, as a plain fit is.
    features.set_params(standardize=not args.encode)
    settings = given(args, "kernel") | seeded(args)
    settings["standardize"] = not args.encode
    return rff.bandwidth(X, sample_weight=data.weights, **settings).candidates.tolist()
