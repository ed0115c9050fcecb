"""The pass that sums a job's rows into a `Gram`: its memory, its tasks and its result.

Each task takes a *span* of consecutive rows to a *partial*, the sums of that span alone, and the
partials are merged up a binary tree. The job's *route* (BLAS, Fourier sums or a GPU) supplies the
accumulator that does both. Tasks evaluate only the `raw` feature map. Its last linear step, the
`mixing`, is applied once to the total, on the driver (the process that called `fit`).

`gram/method.py` runs the whole pass. `search/method.py` uses its parts, in a pass that sums several
maps and folds at once.

There are D features and P outputs.
"""

from dataclasses import dataclass, replace
from functools import partial

from dask_rff.engine.checkpoints.provenance import digest
from dask_rff.engine.checkpoints.tree import Checkpoint
from dask_rff.engine.dataset import Dataset, is_sparse, row_bytes
from dask_rff.engine.memory import Budget, MemoryNeeds
from dask_rff.engine.passes import Pass, count_rows, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.threads import driver_threads
from dask_rff.features.base import IdentityMap
from dask_rff.features.routes.signs import FlaggedPartial, SignWatcher
from dask_rff.features.transformer import MIXING_MATRICES
from dask_rff.fit.job import ASSUMED_CLASSES, Job
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import CHOLESKY_MATRICES
from dask_rff.numerics import packed
from dask_rff.numerics.moments import Moments
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

_FLOAT64_BYTES = 8
# Estimates of the P×D arrays, such as Y'Z and the coefficients, that a task and the driver hold.
_N_TASK_CROSS_PRODUCTS = 3
_N_DRIVER_CROSS_PRODUCTS = 4
# An estimate of what a task holds to number one row's label and encode it as a sparse one-hot row.
_BYTES_PER_LABEL = 48

# The positions of the three flags that a partial carries beside its sums.
_X_HAS_NEGATIVE = 0
_Y_HAS_NEGATIVE = 1
_Y_HAS_MISSING = 2
# The copies of its rows of a sparse y that a task holds. An estimate.
_N_SPARSE_COPIES = 4


