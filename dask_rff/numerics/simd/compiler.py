"""Python functions of vectors, compiled to machine code through LLVM.

A function is run once on placeholders, whose arithmetic records instructions. Python's own loops
and branches are therefore resolved while compiling, and `Code.loop` and `Code.when` run later.
Compiling takes some tens of milliseconds, so nothing is written to disk.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

_INTEGER, _LANE = ir.IntType(64), ir.IntType(32)
_DOUBLE = ir.DoubleType()
_TYPES = {"float32": ir.FloatType(), "float64": _DOUBLE, "int32": _LANE, "int64": _INTEGER}
_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A fork waits for any compilation, so that the child never inherits half of one.
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


@cache
def has_feature(name: str) -> bool:
    # LLVM itself takes 40 MB, so it is loaded only where it is needed.
    from llvmlite import binding

    return bool(binding.get_host_cpu_features().get(name))


def has_avx512() -> bool:
    return has_feature("avx512f")


def lanes(dtype: Any) -> int:
    """Return the length of a vector: four registers of AVX-512 or Arm's, or two of AVX2's."""
    return (256 if has_avx512() else 64) // np.dtype(dtype).itemsize


@dataclass(frozen=True, eq=False)
class Value:
    """A number, a pointer or a vector of reals. Python numbers take the type of their partner."""

    code: "Code"
    raw: Any

    def __add__(self, other: Any) -> "Value":
        if self.raw.type.is_pointer:
            return Value(self.code, self.code.emit.gep(self.raw, [self.code.integer(other).raw]))
        return self._binary("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self._binary("sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._binary("mul", other)

    def __floordiv__(self, other: Any) -> "Value":
        return self._binary("udiv", other)

    def __truediv__(self, other: Any) -> "Value":
        return self._binary("div", other)

    def __lshift__(self, other: Any) -> "Value":
        return self._binary("shl", other)

    def __rshift__(self, other: Any) -> "Value":
        return self._binary("lshr", other)

    def signed_shift(self, bits: int) -> "Value":
        return self._binary("ashr", bits)

    def __xor__(self, other: Any) -> "Value":
        return self._binary("xor", other)

    def __getitem__(self, index: Any) -> "Value":
        """Return the number at this index from a pointer, in 64 bits."""
        emit, number = self.code.emit, self.code.emit.load((self + index).raw)
        is_integer = isinstance(number.type, ir.IntType)
        wide = emit.sext(number, _INTEGER) if is_integer else emit.fpext(number, _DOUBLE)
        return Value(self.code, wide)

    def __setitem__(self, index: Any, number: Any) -> None:
        emit, kind = self.code.emit, self.raw.type.pointee
        narrow = emit.trunc if isinstance(kind, ir.IntType) else emit.fptrunc
        stored = narrow(number.raw, kind) if isinstance(number, Value) else kind(number)
        emit.store(stored, (self + index).raw)

    def differs(self, other: Any) -> "Value":
        return Value(self.code, self.code.emit.icmp_signed("!=", self.raw, self.like(other).raw))

    def counted(self) -> "Value":
        """Return a condition as the integer 0 or 1."""
        return Value(self.code, self.code.emit.zext(self.raw, _INTEGER))

    def __lt__(self, other: Any) -> "Value":
        emit = self.code.emit
        compare = emit.icmp_signed if self.is_integer else emit.fcmp_ordered
        return Value(self.code, compare("<", self.raw, self.like(other).raw))

    def __or__(self, other: "Value") -> "Value":
        return self._binary("or_", other)

    def __and__(self, other: Any) -> "Value":
        return self._binary("and_", other)

    def __abs__(self) -> "Value":
        return self.call("fabs")

    def like(self, other: Any) -> "Value":
        if isinstance(other, Value):
            return other
        return Value(self.code, ir.Constant(self.raw.type, other))

    def choose(self, if_true: "Value", if_false: Any) -> "Value":
        other = if_true.like(if_false)
        return Value(self.code, self.code.emit.select(self.raw, if_true.raw, other.raw))

    def at_most(self, bound: Any) -> "Value":
        """Return the lesser of the two, and the bound for NaN."""
        return (self < bound).choose(self, bound)

    def at_least(self, bound: Any) -> "Value":
        """Return the greater of the two, and NaN for NaN."""
        return (self < bound).choose(self.like(bound), self)

    def fma(self, factor: Any, term: Any) -> "Value":
        """Return self · factor + term, rounded once if the processor can."""
        return self.call("fmuladd", factor, term)

    def call(self, name: str, *others: Any) -> "Value":
        """Apply one of LLVM's elementwise functions, such as "sqrt" or "rint"."""
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        return Value(self.code, self.code.intrinsic(name, self.raw.type, self.raw.type, arguments))

    def exp2(self) -> "Value":
        """Return 2 to the power of whole numbers, by writing them into the exponent's bits."""
        real, emit = self.code.real, self.code.emit
        bits = ir.VectorType(ir.IntType(real.bits), self.code.lanes)
        biased = emit.bitcast((self + (2.0**real.nmant + real.maxexp - 1)).raw, bits)
        return Value(self.code, emit.bitcast(emit.shl(biased, bits(real.nmant)), self.raw.type))

    @property
    def is_integer(self) -> bool:
        return isinstance(getattr(self.raw.type, "element", self.raw.type), ir.IntType)

    def _binary(self, name: str, other: Any) -> "Value":
        operation = getattr(self.code.emit, name if self.is_integer else f"f{name}")
        return Value(self.code, operation(self.raw, self.like(other).raw))


