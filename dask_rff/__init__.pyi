# The public names. `lazy_loader` reads this file, and so do type checkers and editors.

from . import plot as plot
from .diffusion.classifier import DiffusionClassifier as DiffusionClassifier
from .diffusion.transformer import DiffusionMap as DiffusionMap
from .encoding.estimator import TableEncoder as TableEncoder
from .engine.output import write_array as write_array
from .factors.estimators.kernel_nmf import KernelNMF as KernelNMF
from .factors.estimators.kernel_nmf_classifier import KernelNMFClassifier as KernelNMFClassifier
from .factors.estimators.nmf import NMF as NMF
from .factors.estimators.signed_nmf import SignedNMF as SignedNMF
from .factors.estimators.signed_nmf import SignedNMFClassifier as SignedNMFClassifier
from .factors.standard_errors import coefficient_table as coefficient_table
from .factors.standard_errors import standard_errors as standard_errors
from .features.bandwidth import bandwidth as bandwidth
from .features.fourier import RandomFourierFeatures as RandomFourierFeatures
from .features.identity import IdentityFeatures as IdentityFeatures
from .features.nystrom import NystromFeatures as NystromFeatures
from .inputs.tables import open_table as open_table
from .inspection.contributions import contributions as contributions
from .inspection.importance import importance as importance
from .linear.glm.estimators import KernelClassifier as KernelClassifier
from .linear.glm.estimators import KernelRegressor as KernelRegressor
from .linear.gram.functions import gram as gram
from .linear.gram.functions import plan as plan
from .linear.gram.summary import Gram as Gram
from .linear.ridge.estimators import KernelRidge as KernelRidge
from .linear.ridge.estimators import KernelRidgeClassifier as KernelRidgeClassifier
from .linear.search.estimator import GramSearchCV as GramSearchCV
from .saving.store import load as load
from .saving.store import save as save
from .storage.reading import open_array as open_array
from .tabular.estimators import AutoKernelClassifier as AutoKernelClassifier
from .tabular.estimators import AutoKernelRegressor as AutoKernelRegressor

__version__: str
