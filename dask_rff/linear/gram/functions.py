"""The public functions `gram`, which summarises rows in one pass, and `plan`, which gives its cost.

Both open the inputs as a `Job` (the rows and the settings of one fit) and hand it to
`SummaryMethod`. Neither fits a model: that is left to a model's `fit_gram`.

A *method* supplies one family's steps to `fit/pipeline.py`. A *summary* is the means and
cross-products of some rows' features and targets (a `Gram`). There are N rows, D features and P
outputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike

from sklearn.frozen import FrozenEstimator

from dask_rff.engine.runner import Progress
from dask_rff.features.fourier import features_or_default
from dask_rff.features.routes.options import Options
from dask_rff.features.transformer import Features, input_request_of, open_inputs_for
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.plan import Plan
from dask_rff.fit.scoring import choose_targets
from dask_rff.inputs.columns import require_no_other_columns
from dask_rff.linear.gram.method import SummaryMethod
from dask_rff.linear.gram.precision import precision_from_input
from dask_rff.linear.gram.summary import Gram
from dask_rff.numerics.moments import require_weight
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Array, Data


def gram(
    X: Data,
    y: Data,
    features: Features | FrozenEstimator | None,
    *,
    classes: str | Sequence[object] | Array | None = None,
    sample_weight: Data = None,
    block_size: int | None = None,
    precision: str = "auto",
    method: str = "auto",
    device: str = "cpu",
    checkpoint: str | PathLike[str] | Location | None = None,
    progress: Progress = "auto",
) -> Gram:
    """Summarise the rows as S = Z'Z and G0 = Y'Z, where Z = features(X), without holding Z.

    One pass over X and y on the active Dask scheduler, plus one sampling read if the map needs
    it. A task holds O(D² + PD + D·block_size) whatever N is; `plan` gives the figures.

    Parameters
    ----------
    X : N×p
        An array of NumPy, Dask, Zarr, SciPy or xarray; a table of pandas, Polars, Arrow or Dask;
        AnnData; or the path or URL of a store or table. Text, dates and missing values need an
        encoder.
    y : N or N×P, or the name of a column of X
        Numbers, or labels, for which Y is one-hot. Its chunks need not match those of X.
    features : feature map
        A fitted map is used as it is. An unfitted one is cloned and fitted; see `Gram.features`.
    classes : None, "auto" or a list
        y is labels if it holds strings or this is given. Classes are sorted unless listed.
    sample_weight : N, or the name of a column of X, optional
        Non-negative weights: S = Z' diag(w) Z.
    block_size : int, optional
        Rows of Z that a task holds at once. The default suits the cache.
    precision : "auto", "float64", "float32", "int16" or "int8"
        The type of the per-block products; totals are float64. "auto" is float64 for float64 X,
        for Nyström features and on a GPU where it is no slower, and float32 otherwise. The
        integer types quantise the features to about 12 and 7 bits.
    method : "auto", "blas" or "nufft"
        "nufft" sums Fourier features of 1 to 3 inputs in O(N + D²), and needs the extra `nufft`.
        "auto" takes it where it is installed and should be faster.
    device : "cpu", "cuda" or "cuda:<number>"
        Where the features and their products are computed. A GPU needs the extra `torch`.
    checkpoint : path or URL, optional
        A folder for finished parts of the pass. The same call resumes from it, to the same bits.
    progress : "auto" or bool
        "auto" shows a bar in a terminal or notebook once the pass has run for two seconds.

    Returns
    -------
    Gram
        The summary, which a model's `fit_gram` solves.

    Examples
    --------
    >>> from dask_rff import RandomFourierFeatures, gram
    >>> g = gram([[0.0], [1.0], [3.0]], ["b", "a", "b"], RandomFourierFeatures(64))
    >>> g.S.shape, g.G0.shape, g.classes.tolist()
    ((64, 64), (2, 64), ['a', 'b'])
    """
    options = Options.checked(block_size, precision, method, device, progress)
    job = _open_job(X, y, features, classes, sample_weight, options, checkpoint)
    summary = run(job, SummaryMethod())
    require_weight(summary.total_weight)
    return summary


def plan(
    X: Data,
    y: Data,
    features: Features | FrozenEstimator | None,
    *,
    classes: str | Sequence[object] | Array | None = None,
    sample_weight: Data = None,
    block_size: int | None = None,
    precision: str = "auto",
    method: str = "auto",
    device: str = "cpu",
    progress: Progress = "auto",
) -> Plan:
    """Return the cost of `gram` with these arguments, and of one solve. Reads no rows.

    Raises MemoryError, as `gram` would, for a job that cannot fit. A model's own `plan` method
    gives the cost of its `fit`.

    Parameters
    ----------
    X, y, features, classes, sample_weight, block_size, precision, method, device, progress
        As for `gram`.

    Returns
    -------
    Plan
        Print it for the passes, tasks and memory, which are its attributes too.

    Examples
    --------
    >>> import dask.array as da
    >>> from dask_rff import RandomFourierFeatures, plan
    >>> X = da.zeros((10**8, 32), chunks=(10**5, 32))
    >>> job = plan(X, X[:, 0], RandomFourierFeatures(2048))
    >>> job.n_passes, job.worker_memory < 10**10
    (2, True)
    """
    options = Options.checked(block_size, precision, method, device, progress)
    job = _open_job(X, y, features, classes, sample_weight, options, checkpoint=None)
    return SummaryMethod().plan(job)


def _open_job(
    X: Data,
    y: Data,
    features: Features | FrozenEstimator | None,
    classes: str | Sequence[object] | Array | None,
    weights: Data,
    options: Options,
    checkpoint: str | PathLike[str] | Location | None,
) -> Job:
    """Open and align the inputs, and resolve precision="auto". Reads no rows."""
    request = input_request_of(features)
    X = request.open_frame(X, y, weights)
    # An encoder that is already fitted would silently ignore a column that it does not know.
    require_no_other_columns(request, X, y, weights)
    X, y, weights = open_inputs_for(features, X, y, weights)
    read_targets = partial(choose_targets, classes=classes)
    job = Job.open(X, y, weights, read_targets, features_or_default(features), options, checkpoint)
    resolved_options = replace(job.options, precision=precision_from_input(job))
    return replace(job, options=resolved_options)
