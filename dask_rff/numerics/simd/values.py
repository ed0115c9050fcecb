"""The values of the kernel language: numbers, vectors, conditions and pointers.

A *kernel* here is a compiled routine, not a statistical kernel. It is written as a Python function
that is *traced*: it is run once on placeholders, and each operation on a placeholder appends an
instruction to an LLVM function. `Value` and `Pointer` are those placeholders. An operator either
means what it does in Python or raises a TypeError while tracing. There are two exceptions: integers
have a fixed width and wrap around, and a float divided by zero is infinite or NaN. See
docs/kernels.md.

In the error messages, `code` is the kernel's first argument: a `Code` (see `code.py`), which emits
loops and branches. A *setting* is a plain Python value that `compiler.run` passes to the kernel
untraced, and that is compiled in as a constant.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, NoReturn, TypeAlias

import numpy as np
from llvmlite import ir

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT32 = ir.FloatType()
FLOAT64 = ir.DoubleType()

Kind: TypeAlias = Literal["condition", "integer", "float"]


class Traced:
    """A placeholder, which refuses whatever Python would need its run-time value for."""

    # NumPy's scalars then leave `np.float64(2) * value` to the reflected operators.
    __array_ufunc__ = None

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder = builder
        self.raw = raw

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A traced value has no truth value while the kernel compiles, so it cannot be used "
            "with if, while, and, or, not, in, min, max or a chained comparison. Use code.when, "
            "select, &, |, ~, at_most or at_least."
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "A traced value is unknown while the kernel compiles, so it cannot become a Python "
            "number, as range and list indices need. Use code.loop, or pass it as a setting."
        )

    def __iter__(self) -> NoReturn:
        # Otherwise Python would iterate over a pointer by indexing it without end.
        raise TypeError("A traced value has no length to iterate over. Use code.loop.")


class Value(Traced):
    """A traced integer, float or condition: a scalar, or a vector of one in each *lane*.

    Both operands of an operation must have the same type. Nothing is converted implicitly.
    """

    @property
    def kind(self) -> Kind:
        return _kind_of(self.raw.type)

    @property
    def finfo(self) -> np.finfo[np.floating]:
        """The limits of this value's floating-point type."""
        self.require("finfo", "float")
        is_single = _element_type(self.raw.type) == FLOAT32
        return np.finfo(np.dtype("float32" if is_single else "float64"))

    def require(self, operation: str, *kinds: Kind) -> None:
        """Raise a TypeError unless this value is of one of the kinds that the operation takes."""
        if self.kind not in kinds:
            raise TypeError(
                f"{operation} takes a traced {' or '.join(kinds)}, got the {self.kind} type "
                f"{self.raw.type}."
            )

    def like(self, other: Operand) -> Value:
        """Return a Python number as a constant of this type, or check a traced value's type."""
        return as_value(self.builder, other, self.raw.type)

    # Arithmetic.

    def __add__(self, other: Operand) -> Value:
        return self._apply("+", other, integer="add", float="fadd")

    def __radd__(self, other: float) -> Value:
        return self.like(other) + self

    def __sub__(self, other: Operand) -> Value:
        return self._apply("-", other, integer="sub", float="fsub")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._apply("*", other, integer="mul", float="fmul")

    def __rmul__(self, other: float) -> Value:
        return self.like(other) * self

    def __truediv__(self, other: Operand) -> Value:
        return self._apply("/", other, float="fdiv")

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __floordiv__(self, divisor: int) -> Value:
        """Divide by a positive Python integer, rounding down as Python does."""
        self.require("//", "integer")
        _require_positive_divisor(divisor)
        if divisor.bit_count() == 1:
            return self >> (divisor.bit_length() - 1)
        # The processor rounds towards zero, which is upwards for a negative quotient.
        quotient = self._apply("//", divisor, integer="sdiv")
        return (self < quotient * divisor).select(quotient - 1, quotient)

    def unsigned_divide(self, divisor: int) -> Value:
        """As `//` for a value that is not negative, in fewer instructions."""
        _require_positive_divisor(divisor)
        return self._apply("unsigned_divide", divisor, integer="udiv")

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        if self.kind == "integer":
            return self.at_least(-self)
        return self._call("fabs")

    def fma(self, factor: Operand, term: Operand) -> Value:
        """Return self · factor + term, as a fused multiply-add if the processor has one."""
        return self._call("fmuladd", factor, term)

    def sqrt(self) -> Value:
        return self._call("sqrt")

    def rint(self) -> Value:
        """Round to the nearest whole number, with ties to even. The result is still a float."""
        return self._call("rint")

    def exp2(self) -> Value:
        """Return 2^self, for floats that are whole numbers in the range of normal exponents."""
        finfo = self.finfo
        bits_type = self._with_element(ir.IntType(finfo.bits))
        exponent_bias = finfo.maxexp - 1
        # Adding 2^nmant leaves the biased exponent in the lowest bits of the mantissa.
        biased = self + (2.0**finfo.nmant + exponent_bias)
        bits = self.builder.bitcast(biased.raw, bits_type)
        in_exponent = self.builder.shl(bits, bits_type(finfo.nmant))
        return self._wrap(self.builder.bitcast(in_exponent, self.raw.type))

    # Bits and logic.

    def __lshift__(self, n_bits: Index) -> Value:
        return self._shift("shl", n_bits)

    def __rlshift__(self, other: int) -> Value:
        return self.like(other) << self

    def __rshift__(self, n_bits: Index) -> Value:
        return self._shift("ashr", n_bits)

    def unsigned_shift(self, n_bits: Index) -> Value:
        """Shift right and fill with zeros, where `>>` fills with the sign as Python's does."""
        return self._shift("lshr", n_bits)

    def __and__(self, other: Index) -> Value:
        return self._apply("&", other, integer="and_", condition="and_")

    def __or__(self, other: Index) -> Value:
        return self._apply("|", other, integer="or_", condition="or_")

    def __xor__(self, other: Index) -> Value:
        return self._apply("^", other, integer="xor", condition="xor")

    def __invert__(self) -> Value:
        return self ^ (True if self.kind == "condition" else -1)

    # Comparisons, which give conditions.

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    # Defining `==` also makes values unhashable, so that `value in {1, 2}` is an error.
    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("!=", other)

    def select(self, if_true: Value, if_false: Operand) -> Value:
        """Return one of two values by this condition, as `np.where` does. Both are computed."""
        self.require("select", "condition")
        if not isinstance(if_true, Value):
            raise TypeError(f"select takes its type from a traced first value, got {if_true!r}.")
        alternative = if_true.like(if_false)
        return self._wrap(self.builder.select(self.raw, if_true.raw, alternative.raw))

    def at_most(self, bound: Operand) -> Value:
        """Return min(self, bound). If self is NaN, the result is the bound."""
        return (self < bound).select(self, bound)

    def at_least(self, bound: Operand) -> Value:
        """Return max(self, bound). If self is NaN, so is the result."""
        return (self < bound).select(self.like(bound), self)

    # Conversions.

    def to_indicator(self) -> Value:
        """Return a condition as the int64 1 or 0."""
        self.require("to_indicator", "condition")
        return self._wrap(self.builder.zext(self.raw, self._with_element(INT64)))

    def to_float64(self) -> Value:
        """Convert signed integers or floats, lane by lane."""
        self.require("to_float64", "integer", "float")
        convert = self.builder.sitofp if self.kind == "integer" else self.builder.fpext
        return self._wrap(convert(self.raw, self._with_element(FLOAT64)))

    def to_int32(self) -> Value:
        """Convert floats by rounding towards zero. They must lie in the range of int32."""
        self.require("to_int32", "float")
        return self._wrap(self.builder.fptosi(self.raw, self._with_element(INT32)))

    def to_int64(self) -> Value:
        """Convert floats by rounding towards zero. They must lie in the range of int64."""
        self.require("to_int64", "float")
        return self._wrap(self.builder.fptosi(self.raw, self._with_element(INT64)))

    def _wrap(self, raw: ir.Value) -> Value:
        return Value(self.builder, raw)

    def _with_element(self, element: ir.Type) -> ir.Type:
        """Return the type with this value's number of lanes, and another element."""
        if isinstance(self.raw.type, ir.VectorType):
            return ir.VectorType(element, self.raw.type.count)
        return element

    def _apply(self, symbol: str, other: Operand, **instructions: str) -> Value:
        """Emit a binary operation, given LLVM's instruction for each kind that supports it."""
        if self.kind not in instructions:
            raise TypeError(
                f"{symbol} takes a traced {' or '.join(instructions)}, got the {self.kind} type "
                f"{self.raw.type}."
            )
        emit = getattr(self.builder, instructions[self.kind])
        return self._wrap(emit(self.raw, self.like(other).raw))

    def _shift(self, instruction: str, n_bits: Index) -> Value:
        """Emit a shift. A constant one must be within the width, or its result is undefined."""
        self.require("A shift", "integer")
        width = _element_type(self.raw.type).width
        if not isinstance(n_bits, Traced) and not 0 <= n_bits < width:
            raise ValueError(f"A shift must be by 0 to {width - 1} bits, got {n_bits}.")
        return self._apply("A shift", n_bits, integer=instruction)

    def _compare(self, symbol: str, other: Operand) -> Value:
        """Emit a comparison. Integers are signed."""
        self.require(symbol, "integer", "float")
        if self.kind == "integer":
            compare = self.builder.icmp_signed
        elif symbol == "!=":
            # As in Python, `!=` is the one comparison that is true of NaN.
            compare = self.builder.fcmp_unordered
        else:
            compare = self.builder.fcmp_ordered
        return self._wrap(compare(symbol, self.raw, self.like(other).raw))

    def _call(self, name: str, *others: Operand) -> Value:
        """Apply one of LLVM's elementwise functions of floats."""
        self.require(name, "float")
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        full_name = f"{name}.{type_suffix(self.raw.type)}"
        return self._wrap(call_intrinsic(self.builder, full_name, self.raw.type, arguments))


