"""Code that writes in place gives what it gives in NumPy, or is refused. It never gives another number."""

import textwrap

import numpy as np
import pytest

import cospan as cs
from cospan import f32
from cospan.frontend.control import flat

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 5, 4), "f4")

PROGRAMS = """
w = z; w += 1
w = z[0]; w += y[0]
w = z[1:]; z *= 2; z = w
w = z[1:][0]; z[1] = 7; z = w + 0
w = z[[0, 1]]; w += 1
w = z[0, 0]; w += 1; z[0, 0] = 9; z = z + w
w = z.sum(); v = w; v += 1; z = z * w
w = z.sum(); w += y; z = w
w = +z; w += 1
w = cs.Id()(z) if isinstance(z, cs.Wire) else z.copy(); w += 1
w = z.reshape(-1); w += 1; z = w.reshape(z.shape)
x += y; z = x
for w in [z, z[0]]: w -= 0.5 * w
w = z.T; w += y.T
w = z.T[1:]; w[0] = 3; z[1] *= 2; z = z[:, 1:] + w.T
a, b = np.split(z, 2, axis=1); a *= b; b += a
w = np.flip(z).T; z[0] = 1; w[0] += 1; v = np.flip(z, 0); v *= 2; z = z + w.T
z = z.copy(); w = z.reshape(-1); w[::3] = 0; z += 1; z = z + w[:4]
z = z.copy(); w = z[1:].ravel(); w *= 3
z.flat[::5] += 1; w = z.flat[1:]; w += 1
z.shape = (2, -1)
z = z[:, 0]; w = z.T; cs.cond(True, lambda: w, lambda: w) if isinstance(z, cs.Wire) else 0; w += 1
w = np.diag(z[0]); w[0, 1] = 5; z = z @ w
w = x[y.argmax(0)]; w[0] = 1; z = w
w = z[0, 0, ...]; w += 1
w = np.zeros_like(z, shape=()); v = w; v += y[0, 0].astype("f8"); z = w
w = np.where(True, z[0, 0], 0); v = w[None]; v += 1; z = w
w = z[0, 0]; v = np.atleast_1d(w); v += 1; z = w
z[0, 0] = np.nan; np.nan_to_num(z[0], copy=False)
z = z[0]; [z.__setitem__(k + 1, z[k + 1] + v) for k, v in zip(range(3), z)]
w = z.__array_namespace__().flip(z); w[0] = 1
w = z.__array_namespace__().asarray(z, copy=True); w[0] = 1
w = np.zeros_like(z[0], "f8"); np.sum(z + 1e8, axis=0, out=w); z = w - 5e8
w = z[0] * 0; z.sum(0, None, w); z = w
z = z.copy().ravel("K")
k = (z * 30).astype("i1"); np.einsum("ij,ij->ij", k, k, out=z)
k = (z * 30).astype("i1"); np.ptp(k, 0, out=z[0])
axes = [1, 0]; w = z.transpose(axes); axes.reverse(); z += 1; z = w
z = z * (z.astype(z.dtype, copy=False) is z)
z[1:] = x[:-1]
z[1:, ::2] += y[1:, 1::2]
z[0] = y[None, 1]; z[-1, 1:3] = 5; z[..., -1] = y[:, 0]; z[None, 2] = 0
z[1][2] = 3; z[1:][0, :2] *= 2
z[[0, 1]] = z[[1, 0]]
z[0], z[1] = z[1], z[0]
z[::-1] = y
z[3:1] = 8
z[z < 0] = 0
z[y[:, 0] > 0] = y[1]
z[np.arange(z.shape[0], like=z), y.argmax(1)] -= 1
z[y.argmax(0)[0]] = 4
z[[0, 0, 2]] += 1
np.add.at(z, [0, 0, 2], y[0])
z = z.astype("i4"); z[0] = y[0] * 9
np.exp(z, out=z)
z = np.divide(x, y, out=np.zeros_like(x), where=y > 0)
w = z[0]; np.sum(y, axis=0, out=w)
"""


def function_of(body):
    scope = {"np": np, "cs": cs}
    exec(f"def program(x, y):\n    z = x * 2\n{textwrap.indent(body, '    ')}\n    return z", scope)
    return scope["program"]


@pytest.mark.parametrize("body", PROGRAMS.strip().splitlines())
def test_writes_agree_with_numpy(body):
    function = function_of(body)
    wanted = function(X.copy(), Y.copy())
    for types in (), (X, Y), (f32["n", 4], f32["n", 4]):
        x, y = X.copy(), Y.copy()
        np.testing.assert_allclose(cs.trace(function, *types)(x, y), wanted, rtol=1e-6, strict=True)
        assert (x == X).all() and (y == Y).all()


