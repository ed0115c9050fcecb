"""Kernel learning on data too large for memory."""

from importlib.metadata import version

from dask_rff import plot
from dask_rff.diffusion.classifier import DiffusionClassifier
from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.encoding.estimator import TableEncoder
from dask_rff.engine.output import write_array
from dask_rff.factors.estimators.kernel_nmf import KernelNMF, KernelNMFClassifier
from dask_rff.factors.estimators.nmf import NMF
from dask_rff.factors.estimators.signed_nmf import SignedNMF, SignedNMFClassifier
from dask_rff.factors.standard_errors import coefficient_table, standard_errors
from dask_rff.features.bandwidth import bandwidth
from dask_rff.features.fourier import RandomFourierFeatures
from dask_rff.features.identity import IdentityFeatures
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.inputs.tables import open_table
from dask_rff.inspection.contributions import contributions
from dask_rff.inspection.importance import importance
from dask_rff.linear.glm.estimators import KernelClassifier, KernelRegressor
from dask_rff.linear.gram.functions import gram, plan
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.ridge.estimators import KernelRidge, KernelRidgeClassifier
from dask_rff.linear.search.estimator import GramSearchCV
from dask_rff.saving.store import load, save
from dask_rff.storage.reading import open_array
from dask_rff.tabular.estimators import AutoKernelClassifier, AutoKernelRegressor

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