# The second operand of an operation. A Python number takes the type of the first.
Operand: TypeAlias = Value | float
# A 64-bit integer, either traced or known while tracing.
Index: TypeAlias = Value | int


@dataclass
class ArrayUse:
    """What a kernel does with one of its arrays. All pointers into the array share this."""

    is_written: bool = False


class Pointer(Traced):
    """A traced position in an array, which is seen as flat. No index is checked."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value, use: ArrayUse) -> None:
        super().__init__(builder, raw)
        self.use = use

    @property
    def element_type(self) -> ir.Type:
        return self.raw.type.pointee

    def __add__(self, n_elements: Index) -> Pointer:
        offset = as_value(self.builder, n_elements, INT64)
        return Pointer(self.builder, self.builder.gep(self.raw, [offset.raw]), self.use)

    def __sub__(self, n_elements: Index) -> Pointer:
        return self + (0 - n_elements)

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("Pointers cannot be compared. Compare their elements or their indices.")

    def __getitem__(self, index: Index) -> Value:
        """Read one element, widened to int64 or float64."""
        element = self.builder.load((self + index).raw)
        if _kind_of(self.element_type) == "integer":
            return Value(self.builder, self.builder.sext(element, INT64))
        return Value(self.builder, self.builder.fpext(element, FLOAT64))

    def __setitem__(self, index: Index, value: Operand) -> None:
        """Write one int64 or float64, narrowed to the array's type."""
        builder = self.builder
        if not isinstance(value, Traced):
            element = as_value(builder, value, self.element_type).raw
        elif _kind_of(self.element_type) == "integer":
            element = builder.trunc(as_value(builder, value, INT64).raw, self.element_type)
        else:
            element = builder.fptrunc(as_value(builder, value, FLOAT64).raw, self.element_type)
        builder.store(element, (self + index).raw)
        self.use.is_written = True