@dataclass(frozen=True, eq=False)
class GramPass:
    """The pass of one job.

    `memory_needs` and `budget` work before any row is read. All else needs a job whose feature map
    is fitted and whose precision is chosen.
    """

    job: Job

    def memory_needs(self, n_matrices: float) -> MemoryNeeds:
        """Return the bytes for the pass, and for a solve that holds `n_matrices` of D×D."""
        job = self.job
        D = job.workload.n_components
        P = job.n_outputs or ASSUMED_CLASSES
        precision = job.precision or job.options.precision or "float32"
        route_needs = job.route.memory(job.workload, P, precision)

        if job.map_spec.mixing_order:
            # The mixing stays in memory during the solve, and computing it has a peak of its own.
            n_matrices = max(n_matrices + 1, MIXING_MATRICES)
        solve_bytes = n_matrices * _FLOAT64_BYTES * D**2
        triangle_bytes = _FLOAT64_BYTES * packed.packed_size(D)
        cross_product_bytes = _FLOAT64_BYTES * P * D
        coef_bytes = _N_DRIVER_CROSS_PRODUCTS * cross_product_bytes

        # The dataset also counts the encoded rows, but only once it knows their width.
        has_encoder = job.encoder.encoder is not None
        encoded_row_bytes = _FLOAT64_BYTES * job.workload.n_inputs if has_encoder else 0
        target_row_bytes: float = 2 * _FLOAT64_BYTES * P
        y = job.dataset.sources["y"]
        if job.targets.labels:
            target_row_bytes = _BYTES_PER_LABEL
        elif job.targets.allows_missing and is_sparse(y):
            target_row_bytes = _N_SPARSE_COPIES * row_bytes(y)

        return MemoryNeeds(
            partial=route_needs.partial + triangle_bytes + cross_product_bytes,
            buffers=route_needs.buffers + _N_TASK_CROSS_PRODUCTS * cross_product_bytes,
            driver=route_needs.driver + solve_bytes + coef_bytes + job.map_bytes,
            per_row=route_needs.per_row + encoded_row_bytes + target_row_bytes,
            shared=job.map_bytes,
        )

    def budget(self, n_matrices: float = CHOLESKY_MATRICES) -> Budget:
        """Return how the job fits in the memory at hand, or raise MemoryError if it does not."""
        budget = self.job.budget(self.memory_needs(n_matrices))
        n_components = self.job.map_spec.n_components
        if n_components > packed.MAX_ORDER:
            raise ValueError(
                f"n_components must be at most {packed.MAX_ORDER:,}, got {n_components:,}."
            )
        return budget

    @cached_property
    def accumulator(self) -> SignWatcher:
        """What computes and merges the partials. It also flags negative and missing values."""
        job = self.job
        raw_map = job.feature_map.raw
        assert job.precision is not None
        return SignWatcher(
            job.route.accumulator(raw_map, job.targets, job.precision),
            # Any other map knows the sign of its features without seeing X.
            watches_x=isinstance(raw_map, IdentityMap),
            watches_y=not job.targets.labels,
        )

    def run(self) -> tuple[Gram, bool]:
        """Run the pass, through any checkpoint. Return the summary, and whether y has NaN."""
        job = self.job
        if job.checkpoint is not None and not job.dataset.is_counted:
            # A checkpoint identifies its parts by their spans, which needs the chunks' lengths.
            counted_job = replace(job, dataset=count_rows(job.dataset, job.runner))
            return GramPass(counted_job).run()

        accumulator = self.accumulator
        runner = Runner(job.options.progress, self.budget())
        summarise = partial(_summarise_span, accumulator)
        # This is no `DaskReduction`, because a checkpoint stores the nodes of this one pass's tree.
        summing = Pass(
            "gram",
            job.dataset,
            summarise,
            accumulator.merge,
            job.task_size,
            runner,
            accumulator.absorb,
        )
        if job.checkpoint is None:
            total = run_pass(summing)
        else:
            description = self._checkpoint_description()
            checkpoint = Checkpoint.open(
                job.checkpoint, summing, accumulator.restore, str(job.precision), description
            )
            total = checkpoint.run(summing)

        flags = total.flags
        summary = self.to_summary(self.to_moments(total), flags)
        return summary, bool(flags[_Y_HAS_MISSING])

    def to_moments(self, total: FlaggedPartial) -> Moments:
        """Convert the merged partials, which are of the raw features, to the moments of the map."""
        raw_moments = self.accumulator.finish(total)
        with driver_threads(self.job.map_spec.mixing_order):
            return raw_moments.mixed(self.job.feature_map.mixing)

    def to_summary(self, moments: Moments, flags: Array) -> Gram:
        """Wrap the moments of all rows as a `Gram`. `flags` are those of the merged partials."""
        job = self.job
        targets = job.fitted_targets
        # Fourier sums have the accuracy of float64, whatever precision was chosen.
        precision = "float64" if moments.method == "nufft" else job.precision
        assert precision is not None
        return Gram(
            _moments=moments,
            features=job.features,
            precision=precision,
            block_size=job.task_size.block_size,
            _flat=targets.flat,
            output_names=targets.names,
            signed=job.feature_map.signed or bool(flags[_X_HAS_NEGATIVE]),
            _signed_targets=bool(flags[_Y_HAS_NEGATIVE]),
            _source=Dataset({"X": job.dataset.X}, encoding=job.dataset.encoding),
        )

    def _checkpoint_description(self) -> dict[str, object]:
        """Return the settings that a checkpoint must share with this job to be resumed by it."""
        job = self.job
        encoding = job.dataset.encoding
        encoding_definition = () if encoding is None else encoding.definition()
        classes = job.targets.classes
        class_names = None if classes is None else [repr(label) for label in classes]
        return {
            "features": digest(*job.feature_map.raw.definition(), *encoding_definition),
            "method": job.route.name,
            "classes": [job.targets.labels, class_names],
        }


def _summarise_span(accumulator: SignWatcher, rows: Rows) -> FlaggedPartial:
    return accumulator(rows.X, rows.y, rows.weights)
