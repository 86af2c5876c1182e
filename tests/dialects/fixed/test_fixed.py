"""Fixed point in the clear, interpreted and native, against Python's exact integers and NumPy."""

import operator
from fractions import Fraction

import numpy as np
import pytest

import cospan as cs
from cospan.backends.numpy.interpreter import Interpreter
from cospan.dialects.fixed.products import matmul
from cospan.dialects.fixed.rules import RULES
from cospan.dialects.fixed.words import Word
from cospan.ir.builder import Builder
from cospan.ir.op import with_trait
from cospan.ir.program import Signature
from cospan.ir.traits import Trait
from cospan.ops import PRIMITIVES

NARROW, WIDE = cs.fixed64(24, 16), cs.fixed128(24, 40)
each_ring = pytest.mark.parametrize("dtype", [NARROW, WIDE], ids=str)
each_back_end = pytest.mark.parametrize("native", [False, True], ids=["interpreted", "native"])


def run(function, dtype, *args, native=False):
    diagram = cs.trace(function, *(dtype[np.shape(arg)] for arg in args))
    return (diagram.compile() if native else diagram)(*args)


def values(dtype, shape, seed):
    return np.round(np.random.default_rng(seed).uniform(-30, 30, shape) / dtype.last_place) * dtype.last_place


def exactly(function, dtype, *args):
    """In rationals, and then rounded once to the nearest, with ties to even."""
    result = function(*(np.vectorize(Fraction, [object])(arg) for arg in args))
    return np.vectorize(lambda x: round(x * 2**dtype.fractional) * dtype.last_place)(result)


@each_ring
@each_back_end
def test_arithmetic_is_exact_but_for_one_rounding(dtype, native):
    x, y = values(dtype, (5, 5), 0), values(dtype, (5, 5), 1)
    functions = [operator.add, operator.sub, operator.mul, operator.matmul, lambda x, y: -x.sum(0)]
    results = run(lambda x, y: tuple(f(x, y) for f in functions), dtype, x, y, native=native)
    for got, function in zip(results, functions, strict=True):
        np.testing.assert_array_equal(got, exactly(function, dtype, x, y))


def orderings(x, y):
    compared = x < y, x <= y, x == y, x != y, x > y, x >= y
    chosen = np.maximum(x, y), np.where(x > 0, x, y), abs(x), np.sign(x), x.max(0), x.argmin(1), np.argsort(x)
    return *compared, *chosen, np.floor(x), np.ceil(x), np.rint(x), x.astype("int32"), x.astype("float32")


@each_ring
@each_back_end
def test_comparisons_roundings_and_casts_are_numpys(dtype, native):
    x, y = values(dtype, (4, 6), 2), values(dtype, (4, 6), 3)
    x[0], y[0] = [0, -0.5, 2.5, -dtype.last_place, 7, 7], [0, -0.5, -2.5, 0, 7, 7 + dtype.last_place]
    for got, want in zip(run(orderings, dtype, x, y, native=native), orderings(x, y), strict=True):
        np.testing.assert_array_equal(got, want)


@each_ring
def test_functions_loops_and_layers(dtype):
    x = values(dtype, (4, 6), 4)
    for function in (
        cs.sigmoid,
        cs.silu,
        cs.softmax,
        lambda x: x / 7,
        lambda x: cs.scan(lambda c, r: (c + r, c), x[0], x)[1],
    ):
        np.testing.assert_allclose(run(function, dtype, x), cs.trace(function)(x), atol=4 * dtype.last_place)
    layer = cs.nn.Linear(6, 3)
    params = layer.init(0)
    np.testing.assert_allclose(
        layer.typed(dtype["b", 6])(x, params=params), layer(x, params=params), atol=2e-3
    )


@each_ring
def test_a_negative_product_and_unbiased_ties(dtype):
    assert run(cs.multiply, dtype, -1.5, 2.25) == -3.375
    odd = np.arange(-999, 1001, 2) * dtype.last_place + 64
    assert np.sum(run(lambda x: x * 0.5, dtype, odd) - odd / 2) == 0


@pytest.mark.parametrize("product", [cs.multiply, cs.matmul], ids=str)
def test_a_dtype_with_no_room_adds_but_is_refused_when_multiplied(product):
    full, args = cs.fixed64(32, 32), (np.array([3.3]), np.array([4.4]))
    assert run(cs.add, full, *args) == pytest.approx(7.7)
    with pytest.raises(cs.CheckError, match="34 bits are missing"):
        run(product, full, *args)


