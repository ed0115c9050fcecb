"""Compiled loops of factorisations. Nothing here checks an index, so only `solvers.nmf` calls it.

B (n×Q) and W (P×Q) are float32. Q is padded to a power of two, so that a row is one vector.
"""

from dask_rff.numerics.simd.compiler import Code, Value


def ratio_sums(code: Code, width: int, with_columns: bool, *arguments: Value) -> None:
    """For R = Y / (B W') at the stored entries of Y, write R and R W, and add up R'B."""
    B, W, RW, RB, R, starts, columns, Y, n_rows = arguments
    code.lanes = width
    with code.loop(0, n_rows) as row:
        b, sums = code.load(B + row * width), [code.zeros(B)]
        with code.loop(starts[row], starts[row + 1], carried=sums) as entry:
            w = code.load(W + (place := columns[entry] * width))
            ratio = code.broadcast(Y + entry) / code.total(b * w)
            sums[0] = ratio.fma(w, sums[0])
            if with_columns:
                code.store(RB + place, ratio.fma(b, code.load(RB + place)))
                code.store_first(R + entry, ratio)
        code.store(RW + row * width, sums[0])


def products_at(code: Code, width: int, *arguments: Value) -> None:
    """Write B W' at the stored entries of a sparse matrix."""
    B, W, out, starts, columns, n_rows = arguments
    code.lanes = width
    with code.loop(0, n_rows) as row, code.loop(starts[row], starts[row + 1]) as entry:
        product = code.load(B + row * width) * code.load(W + columns[entry] * width)
        code.store_first(out + entry, code.total(product))


def sweep_entries(code: Code, *arguments: Value) -> None:
    """Coordinate descent on ⟨C, M C S⟩ - 2⟨target, C⟩ and its penalties, keeping C S up to date.

    `penalties` are alpha, half of l1, and the least that an entry may be.
    """
    C, CS, S, M, target, penalties, gained, rank, order, n_sweeps = arguments
    alpha, threshold, least = (penalties[i] for i in range(3))
    with code.loop(0, n_sweeps), code.loop(0, order) as d, code.loop(0, rank) as q:
        old = C[place := q * order + d]
        pull = [target[place] - alpha * old]
        with code.loop(0, rank, carried=pull) as other:
            pull[0] -= M[q * rank + other] * CS[other * order + d]
        curvature = (M[q * rank + q] * S[d * order + d] + alpha).at_least(1e-300)
        free = pull[0] + curvature * old
        kept = (free - threshold).at_least(0.0) + (free + threshold).at_most(0.0)
        new = (kept / curvature).at_least(least)
        with code.when((new < old) | (old < new)):
            C[place], move = new, new - old
            sizes = new.at_least(new * -1.0) - old.at_least(old * -1.0)
            gained[0] += move * (pull[0] * 2.0 - curvature * move) - threshold * sizes * 2.0
            factor = code.in_every_lane(move.raw)
            with code.loop(0, order, code.lanes) as column:
                own, count = CS + (q * order + column), order - column
                row = code.load(S + (d * order + column), count)
                code.store(own, row.fma(factor, code.load(own, count)), count)
