"""Compile kernels to machine code through LLVM, and call them.

A *kernel* here is a compiled routine, not a statistical kernel. It is a Python function in the
small language of `values` and `code`, which docs/kernels.md describes. `run` is the one way to call
it. The machine code is made for the processor at hand, and is cached in memory. Compiling takes
some tens of milliseconds, so nothing is written to disk.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.values import FLOAT32, FLOAT64, INT32, INT64, ArrayUse, Pointer, Value
from dask_rff.utils.arrays import Array

Kernel: TypeAlias = Callable[..., object]
# The dtype of each argument that is an array, and None for each that is an integer.
ArgumentTypes: TypeAlias = tuple[np.dtype | None, ...]

# The arrays that kernels take. These dtypes all have the processor's byte order.
_ELEMENT_TYPES = {
    np.dtype("float32"): FLOAT32,
    np.dtype("float64"): FLOAT64,
    np.dtype("int32"): INT32,
    np.dtype("int64"): INT64,
}
# ctypes would silently wrap an integer beyond these limits of int64.
_MIN_INTEGER = -(2**63)
_MAX_INTEGER = 2**63 - 1
# A vector is four registers of AVX-512.
_AVX512_VECTOR_BYTES = 256
# Elsewhere it is two registers of AVX2, or four of Arm's.
_VECTOR_BYTES = 64
# A C type of no size, which can therefore be laid over any array, even an empty one.
_NO_BYTES = ctypes.c_char * 0

_COMPILE_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A fork waits for any compilation, so that the child never inherits half of one.
    os.register_at_fork(
        before=_COMPILE_LOCK.acquire,
        after_in_parent=_COMPILE_LOCK.release,
        after_in_child=_COMPILE_LOCK.release,
    )


@cache
def has_feature(name: str) -> bool:
    """Whether this processor has an instruction set, by LLVM's name for it, such as "avx2"."""
    # LLVM itself takes 40 MB, so it is loaded only where it is needed.
    from llvmlite import binding

    return bool(binding.get_host_cpu_features().get(name))


def has_avx512() -> bool:
    return has_feature("avx512f")


def lanes(dtype: DTypeLike) -> int:
    """Return the number of elements of this type in a vector, on this processor."""
    vector_bytes = _AVX512_VECTOR_BYTES if has_avx512() else _VECTOR_BYTES
    return vector_bytes // np.dtype(dtype).itemsize


def run(kernel: Kernel, settings: tuple[Hashable, ...], *arguments: Array | int) -> None:
    """Run `kernel(code, *settings, *arguments)` as machine code, without the GIL.

    The kernel is compiled once for each combination of `settings`, which it receives as plain
    Python values, and of argument types. It receives each integer as a `Value`, and each array as
    a `Pointer` to its elements in C order. Vectors have `lanes(dtype)` lanes, for the dtype of the
    first argument if that is an array of floats, and otherwise for float64.

    An array that the kernel writes must be writeable, C-contiguous and aligned. One that it only
    reads is copied if need be. No index is checked, so the caller must check the shapes.
    """
    types: list[np.dtype | None] = []
    c_arguments = []
    # By position, the arrays that may only be read. This also keeps copies alive during the call.
    read_only = {}
    for position, argument in enumerate(arguments):
        if type(argument) is int and _MIN_INTEGER <= argument <= _MAX_INTEGER:
            types.append(None)
            c_arguments.append(argument)
        # The one flag `carray` stands for writeable, C-contiguous and aligned.
        elif isinstance(argument, np.ndarray) and argument.flags.carray:
            types.append(argument.dtype)
            # This is `argument.ctypes.data` in under half the time, for writeable arrays.
            c_arguments.append(ctypes.addressof(_NO_BYTES.from_buffer(argument.data)))
        else:
            array = _as_readable(argument, position)
            read_only[position] = array
            types.append(array.dtype)
            c_arguments.append(array.ctypes.data)

    with _COMPILE_LOCK:
        compiled = _compile(kernel, settings, tuple(types))
    for position in read_only:
        if position in compiled.written_positions:
            raise ValueError(
                f"The kernel {kernel.__name__} writes to its argument {position}, which must "
                "therefore be a writeable, C-contiguous and aligned array. Pass a copy."
            )
    compiled.function(*c_arguments)