@each_back_end
def test_a_value_out_of_range_is_refused_when_it_is_encoded(native):
    diagram = cs.negative.typed(cs.fixed64(8, 8)["n"])
    negate = diagram.compile() if native else diagram
    assert negate(np.array([-255.5])) == 255.5
    for value in (256, -256, 255.999, np.nan, np.inf):
        with pytest.raises(cs.mpc.OutOfRange, match=r"is out of range for fixed64\(8, 8\)"):
            negate(np.array([0.0, value]))


FAILURES = {
    "multiply": (lambda x: x * x, 65536.0),  # In 64 bits the square wraps to exactly 0.
    "matmul": (lambda x: x @ x, 3000.0),
    "add": (lambda x: x + x, 2.0**23),
    "sum": (np.sum, -(2.0**23)),
    "cumsum": (np.cumsum, 2.0**23),
    "ceil": (np.ceil, 2.0**24 - 0.5),
    "exp": (np.exp, 17.0),
    "log": (np.log, 0.0),
    "sqrt": (np.sqrt, -1.0),
    "divide": (lambda x: 1 / x, 0.0),
}


@each_ring
@pytest.mark.parametrize("box", FAILURES)
def test_a_result_out_of_range_is_refused_at_its_box(box, dtype):
    function, value = FAILURES[box]
    with pytest.raises(cs.OutOfRange, match=rf"(?s){box} .*out of range.*test_fixed.py"):
        run(lambda x: function(x) > 0, dtype, np.full(2, value))


@each_back_end
def test_the_dtype_that_an_overflow_names_would_do(native):
    def cubes(x):
        return cs.scan(lambda c, r: (c * r, c), x[0], x[1:])[0]

    x = np.full(3, 1000.0)
    with pytest.raises(cs.OutOfRange, match=r"multiply is out of range .*; fixed128\(48, 16\) holds"):
        run(cubes, NARROW, x, native=native)
    assert run(cubes, cs.fixed128(48, 16), x) == 1e9


def test_a_sum_does_not_wrap_in_a_dtype_that_fills_its_ring():
    with pytest.raises(cs.OutOfRange, match="add is out of range"):
        run(cs.add, cs.fixed64(32, 32), 2e9, 2e9)


@each_back_end
def test_only_what_a_where_takes_is_tested(native):
    def function(x, y):
        return np.where(y > 0, np.where(x > 0, np.log(x) + 1, 0), x)

    x = np.array([-1.0, 1.0])
    assert run(function, NARROW, x, x[:, None], native=native).tolist() == [[-1, 1], [0, 1]]
    with pytest.raises(cs.OutOfRange, match="log"):
        run(lambda x, y: np.where(y > 0, np.log(x), 0), NARROW, x, x[:, None], native=native)


SPECIALS = np.array([-np.inf, np.inf, np.nan, 0, -2, 3])


def with_specials(x):
    """Every pair of kinds of number, through each box that takes them."""
    x = np.where(np.isfinite(SPECIALS), x, SPECIALS)
    a, b = x[:, None], x[None, :]
    pairs = np.stack(np.broadcast_arrays(a, b), -1)
    arithmetic = a + b, a - b, a * b, a / np.where(b == 0, 4, b), np.maximum(a, b), np.minimum(a, b)
    compared = a < b, a <= b, a == b, a != b, a > b, a >= b, np.isfinite(x), x.astype(bool)
    reduced = (
        pairs.max(-1),
        pairs.min(-1),
        pairs.argmax(-1),
        pairs.argmin(-1),
        pairs.sum(-1),
        pairs.cumsum(-1),
    )
    unary = -x, abs(x), np.exp(x), np.tanh(x), np.sign(x), np.floor(x), np.sqrt(abs(x)), np.sort(x)
    return *arithmetic, *compared, *reduced, *unary, cs.softmax(pairs)


