"""Values out of range on shares: in one process, and by the tests that separate parties make."""

import numpy as np
import pytest

import cospan as cs
from cospan import nn
from cospan.dialects.secure.running.local import run_together
from tests.dialects.secure.cases import ALICE, BOB, CAROL, NARROW, PUBLIC, TRIO, WIDE, protected

TIGHT = cs.fixed64(22, 20)
"""It has no spare bit, so a product wraps as soon as it can."""


def as_parties(diagram, *types):
    """Gives what carol gets from floats or integers of alice's and bob's: her results, and her verdict."""
    plan = cs.mpc.lower(diagram, *types)._plan

    def run(*args):
        own = {party: [] for party in plan.parties}
        for arg, port in zip(args, plan.inputs, strict=True):
            own[min(port.holders)].append(port.stored(np.asarray(arg)))
        results = run_together(plan, own, {}, native=False)[0]
        assert results["alice"] == results["bob"] == []
        return results["carol"]

    return run


def squaring(x):
    return cs.scan(lambda c, _: (c * c, c), x, np.zeros(2))[0]


def counting(x, k):
    totals = np.zeros_like(x)
    np.add.at(totals, k, x)
    return totals[1]


EDGES = {
    "multiply": (lambda x, y: x * y, TIGHT, [(2047.5, -2048.0)], [(2048.0, 2048.0), (4096.0, -4096.0)]),
    "wide multiply": (lambda x, y: x * y, WIDE, [(1e7, 1.5)], [(1e7, 2.0), (-1e7, 1e7)]),
    "public multiply": (lambda x: x * 4096, TIGHT, [(1023.0,)], [(1024.0,), (4096.0,)]),
    "matmul": (lambda x, y: x @ y, TIGHT, [([4e6, 4e6], [4e6, -4e6])], [([4096.0, 0], [4096.0, 1])]),
    "add": (lambda x, y: x + y, cs.fixed64(32, 32), [(2e9, 1e8), (-2e9, 2e9)], [(2e9, 2e9), (-2e9, -2e9)]),
    "sum": (np.sum, cs.fixed64(30, 32), [([1e9, -1e9] * 4,)], [([2.0**29] * 8,)]),
    "scatter": (counting, cs.fixed64(32, 32), [([2e9, 2e9], [0, 1])], [([2e9, 2e9], [1, 1])]),
    "divide": (lambda x, y: x / y, NARROW, [(-255.0, 2.0**-16)], [(256.0, 2.0**-16), (0.0, 0.0)]),
    "log": (lambda x: np.log(x), NARROW, [(2.0**-16,)], [(0.0,), (-1.0,)]),
    "sqrt": (lambda x: np.sqrt(x), NARROW, [(0.0,)], [(-(2.0**-16),)]),
    "exp": (lambda x: np.exp(x), NARROW, [(16.5,), (-1e7,)], [(16.7,)]),
    "cast": (lambda k: k.astype("float64"), NARROW, [(2**24 - 1,)], [(-(2**24),), (2**48,)]),
    "gather": (lambda x, k: x[k], NARROW, [([1.0, 2.0], -2)], [([1.0, 2.0], 2), ([1.0, 2.0], -3)]),
    "loop multiply": (squaring, NARROW, [(63.0,)], [(64.0,), (65536.0,)]),
    "untaken multiply": (lambda x, y: np.where(y > 0, x * x, y), NARROW, [(5e3, -1.0)], [(5e3, 1.0)]),
}
"""A function, its dtype, arguments that fit, and arguments that do not. The last word names the box."""


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.slow
def test_a_result_is_right_or_withheld(name):
    function, dtype, good, bad = EDGES[name]
    good, bad = ([list(map(np.asarray, args)) for args in cases] for cases in (good, bad))
    diagram = protected(function, dtype=dtype)
    parties = as_parties(diagram, *good[0])
    for args in good:
        result, failed = parties(*args)
        assert not failed
        np.testing.assert_allclose([result, diagram(*args)], cs.trace(function)(*args), 1e-3, 1e-3)
    for args in bad:
        assert parties(*args) == [0, True]
        with pytest.raises(cs.OutOfRange, match=f"{name.split()[-1]} .*out of range"):
            diagram(*args)


def test_a_protocol_in_one_process_names_the_box_even_if_the_result_stays_in_shares():
    with pytest.raises(cs.OutOfRange, match=r"(?s)multiply is out of range.*test_checking.py"):
        cs.mpc.lower(protected(lambda x: x * x, TRIO), cs.f64[1])(np.array([5e4]))


def test_the_dtype_that_is_named_would_do():
    pay = np.array([52000.0, 61000.0, 48000.0, 90000.0])
    with pytest.raises(cs.OutOfRange, match=r"var / multiply|std / multiply") as caught:
        protected(np.var, dtype=WIDE)(pay)
    assert "fixed128(48, 39) holds" in str(caught.value)
    assert protected(np.var, dtype=cs.fixed128(48, 39))(pay) == pytest.approx(pay.var())


def test_a_loop_that_waits_for_a_withheld_value_ends():
    def doubling(x):
        return cs.while_loop(lambda c: ~cs.mpc.reveal(PUBLIC)(c < 0), lambda c: c + c, x)

    with pytest.raises(cs.OutOfRange, match="add is out of range"):
        cs.mpc.lower(protected(doubling), cs.f64[()])(np.array(5e6))


