"""The overflow proof and the suggested dtype, against runs."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn
from cospan.dialects.fixed.formats import missing_bits
from tests.dialects.secure.cases import NARROW, protected

MODEL = nn.Linear(16, 32, name="fc1") >> cs.relu >> nn.Linear(32, 4, name="fc2") >> cs.log_softmax
PARAMS = MODEL.init(seed=0)


def precision(inputs, **options):
    return cs.mpc.precision(MODEL, f32["b", 16], inputs=[inputs], params=PARAMS, **options)


def test_it_proves_or_names_the_box():
    assert precision((-1, 1), dtype=NARROW).proved
    found = precision((-200, 200), dtype=cs.fixed64(8, 16))
    assert not found.proved and found.overflows[0].name == "fc1 / matmul"
    assert "fc1 / matmul (test_proving.py:" in repr(found) and "may overflow" in found._repr_html_()


@pytest.mark.parametrize(("reach", "ring"), [(1, 64), (1e8, 64), (1e12, 128)])
def test_the_suggestion_is_proved_and_runs_at_the_corners(reach, ring):
    dtype = precision((-reach, reach), fractional=12).suggested
    assert dtype.bits == ring and dtype.fractional >= 12 and not missing_bits(dtype)
    assert precision((-reach, reach), dtype=dtype).proved
    x = (reach * np.sign(PARAMS["fc1.weight"][:4])).astype("float32")
    for wire in cs.mpc.compare(MODEL, x, params=PARAMS, dtype=dtype).wires:
        assert not wire.overflows and wire.error < 0.01 * reach


def test_rounding_counts():
    tiny = cs.trace(lambda x: 1 / (x * x), cs.f64[3])
    assert not cs.mpc.precision(tiny, inputs=[(0.002, 1)], dtype=NARROW).proved  # The square may round to 0.
    assert cs.mpc.precision(tiny, inputs=[(0.002, 1)], dtype=cs.fixed128(24, 40)).proved


def test_no_dtype_helps_outside_a_domain():
    found = cs.mpc.precision(cs.log, f32[3], inputs=[(-1, 1)])
    assert (found.overflows[0].name, found.suggested) == ("log", None)


def test_fixed_wires_inside_a_loop():
    powers = cs.trace(lambda x: cs.scan(lambda c, r: (c * r, r), x[0], x)[0], cs.fixed64(8, 12)[10])
    assert cs.mpc.precision(powers, inputs=[(-1.5, 1.5)]).proved
    assert cs.mpc.precision(powers, inputs=[(-2, 2)]).overflows[0].name == "scan / multiply"


def test_only_what_is_shared_must_fit():
    shrinking = cs.trace(lambda x: x * 1e-9).on("alice") >> protected(cs.square)
    assert cs.mpc.precision(shrinking, f32[3], inputs=[(0, 1e12)]).proved
    assert not cs.mpc.precision(shrinking, f32[3], inputs=[(0, 1e13)]).proved


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x * 0.3 - x / 7,
        lambda x: x @ np.full((6, 6), 0.3),
        cs.softmax,
        cs.gelu,
        lambda x: x**-0.5,
    ],
)
def test_results_on_shares_lie_in_their_ranges(function):
    diagram, x = protected(function, dtype=cs.fixed64(24, 6)), np.full((50, 6), 1.3)
    last = cs.mpc.precision(diagram, x, inputs=[x]).wires[-1].interval
    assert last.holds(diagram(x)) and last.high - last.low < 1.5


def test_a_mask_is_proved_only_where_it_keeps_its_meaning():
    def proved(then):
        masked = protected(lambda x: then(np.where(np.arange(3) < 2, x, -np.inf) / 0.25))
        return cs.mpc.precision(masked, cs.f64[3], inputs=[(-5, 5)]).proved

    assert proved(cs.softmax) and not proved(np.sin)


def test_an_index_must_lie_within_its_axis():
    def proved(indices):
        lookup = protected(lambda x, k: x[k])
        return cs.mpc.precision(lookup, cs.f64[3], cs.i64[2], inputs=[(0, 1), indices]).proved

    assert proved((-3, 2)) and not proved((0, 3)) and not proved((-4, 0))


def test_the_plain_interval_domain_points_here():
    with pytest.raises(cs.CospanError, match=r"cs\.mpc\.precision"):
        cs.domains.intervals(cs.relu, NARROW[3], inputs=[(0, 1)])
