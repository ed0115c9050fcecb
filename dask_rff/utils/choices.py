"""The values of the parameters that name one of a few choices.

They are kept apart from the code that acts on them, so that `dask-rff --help` can list them without
importing NumPy.
"""

# The rules by which `bandwidth` chooses gamma.
BANDWIDTH_RULES = ("median", "narrow", "nearest", "scale")
# The classifiers on top of diffusion coordinates.
HEADS = ("auto", "unpenalized", "glm", "lda", "penalized")
KERNELS = ("rbf", "laplacian", "matern")
# The routes by which features are summed.
METHODS = ("auto", "blas", "nufft")
PRECISIONS = ("auto", "int8", "int16", "float32", "float64")
