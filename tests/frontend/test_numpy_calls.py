"""NumPy says, for every function that we trace, what it aliases, and how it reads the name of a dtype."""

import contextlib
import functools
import itertools
import operator

import numpy as np
import pytest

import cospan as cs
import cospan.api.tracing  # It fills the table of functions.
from cospan.frontend.control import flat
from cospan.frontend.dispatch import FUNCTIONS

ARRAYS = [np.arange(1.0, 5).reshape(2, 2), np.arange(1, 4), np.array(2.0)]
NO_OPS = """
x
x, 0
x, 1
x, ()
x, 0, 0
x, 1, 1
x, 0, 1
x, x
x, x, x
x, x.shape
x, x.dtype
x, "f4"
x, None, None
x, []
x, -1
[x]
x[...], x
x, axis=()
x, k=0
x, n=0
x, order="C"
"...", x
"ij->ji", x
"ii->i", x
"ii", x
"ij->i", x
x, [0, 1], [1, 0]
"""
CALLS = {
    arguments + more: eval(f"lambda f, x: f({arguments}{more})")
    for arguments in NO_OPS.strip().splitlines()
    for more in ("", ", copy=False", ", copy=True")
}
CONVERSIONS = ("array", "asarray", "asanyarray", "ascontiguousarray")


def spellings(name):
    """NumPy's function of this name, and the method."""
    if name in CONVERSIONS:
        yield lambda x, *args, **options: getattr(np, name)(x, *args, **options, like=x)
    with contextlib.suppress(AttributeError):
        yield operator.attrgetter(name)(np)
    if callable(getattr(np.ndarray, name, None)) and name not in ("sort", "partition"):
        yield lambda x, *args, **options: getattr(x, name)(*args, **options)


def accepted(function, array):
    """NumPy's results, and our wires', if both take the call. Each is (shares memory, is an array)."""
    x = array.copy()
    try:
        results = flat(function(x))
    except Exception:
        return None
    if not all(isinstance(y, np.ndarray | np.generic) and y.size for y in results):
        return None
    wanted = [(np.shares_memory(y, x), isinstance(y, np.ndarray)) for y in results]
    got = []

    def traced(x):
        x = x.copy()
        for y in flat(function(x)):
            if isinstance(y, cs.Wire):
                got.append(
                    (y is x or bool(y.alias and y.alias.memory is x.alias.memory), isinstance(y, np.ndarray))
                )
        return ()

    try:
        cs.trace(traced, array)
    except (cs.CospanError, TypeError, AttributeError):
        return None
    return (got, wanted) if got else None


def writing(function, into_view):
    def program(x):
        x = x.copy()
        view = flat(function(x))[0]
        target = view if into_view else x
        target[...] = target * 2 + np.arange(target.size).reshape(target.shape)
        return x, view

    return program


def assert_writes_are_followed_or_refused(function, array):
    for into_view in (False, True):
        program = writing(function, into_view)
        with contextlib.suppress(cs.TraceError):
            diagram = cs.trace(program, array)
            for got, wanted in zip(diagram(array), program(array)):
                np.testing.assert_allclose(got, wanted, rtol=1e-12, strict=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("array", ARRAYS, ids=["matrix", "integers", "0-d"])
def test_every_function_aliases_what_it_aliases_in_numpy(array):
    wrong, views = [], set()
    for name in FUNCTIONS:
        is_ufunc = isinstance(getattr(np, name.partition(".")[0], None), np.ufunc)
        for f, call in itertools.product(spellings(name), ["x", "x, 0", "x, 1"] if is_ufunc else CALLS):
            function = functools.partial(CALLS[call], f)
            got, wanted = accepted(function, array) or ((), ())
            if any(shares for shares, _ in wanted):
                views.add(name)
                assert_writes_are_followed_or_refused(function, array)
            if got != wanted:
                wrong.append(f"{name}({call}) gives {got}, and in NumPy {wanted}")
    assert not wrong, "\n".join(wrong)
    assert {"reshape", "astype", "asarray", "broadcast_arrays"} <= views


X = np.int32([300, 100000])


@pytest.mark.parametrize("code", ["i8", "u8", "i4", "f8", "int8"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, code: x.astype(code),
        lambda x, code: x.sum(0, code),
        lambda x, code: np.cumsum(x, dtype=code),
        lambda x, code: np.add.reduce(x, dtype=code),
        lambda x, code: np.add(x > 0, x > 400, dtype=code),
        lambda x, code: np.stack([x > 0, x > 0], dtype=code),
        lambda x, code: np.full_like(x, 100, code),
        lambda x, code: np.arange(3, dtype=code, like=x),
        lambda x, code: np.asarray(x, code, like=x),
        lambda x, code: np.ascontiguousarray(x[0], code, like=x),
        lambda x, code: x.astype(code).view(code),
        lambda x, code: x.__array_namespace__().zeros(2, dtype=code),
    ],
)
def test_the_name_of_a_dtype_is_numpys(function, code):
    np.testing.assert_array_equal(cs.trace(lambda x: function(x, code))(X), function(X, code), strict=True)


def test_our_own_operations_keep_our_names():
    assert cs.trace(lambda x: cs.cast(x, "i8"))(X).dtype == np.int8
    assert cs.trace(lambda x: x.astype("f32"))(X).dtype == np.float32


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype("f16"), "np.float16"),
        (lambda x: x.view(np.dtype("i4").newbyteorder()), "byte order"),
        (lambda x: x * np.ones(2).view(np.matrix), r"np.asarray\(m\)"),
        (lambda x: x * np.ma.array([1, 2], mask=[0, 1]), "lose its mask"),
        (lambda x: x * cs.constant(np.ma.array([1, 2], mask=[0, 1])), "lose its mask"),
    ],
)
def test_what_a_wire_cannot_mean_is_refused(function, message):
    with pytest.raises(cs.CospanError, match=message):
        cs.trace(function)(X)