def test_powers_of_zero_and_of_negative_numbers():
    power, x, z = protected(lambda x, z: x**z), np.array([0, 0, -2.0]), np.array([0, 0.3, 3])
    np.testing.assert_allclose(power(x, z), x**z, atol=1e-3)
    for exponents in ([0, -1, 3], [0, 1, 0.5]):
        with pytest.raises(cs.OutOfRange, match="power has no real result"):
            power(x, np.array(exponents, float))


def test_a_logistic_function_written_by_hand_does_not_overflow():
    def logistic(x):
        return 1 / (1 + np.exp(-x)), x / (np.exp(x) + 1)

    x = np.array([-100.0, -1, 0, 30])
    np.testing.assert_allclose(protected(logistic)(x), logistic(x), atol=1e-3)


def test_the_tails_of_a_sigmoid_are_exact():
    x = np.repeat([-100.0, -30, 30, 100], 250)
    np.testing.assert_array_equal(protected(lambda x: cs.sigmoid(x))(x), x > 0)


def test_small_public_factors_may_fill_the_range():
    x = np.full(64, 4e6)
    assert protected(lambda x: x @ np.full(64, 1 / 65), dtype=TIGHT)(x) == pytest.approx(x.sum() / 65, 1e-4)


def test_a_large_public_divisor_keeps_its_digits():
    share = cs.mpc.protect(cs.divide, inputs=[ALICE, PUBLIC], output=CAROL, on=TRIO, dtype=NARROW)
    x, y = np.array([1e7, -9e6, 3.0]), np.array([1e7, 3e6, 0.001])
    np.testing.assert_allclose([share(x, y), cs.mpc.lower(share, x, y)(x, y)], [x / y] * 2, atol=1e-4)


def test_a_public_number_beyond_the_range_is_compared_but_never_chosen():
    x = np.array([NARROW.largest, -NARROW.largest])
    assert np.all(protected(lambda x: (x < 1e30) & (np.maximum(x, -1e30) == x))(x))
    with pytest.raises(cs.OutOfRange):
        protected(lambda x: np.maximum(x, 1e30))(x)


def test_what_declared_ranges_prove_is_free_and_they_are_kept():
    model = nn.Linear(4, 2, name="fc")
    params, x = model.init(0), np.ones((1, 4), "float32")

    def private(**options):
        roles = {"inputs": [ALICE], "output": CAROL, "on": TRIO, "owner": BOB}
        return cs.mpc.protect(model, dtype=NARROW, params=params, **roles, **options)

    declared = private(ranges={0: (0, 1), "fc.*": (-1, 1)})
    free, unchecked, tested = (
        cs.mpc.lower(d, x).cost for d in (declared, private(check=False), private(ranges={0: (0, np.inf)}))
    )
    assert free == unchecked and tested.bytes > free.bytes
    assert cs.from_text(declared.to_text()) == declared != private()
    np.testing.assert_allclose(declared(x), model(x, params=params), atol=1e-3)
    with pytest.raises(cs.OutOfRange, match="an input on alice is outside its declared range"):
        declared(x * 2)
    with pytest.raises(cs.OutOfRange, match=r"'fc\.weight' is outside its declared range"):
        declared(x, params={**params, "fc.weight": params["fc.weight"] + 2})
    with pytest.raises(cs.CheckError, match="no input and no parameter"):
        private(ranges={"fc.wieght": (0, 1)})


def test_the_declared_range_of_shares_is_tested():
    square = cs.mpc.protect(
        cs.square, inputs=[TRIO], output=CAROL, on=TRIO, dtype=NARROW, ranges={0: (-2, 2)}
    )
    assert square(np.array(2.0)) == 4
    with pytest.raises(cs.OutOfRange, match="outside its declared range"):
        square(np.array(5e4))


def test_two_parties_refuse_a_sum_that_could_wrap():
    total = cs.add.on(cs.Additive(ALICE, BOB)) >> cs.mpc.reveal(ALICE)

    def protocol(dtype):
        return cs.mpc.lower(total, dtype[()] @ ALICE, dtype[()] @ BOB)

    assert protocol(NARROW)(1e7, 1e7) == 2e7
    with pytest.raises(cs.CheckError, match="two parties cannot test"):
        protocol(cs.fixed64(32, 32))


MASKS = {
    "temperature": lambda x: cs.softmax(np.where(np.arange(4) < 3, x, -np.inf) / 0.25),
    "secret mask": lambda x: (np.where(x > 1, x, -np.inf) * -2, np.where(x > 1, x, np.inf).min()),
    "quantiles": lambda x: (np.median(x), np.quantile(x, 0.25)),
    "tests": lambda x: (np.isfinite(x), np.isinf(x), np.nan_to_num(x)),
}


@pytest.mark.parametrize("name", MASKS)
def test_infinities_keep_their_meaning(name):
    x = np.array([1.0, 1.25, -3.0, 1e7 if name == "tests" else 8.0])
    got, want = (np.hstack(d(x)) for d in (protected(MASKS[name]), cs.trace(MASKS[name])))
    np.testing.assert_allclose(got, want, atol=1e-3)


def test_a_public_input_may_be_a_mask():
    masked = cs.mpc.protect(
        lambda x, mask: (x + mask).max(), inputs=[ALICE, PUBLIC], output=CAROL, on=TRIO, dtype=NARROW
    )
    assert masked(np.array([-1e7, 1e7]), np.array([0, -np.inf])) == -1e7
