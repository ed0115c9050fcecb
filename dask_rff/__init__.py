"""Kernel learning on data too large for memory."""

from importlib.metadata import version

from dask_rff import plot
from dask_rff.encoding.estimator import TableEncoder
from dask_rff.engine.output import write_array
from dask_rff.estimators.auto import AutoKernelClassifier, AutoKernelRegressor
from dask_rff.estimators.by_passes import KernelClassifier, KernelRegressor
from dask_rff.estimators.contributions import contributions
from dask_rff.estimators.diffusion import DiffusionMap
from dask_rff.estimators.diffusion_classifier import DiffusionClassifier
from dask_rff.estimators.errors import coefficient_table, standard_errors
from dask_rff.estimators.importance import importance
from dask_rff.estimators.kernel_nmf import KernelNMF, KernelNMFClassifier
from dask_rff.estimators.nmf import SignedNMF, SignedNMFClassifier
from dask_rff.estimators.plain_nmf import NMF
from dask_rff.estimators.ridge import KernelRidge, KernelRidgeClassifier
from dask_rff.estimators.search import GramSearchCV
from dask_rff.estimators.summaries import gram, plan
from dask_rff.fit.summary import Gram
from dask_rff.inputs.tables import open_table
from dask_rff.maps.bandwidth import bandwidth
from dask_rff.maps.fourier import RandomFourierFeatures
from dask_rff.maps.identity import IdentityFeatures
from dask_rff.maps.nystrom import NystromFeatures
from dask_rff.saving.store import load, save
from dask_rff.storage.reading import open_array

__version__ = version("dask-rff")

__all__ = [
    "NMF",
    "AutoKernelClassifier",
    "AutoKernelRegressor",
    "DiffusionClassifier",
    "DiffusionMap",
    "Gram",
    "GramSearchCV",
    "IdentityFeatures",
    "KernelClassifier",
    "KernelNMF",
    "KernelNMFClassifier",
    "KernelRegressor",
    "KernelRidge",
    "KernelRidgeClassifier",
    "NystromFeatures",
    "RandomFourierFeatures",
    "SignedNMF",
    "SignedNMFClassifier",
    "TableEncoder",
    "bandwidth",
    "coefficient_table",
    "contributions",
    "gram",
    "importance",
    "load",
    "open_array",
    "open_table",
    "plan",
    "plot",
    "save",
    "standard_errors",
    "write_array",
]
