"""The kernel language means what Python means, or raises an error."""

import math
import operator

import numpy as np
import pytest

from dask_rff.numerics.simd.compiler import lanes, run

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
INTEGERS = np.array([-(2**63), -7, -6, -1, 0, 1, 5, 6, 2**63 - 1])
FLOATS = np.array([-np.inf, -1.5, -0.0, 0.0, 5.0, np.inf, np.nan])


def elementwise(code, function, out, a, b, n):
    with code.loop(0, n) as i:
        result = function(a[i], b[i])
        out[i] = result.to_indicator() if result.kind == "condition" else result


def assert_as_numpy(function, values, reference=None):
    """Compare a function of traced values with the same of arrays, on all pairs of the values."""
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = (reference or function)(a, b)
    out = np.empty(len(a), np.int64 if expected.dtype == bool else expected.dtype)
    run(elementwise, (function,), out, a, b, len(a))
    np.testing.assert_array_equal(out, expected)


def trace(body):
    """Compile and run body(code, floats, integers, five), for two arrays and a traced 5."""

    def kernel(code, floats, integers, five):
        body(code, floats, integers, five)

    run(kernel, (), np.zeros(64), np.zeros(64, np.int32), 5)


def copy(code, out, values, n):
    with code.loop(0, n) as i:
        out[i] = values[i]


@pytest.mark.parametrize("values", [INTEGERS, FLOATS], ids=["signed integers", "floats"])
@pytest.mark.parametrize("compare", COMPARISONS)
def test_comparisons_are_pythons(compare, values):
    assert_as_numpy(compare, values)
    assert_as_numpy(lambda a, _: compare(a, 5) ^ compare(0, a), values)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a // 4,
        lambda a, b: (a >> 1) // 3,
        lambda a, b: a >> 2,
        lambda a, b: 3 - 2 * a + (1 << (b & 7)),
        lambda a, b: abs(a) + -b + ~a,
        lambda a, b: ~(a < 0) & (b < 0) | (a == b),
        lambda a, b: np.int64(2) * a,
    ],
)
def test_integer_arithmetic_is_pythons_for_negative_numbers_too(function):
    assert_as_numpy(function, INTEGERS)


def test_unsigned_operations_are_explicit():
    assert_as_numpy(
        lambda a, _: a.unsigned_shift(2) + a.unsigned_divide(3),
        INTEGERS,
        reference=lambda a, _: ((a.view("u8") >> 2) + a.view("u8") // 3).view("i8"),
    )


def test_functions_of_floats_take_scalars():
    assert_as_numpy(
        lambda a, b: abs(a).sqrt() + 2 / -b.rint() + (a.like(3) - 1).exp2(),
        FLOATS,
        reference=lambda a, b: np.sqrt(abs(a)) + 2 / -np.rint(b) + 4,
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda x: 1 if x < 0 else 2,
        lambda x: 1 if x == 5 else 2,
        lambda x: 1 if x else 2,
        lambda x: (x < 0) and (x < 1),
        lambda x: (x < 0) or (x < 1),
        lambda x: not x < 0,
        lambda x: 0 < x < 9,
        lambda x: min(x, 3),
        lambda x: max(3, x),
        lambda x: x in (4, 5),
    ],
)
def test_python_cannot_branch_on_a_traced_value(use):
    with pytest.raises(TypeError, match="no truth value"):
        trace(lambda code, floats, integers, five: use(five))


