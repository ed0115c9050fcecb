"""Checks of loaded feature maps, of the diffusion geometry, and of summaries."""

from dask_rff.diffusion.geometry import DiffusionSettings, Geometry
from dask_rff.features.base import FeatureMap, IdentityMap
from dask_rff.features.fourier import FourierMap
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.features.nystrom import NystromMap
from dask_rff.features.spectra import KERNELS
from dask_rff.numerics.moments import Moments
from dask_rff.numerics.packed import packed_size
from dask_rff.numerics.targets import Classes, Targets, check_classes
from dask_rff.saving.checks.base import (
    layout_of,
    require,
    require_array,
    require_optional_array,
    require_per_output,
    require_positive,
)


def require_input_width(feature_map: FeatureMap, n_inputs: int) -> None:
    """Require a map for rows of this width. A map from outside the library is taken on trust."""
    raw = feature_map.raw
    if isinstance(raw, FourierMap):
        width = raw.source.shape[0]
    elif isinstance(raw, LandmarkKernel):
        width = raw.landmarks.shape[1]
    else:
        width = raw.n_inputs if isinstance(raw, IdentityMap) else n_inputs
    require(width == n_inputs, f"a map of {width} inputs is given {n_inputs} columns")


@layout_of(IdentityMap)
def _identity(feature_map: IdentityMap) -> None:
    require_positive("the number of inputs", feature_map.n_inputs)


@layout_of(FourierMap)
def _fourier(feature_map: FourierMap) -> None:
    n_inputs, n_frequencies = require_array("the frequencies", feature_map.source, (None, None))
    require(n_inputs and n_frequencies, "a map has no frequencies")
    require_optional_array("the phases", feature_map.phases, (n_frequencies,))
    require_optional_array("the mean of the columns", feature_map.mean, (n_inputs,))
    require_optional_array("the scale of the columns", feature_map.scale, (n_inputs,))


@layout_of(LandmarkKernel)
def _landmark_kernel(kernel: LandmarkKernel) -> None:
    n_landmarks, n_inputs = require_array("the landmarks", kernel.landmarks, (None, None))
    require(n_landmarks and n_inputs, "a map has no landmarks")
    require_optional_array("the scale of the columns", kernel.scale, (n_inputs,))
    require(kernel.family in KERNELS, f"the kernel {kernel.family!r} is unknown")
    require_positive("gamma", kernel.gamma)
    require_positive("nu", kernel.nu)


@layout_of(NystromMap)
def _nystrom(feature_map: NystromMap) -> None:
    n_landmarks = feature_map.kernel.n_components
    require_optional_array("the inverse root", feature_map.root, (n_landmarks, None))
    require(1 <= feature_map.n_components <= n_landmarks, "a map has the wrong number of modes")


@layout_of(DiffusionSettings)
def _diffusion_settings(settings: DiffusionSettings) -> None:
    require_positive("n_components", settings.n_components)
    require_positive("eps", settings.eps)


@layout_of(Geometry)
def _geometry(geometry: Geometry) -> None:
    n_landmarks, n_inputs = require_array("the landmarks", geometry.landmarks, (None, None))
    require(n_landmarks and n_inputs, "a diffusion map has no landmarks")
    require_array("the landmarks' presence", geometry.positive, (n_landmarks, n_inputs), "b")
    [n_modes] = require_array("the eigenvalues", geometry.eigenvalues, (None,))
    require_array("the eigenvectors", geometry.modes, (n_landmarks, n_modes))
    require_optional_array("the features in use", geometry.used, (n_inputs,), "b")
    require_optional_array("the mean reads", geometry.reads, (n_inputs,))
    require_positive("gamma", geometry.gamma)


def require_classes(classes: Classes | None, n_outputs: int) -> None:
    """Require distinct labels, one for each output, unless the outputs are numbers."""
    if classes is not None:
        require(len(check_classes(classes)) == n_outputs, "the classes do not match the outputs")


@layout_of(Targets)
def _targets(targets: Targets) -> None:
    require(targets.labels == (targets.classes is not None), "labels and classes do not match")


@layout_of(Moments)
def _moments(moments: Moments) -> None:
    [n_features] = require_array("the mean of the features", moments.z_mean, (None,))
    [n_outputs] = require_array("the mean of y", moments.y_mean, (None,))
    require(n_features and n_outputs, "a summary has no features or no outputs")
    require_array("Z'Z", moments.zz, (packed_size(n_features),))
    require(moments.zz.dtype == "float64", "Z'Z is not of float64")
    require_array("Y'Z", moments.yz, (n_outputs, n_features))
    require_array("the squares of y", moments.yy, (n_outputs,))
    require_array("the rounding error", moments.noise, (n_features,))
    require_per_output("the cancelled squares of z", moments.z_cancelled, n_features)
    require_per_output("the cancelled squares of y", moments.y_cancelled, n_outputs)
    require_classes(moments.classes, n_outputs)
    require(moments.n_rows >= 0 and moments.weight >= 0, "a summary has a negative size")
