"""Load-time checks of feature maps, of the diffusion geometry, and of the moments in a summary.

A feature map is a fitted function from a row to its features z. Each check is registered for a
class (see `base.py`), and raises ValueError unless the shapes of an object's arrays agree.
"""

from dask_rff.features.base import FeatureMap, IdentityMap
from dask_rff.features.fourier import FourierMap
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.features.nystrom import NystromMap
from dask_rff.numerics.moments import Moments
from dask_rff.numerics.packed import packed_size
from dask_rff.numerics.targets import Classes, Targets, check_classes
from dask_rff.saving.checks.base import (
    layout_check,
    require,
    require_array,
    require_optional_array,
    require_per_output,
    require_positive,
)
from dask_rff.utils.choices import KERNELS


def require_input_width(feature_map: FeatureMap, n_inputs: int) -> None:
    """Require that the map takes rows of `n_inputs` columns. A user's own map is not checked."""
    # The raw map is the part that sees the rows, before any final linear step.
    raw_map = feature_map.raw
    if isinstance(raw_map, FourierMap):
        width = raw_map.source.shape[0]
    elif isinstance(raw_map, LandmarkKernel):
        width = raw_map.landmarks.shape[1]
    elif isinstance(raw_map, IdentityMap):
        width = raw_map.n_inputs
    else:
        return
    require(width == n_inputs, f"a map of {width} inputs is given {n_inputs} columns")


def require_classes(classes: Classes | None, n_outputs: int) -> None:
    """Require distinct labels, one for each output. None stands for numeric outputs, and passes."""
    if classes is not None:
        require(len(check_classes(classes)) == n_outputs, "the classes do not match the outputs")


@layout_check(IdentityMap)
def _check_identity_map(feature_map: IdentityMap) -> None:
    require_positive("the number of inputs", feature_map.n_inputs)


@layout_check(FourierMap)
def _check_fourier_map(feature_map: FourierMap) -> None:
    """The frequencies are inputs × frequencies, and the other arrays match one of those axes."""
    n_inputs, n_frequencies = require_array("the frequencies", feature_map.source, (None, None))
    require(n_inputs > 0 and n_frequencies > 0, "a map has no frequencies")
    require_optional_array("the phases", feature_map.phases, (n_frequencies,))
    require_optional_array("the mean of the columns", feature_map.mean, (n_inputs,))
    require_optional_array("the scale of the columns", feature_map.scale, (n_inputs,))


@layout_check(LandmarkKernel)
def _check_landmark_kernel(kernel: LandmarkKernel) -> None:
    """The landmarks are landmarks × inputs, and the kernel is a known one with valid parameters."""
    n_landmarks, n_inputs = require_array("the landmarks", kernel.landmarks, (None, None))
    require(n_landmarks > 0 and n_inputs > 0, "a map has no landmarks")
    require_optional_array("the scale of the columns", kernel.scale, (n_inputs,))
    require(kernel.family in KERNELS, f"the kernel {kernel.family!r} is unknown")
    require_positive("gamma", kernel.gamma)
    require_positive("nu", kernel.nu)


@layout_check(NystromMap)
def _check_nystrom_map(feature_map: NystromMap) -> None:
    """The inverse square root of the landmarks' kernel matrix is landmarks × at most as many."""
    n_landmarks = feature_map.kernel.n_components
    require_optional_array("the inverse root", feature_map.root, (n_landmarks, None))
    require(
        1 <= feature_map.n_components <= n_landmarks, "a map has the wrong number of components"
    )


@layout_check(Targets)
def _check_targets(targets: Targets) -> None:
    """There are classes exactly if y holds labels."""
    has_classes = targets.classes is not None
    require(targets.labels == has_classes, "labels and classes do not match")


@layout_check(Moments)
def _check_moments(moments: Moments) -> None:
    """Require that every mean and sum of products is for the same features and outputs."""
    [n_features] = require_array("the mean of the features", moments.z_mean, (None,))
    [n_outputs] = require_array("the mean of y", moments.y_mean, (None,))
    require(n_features > 0 and n_outputs > 0, "a summary has no features or no outputs")

    # Z'Z is stored as one packed triangle, which LAPACK reads as float64 through a raw pointer.
    require_array("Z'Z", moments.zz, (packed_size(n_features),))
    require(moments.zz.dtype == "float64", "Z'Z is not of float64")
    require_array("Y'Z", moments.yz, (n_outputs, n_features))
    require_array("the sums of squares of y", moments.yy, (n_outputs,))

    require_array("the rounding error", moments.noise, (n_features,))
    require_per_output("the cancelled squares of z", moments.z_cancelled, n_features)
    require_per_output("the cancelled squares of y", moments.y_cancelled, n_outputs)
    require_classes(moments.classes, n_outputs)
    require(moments.n_rows >= 0 and moments.weight >= 0, "a summary has a negative size")
