"""The statements of the kernel language: loops, branches, and reading and writing vectors.

A *kernel* here is a compiled routine, not a statistical kernel. `compiler.run` passes a `Code` to
each one as its first argument. Python's own `for` and `if` run once, while the kernel is traced, so
they unroll and specialise it. `Code.loop` and `Code.when` become part of the machine code. See
docs/kernels.md.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from dask_rff.numerics.simd.values import (
    FLOAT64,
    INT32,
    INT64,
    Index,
    Pointer,
    Value,
    as_value,
    call_intrinsic,
    type_suffix,
)

# The size of a cache line on x86 processors, and on most others.
CACHE_LINE_BYTES = 64
# The last arguments of `llvm.prefetch`: for reading, into the nearest cache, of data.
_PREFETCH_HINTS = (INT32(0), INT32(3), INT32(1))
# Vectors are read and written at any address.
_ALIGNMENT = 1
_CONDITION = ir.IntType(1)


class Code:
    """The function that is being traced.

    `lanes` is the number of elements in each vector. A kernel may set it to another power of two
    before it makes any vector.
    """

    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self._builder = builder
        self.lanes = lanes

    def integer(self, number: Index) -> Value:
        """Return a scalar int64."""
        return as_value(self._builder, number, INT64)

    def real(self, number: float) -> Value:
        """Return a scalar float64."""
        return as_value(self._builder, number, FLOAT64)

    # Loops and branches.

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, carried: list[Value] | None = None
    ) -> Iterator[Value]:
        """Repeat the body of a `with` for each index in range(start, stop, step), for step > 0.

        Only the entries of the list `carried` pass from one iteration to the next. The body
        replaces them in place, and after the loop the list holds their final values.
        """
        if not isinstance(step, Value) and step <= 0:
            raise ValueError(f"A loop counts upwards, so its step must be positive, got {step}.")
        if carried is None:
            carried = []
        builder = self._builder
        entry = builder.block
        header = builder.append_basic_block()
        body = builder.append_basic_block()
        after = builder.append_basic_block()
        builder.branch(header)

        # A phi node is LLVM's loop variable: it has one value on entry, and another on repeating.
        builder.position_at_end(header)
        initial_values = [self.integer(start), *carried]
        variables = [Value(builder, builder.phi(value.raw.type)) for value in initial_values]
        index, *state = variables
        builder.cbranch((index < stop).raw, body, after)

        builder.position_at_end(body)
        carried[:] = state
        yield index
        next_values = [index + step, *carried]
        for variable, initial, updated in zip(variables, initial_values, next_values, strict=True):
            variable.raw.add_incoming(initial.raw, entry)
            variable.raw.add_incoming(variable.like(updated).raw, builder.block)
        builder.branch(header)

        builder.position_at_end(after)
        carried[:] = state

    def count_while(self, start: Index, condition: Callable[[Value], Value]) -> Value:
        """Count up from `start`, and return the first integer for which the condition is false."""
        builder = self._builder
        entry = builder.block
        header = builder.append_basic_block()
        after = builder.append_basic_block()
        builder.branch(header)

        builder.position_at_end(header)
        index = Value(builder, builder.phi(INT64))
        should_continue = as_value(builder, condition(index), _CONDITION)
        next_index = index + 1
        index.raw.add_incoming(self.integer(start).raw, entry)
        index.raw.add_incoming(next_index.raw, builder.block)
        builder.cbranch(should_continue.raw, header, after)

        builder.position_at_end(after)
        return index

    def when(self, condition: Value) -> AbstractContextManager[object]:
        """Run the body of a `with` only if a scalar condition is true."""
        return self._builder.if_then(as_value(self._builder, condition, _CONDITION).raw)

    # Vectors, whose elements keep the type of their array.

    def load(self, pointer: Pointer, stop: Index | None = None, start: Index = 0) -> Value:
        """Read a vector. With `stop`, lanes outside start:stop are not read, and are zero."""
        vector_type = self._vector_type(pointer)
        address = self._builder.bitcast(pointer.raw, vector_type.as_pointer())
        if stop is None:
            _require_no_start(start)
            return Value(self._builder, self._builder.load(address, align=_ALIGNMENT))
        name = f"masked.load.{type_suffix(vector_type)}.p0"
        arguments = [address, INT32(_ALIGNMENT), self._mask(start, stop), vector_type(None)]
        return Value(self._builder, call_intrinsic(self._builder, name, vector_type, arguments))

    def store(
        self, pointer: Pointer, vector: Value, stop: Index | None = None, start: Index = 0
    ) -> None:
        """Write a vector. With `stop`, only the lanes start:stop are written."""
        builder = self._builder
        vector_type = self._vector_type(pointer)
        vector = as_value(builder, vector, vector_type)
        address = builder.bitcast(pointer.raw, vector_type.as_pointer())
        pointer.use.is_written = True
        if stop is None:
            _require_no_start(start)
            builder.store(vector.raw, address, align=_ALIGNMENT)
            return
        # Some processors are slow to write under a mask, so whole vectors go without one.
        is_whole = (self.integer(start) < 1) & (self.integer(self.lanes - 1) < stop)
        with builder.if_else(is_whole.raw, likely=True) as (if_whole, if_partial):
            with if_whole:
                self.store(pointer, vector)
            with if_partial:
                name = f"masked.store.{type_suffix(vector_type)}.p0"
                arguments = [vector.raw, address, INT32(_ALIGNMENT), self._mask(start, stop)]
                call_intrinsic(builder, name, ir.VoidType(), arguments)

    def store_first_lane(self, pointer: Pointer, vector: Value) -> None:
        """Write one element: lane 0 of the vector."""
        vector = as_value(self._builder, vector, self._vector_type(pointer))
        self._builder.store(self._builder.extract_element(vector.raw, INT32(0)), pointer.raw)
        pointer.use.is_written = True

    def zeros(self, like: Pointer) -> Value:
        """Return a vector of zeros, with the element type of an array."""
        return Value(self._builder, self._vector_type(like)(None))

    def broadcast(self, pointer: Pointer) -> Value:
        """Read one element into every lane of a vector."""
        return self.splat(Value(self._builder, self._builder.load(pointer.raw)))

    def splat(self, scalar: Value) -> Value:
        """Return a vector with this scalar in every lane."""
        zeros = ir.VectorType(scalar.raw.type, self.lanes)(None)
        in_first_lane = self._builder.insert_element(zeros, scalar.raw, INT32(0))
        return Value(self._builder, self._shuffle(in_first_lane, zeros, [0] * self.lanes))

    def sum_lanes(self, vector: Value) -> Value:
        """Return the sum of a vector's lanes, in every lane, by a butterfly reduction."""
        n_lanes = vector.raw.type.count
        if n_lanes.bit_count() != 1:
            raise ValueError(f"The number of lanes must be a power of two, got {n_lanes}.")
        for bit in range(n_lanes.bit_length() - 1):
            partners = [lane ^ (1 << bit) for lane in range(n_lanes)]
            vector += Value(self._builder, self._shuffle(vector.raw, vector.raw, partners))
        return vector

    def swap_pairs(self, vector: Value) -> Value:
        """Return the vector with lanes 0 and 1 exchanged, and 2 and 3, and so on."""
        partners = [lane ^ 1 for lane in range(vector.raw.type.count)]
        return Value(self._builder, self._shuffle(vector.raw, vector.raw, partners))

    def prefetch(self, pointer: Pointer, n_elements: int | None = None) -> None:
        """Start to bring a vector, or `n_elements`, into the cache. Any address is safe."""
        element_bytes = 8 if pointer.element_type in (FLOAT64, INT64) else 4
        for element in range(0, n_elements or self.lanes, CACHE_LINE_BYTES // element_bytes):
            address = self._builder.bitcast((pointer + element).raw, INT32.as_pointer())
            call_intrinsic(self._builder, "prefetch.p0", ir.VoidType(), [address, *_PREFETCH_HINTS])

    def x86(self, name: str, register_lanes: int, operands: Sequence[tuple[Value, int]]) -> Value:
        """Apply the intrinsic `llvm.x86.<name>` to vectors of int32, one register at a time.

        A register holds `register_lanes` int32. Each operand comes with the size in bits of the
        integers that the instruction sees in it.
        """
        result_type = ir.VectorType(INT32, register_lanes)
        results = []
        for first_lane in range(0, self.lanes, register_lanes):
            lanes = range(first_lane, first_lane + register_lanes)
            registers = []
            for vector, n_bits in operands:
                register = self._shuffle(vector.raw, vector.raw, lanes)
                register_type = ir.VectorType(ir.IntType(n_bits), 32 * register_lanes // n_bits)
                registers.append(self._builder.bitcast(register, register_type))
            results.append(call_intrinsic(self._builder, f"x86.{name}", result_type, registers))
        return Value(self._builder, self._concatenate(results))

    def _vector_type(self, pointer: Pointer) -> ir.VectorType:
        return ir.VectorType(pointer.element_type, self.lanes)

    def _shuffle(self, first: ir.Value, second: ir.Value, lanes: Iterable[int]) -> ir.Value:
        """Return these lanes of the two vectors, which are numbered as if joined end to end."""
        return self._builder.shuffle_vector(first, second, _int32_vector(lanes))

    def _concatenate(self, vectors: list[ir.Value]) -> ir.Value:
        """Join a power of two of equally long vectors, in pairs."""
        while len(vectors) > 1:
            all_lanes = range(2 * vectors[0].type.count)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self._shuffle(first, second, all_lanes) for first, second in pairs]
        return vectors[0]

    def _mask(self, start: Index, stop: Index) -> ir.Value:
        """Return a vector of conditions, true in the lanes start:stop. Both ends must fit int32."""
        lane = Value(self._builder, _int32_vector(range(self.lanes)))
        before_start = self._splat_int32(self.integer(start) - 1)
        at_stop = self._splat_int32(self.integer(stop))
        return ((before_start < lane) & (lane < at_stop)).raw

    def _splat_int32(self, integer: Value) -> Value:
        return self.splat(Value(self._builder, self._builder.trunc(integer.raw, INT32)))


def _int32_vector(numbers: Iterable[int]) -> ir.Constant:
    elements = list(numbers)
    return ir.VectorType(INT32, len(elements))(elements)


def _require_no_start(start: Index) -> None:
    if isinstance(start, Value) or start != 0:
        raise TypeError("A range of lanes that has a start needs a stop too.")
