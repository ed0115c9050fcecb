"""Z'Z from features quantised to 16 or 8 bits, which multiply two or four times as fast as float32.

A *kernel* here is a compiled routine, not a statistical kernel.

This is the route of `precision="int16"` and `"int8"`, which `numerics.products` chooses. Within a
run of rows, each feature is rounded to whole multiples of a quantisation *step* of its own. The
integers of two or four consecutive rows share a 32-bit *word*, and one x86 instruction multiplies
two words' integers in pairs and sums the products exactly. Panels and tiles are as in `products`.

No sum can overflow. A step is at least ‖z‖ / 46,000 for the feature's column z. Its float32 norm
errs by under 2e-4, and rounding at most 2,560 rows adds at most √2560 / 2 < 26 to the norm of the
integers, which is therefore under 46,036. By the Cauchy-Schwarz inequality, any part of the sum of
products of two columns is under 46,036² < 2³¹. Entries whose squares would underflow, and so
escape the norm, are rounded to 0 by the minimum step. The offset of unsigned bytes adds under 2²⁶
to sums of 8-bit products, which are under 2²⁶ themselves.
"""

import operator
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TypeVar

import numpy as np
import scipy.sparse

from dask_rff.numerics.simd import products
from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.compiler import has_avx512, has_feature, lanes, run
from dask_rff.numerics.simd.kernels import empty_panels
from dask_rff.numerics.simd.values import Pointer, Value
from dask_rff.utils.arrays import Array, Matrix, row_slices

_Count = TypeVar("_Count", int, Value)

# The largest norm of a column, in steps. It is a little under √2³¹, as derived above.
_MAX_NORM = 46_000.0
# The largest entry, in steps, by the number of bits: what int8 holds, and a little under int16's.
_MAX_ENTRY = {16: 32_000.0, 8: 127.0}
# Far above 1e-19, below which the square of a float32 underflows.
_MIN_STEP = 1e-15
_WORD_BITS = 32
# The words of one feature that a tile sums before it adds them to the total.
_MAX_WORDS = products.DEPTH_BYTES * 8 // _WORD_BITS
# The instruction for bytes takes one factor unsigned. Flipping a signed byte's top bit adds this.
_UNSIGNED_OFFSET = 128
# The top bit of each byte of a word, as a signed integer.
_SIGN_BITS = 0x80808080 - 2**32
# A rounding error that is uniform over one step has the variance step² / 12.
_UNIFORM_VARIANCE_DIVISOR = 12
# Quantisation prefetches this many rows ahead. A heuristic.
_PREFETCH_ROWS = 12


@dataclass(frozen=True)
class Instruction:
    """The x86 instructions of one instruction set that sum the products within each word."""

    # LLVM's name for the instruction set.
    feature: str
    words_per_register: int
    # The name of the intrinsic for two int16 in a word.
    for_int16: str
    # The one for four bytes. Only VNNI has it, and only VNNI's instructions add to a running total.
    for_int8: str | None = None


# The fastest comes first.
INSTRUCTIONS = (
    Instruction("avx512vnni", 16, "avx512.vpdpwssd.512", "avx512.vpdpbusd.512"),
    Instruction("avx512bw", 16, "avx512.pmaddw.d.512"),
    Instruction("avxvnni", 8, "avx512.vpdpwssd.256", "avx512.vpdpbusd.256"),
    Instruction("avx2", 8, "avx2.pmadd.wd"),
)


@cache
def best_instruction() -> Instruction | None:
    """Return this processor's fastest instructions for integer products.

    With None, the integers are multiplied one by one, which is no faster than BLAS.
    """
    for instruction in INSTRUCTIONS:
        if has_feature(instruction.feature):
            return instruction
    return None


def max_rows_per_step(bits: int) -> int:
    """Return the largest number of rows that share their quantisation steps."""
    return _MAX_WORDS * _WORD_BITS // bits


def expected_noise(squares: Array) -> Array:
    """Predict `QuantisedProducts.noise` at 16 bits, for features with these sums of squares."""
    return squares * max_rows_per_step(16) / (_UNIFORM_VARIANCE_DIVISOR * _MAX_NORM**2)