@pytest.mark.parametrize("types", [(), (X, Y)])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("w = z.ravel(); w += 1", "may share memory with one that was changed in place"),
        ("w = z.reshape(-1); z[0] = 1; z = w", "may share memory"),
        ("w = np.diagonal(z); w += 1", "read-only"),
        ("z = z.T.ravel('K')", "no layout in memory"),
        ("w = z[0]; z.shape = -1", "x = x.reshape"),
        ("y += 1", "update of an input at <string>:3 reaches no result"),
        ("y += 1; z = z + y; y *= 2", "reaches no result"),
        ("y += 1; z = z * y.shape[0]", "reaches no result"),
        ("w = y.T; w += 1", "reaches no result"),
        ("np.nan_to_num(y, copy=False)", "reaches no result"),
        ("z = cs.cond(True, lambda a: (a.__iadd__(1), x)[1], lambda a: a, z)", "reaches no result"),
        ("z = cs.scan(lambda c, row: (c + z.ravel().__iadd__(1).sum(), None), 0.0, y)[0]", "from outside"),
        ("x[0] = 1", "never writes into its inputs"),
        ("x[0][1] += 1", "never writes into its inputs"),
        ("np.exp(x, out=x)", "never writes into its inputs"),
        ("w = z[0] * 1; w += y; z = w", "cannot broadcast 2 axes to 1"),
        ("z[0] = y", r"cannot write f32\[5, 4\] into f32\[4\]"),
        ("z[9] = 1", "out of bounds"),
        ("cs.scan(lambda c, row: (z.__iadd__(row), None), x, y)", "cannot change an array from outside"),
    ],
)
def test_what_cannot_be_followed_is_refused(body, message, types):
    with pytest.raises(cs.CospanError, match=message):
        cs.trace(function_of(body), *types)(X, Y)


def test_fields_of_an_argument_are_followed():
    def decay(params):
        for value in params.values():
            value *= 0.5
        params["b"] += 1
        return params

    assert cs.trace(decay)({"a": np.ones(1), "b": np.ones(1)}) == {"a": 0.5, "b": 1.5}


def test_a_field_that_is_set_and_not_returned_is_refused():
    def step(state):
        state["w"] = state["w"] - 1
        return state["b"]

    with pytest.raises(cs.TraceError, match="reaches no result"):
        cs.trace(step)({"w": X, "b": X})


def twice_after_update(t, dt):
    t = t.copy()
    before = t
    t += dt
    return before + t


@pytest.mark.parametrize("t", [np.float32(1), np.array(1, "f4")], ids=["scalar", "array"])
def test_an_example_says_whether_an_input_without_axes_changes_in_place(t):
    dt = np.float64(0.5)
    got = cs.trace(twice_after_update, t, dt)(t, dt)
    np.testing.assert_array_equal(got, twice_after_update(t, dt), strict=True)


@pytest.mark.parametrize("dt", [0.5, np.float64(0.5)])
def test_without_an_example_what_depends_on_that_is_refused(dt):
    with pytest.raises(cs.CospanError, match="NumPy scalar or a 0-d array"):
        cs.trace(twice_after_update)(np.float32(1), dt)
    assert cs.trace(lambda t: t.__iadd__(1), f32[()])(np.float32(1)) == 2


def test_a_write_is_compiled_and_differentiated():
    diagram = cs.trace(function_of("z[0] = 0; z[[1, 2], 1] = y[0, 0]; z = z.sum()"), f32["n", 4], f32["n", 4])
    wanted = np.full_like(X, 2)
    wanted[0] = wanted[1:3, 1] = 0
    np.testing.assert_array_equal(cs.grad(diagram)(X, Y), wanted)
    np.testing.assert_allclose(diagram.compile()(X, Y), diagram(X, Y), rtol=1e-5)


def test_nested_results_are_spread_and_not_stacked():
    results = cs.trace(lambda x, y: (x, (y, x + y), None))(X, Y)
    assert [part.shape for part in flat(results)] == [X.shape] * 3


@pytest.mark.parametrize(
    "view", [lambda t, x: np.asarray(t, like=x), lambda t, x: np.broadcast_arrays(t, x)[0]]
)
def test_writes_between_a_plain_array_and_its_wire_are_refused(view):
    def into_the_wire(x):
        table = np.zeros(2)
        view(table, x)[0] = 1
        return x + table

    def into_the_table(x):
        table = np.zeros(2)
        wire = view(table, x)
        table[0] = 1
        return x + wire

    for function in into_the_wire, into_the_table:
        with pytest.raises(cs.TraceError, match="with a plain array"):
            cs.trace(function)(np.ones(2))


def test_a_plain_array_that_nothing_else_holds_may_be_written():
    def function(x):
        table = np.zeros(2)
        fresh, copy = np.asarray(np.zeros(2), like=x), np.array(table, like=x)
        fresh[0], copy[1] = x[0], x[1]
        return fresh + copy + table

    np.testing.assert_array_equal(cs.trace(function)(np.arange(1.0, 3)), function(np.arange(1.0, 3)))
