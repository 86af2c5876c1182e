"""The report that sets each wire against the run in floats."""

import numpy as np
import pytest

import cospan as cs
from cospan.dialects.fixed.formats import function_error
from tests.dialects.secure.cases import NARROW, X, protected


def test_errors_in_the_clear_are_those_of_rounding():
    report = cs.mpc.compare(cs.trace(lambda x: x * x, cs.fixed64(4, 2)["n"]), np.array([1.3, -0.5]))
    assert [(wire.name, wire.magnitude, wire.error) for wire in report.wires] == [
        ("cast", 1.3, pytest.approx(0.05)),
        ("multiply", pytest.approx(1.69), pytest.approx(0.19)),
    ]


def test_it_finds_the_wire_that_overflows_on_shares():
    report = cs.mpc.compare(lambda x: cs.relu(x * x * x), np.array([2.0, 5000.0]), dtype=cs.fixed64(26, 18))
    assert [wire.overflows for wire in report.wires[:3]] == [False, False, True]
    assert report.wires[1].error == 0 and report.wires[2].error > 1e6
    assert "multiply (overflows)" in repr(report)


def test_a_protected_diagram_with_a_mask():
    masked = protected(lambda x: cs.softmax(np.where(np.tril(np.ones((4, 6), bool)), x, -np.inf)))
    wires = cs.mpc.compare(masked, X).wires
    assert wires[-1].name == "softmax" and all(wire.error <= function_error(NARROW) for wire in wires)


def test_it_needs_one_dtype():
    with pytest.raises(cs.CheckError, match="give a dtype="):
        cs.mpc.compare(cs.relu, X)
    with pytest.raises(cs.CheckError, match="leave out dtype="):
        cs.mpc.compare(protected(cs.relu), X, dtype=NARROW)
