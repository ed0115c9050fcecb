"""Z'Z in 16-bit or 8-bit integers, which multiply two or four times as fast as float32.

Each feature of a run of rows is rounded to whole multiples of a step of its own. The integers of
two or four rows share a 32-bit word, and the products of words are summed exactly.

No sum can overflow. A step is at least ‖z‖ / 46,000 for the feature's column z. Its float32 norm
errs by under 2e-4, and rounding at most 2,560 rows adds at most √2560 / 2 < 26 to the norm of the
integers, which is therefore under 46,036. By the Cauchy-Schwarz inequality, any part of the sum of
products of two columns is under 46,036² < 2³¹. Entries whose squares would underflow, and so
escape the norm, are rounded to 0 by the least step. The offset of unsigned bytes adds under 2²⁶ to
sums of 8-bit products, which are under 2²⁶ themselves.
"""

from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import Any

import numpy as np
import scipy.sparse

from dask_rff.numerics.simd import products
from dask_rff.numerics.simd.compiler import Code, Value, has_avx512, has_feature, lanes, run
from dask_rff.numerics.simd.kernels import aligned
from dask_rff.utils.arrays import Array, Matrix, row_slices

_LARGEST_NORM, _LEAST_STEP = 46_000.0, 1e-15
_LARGEST = {16: 32_000.0, 8: 127.0}
# The words of one feature that a tile sums before it adds them to the total.
_WORDS = products.DEPTH_BYTES // 4
# With this, signed bytes become the unsigned ones that are 128 more.
_SIGNS = 0x80808080 - 2**32


@dataclass(frozen=True)
class Instruction:
    """An x86 instruction that sums the products within each word, for so many words at once."""

    # The processor's feature that has it.
    feature: str
    n_words: int
    pairs: str
    # Only instructions that also add to a total come in a form for four bytes.
    bytes: str | None = None


# The fastest comes first.
INSTRUCTIONS = (
    Instruction("avx512vnni", 16, "avx512.vpdpwssd.512", "avx512.vpdpbusd.512"),
    Instruction("avx512bw", 16, "avx512.pmaddw.d.512"),
    Instruction("avxvnni", 8, "avx512.vpdpwssd.256", "avx512.vpdpbusd.256"),
    Instruction("avx2", 8, "avx2.pmadd.wd"),
)


@cache
def best_instruction() -> Instruction | None:
    """Return None where integers are multiplied one by one, which is no faster than BLAS."""
    return next((own for own in INSTRUCTIONS if has_feature(own.feature)), None)


def rows_at_once(bits: int) -> int:
    return _WORDS * 32 // bits