class QuantisedProducts:
    """A `numerics.products.ProductAccumulator` that quantises float32 features to `bits` bits.

    R'Z is taken with the quantised Z too. The normal equations are then exactly those of some
    feature matrix, and a fit is far more accurate than it would be with the original Z.
    """

    def __init__(self, order: int, bits: int, max_rows: int) -> None:
        self._order = order
        self._bits = bits
        self._instruction = best_instruction()
        # Without an instruction for bytes, they are multiplied as int16.
        has_int8 = self._instruction is not None and self._instruction.for_int8 is not None
        self._rows_per_word = 4 if bits == 8 and has_int8 else 2
        n_words = min(_count_words(max_rows, self._rows_per_word), _MAX_WORDS)
        self._depth = n_words * self._rows_per_word

        self._float_panel = empty_panels(self._depth, lanes("float32"), np.float32)
        self._panels = empty_panels(n_words, order, np.int32)
        # The left factor of each product: the same words, or for int8 their unsigned form.
        self._left_panels = self._panels
        if self._rows_per_word == 4:
            self._left_panels = empty_panels(n_words, order, np.int32)
        padded_order = len(self._panels) * lanes("float32")
        self._steps = np.zeros(padded_order)
        # For int8, what must be added to a feature's products to undo the unsigned offset.
        self._corrections = np.zeros(padded_order, np.int32)
        # What quantisation is expected to have added to each feature's sum of squares.
        self.noise = np.zeros(order)

    def add(self, zz: Array, Z: Array, rz: Array, R: Matrix) -> None:
        """In place, zz += Z'Z and rz += R'Z, for the quantised Z."""
        # SciPy multiplies a sparse R, and the kernel is then left with no responses.
        is_sparse = scipy.sparse.issparse(R)
        dense_R = Z[:, :0] if is_sparse else R
        dense_rz = rz[:0] if is_sparse else rz
        products.require_shapes(zz, Z, dense_rz, dense_R, self._order, np.dtype(np.float32))
        for rows in row_slices(len(Z), self._depth):
            n_rows = rows.stop - rows.start
            self._quantise(Z[rows], dense_R[rows], dense_rz)
            self._add_quantised(zz, n_rows)
            steps = self._steps[: self._order]
            self.noise += n_rows / _UNIFORM_VARIANCE_DIVISOR * steps**2
            if is_sparse:
                steps = steps.astype(np.float32)
                rz += R[rows].T @ (np.rint(Z[rows] * (1 / steps)) * steps)

    def flush(self, zz: Array) -> None:
        """Do nothing, since `add` holds nothing back."""

    def _quantise(self, Z: Array, R: Array, rz: Array) -> None:
        """Fill the panels, steps and corrections from one run of rows, and add R'Z to rz."""
        run(
            _quantise_panels,
            (self._bits, self._rows_per_word),
            Z,
            R.T.copy(),
            self._float_panel,
            self._panels,
            self._left_panels,
            self._steps,
            self._corrections,
            rz,
            len(Z),
            R.shape[1],
            self._order,
        )

    def _add_quantised(self, zz: Array, n_rows: int) -> None:
        """Add to zz the cross-products of the rows that are in the panels."""
        run(
            _add_integer_products,
            (self._instruction, self._rows_per_word),
            self._float_panel,
            self._panels,
            self._left_panels,
            self._steps,
            self._corrections,
            zz,
            _count_words(n_rows, self._rows_per_word),
            *products.triangle_layout(self._order, "float32"),
        )


def _count_words(n_rows: _Count, rows_per_word: int) -> _Count:
    """Return the words that hold a feature's rows, rounded up to even for the unrolled loop."""
    rows_per_pair = 2 * rows_per_word
    return (n_rows + rows_per_pair - 1) // rows_per_pair * 2


# The rest of this file is in the kernel language of docs/kernels.md.


