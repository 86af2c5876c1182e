"""Programs on shares against NumPy, their stated errors, and what they send."""

import math

import numpy as np
import pytest

import cospan as cs
from cospan.dialects.fixed.formats import function_error
from cospan.dialects.secure.lowering.context import RULES
from cospan.ir.op import with_trait
from cospan.ir.traits import Trait
from cospan.ops import PRIMITIVES
from tests.dialects.secure.cases import (
    ALICE,
    BOB,
    CAROL,
    CASES,
    NARROW,
    PUBLIC,
    TRIO,
    WIDE,
    X,
    Y,
    protected,
    unchecked,
)

each_ring = pytest.mark.parametrize("dtype", [NARROW, WIDE], ids=str)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


ONE_RING = ("powers", "gelu", "gradient", "softmax", "division", "statistics", "integers", "bytes", "u64")
"""These are the same in both, or are made of functions that are tested in both below."""


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, NARROW) for name in CASES] + [(name, WIDE) for name in CASES if name not in ONE_RING],
    ids=str,
)
def test_agrees_with_the_plain_run_and_sends_what_it_reports(name, dtype):
    function, *args = CASES[name]
    protocol = cs.mpc.lower(unchecked(function, dtype=dtype), *args)
    results, sent = protocol.run(*args)
    for got, want in zip(as_tuple(results), as_tuple(cs.trace(function)(*args)), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=16 * dtype.last_place, atol=16 * dtype.last_place)
        else:
            np.testing.assert_array_equal(got, want)
    assert sent == protocol.cost.at(trips=3, taken=1)


def nested_loops(x, y):
    def inner(carry, row):
        return cs.scan(lambda c, item: (c * item * 0.125, c), carry, row)[0], cs.relu(row)

    return *cs.scan(inner, x[0, 0], x + y), np.maximum(x, y), cs.scan(lambda c, r: (c + r, c), y[0], x)[0]


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_rounds_and_bytes_of_loops_are_those_that_were_sent(trips):
    protocol = cs.mpc.lower(unchecked(nested_loops, cs.Host("dave")), *[cs.f64["n + 1", "m + 1"]] * 2)
    assert protocol.run(X[: trips + 1, :2], Y[: trips + 1, :2])[1] == protocol.cost.at(n=trips, m=1)
    squares = cs.mpc.lower(unchecked(lambda x: cs.scan(lambda c, r: (c, r * r), 0.0, x)[1]), cs.f64["n"])
    assert squares.run(X[:trips, 0])[1] == squares.cost.at(n=trips)


