"""The manual names every operation, traceable function and layer, with the signatures that they have."""

import re
from pathlib import Path

import numpy as np

from cospan import nn
from cospan.api import operations
from cospan.frontend.dispatch import FUNCTIONS, SCIPY

DOCS = Path(__file__).parents[2] / "docs"
PROSE = re.sub(r"(?s)```.*?```", "", (DOCS / "operations.md").read_text("utf-8"))
PUBLIC, _, ON_WIRES = PROSE.partition("## NumPy's functions on wires")


def names(text):
    return set(re.findall(r"`([\w.]+)[`(]", text))


def test_every_operation_is_listed():
    assert set(operations.__all__) - names(PUBLIC) == set()


def test_every_numpy_function_is_listed():
    own = {name for name in FUNCTIONS if name in vars(np) or name.startswith(("linalg.", "lib."))}
    assert own - names(PROSE) == set()
    for method in "reduce", "accumulate":
        (row,) = re.findall(rf"`\.{method}` of(.*)", ON_WIRES)
        assert {f"{name}.{method}" for name in names(row)} == {
            n for n in FUNCTIONS if n.endswith(f".{method}")
        }


def test_what_is_listed_exists_with_that_signature():
    known = {*FUNCTIONS}.union(*SCIPY.values())
    assert {name for name in names(ON_WIRES) if not name.startswith((".", "np", "cs.", "wire."))} <= known
    calls = {name: call for call, name in re.findall(r"`((\w+)\([^`]*\))`", PUBLIC) if name in FUNCTIONS}
    assert len(calls) > 100
    assert calls == {name: FUNCTIONS[name].usage for name in calls}


def test_every_layer_is_listed():
    layers = {name for name in nn.__all__ if name[0].isupper()} - {"Layer"}
    assert layers - names((DOCS / "layers.md").read_text("utf-8")) == set()