def as_value(builder: ir.IRBuilder, operand: object, llvm_type: ir.Type) -> Value:
    """Return an operand as a value of this type, or raise if that would change its meaning."""
    if isinstance(operand, Value) and operand.raw.type == llvm_type:
        return operand
    if isinstance(operand, Traced):
        raise TypeError(
            f"Expected a traced value of type {llvm_type}, got {operand.raw.type}. Nothing is "
            "converted implicitly: use to_float64, to_int32, to_indicator or code.splat."
        )
    kind = _kind_of(llvm_type)
    if kind == "float" and isinstance(operand, Real):
        return Value(builder, ir.Constant(llvm_type, float(operand)))
    if kind == "condition" and isinstance(operand, bool):
        return Value(builder, ir.Constant(llvm_type, operand))
    if kind == "integer" and isinstance(operand, Integral):
        width = _element_type(llvm_type).width
        if not -(2 ** (width - 1)) <= int(operand) < 2 ** (width - 1):
            raise OverflowError(f"{operand} does not fit a signed integer of {width} bits.")
        return Value(builder, ir.Constant(llvm_type, int(operand)))
    raise TypeError(f"Expected a value of the {kind} type {llvm_type}, got {operand!r}.")


def call_intrinsic(
    builder: ir.IRBuilder, name: str, result_type: ir.Type, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit a call to the function `llvm.<name>`, which LLVM turns into instructions."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = builder.module.declare_intrinsic(f"llvm.{name}", (), signature)
    return builder.call(function, arguments)


def type_suffix(llvm_type: ir.Type) -> str:
    """Return a type as it appears in an intrinsic's name, such as "f64" or "v16f32"."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return llvm_type.intrinsic_name


def _element_type(llvm_type: ir.Type) -> ir.Type:
    return llvm_type.element if isinstance(llvm_type, ir.VectorType) else llvm_type


def _kind_of(llvm_type: ir.Type) -> Kind:
    element = _element_type(llvm_type)
    if not isinstance(element, ir.IntType):
        return "float"
    return "condition" if element.width == 1 else "integer"


def _require_positive_divisor(divisor: int) -> None:
    # A traced divisor could be zero, which would end the process.
    if type(divisor) is not int or divisor <= 0:
        raise TypeError(f"An integer divisor must be a positive Python integer, got {divisor!r}.")