@pytest.mark.parametrize("use", [range, int, float, math.sqrt, lambda x: [1, 2][x]])
def test_a_traced_value_is_no_python_number(use):
    with pytest.raises(TypeError, match="unknown while the kernel compiles"):
        trace(lambda code, floats, integers, five: use(five))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda code, f, i, n: n in {4, 5}, "unhashable"),
        (lambda code, f, i, n: 0.0 in f, "iterate|iterable"),
        (lambda code, f, i, n: list(f), "no length"),
        (lambda code, f, i, n: f == f + 0, "Pointers cannot be compared"),
        (lambda code, f, i, n: f != f + 0, "Pointers cannot be compared"),
        (lambda code, f, i, n: 1 if f else 2, "no truth value"),
        (lambda code, f, i, n: n * 0.5, "integer type i64, got 0.5"),
        (lambda code, f, i, n: n < 2.5, "integer type i64, got 2.5"),
        (lambda code, f, i, n: n + f[0], "type i64, got double"),
        (lambda code, f, i, n: f[0] < n, "type double, got i64"),
        (lambda code, f, i, n: n / 2, "/ takes a traced float"),
        (lambda code, f, i, n: f[0] // 2, "// takes a traced integer"),
        (lambda code, f, i, n: f[0] << 1, "shift takes a traced integer"),
        (lambda code, f, i, n: n.sqrt(), "sqrt takes a traced float"),
        (lambda code, f, i, n: n // n, "positive Python integer"),
        (lambda code, f, i, n: n // 0, "positive Python integer"),
        (lambda code, f, i, n: (n < 0) + (n < 1), "got the condition type"),
        (lambda code, f, i, n: (n < 0) < (n < 1), "got the condition type"),
        (lambda code, f, i, n: n.select(n, 0), "select takes a traced condition"),
        (lambda code, f, i, n: (n < 0).select(1, n), "traced first value"),
        (lambda code, f, i, n: code.when(n), "type i1, got i64"),
        (lambda code, f, i, n: f[0.5], "got 0.5"),
        (lambda code, f, i, n: f[f[0]], "type i64, got double"),
        (lambda code, f, i, n: operator.setitem(i, 0, 2.5), "got 2.5"),
        (lambda code, f, i, n: operator.setitem(i, 0, f[0]), "type i64, got double"),
        (lambda code, f, i, n: operator.setitem(f, 0, n), "type double, got i64"),
        (lambda code, f, i, n: code.load(f) * f[0], "got double"),
        (lambda code, f, i, n: code.store(i, code.load(f)), "x i32>, got <"),
        (lambda code, f, i, n: code.load(f, start=1), "needs a stop"),
    ],
)
def test_an_operation_of_the_wrong_types_is_refused(body, message):
    with pytest.raises(TypeError, match=message):
        trace(body)


def test_constants_must_fit_their_type():
    with pytest.raises(OverflowError, match="64 bits"):
        trace(lambda code, floats, integers, five: five + 2**63)
    with pytest.raises(OverflowError, match="32 bits"):
        trace(lambda code, floats, integers, five: operator.setitem(integers, 0, 2**31))
    with pytest.raises(ValueError, match="0 to 63 bits"):
        trace(lambda code, floats, integers, five: five << 64)


def test_a_loop_counts_upwards():
    def count_down(code, floats, integers, five):
        with code.loop(five, 0, -1):
            pass

    with pytest.raises(ValueError, match="step must be positive"):
        trace(count_down)


def test_a_value_leaves_a_loop_only_if_it_is_carried():
    def forget_to_carry(code, floats, integers, five):
        total = code.real(0.0)
        with code.loop(0, five) as i:
            total += floats[i]
        floats[0] = total

    def change_type(code, floats, integers, five):
        state = [five]
        with code.loop(0, five, carried=state):
            state[0] = floats[0]

    with pytest.raises(TypeError, match="`carried` list"):
        trace(forget_to_carry)
    with pytest.raises(TypeError, match="type i64, got double"):
        trace(change_type)


def test_lanes_are_summed_only_in_powers_of_two():
    def sum_three(code, floats, integers, five):
        code.lanes = 3
        code.sum_lanes(code.load(floats))

    with pytest.raises(ValueError, match="power of two"):
        trace(sum_three)


def test_a_kernel_returns_nothing():
    with pytest.raises(TypeError, match="returns a value"):
        run(lambda code, n: n + 1, (), 5)


def misaligned(values):
    array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    array[:] = values
    return array


def read_only(values):
    values.flags.writeable = False
    return values


LAYOUTS = {
    "strided": lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    "reversed": lambda values: values[::-1],
    "Fortran": np.asfortranarray,
    "broadcast": lambda values: np.broadcast_to(values[0], values.shape),
    "misaligned": misaligned,
    "read-only": read_only,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_of_any_layout_is_read_in_c_order(layout):
    values = LAYOUTS[layout](np.arange(12.0).reshape(3, 4))
    out = np.zeros((3, 4))
    run(copy, (), out, values, 12)
    np.testing.assert_array_equal(out, values)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "write",
    [
        lambda code, out: operator.setitem(out + 1, 0, 1.0),
        lambda code, out: code.store(out, code.zeros(like=out)),
        lambda code, out: code.store(out, code.zeros(like=out), stop=2),
        lambda code, out: code.store_first_lane(out, code.zeros(like=out)),
    ],
)
def test_only_a_plain_array_is_written(write, layout):
    out = LAYOUTS[layout](np.full((3, lanes("float64")), 7.0))
    with pytest.raises(ValueError, match="writes to its argument 0"):
        run(write, (), out)
    assert (out == 7).all()


@pytest.mark.parametrize("dtype", ["uint32", "uint64", "int16", "float16", "bool", "O", "swapped"])
def test_an_array_of_another_dtype_or_byte_order_is_refused(dtype):
    dtype = np.dtype(float).newbyteorder() if dtype == "swapped" else dtype
    with pytest.raises(TypeError, match="float32, float64, int32 or int64 in the processor's byte"):
        run(copy, (), np.zeros(3), np.zeros(3, dtype), 3)


@pytest.mark.parametrize("n", [3.0, np.int64(3), True, None, [3], 2**64 + 3])
def test_an_argument_is_an_array_or_an_int64(n):
    with pytest.raises(TypeError, match="argument 2 is"):
        run(copy, (), np.zeros(3), np.zeros(3), n)


def test_the_arguments_must_match_the_kernel():
    out, values = np.zeros((2, 3))
    with pytest.raises(TypeError, match=r"missing 1 required positional argument: 'n'"):
        run(copy, (), out, values)
    with pytest.raises(TypeError, match="takes 4 positional arguments but 5 were given"):
        run(copy, (), out, values, 3, 3)
    with pytest.raises(TypeError, match="not subscriptable"):
        run(copy, (), out, 3, 3)
    with pytest.raises(TypeError, match=r"type i64, got double\*"):
        run(copy, (), out, values, values)
    with pytest.raises(TypeError, match="type double, got i64"):
        run(copy, (), out, np.arange(3), 3)