def _quantise_panels(
    code: Code,
    bits: int,
    rows_per_word: int,
    Z: Pointer,
    Rt: Pointer,
    float_panel: Pointer,
    panels: Pointer,
    left_panels: Pointer,
    steps: Pointer,
    corrections: Pointer,
    rz: Pointer,
    n_rows: Value,
    n_responses: Value,
    order: Value,
) -> None:
    """Quantise Z a panel at a time, and add R'Z while the panel is in the cache."""
    n_words = _count_words(n_rows, rows_per_word)
    field_bits = _WORD_BITS // rows_per_word
    zero = code.zeros(like=float_panel)
    with code.loop(0, order, code.lanes) as column:
        squares, largest = _copy_and_measure(code, Z, float_panel, column, n_rows, order)
        with code.loop(n_rows, n_words * rows_per_word) as padding_row:
            code.store(float_panel + padding_row * code.lanes, zero)

        step = (squares.sqrt() / _MAX_NORM).at_least(largest / _MAX_ENTRY[bits])
        step = step.at_least(_MIN_STEP)
        code.store(steps + column, step.to_float64())
        inverse_step = 1.0 / step

        column_sums = [zero]
        with code.loop(0, n_words, carried=column_sums) as word:
            word_index = column * n_words + word * code.lanes
            fields = []
            for i in range(rows_per_word):
                panel_row = float_panel + (word * rows_per_word + i) * code.lanes
                quantised = (code.load(panel_row) * inverse_step).rint()
                # R'Z, below, takes these rounded values.
                code.store(panel_row, quantised * step)
                low_bits = quantised.to_int32() & (2**field_bits - 1)
                fields.append(low_bits << (field_bits * i))
                column_sums[0] += quantised
            words = reduce(operator.or_, fields)
            code.store(panels + word_index, words)
            if rows_per_word == 4:
                code.store(left_panels + word_index, words ^ _SIGN_BITS)
        if rows_per_word == 4:
            # Σ x·w = Σ (x + 128)·w - 128 Σ w.
            code.store(corrections + column, (column_sums[0] * -_UNSIGNED_OFFSET).to_int32())

        products.add_response_products(
            code, Rt, float_panel, rz, column, n_rows, n_responses, order
        )


def _copy_and_measure(
    code: Code, Z: Pointer, panel: Pointer, column: Value, n_rows: Value, order: Value
) -> tuple[Value, Value]:
    """Copy one panel of Z. Return each of its features' sum of squares and largest magnitude."""
    state = [code.zeros(like=panel), code.zeros(like=panel)]
    with code.loop(0, n_rows, carried=state) as row:
        squares, largest = state
        code.prefetch(Z + ((row + _PREFETCH_ROWS) * order + column))
        z = code.load(Z + (row * order + column), stop=order - column)
        code.store(panel + row * code.lanes, z)
        state[:] = [z.fma(z, squares), abs(z).at_least(largest)]
    squares, largest = state
    return squares, largest


def _add_integer_products(
    code: Code,
    instruction: Instruction | None,
    rows_per_word: int,
    float_panel: Pointer,
    panels: Pointer,
    left_panels: Pointer,
    steps: Pointer,
    corrections: Pointer,
    zz: Pointer,
    n_words: Value,
    order: Value,
    half: Value,
    height: Value,
    band_width: Value,
) -> None:
    """Sum the integers' products tile by tile, scale them by their steps, and add them to zz.

    `float_panel` is not read. As the first array, it gives vectors the length of float32's.
    """
    multiply_add = partial(_multiply_add_words, code, instruction, rows_per_word)
    # Without AVX-512 a tile is small, and the loop's own counting would slow it.
    unroll = 1 if has_avx512() else 2
    with products.triangle_tiles(code, zz, order, half, height, band_width) as position:
        column = position.first_column
        left_columns = [
            products.feature_in_panels(code, left_panels, feature, n_words)
            for feature in position.features
        ]
        correction = code.load(corrections + column)
        upcoming = panels + (position.first_row + code.lanes) * n_words
        tile = products.Tile(
            position.total_rows,
            column,
            left_columns,
            left_stride=code.lanes,
            panel=panels + column * n_words,
            unroll=unroll,
        )
        integer_sums = tile.accumulate(code, multiply_add, correction, n_words, upcoming)
        column_steps = code.load(steps + column)
        scaled_sums = [
            sums.to_float64() * column_steps * code.broadcast(steps + feature)
            for sums, feature in zip(integer_sums, position.features, strict=True)
        ]
        tile.add_to_totals(code, scaled_sums)


def _multiply_add_words(
    code: Code,
    instruction: Instruction | None,
    rows_per_word: int,
    x: Value,
    w: Value,
    total: Value,
) -> Value:
    """Return the total plus, in each lane, the dot product of the integers in the words x and w."""
    if instruction is None:
        # A shift to the right extends the sign of the upper int16.
        low_products = ((x << 16) >> 16) * ((w << 16) >> 16)
        return total + low_products + (x >> 16) * (w >> 16)
    register_lanes = instruction.words_per_register
    if instruction.for_int8 is None:
        return total + code.x86(instruction.for_int16, register_lanes, [(x, 16), (w, 16)])
    name = instruction.for_int8 if rows_per_word == 4 else instruction.for_int16
    field_bits = _WORD_BITS // rows_per_word
    return code.x86(name, register_lanes, [(total, _WORD_BITS), (x, field_bits), (w, field_bits)])