def test_infinities_and_nan_mean_what_they_do_in_floats():
    x = np.nan_to_num(SPECIALS, posinf=1, neginf=1)
    for got, want in zip(run(with_specials, NARROW, x), cs.trace(with_specials)(x), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_an_infinity_goes_through_loops_and_branches_but_not_a_matrix_product():
    def running(x):
        last, peaks = cs.scan(lambda c, r: (np.maximum(c, r), c), -np.inf, x)
        return cs.cond(last > 0, lambda v: v * 2, lambda v: v, peaks)

    assert run(running, NARROW, np.array([-1.0, 3, 2])).tolist() == [-np.inf, -2, 6]
    with pytest.raises(cs.OutOfRange, match="matmul is infinite or NaN"):
        run(lambda x: running(x) @ x, NARROW, np.ones(3))


def test_casts_round_and_refuse():
    small = cs.fixed64(4, 2)
    assert run(lambda x: x.astype(small), WIDE, np.array([-1.3, 0.125, 15.7])).tolist() == [-1.25, 0, 15.75]
    for array in (np.array([16], "u8"), np.array([-16], "i1"), np.array([15.9])):
        with pytest.raises(cs.mpc.OutOfRange):
            (cs.cast(dtype=WIDE) >> cs.cast(dtype=small))(array)
        with pytest.raises(cs.mpc.OutOfRange):
            cs.cast(dtype=small)(array)


@pytest.mark.parametrize("depth", [2, 512, 1100])
def test_matrix_products_wrap_at_128_bits(depth):
    random, builder = np.random.default_rng(depth), Builder()
    limbs = [random.integers(0, 2**64, shape, np.uint64) for shape in [(4, depth)] * 2 + [(depth, 4)] * 2]
    limbs[0][0] = limbs[2][:, 0] = 2**63 + 2**31  # The digits that are largest in size.
    wires = [builder.input(cs.u64[limb.shape]) for limb in limbs]
    product = matmul(Word(*wires[:2]), Word(*wires[2:]))
    results = Interpreter(builder.finish(product.limbs, Signature((), ())))(limbs)
    a, b, got = (
        low.astype(object) + (high.astype(object) << 64) for low, high in (limbs[:2], limbs[2:], results)
    )
    assert np.array_equal(got, a @ b % 2**128)


def test_every_primitive_has_a_rule():
    never_fixed = {*with_trait(Trait.CONTROL | Trait.SOURCE | Trait.BITWISE), "multiply_high"}
    assert set(PRIMITIVES) - never_fixed == RULES.keys() & PRIMITIVES


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: np.cos(x - x), cs.fixed64(0, 16)),
        (np.sign, cs.fixed64(0, 16)),
        (lambda x: np.arctan2(x, -x), cs.fixed64(1, 16)),
    ],
)
def test_a_bounded_function_raises_in_a_dtype_that_is_narrower_than_its_bound(function, dtype):
    with pytest.raises(cs.OutOfRange):
        cs.trace(function, dtype[1])(np.array([0.5]))


@each_back_end
def test_a_ragged_batch_is_computed_and_tested_row_by_row(native):
    def energy(x):
        x = x.astype(NARROW)
        return (x * x + 1).sum(1).astype(np.float64)

    diagram = cs.trace(energy, cs.f64["b", cs.RaggedDim("j"), 2])
    run, rows = diagram.compile() if native else diagram, [values(NARROW, (n, 2), n) for n in (3, 0, 1)]
    wanted = [(row * row + 1).sum(0) for row in rows]
    np.testing.assert_allclose(run(cs.Ragged.from_rows(rows)), wanted, atol=3 * NARROW.last_place)
    with pytest.raises(cs.OutOfRange, match="multiply"):
        run(cs.Ragged.from_rows([rows[0], np.full((2, 2), 1e5)]))


@pytest.mark.parametrize("use", [np.isfinite, lambda y: y < np.inf, lambda y: np.maximum(y[::-1], np.inf)])
def test_a_constant_infinity_does_not_hide_an_argument_out_of_the_domain(use):
    diagram = cs.trace(lambda x: use(np.log(x)).astype(np.float64), NARROW["n"])
    for each in diagram, diagram.compile():
        np.testing.assert_array_equal(each(np.array([1.0, 2])), use(np.ones(2)))
        with pytest.raises(cs.OutOfRange, match="log"):
            each(np.array([1.0, -2]))


def test_an_added_mask_does_not_hide_an_argument_out_of_the_domain():
    diagram = cs.trace(lambda p: (np.log(p) + np.array([0, -np.inf])).astype(np.float64), NARROW[2])
    for each in diagram, diagram.compile():
        assert each(np.array([1.0, 2])).tolist() == [0, -np.inf]
        with pytest.raises(cs.OutOfRange, match="log"):
            each(np.array([1.0, -2]))