def _as_readable(argument: object, position: int) -> Array:
    """Return an array in a layout that a kernel can read, copying it only if necessary."""
    if not isinstance(argument, np.ndarray):
        raise TypeError(
            f"A kernel takes NumPy arrays and Python integers that fit int64, but argument "
            f"{position} is {argument!r}. Convert a NumPy integer with int(), and put a float in "
            "an array."
        )
    flags = argument.flags
    return argument if flags.c_contiguous and flags.aligned else argument.copy(order="C")


class _CompiledKernel(NamedTuple):
    """A kernel's machine code, for one combination of settings and argument types."""

    function: Callable[..., None]
    # The positions of the array arguments that the kernel may write to.
    written_positions: frozenset[int]
    # LLVM's execution engine owns the memory of the machine code, so it must be kept alive.
    engine: object


@cache
def _compile(
    kernel: Kernel, settings: tuple[Hashable, ...], types: ArgumentTypes
) -> _CompiledKernel:
    """Trace a kernel, and turn it into a C function for this processor."""
    from llvmlite import binding

    module, written_positions = _trace(kernel, settings, types)
    parsed = binding.parse_assembly(str(module), binding.create_context())
    try:
        parsed.verify()
    except RuntimeError as error:
        raise TypeError(
            f"The kernel {kernel.__name__} is invalid. The usual cause is a value that is computed "
            "inside code.loop or code.when and used after it. Pass it out through the loop's "
            "`carried` list or an array, or use select."
        ) from error

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(),
        features=binding.get_host_cpu_features().flatten(),
        opt=3,
        jit=True,
    )
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()

    c_types = [ctypes.c_int64 if dtype is None else ctypes.c_void_p for dtype in types]
    function = ctypes.CFUNCTYPE(None, *c_types)(engine.get_function_address("kernel"))
    return _CompiledKernel(function, written_positions, engine)


def _trace(
    kernel: Kernel, settings: tuple[Hashable, ...], types: ArgumentTypes
) -> tuple[ir.Module, frozenset[int]]:
    """Run a kernel on placeholders. Return its LLVM IR and the positions of the arrays written."""
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [_parameter_type(dtype) for dtype in types])
    function = ir.Function(module, signature, "kernel")
    builder = ir.IRBuilder(function.append_basic_block())

    placeholders: list[Value | Pointer] = []
    uses = {}
    for position, parameter in enumerate(function.args):
        if types[position] is None:
            placeholders.append(Value(builder, parameter))
        else:
            uses[position] = ArrayUse()
            placeholders.append(Pointer(builder, parameter, uses[position]))

    starts_with_float32 = bool(types) and types[0] == np.dtype("float32")
    code = Code(builder, lanes("float32" if starts_with_float32 else "float64"))
    if kernel(code, *settings, *placeholders) is not None:
        raise TypeError(f"The kernel {kernel.__name__} returns a value. Write it to an array.")
    builder.ret_void()
    return module, frozenset(position for position, use in uses.items() if use.is_written)


def _parameter_type(dtype: np.dtype | None) -> ir.Type:
    """Return LLVM's type for an array of this dtype, or for an integer if it is None."""
    if dtype is None:
        return INT64
    if dtype not in _ELEMENT_TYPES:
        raise TypeError(
            "A kernel takes arrays of float32, float64, int32 or int64 in the processor's byte "
            f"order, got {dtype}. Convert the array with astype."
        )
    return _ELEMENT_TYPES[dtype].as_pointer()
