"""The frozen parts of models, field by field.

These names are the saved format. They are spelled out so that renaming a field in the code cannot
change it: such a change needs a new format version and a migration here.
"""

from typing import Any

from dask_rff.accumulate.moments import Moments
from dask_rff.estimators.ridge_solver import RidgeSolver
from dask_rff.maps.diffusion import Geometry, Settings
from dask_rff.maps.fourier import FourierMap
from dask_rff.maps.identity import IdentityMap
from dask_rff.maps.landmarks import LandmarkKernel
from dask_rff.maps.nystrom import NystromMap
from dask_rff.solvers.head import Head

# For each saved kind: its class, and the attributes that are its constructor's arguments in order.
PARTS: dict[str, tuple[Any, str]] = {
    "fourier_map": (FourierMap, "frequencies phases mean scale gamma"),
    "identity_map": (IdentityMap, "n_inputs"),
    "landmark_kernel": (LandmarkKernel, "landmarks gamma scale"),
    "nystrom_map": (NystromMap, "kernel inverse_root"),
    "moments": (
        Moments,
        "n_rows n_weighted n_gridded n_blocks weight z_mean y_mean zz yz yy noise classes "
        "weight_squares z_cancelled y_cancelled",
    ),
    "ridge_settings": (RidgeSolver, "penalty centred reports_residuals"),
    "diffusion_settings": (Settings, "n_components diffusion_time eig_floor eps rclr"),
    "geometry": (Geometry, "settings landmarks positive gamma eigenvalues modes"),
    "head": (Head, "kind reason coef intercept center scale"),
}