class Products:
    """As `products.Products`, for float32 Z that is rounded to so many bits.

    R'Z takes the rounded Z too. Otherwise a fit would be no fit to any features, and far worse.
    """

    def __init__(self, order: int, bits: int, most_rows: int) -> None:
        self._order, self._bits, self._instruction = order, bits, best_instruction()
        # Without an instruction for bytes, they are multiplied as pairs.
        self._per_word = 4 if bits == 8 and self._instruction and self._instruction.bytes else 2
        words, step = min(_n_words(most_rows, self._per_word), _WORDS), lanes("float32")
        self._depth, shape = words * self._per_word, (-(-order // step), words, step)
        self._panels = aligned(shape, np.int32)
        self._unsigned = aligned(shape, np.int32) if self._per_word == 4 else self._panels
        self._panel = aligned((1, self._depth, step), np.float32)
        self._steps, self._offsets = np.zeros(shape[0] * step), np.zeros(shape[0] * step, np.int32)
        # What rounding is expected to have added to each feature's sum of squares.
        self.noise = np.zeros(order)

    def flush(self, packed: Array) -> None:
        pass

    def add(self, packed: Array, Z: Array, sums: Array, R: Matrix) -> None:
        if is_sparse := scipy.sparse.issparse(R):
            labels, total, R, sums = R, sums, Z[:, :0], sums[:0]
        order, width, held = self._order, R.shape[1], (self._panels, self._unsigned)
        products.require_shapes(packed, Z, sums, R, order, np.dtype(np.float32))
        for rows in row_slices(len(Z), self._depth):
            n_rows, scales = rows.stop - rows.start, (self._steps, self._offsets)
            arrays = Z[rows], R[rows].T.copy(), self._panel, *held, *scales, sums
            run(_round, (self._bits, self._per_word), *arrays, n_rows, width, order)
            sizes = _n_words(n_rows, self._per_word), *products.layout(order, "float32")
            settings = self._instruction, self._per_word
            run(_products, settings, self._panel, *held, *scales, packed, *sizes)
            self.noise += n_rows / 12 * self._steps[:order] ** 2
            if is_sparse:
                steps = self._steps[:order].astype(np.float32)
                total += labels[rows].T @ (np.rint(Z[rows] * (1 / steps)) * steps)


def expected_noise(squares: Array) -> Array:
    """Return the `noise` of 16 bits for features with these sums of squares."""
    return squares * rows_at_once(16) / (12 * _LARGEST_NORM**2)


def _n_words(n_rows: Any, per_word: int) -> Any:
    """Return the words that hold so many rows of a feature. Their number is made even."""
    return (n_rows + 2 * per_word - 1) // (2 * per_word) * 2


def _round(code: Code, bits: int, per_word: int, *arguments: Value) -> None:
    """Write the words, steps and offsets of each panel, and add R'Z while it is in the cache."""
    Z, R, panel, panels, unsigned, steps, offsets, sums, depth, width, order = arguments
    words, size, zero = _n_words(depth, per_word), 32 // per_word, code.zeros(panel)
    with code.loop(0, order, code.lanes) as column:
        sizes = [zero, zero]
        with code.loop(0, depth, carried=sizes) as row:
            code.prefetch(Z + ((row + 12) * order + column))
            z = code.load(Z + (row * order + column), order - column)
            code.store(panel + row * code.lanes, z)
            sizes[:] = z.fma(z, sizes[0]), abs(z).at_least(sizes[1])
        with code.loop(depth, words * per_word) as row:
            code.store(panel + row * code.lanes, zero)
        step = (sizes[0].call("sqrt") / _LARGEST_NORM).at_least(sizes[1] / _LARGEST[bits])
        step = step.at_least(_LEAST_STEP)
        code.store(steps + column, code.widened(step))
        inverse, total = step.like(1.0) / step, [zero]
        with code.loop(0, words, carried=total) as word:
            parts, place = [], column * words + word * code.lanes
            for i in range(per_word):
                own = panel + (word * per_word + i) * code.lanes
                whole = (code.load(own) * inverse).call("rint")
                code.store(own, whole * step)
                parts.append((code.whole(whole) & (2**size - 1)) << (size * i))
                total[0] += whole
            code.store(panels + place, both := reduce(or_, parts))
            if per_word == 4:
                code.store(unsigned + place, both ^ _SIGNS)
        if per_word == 4:
            code.store(offsets + column, code.whole(total[0] * -128.0))
        products.add_responses(code, R, panel, sums, column, depth, width, order)


def _products(
    code: Code, instruction: Instruction | None, per_word: int, *arguments: Value
) -> None:
    _, panels, unsigned, steps, offsets, packed, depth, *layout = arguments

    def multiply(x: Value, w: Value, total: Value) -> Value:
        return _added_products(code, instruction, per_word, x, w, total)

    with products.tiles(code, packed, *layout) as (lines, features, top, column):
        rows = [products.in_panels(code, unsigned, a, depth) for a in features]
        first, ahead = code.load(offsets + column), panels + (top + code.lanes) * depth
        # A small tile takes two words in a turn, or the loop's own counting would slow it.
        unrolled = 1 if has_avx512() else 2
        tile = products.Tile(lines, column, rows, code.lanes, panels + column * depth, unrolled)
        totals, across = tile.summed(code, multiply, first, depth, ahead), code.load(steps + column)
        scaled = zip(totals, features, strict=True)
        tile.add(code, [code.widened(t) * across * code.broadcast(steps + a) for t, a in scaled])


def _added_products(
    code: Code, instruction: Instruction | None, per_word: int, x: Value, w: Value, total: Value
) -> Value:
    """Return the total plus, for each word, the products of the integers of x with those of w."""
    if instruction is None:
        low = (x << 16).signed_shift(16) * (w << 16).signed_shift(16)
        return total + low + x.signed_shift(16) * w.signed_shift(16)
    if instruction.bytes is None:
        return total + code.x86(instruction.pairs, instruction.n_words, [(x, 16), (w, 16)])
    name, bits = (instruction.bytes, 8) if per_word == 4 else (instruction.pairs, 16)
    return code.x86(name, instruction.n_words, [(total, 32), (x, bits), (w, bits)])
