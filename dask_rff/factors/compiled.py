"""Compiled loops of the matrix factorisations, in the kernel language of docs/kernels.md.

A *kernel* here is a compiled routine, not a statistical kernel. No index is checked, so only
`from_rows/observations.py` and `from_gram/active_set.py` call them.

The first two serve Y ≈ B W' for a sparse n×P matrix Y. The factors B (n×Q) and W (P×Q) are
float32, with the rank Q padded to a power of two, so that a row is exactly one vector. `indptr` and
`indices` are those of SciPy's CSR format.

There are D features and P columns of Y.
"""

from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.values import Pointer, Value

# Keeps the update of an entry that does not affect the objective from being 0 / 0.
_MIN_CURVATURE = 1e-300


def ratio_sums(
    code: Code,
    padded_rank: int,
    with_column_sums: bool,
    B: Pointer,
    W: Pointer,
    RW: Pointer,
    RtB: Pointer,
    R: Pointer,
    indptr: Pointer,
    indices: Pointer,
    Y: Pointer,
    n_rows: Value,
) -> None:
    """Compute the numerators of the multiplicative updates for the Poisson (KL) loss.

    With the ratios R = Y / (B W') at the stored entries of Y, write R W (n×Q) to `RW`. With
    `with_column_sums`, also add R'B (P×Q) to `RtB`, and write the ratios to `R`, in Y's order.
    """
    code.lanes = padded_rank
    with code.loop(0, n_rows) as row:
        b = code.load(B + row * padded_rank)
        row_sum = [code.zeros(like=B)]
        with code.loop(indptr[row], indptr[row + 1], carried=row_sum) as entry:
            w_start = indices[entry] * padded_rank
            w = code.load(W + w_start)
            ratio = code.broadcast(Y + entry) / code.sum_lanes(b * w)
            row_sum[0] = ratio.fma(w, row_sum[0])
            if with_column_sums:
                column_sum = RtB + w_start
                code.store(column_sum, ratio.fma(b, code.load(column_sum)))
                code.store_first_lane(R + entry, ratio)
        code.store(RW + row * padded_rank, row_sum[0])


def products_at(
    code: Code,
    padded_rank: int,
    B: Pointer,
    W: Pointer,
    out: Pointer,
    indptr: Pointer,
    indices: Pointer,
    n_rows: Value,
) -> None:
    """Write to `out` the entries of B W' at the stored positions of a CSR matrix, in its order."""
    code.lanes = padded_rank
    with code.loop(0, n_rows) as row, code.loop(indptr[row], indptr[row + 1]) as entry:
        b = code.load(B + row * padded_rank)
        w = code.load(W + indices[entry] * padded_rank)
        code.store_first_lane(out + entry, code.sum_lanes(b * w))


def sweep_entries(
    code: Code,
    C: Pointer,
    CS: Pointer,
    S: Pointer,
    M: Pointer,
    target: Pointer,
    penalties: Pointer,
    decrease: Pointer,
    rank: Value,
    n_features: Value,
    n_sweeps: Value,
) -> None:
    """Run cyclic coordinate descent on the entries of C, in place, to minimise

        f(C) = ⟨C, M C S⟩ - 2⟨target, C⟩ + alpha ‖C‖² + l1 ‖C‖₁,  subject to C ≥ lower bound.

    C and `target` are Q×D, M is Q×Q, and S is D×D, all in float64. `CS` holds C S and is kept up to
    date. `penalties` holds alpha, l1 / 2 and the lower bound. The decrease of f is added to
    `decrease[0]`.
    """
    alpha = penalties[0]
    half_l1 = penalties[1]
    lower_bound = penalties[2]
    with code.loop(0, n_sweeps), code.loop(0, n_features) as d, code.loop(0, rank) as q:
        entry = q * n_features + d
        old = C[entry]

        # Along this entry, the smooth part of f has the derivatives -2 residual and 2 curvature.
        partial_residual = [target[entry] - alpha * old]
        with code.loop(0, rank, carried=partial_residual) as k:
            partial_residual[0] -= M[q * rank + k] * CS[k * n_features + d]
        residual = partial_residual[0]
        curvature = (M[q * rank + q] * S[d * n_features + d] + alpha).at_least(_MIN_CURVATURE)

        # The minimum is found by soft thresholding, as in the lasso, and then bounded.
        numerator = residual + curvature * old
        thresholded = (numerator - half_l1).at_least(0.0) + (numerator + half_l1).at_most(0.0)
        new = (thresholded / curvature).at_least(lower_bound)

        # Unlike `!=`, this is false for NaN, which must not be stored.
        with code.when((new < old) | (new > old)):
            change = new - old
            C[entry] = new
            l1_norm_change = abs(new) - abs(old)
            smooth_decrease = change * (residual * 2.0 - curvature * change)
            decrease[0] += smooth_decrease - half_l1 * l1_norm_change * 2.0

            # CS[q] += change · S[d].
            changes = code.splat(change)
            with code.loop(0, n_features, code.lanes) as column:
                destination = CS + (q * n_features + column)
                n_left = n_features - column
                s = code.load(S + (d * n_features + column), stop=n_left)
                updated = s.fma(changes, code.load(destination, stop=n_left))
                code.store(destination, updated, stop=n_left)