def every_size(dtype, seed, signed):
    """Values from the last place to the limit, the powers of two among them."""
    random = np.random.default_rng(seed)
    exponents = [
        *random.uniform(-dtype.fractional, dtype.integral, 150),
        *range(-dtype.fractional, dtype.integral),
    ]
    values = np.array([*np.exp2(exponents), *random.uniform(0, 8, 150), dtype.limit * (1 - 2.0**-30)])
    values = random.permutation(np.maximum(values // dtype.last_place, 1) * dtype.last_place)
    return values * random.choice([-1, 1], len(values)) if signed else values


FUNCTIONS = {
    "divide": (lambda x, y: x / y, np.divide, True),
    "reciprocal": (lambda x: 1 / x, np.reciprocal, True),
    "exp": (cs.exp, np.exp, True),
    "log": (cs.log, np.log, False),
    "sqrt": (cs.sqrt, np.sqrt, False),
    "inverse sqrt": (lambda x: 1 / np.sqrt(x), lambda x: x**-0.5, False),
    "sigmoid": (cs.sigmoid, lambda x: 1 / (1 + np.exp(-x)), True),
    "tanh": (cs.tanh, np.tanh, True),
    "erf": (cs.erf, np.vectorize(math.erf), True),
    "softmax": (
        lambda x, y: cs.softmax(np.stack([x, y], -1))[:, 0],
        lambda x, y: 1 / (1 + np.exp(y - x)),
        True,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [cs.fixed64(22, 20), WIDE], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_keep_their_stated_error_over_the_whole_range(name, dtype):
    function, reference, signed = FUNCTIONS[name]
    secret = unchecked(function, dtype=dtype)
    args = [every_size(dtype, seed, signed) for seed in range(secret.inputs)]
    with np.errstate(over="ignore"):
        want = reference(*args)
    fits = np.abs(want) < 0.9 * dtype.limit
    error = np.abs(secret(*args) - want)[fits] / (1 + np.abs(want[fits]))
    assert error.max() <= function_error(dtype) == 4 * dtype.last_place


def test_sin_and_cos_and_the_ceiling_of_exp():
    x = np.linspace(-100, 100, 201)
    sin, cos, exp = unchecked(lambda x: (np.sin(x), np.cos(x), np.exp(x)))(x)
    assert np.all(np.abs([sin - np.sin(x), cos - np.cos(x)]) <= function_error(NARROW) * (1 + np.abs(x)))
    assert np.all(exp[x > 17] == NARROW.limit * 15 / 16)


@pytest.mark.parametrize("dtype", [cs.fixed64(22, 20), cs.fixed64(32, 32), cs.fixed128(88, 40)], ids=str)
def test_comparisons_are_exact_at_the_ends_of_the_range(dtype):
    largest = dtype.limit * (1 - 2.0**-40)
    values = np.array([-largest, -1, -dtype.last_place, 0, dtype.last_place, 1, largest])
    x, y = values[:, None], values[None, :]
    less, equal = unchecked(lambda x, y: (x < y, x == y), dtype=dtype)(x, y)
    assert np.array_equal(less, x < y) and np.array_equal(equal, x == y)


@each_ring
def test_a_secret_comparison_cast_and_halved(dtype):
    assert unchecked(lambda x, y: (x < y).astype(dtype) / 2, dtype=dtype)(1.0, 2.0) == 0.5


@each_ring
def test_a_negative_product_is_right_every_time(dtype):
    results = unchecked(cs.multiply, dtype=dtype)(np.full(5000, -1.5), np.full(5000, 2.25))
    assert np.all(results == -3.375)


@pytest.mark.parametrize("dtype", [cs.fixed64(30, 5), NARROW, cs.fixed64(22, 20), WIDE], ids=str)
def test_a_product_shows_nothing_below_its_last_place(dtype):
    random = np.random.default_rng(0)
    x, y = random.integers(-(2**24), 2**24, (2, 2000)) >> random.integers(10, 24, (2, 2000))
    x, y = np.append(x, [1, 1, -1, 3]), np.append(y, [2 ** (dtype.fractional - 1) + k for k in (-1, 0, 0, 0)])
    y[:1000] <<= max(dtype.fractional - 12, 0)
    y[:200] = 2 ** (dtype.fractional - 1)
    x, y = x * dtype.last_place, y * dtype.last_place
    assert np.array_equal(
        unchecked(cs.multiply, dtype=dtype)(x, y), cs.multiply.typed(*[dtype["n"]] * 2)(x, y)
    )


@pytest.mark.parametrize("ring", [64, 128])
def test_carries_of_every_length(ring):
    """A cast that drops bits rounds as it does in the clear, which is to even at a tie."""
    make, counts = (cs.fixed64, [1, 6, 7, 13, 24, 25, 61]) if ring == 64 else (cs.fixed128, [65, 81, 97, 125])
    for count in counts:
        fine = make(2, count)
        x = np.add.outer(np.arange(-2.5, 3), np.outer([-1, 0, 1], 0.5 ** np.arange(2, min(count, 50) + 1)))
        x = np.append(x, [0.5, -1.5, 1.0])
        cast = cs.mpc.protect(
            lambda x: x.astype(make(4, 0)), inputs=[ALICE], output=BOB, on=TRIO, check=False
        )
        assert np.array_equal(cast.typed(fine["n"] @ ALICE)(x), np.rint(x))


def test_no_mask_reaches_a_result():
    function = protected(
        lambda x, y: cs.softmax(np.sin(x * y) / np.sqrt(1 + y * y)), dtype=cs.fixed64(20, 10)
    )
    results = function(np.tile(X[0, :2], (200, 1)), np.tile(Y[0, :2], (200, 1)))
    assert np.all(results == results[0])


def test_truncation_does_not_fail_at_the_top_of_the_range():
    dtype, x = cs.fixed64(22, 20), np.tile([2047.5, -2047.5], 5000)
    assert np.array_equal(unchecked(cs.multiply, dtype=dtype)(x, np.abs(x)), x * np.abs(x))


def test_a_dtype_with_no_room_is_refused_on_shares():
    with pytest.raises(cs.CheckError, match="33 bits are missing"):
        unchecked(cs.multiply, dtype=cs.fixed64(31, 32))(3.3, 4.4)


def test_casts_between_the_rings():
    def widened(x):
        wide = x.astype(NARROW).astype(WIDE)
        return wide * wide, (wide / 3).astype(NARROW)

    square, third = unchecked(widened)(X)
    np.testing.assert_allclose(square, X * X, atol=WIDE.last_place)
    np.testing.assert_allclose(third, X / 3, atol=NARROW.last_place)


@each_ring
def test_additive_shares_to_and_from_replicated_ones(dtype):
    pair = cs.Additive(ALICE, BOB)
    program = (
        cs.add.on(pair)
        >> cs.square.on(TRIO)
        >> cs.negative.on(cs.Additive(CAROL, "dave"))
        >> cs.mpc.reveal(ALICE)
    )
    program = program.typed(dtype[4, 6] @ ALICE, dtype[4, 6] @ BOB)
    np.testing.assert_allclose(program(X, Y), -((X + Y) ** 2), atol=dtype.last_place)


def cost_of(function, *types):
    places = [type.placement for type in types]
    diagram = cs.mpc.protect(function, inputs=places, output=TRIO, on=TRIO, check=False)
    return cs.mpc.lower(diagram, *types).cost


def test_products_with_public_values_cost_only_their_truncation():
    assert cost_of(cs.matmul, cs.i64["n", "k"] @ TRIO, cs.i64["k", "m"] @ PUBLIC) == cs.mpc.Cost(0, {})
    product = cost_of(cs.matmul, NARROW["n", "k"] @ TRIO, NARROW["k", 1] @ PUBLIC)
    assert product == cost_of(lambda x: x * 2.0**-16, NARROW["n", 1] @ TRIO)
    assert product.rounds == 4


def test_independent_messages_share_a_round():
    type = NARROW["n"] @ TRIO
    one = cost_of(cs.relu, type)
    both = cost_of(cs.relu @ cs.relu, type, type)
    assert (both.rounds, both.bytes) == (one.rounds, 2 * one.bytes)


def test_costs_are_polynomials_that_match_runs_at_any_size():
    protocol = cs.mpc.lower(unchecked(cs.matmul, output=TRIO), cs.i64["n", "k"], cs.i64["k", "m"])
    n, k, m = map(cs.Dim, "nkm")
    assert protocol.cost.bytes == 8 * n * k + 8 * k * m + 24 * n * m
    for sizes in ((1, 2, 3), (5, 1, 2), (0, 3, 3)):
        x, y = np.ones(sizes[:2], "int64"), np.ones(sizes[1:], "int64")
        assert protocol.run(x, y)[1] == protocol.cost.at(**dict(zip("nkm", sizes)))


def test_a_maximum_needs_the_size_of_its_axis():
    with pytest.raises(cs.CheckError, match="rounds that depends on n"):
        cost_of(lambda x: x.max(), NARROW["n"] @ TRIO)


def test_every_primitive_has_a_protocol_or_is_refused():
    never_secret = {"constant", "size", "arange", "load", *with_trait(Trait.CONTROL)}
    refused = {"floor_divide", "remainder", "arctan2", "cumprod", *with_trait(Trait.BITWISE)}
    with pytest.raises(cs.CospanError, match=r"remainder has no protocol(.|\n)*test_protocols.py"):
        unchecked(lambda x: x % 2)(X)
    assert set(PRIMITIVES) - RULES.keys() - never_secret == refused - {"invert"}  # Lowering has filled RULES.


@pytest.mark.parametrize("name", ["broadcast", "scan", "while", "cond"])
def test_each_party_has_an_ordinary_diagram(name):
    function, *args = CASES[name]
    diagrams = cs.mpc.lower(unchecked(function), *args).diagrams
    assert list(diagrams) == ["alice", "bob", "carol"]
    for diagram in diagrams.values():
        assert all(type.placement is None for type in diagram.check().inputs)
        assert "send(" in diagram.to_text() and "receive(" in diagram.to_text()
        assert cs.from_text(diagram.to_text()) == diagram


def test_a_party_is_drawn_with_its_messages():
    protocol = cs.mpc.lower(unchecked(cs.multiply), cs.u64["n"], cs.u64["n"])
    assert "to carol" in protocol.diagrams["bob"].draw().svg


@each_ring
def test_compiled_parties_serve_every_size(dtype):
    fast = unchecked(lambda x, y: x @ y, dtype=dtype).compile(cs.f64["n", 6], cs.f64[6, 4])
    assert all(len(fast._plan.script(party).segments) <= fast.cost.rounds + 1 for party in fast.diagrams)
    for rows in (1, 4, 0):
        np.testing.assert_allclose(fast(X[:rows], Y.T), X[:rows] @ Y.T, atol=dtype.last_place)


def test_compiled_comparison():
    np.testing.assert_array_equal(unchecked(cs.relu).compile(cs.f64["n", 6])(X), np.maximum(X, 0))