class Code:
    """The function that is being recorded, whose vectors hold `lanes` numbers of one type."""

    def __init__(self, function: Any, dtype: str) -> None:
        self.emit = ir.IRBuilder(function.append_basic_block())
        self.real, self.lanes = np.finfo(dtype), lanes(dtype)

    def integer(self, number: Any) -> Value:
        return number if isinstance(number, Value) else Value(self, _INTEGER(number))

    def number(self, number: float) -> Value:
        return Value(self, _DOUBLE(number))

    def first_from(self, start: Value, goes_on: Callable[[Value], Value]) -> Value:
        """Count up from `start`, and return the first number at which the condition fails."""
        emit, before = self.emit, self.emit.block
        head, after = emit.append_basic_block(), emit.append_basic_block()
        emit.branch(head)
        emit.position_at_end(head)
        index = Value(self, emit.phi(_INTEGER))
        condition, following = goes_on(index), index + 1
        index.raw.add_incoming(start.raw, before)
        index.raw.add_incoming(following.raw, emit.block)
        emit.cbranch(condition.raw, head, after)
        emit.position_at_end(after)
        return index

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1, carried: Any = ()) -> Iterator[Value]:
        """Count as `range` does. The body may replace the values in the list `carried`."""
        emit, before = self.emit, self.emit.block
        head, body, after = (emit.append_basic_block() for _ in range(3))
        emit.branch(head)
        emit.position_at_end(head)
        first = [self.integer(start), *carried]
        index, *state = merged = [Value(self, emit.phi(value.raw.type)) for value in first]
        emit.cbranch((index < stop).raw, body, after)
        emit.position_at_end(body)
        carried = carried or []
        carried[:] = state
        yield index
        for phi, initial, following in zip(merged, first, [index + step, *carried], strict=True):
            phi.raw.add_incoming(initial.raw, before)
            phi.raw.add_incoming(following.raw, emit.block)
        emit.branch(head)
        emit.position_at_end(after)
        carried[:] = state

    def when(self, condition: Value) -> Any:
        return self.emit.if_then(condition.raw)

    def broadcast(self, pointer: Value) -> Value:
        """Return the number at the pointer, in every lane."""
        return self.in_every_lane(self.emit.load(pointer.raw))

    def load(self, pointer: Value, stop: Value | None = None, start: Any = 0) -> Value:
        """Return the vector at the pointer. Lanes outside start:stop are zero, and not read."""
        vector, address = self._vector_at(pointer)
        if stop is None:
            return Value(self, self.emit.load(address, align=1))
        arguments = [address, _LANE(1), self._mask(start, stop), vector(None)]
        return Value(self, self.intrinsic("masked.load", vector, vector, arguments, ".p0"))

    def store(self, pointer: Value, value: Value, stop: Any = None, start: Any = 0) -> None:
        """Write the vector, or only its lanes start:stop."""
        vector, address = self._vector_at(pointer)
        if stop is None:
            self.emit.store(value.raw, address, align=1)
            return
        # Some processors are slow to write under a mask, so whole vectors go without one.
        is_whole = (self.integer(start) < 1) & (self.integer(self.lanes - 1) < stop)
        with self.emit.if_else(is_whole.raw, likely=True) as (whole, partial):
            with whole:
                self.store(pointer, value)
            with partial:
                arguments = [value.raw, address, _LANE(1), self._mask(start, stop)]
                self.intrinsic("masked.store", vector, ir.VoidType(), arguments, ".p0")

    def zeros(self, pointer: Value) -> Value:
        """Return a vector of zeros, of the type that the pointer points to."""
        return Value(self, self._vector_at(pointer)[0](None))

    def widened(self, value: Value) -> Value:
        """Return the vector in float64."""
        convert = self.emit.sitofp if value.is_integer else self.emit.fpext
        return Value(self, convert(value.raw, ir.VectorType(_DOUBLE, self.lanes)))

    def whole(self, value: Value) -> Value:
        """Return a vector of whole numbers in int32."""
        return Value(self, self.emit.fptosi(value.raw, ir.VectorType(_LANE, self.lanes)))

    def total(self, value: Value) -> Value:
        """Return the sum of a vector's lanes, in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            partners = _lane_numbers([lane ^ 1 << bit for lane in range(self.lanes)])
            value += Value(self, self.emit.shuffle_vector(value.raw, value.raw, partners))
        return value

    def store_first(self, pointer: Value, value: Value) -> None:
        self.emit.store(self.emit.extract_element(value.raw, _LANE(0)), pointer.raw)

    def x86(self, name: str, n_words: int, operands: list[tuple[Value, int]]) -> Value:
        """Apply an instruction to each register of vectors of int32, seen as so many bits each."""
        emit, results = self.emit, []
        for first in range(0, self.lanes, n_words):
            own = _lane_numbers(list(range(first, first + n_words)))
            parts = [
                emit.bitcast(
                    emit.shuffle_vector(value.raw, value.raw, own),
                    ir.VectorType(ir.IntType(bits), 32 * n_words // bits),
                )
                for value, bits in operands
            ]
            results.append(self.intrinsic(f"x86.{name}", None, own.type, parts))
        while len(results) > 1:
            both, pairs = list(range(2 * results[0].type.count)), (results[::2], results[1::2])
            results = [
                emit.shuffle_vector(*p, _lane_numbers(both)) for p in zip(*pairs, strict=True)
            ]
        return Value(self, results[0])

    def prefetch(self, pointer: Value, count: int | None = None) -> None:
        """Start to bring a vector, or `count` numbers, into the cache. Any address will do."""
        per_line = 8 if pointer.raw.type.pointee == _DOUBLE else 16
        for lane in range(0, count or self.lanes, per_line):
            address = self.emit.bitcast((pointer + lane).raw, _LANE.as_pointer())
            arguments = [address, _LANE(0), _LANE(3), _LANE(1)]
            self.intrinsic("prefetch", None, ir.VoidType(), arguments, ".p0")

    def intrinsic(
        self, name: str, vector: Any, result: Any, arguments: list[Any], suffix: str = ""
    ) -> Any:
        kind = f".v{vector.count}{vector.element.intrinsic_name}" if vector else ""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.emit.module.declare_intrinsic(f"llvm.{name}{kind}{suffix}", (), signature)
        return self.emit.call(function, arguments)

    def _vector_at(self, pointer: Value) -> tuple[Any, Any]:
        vector = ir.VectorType(pointer.raw.type.pointee, self.lanes)
        return vector, self.emit.bitcast(pointer.raw, vector.as_pointer())

    def in_every_lane(self, number: Any) -> Value:
        empty = ir.VectorType(number.type, self.lanes)(None)
        first, zeros = self.emit.insert_element(empty, number, _LANE(0)), [0] * self.lanes
        return Value(self, self.emit.shuffle_vector(first, empty, _lane_numbers(zeros)))

    def _mask(self, start: Any, stop: Value) -> Any:
        lane = Value(self, _lane_numbers(list(range(self.lanes))))
        ends = (self.emit.trunc(end.raw, _LANE) for end in (self.integer(start) - 1, stop))
        before, after = map(self.in_every_lane, ends)
        return ((before < lane) & (lane < after)).raw


def _lane_numbers(numbers: list[int]) -> Any:
    return ir.VectorType(_LANE, len(numbers))(numbers)


def run(kernel: Callable[..., None], settings: tuple[Any, ...], *arguments: Any) -> None:
    """Run `kernel(code, *settings, *arguments)` without the GIL, compiling it on first use.

    The arguments are integers and contiguous arrays, the first of which gives the type of the
    vectors. Nothing checks an index, so callers check the shapes.
    """
    types = tuple([getattr(value, "dtype", None) for value in arguments])
    with _LOCK:
        function, _ = _compiled(kernel, settings, types)
    function(*[value if type(value) is int else value.ctypes.data for value in arguments])


@cache
def _compiled(
    kernel: Callable[..., None], settings: tuple[Any, ...], types: tuple[Any, ...]
) -> tuple[Callable[..., None], Any]:
    """Return the machine code as a function, and the engine that owns its memory."""
    from llvmlite import binding

    module = ir.Module()
    parameters = [_INTEGER if t is None else _TYPES[t.name].as_pointer() for t in types]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), "kernel")
    code = Code(function, types[0].name if types[0].kind == "f" else "float64")
    kernel(code, *settings, *(Value(code, argument) for argument in function.args))
    code.emit.ret_void()

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=3, jit=True
    )
    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.verify()
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    signature = [ctypes.c_int64 if t is None else ctypes.c_void_p for t in types]
    return ctypes.CFUNCTYPE(None, *signature)(engine.get_function_address("kernel")), engine
