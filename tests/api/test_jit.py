"""`cs.jit` against the function itself."""

import copy
import dataclasses
import itertools
import math
import pickle
import types

import numpy as np
import pytest

import cospan as cs
from benchmarks.kernels import KERNELS, solve_lower
from cospan import f32, nn
from tests.random_programs import flow

RNG = np.random.default_rng(0)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, str | None):
        assert got == want
    else:
        tolerance = 1e-5 if np.asarray(want).dtype == np.float32 else 1e-8
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=1e-10, strict=True)


def assert_agrees(fast, *args):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    assert_same((fast(*ours), ours), (fast.__wrapped__(*theirs), theirs))


def compilations(fast):
    return sum(len(family.variants) for family in fast._families.values())


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_runs_unchanged_at_two_sizes(name):
    function, arguments, _ = KERNELS[name]
    fast = cs.jit(function)
    for size in 2, 20:
        assert_agrees(fast, *arguments(np.random.default_rng(size), size))
    assert compilations(fast) == 1


@pytest.mark.parametrize("seed", [2, 5, 11, 14])
def test_random_programs(seed):
    flow.compare(seed)


def test_it_compiles_once_for_each_dtype_and_rank():
    fast = cs.jit(lambda a, b, scale, count: (a @ b * scale, np.ones(count)))
    for n, k, scale in (3, 3, 2.0), (1, 5, 0.5), (0, 2, -1.0):
        assert_agrees(fast, RNG.random((n, k)), RNG.random((k, n)), scale, k)
    assert compilations(fast) == 1
    assert_agrees(fast, np.ones((2, 3), "f4"), np.ones(3, "f4"), 0.1, 1)
    assert compilations(fast) == 2


def test_sizes_that_broadcast_or_that_python_needs():
    add = cs.jit(lambda a, b: a + b)
    for shapes in [(3, 3), (3, 1), (1, 4), (5, 5)]:
        assert_agrees(add, *map(RNG.random, shapes))
    with pytest.raises(cs.CheckError, match="cannot broadcast an axis of 2 with one of 3"):
        add(np.ones(2), np.ones(3))
    along = cs.jit(lambda x, axis, shift: [x.sum(axis) + k + shift for k in range(len(x))])
    for axis, shift in (0, 2), (1, -2), (-1, 0):
        assert_agrees(along, RNG.random((2, 3)), axis, shift)


def test_a_test_of_shapes_leaves_them_symbolic():
    @cs.jit
    def inner(a, b):
        assert a.shape == b.shape
        return (a * b).sum()

    for n in 2, 5:
        assert_agrees(inner, RNG.random((n, 3)), RNG.random((n, 3)))
    assert compilations(inner) == 1
    with pytest.raises(AssertionError):
        inner(np.ones((2, 1)), np.ones((2, 3)))


def test_any_arguments_and_results():
    @cs.jit
    def step(state, pair, mode="up", *, twice=False, mask=None):
        state["x"] += pair[0] if mode == "up" else -pair[1]
        return {"sum": state["x"].sum() * (2 if twice else 1), "mode": mode, "size": len(state["x"])}, None

    assert_agrees(step, {"x": np.ones(3, "f4")}, (1.5, np.float32(2)))
    assert_agrees(step, {"x": np.ones(3, ">f8")}, (1, 2), "down")
    assert step({"x": np.ones(2)}, pair=(1, 2), twice=True)[0]["sum"] == 8
    with pytest.raises(cs.TraceError, match="length of a list"):
        cs.jit(lambda items: items.append(1))([np.ones(2)])


def doubled(a, b):
    a *= 2
    a[1:] += b[:-1]
    return a


def test_writes_reach_the_caller():
    fast, base = cs.jit(doubled), np.arange(12.0)
    view, want = base[::-2], base.copy()
    assert fast(view, np.ones(6)) is view
    doubled(want[::-2], np.ones(6))
    assert_same(base, want)
    assert_same(fast(base, base), doubled(want, want))
    with pytest.raises(cs.CheckError, match="overlaps"):
        fast(base[1:], base[:-1])
    assert_same(fast(base[::2], base[1::2]), doubled(want[::2], want[1::2]))
    base.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fast(base, np.ones(12))


SCALE, TABLE, SETTINGS = 2.0, np.arange(3.0), types.SimpleNamespace(shift=[1.0])


def shifted(x):
    return x + SETTINGS.shift[0]


class Model:
    rate = 1.0

    @cs.jit
    def step(self, x):
        return x * self.rate


def test_nothing_is_used_stale(monkeypatch):
    offset, x = 0, np.ones(3)
    fast = cs.jit(lambda x: shifted(x * SCALE) + TABLE + offset)
    assert_agrees(fast, x)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_agrees(fast, x)
    TABLE[1] += 1
    assert_agrees(fast, x)
    SETTINGS.shift[0] += 1
    assert_agrees(fast, x)
    offset = 5
    assert_agrees(fast, x)
    monkeypatch.setitem(globals(), "shifted", np.negative)
    assert_agrees(fast, x)
    model = Model()
    assert model.step(x)[0] == 1
    monkeypatch.setattr(Model, "rate", 2.0)
    assert model.step(x)[0] == 2
    model.rate = 3.0
    assert model.step(x)[0] == 3


def test_a_function_that_changes_what_it_reads_is_never_stale():
    step, traces = 0, []

    @cs.jit
    def counts(x):
        nonlocal step
        step += 1
        return x * step

    assert [counts(np.ones(1))[0] for _ in range(3)] == [1, 2, 3]
    notes = cs.jit(lambda x, y: traces.append(None) or x + y)
    assert [len(notes(np.ones(n), np.ones(n))) for n in (2, 3)] == [2, 3] and len(traces) == 2
    assert len({id(each.compiled) for each in notes._retraced}) == 1
    seen = {"called": False}
    marks = cs.jit(lambda x: seen.update(called=True) or x + 1)
    for _ in range(2):
        seen["called"] = False
        assert marks(np.ones(1)) == 2 and seen["called"]


@pytest.mark.parametrize(
    "function",
    [lambda a, b: a / b, lambda a, b: a % b, lambda a, b: b**-a, lambda a, b: 7 // int(b), divmod],
)
def test_pythons_numbers_do_not_divide_by_zero(function):
    fast = cs.jit(lambda a, b: function(a, b))
    assert_agrees(fast, 3.0, 2.0)
    with pytest.raises(ZeroDivisionError, match=r"test_jit.py:\d+"):
        fast(3.0, 0.0)


def test_pythons_max_and_exp_at_their_edges():
    fast = cs.jit(lambda x: (max(x), min(x)))
    for x in [1, np.nan, 2], [np.nan, 1, 2]:
        assert_agrees(fast, np.array(x))
    with pytest.raises(OverflowError, match="math range error"):
        cs.jit(lambda x: math.exp(x))(1000.0)
    with pytest.raises(OverflowError, match="too large"):
        cs.jit(lambda x: x**2)(1e200)


def test_text_holds_values_and_not_the_names_of_wires():
    fast = cs.jit(lambda x, k: (f"{k} of {len(x)}", x * len(str(k))))
    for k in 2, 30:
        assert_agrees(fast, np.ones(3), k)
    with pytest.raises(cs.TraceError, match="has no text"):
        cs.jit(lambda x: f"{x[0]}")(np.ones(3))


def test_numpys_numbers_do():
    assert cs.jit(lambda a, b: a / b)(np.float64(1), 0) == np.inf
    assert cs.jit(lambda a, b: a / b if b else 0.0)(1.0, 0.0) == 0


def test_effects_that_it_cannot_have_are_refused():
    kept, rng = [], np.random.default_rng(0)

    def writes(x):
        TABLE[0] = x[0]

    for function, advice in [
        (writes, "pass it in as an argument"),
        (lambda x: TABLE.__iadd__(1) + x, "outside itself"),
        (lambda x: kept.append(x + 1), "outside itself"),
        (lambda x: x + len(rng.bytes(2)), "same draws"),
        (lambda x: x + len(np.random.default_rng(0).bytes(2)), "same draws"),
    ]:
        before = TABLE.copy()
        with pytest.raises(cs.TraceError, match=advice):
            cs.jit(function)(np.ones(3))
        assert not kept and np.array_equal(TABLE, before)


def test_errors_at_run_time_have_the_line():
    with pytest.raises(IndexError, match=r"kernels.py:\d+ +x\[i\] = "):
        cs.jit(solve_lower)(np.eye(2), np.zeros(3), np.ones(3))
    with pytest.raises(ValueError, match="not positive definite"):
        cs.jit(KERNELS["cholesky"][0])(-np.eye(3))
    with pytest.raises(ValueError, match="math domain error"):
        cs.jit(lambda x: math.sqrt(x))(-1.0)


def test_the_diagram_is_pure():
    lower, x, b = np.tril(RNG.random((4, 4))) + np.eye(4), np.zeros(4), RNG.random(4)
    diagram = cs.jit(solve_lower).diagram(lower, x, b)
    assert_same(diagram(lower, x, b), np.linalg.solve(lower, b))
    assert not x.any()
    assert_same(diagram(np.eye(2), x[:2], b[:2]), b[:2])


@cs.jit
def energy(x):
    return sum(x[i] * x[i - 1] for i in range(1, len(x)))


def test_it_is_a_function_to_the_rest():
    assert cs.grad(energy)(np.arange(4.0)).tolist() == [1, 2, 4, 2]
    assert cs.jit(lambda x: energy(x) + 1)(np.arange(4.0)) == 9
    assert pickle.loads(pickle.dumps(energy)) is energy


def test_diagrams_wait_for_their_first_call():
    layer = nn.Linear(3, 2) >> cs.relu
    params = layer.init()
    later = layer.compile(params=params)
    for shape in (4, 3), (5, 3), (3,):
        x = RNG.random(shape, "f4")
        assert_same(later(x), layer(x, params=params))
        assert_same(cs.jit(layer)(x, params=params), layer(x, params=params))
    assert len(later._variants) == 2
    assert later.signature.inputs == (f32[3],)


def test_a_ragged_first_call():
    later = cs.trace(lambda x: x.sum(1)).compile()
    for lengths in (2, 3), (1, 0, 4):
        assert later(cs.Ragged.from_rows([np.ones(n) for n in lengths])).tolist() == list(lengths)
    assert len(later._variants) == 1


VIEWS = {
    "slices": lambda x: (x[1:, ::-2].T, x[0, 1, ...], x[:0], x[None, 1][:, 1:]),
    "of results": lambda x: (y := x * 2, y[1], y, x + 1),
    "values decide": lambda x: (x[int(x[0, 1] > 0) :], np.broadcast_to(x[0], (2, 4)), np.diagonal(x)),
    "reshaped": lambda x: (x.reshape(2, -1)[1], np.split(x, 2, axis=1)[1], x[[0, 1]]),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("step", [1, -2])
def test_results_share_memory_as_in_numpy(name, step):
    def observed(function):
        x = np.arange(1.0, 25).reshape(6, 4)[::step]
        results = function(x)
        pairs = [np.shares_memory(a, b) for a in (x, *results) for b in results]
        return [(y.tolist(), y.flags.writeable) for y in results], pairs

    assert observed(cs.jit(VIEWS[name])) == observed(VIEWS[name])


def test_no_write_to_a_view_in_another_dtype_is_lost():
    results = cs.jit(lambda x: (x.view(np.int64)[1:], (z := x * 1j), z.imag, (x * 2j).imag))(np.ones(2))
    assert [y.flags.writeable for y in results] == [False, True, False, True]


def test_the_diagram_of_a_function_that_gives_a_view_has_only_its_results():
    fast, x = cs.jit(lambda x: x[1:]), np.arange(3.0)
    fast(x)[0] = 7
    assert fast.diagram(x)(x).tolist() == [7, 2]


@dataclasses.dataclass
class Particles:
    x: np.ndarray
    layers: list
    rate: float = 0.5
    steps: int = 0
    last: object = None

    def advance(self):
        self.x += self.rate
        self.layers[0] = self.last = self.layers[0] * self.x.sum()
        self.rate, self.steps = self.rate / 2, self.steps + 1


def test_the_attributes_of_objects_are_arguments_too():
    @cs.jit
    def run(p, n):
        for _ in range(n):
            p.advance()
        return p, Particles(-p.x, [])

    ours, theirs = (Particles(np.ones(3), [np.ones(2)]) for _ in range(2))
    x = ours.x
    for n in 0, 2, 3, 1:
        (same, new), (_, want) = run(ours, n), run.__wrapped__(theirs, n)
        assert same is ours and ours.x is x
        assert_same([vars(ours), vars(new)], [vars(theirs), vars(want)])
    assert compilations(run) <= 3


def test_an_attribute_that_python_needs_stays_a_constant():
    settings = types.SimpleNamespace(order=np.array([1, 0]), names={0: 1.0, 1: 2.0})
    assert cs.jit(lambda s, x: x * s.names[s.order[0]])(settings, np.ones(1)) == 2


def test_ints_past_64_bits_are_pythons():
    @cs.jit
    def factorial(n, out):
        result = 1
        for i in range(1, n + 1):
            result *= i
            out += 1
        return result

    assert_agrees(factorial, 20, np.zeros(1))
    with pytest.warns(RuntimeWarning, match="plain Python"):
        assert factorial(30, out := np.zeros(1)) == math.factorial(30) and out == 30
    with pytest.warns(RuntimeWarning, match="plain Python"):
        assert cs.jit(lambda x: int(x[0]) ^ 2**63)(np.ones(1)) == 2**63 + 1


def test_slices_wrap_and_are_cut_short_in_loops():
    @cs.jit
    def windows(x, y):
        total = 0.0
        for i in range(len(x)):
            total += x[i - 2 : i + 1].sum() + x[-i:].sum() + x[i - 1 :: -1].sum()
        for i in range(0, len(x), 4):
            y[i : i + 4] += x[i : i + 4]
        return total

    for n in 8, 10:
        assert_agrees(windows, RNG.random(n), RNG.random(n))


def test_eigenvalues_have_the_dtype_that_numpy_gives():
    fast = cs.jit(lambda a: np.linalg.eigvals(a))
    for a in np.diag([1.0, 2]), np.array([[0.0, -1], [1, 0]]), np.eye(2):
        assert_agrees(fast, a)


def with_history(x, n):
    xs, changes, large = [x], [], []
    for _ in range(n):
        xs.append(np.cos(xs[-1]))
        changes.append(float(abs(xs[-1] - x).max()))
        if changes[-1] > 0.3:
            large.append(len(x))
        if changes[-1] < 0.2:
            break
        x = xs[-1]
    return np.array(xs), changes, large


def comprehensions(x, n):
    table = np.array([[a * b for b in x] for a in x])
    return table, [v for v in x if v > 0.5], max(x[i] - i for i in range(n)), any(v > 0.9 for v in x)


def until_small(x, n):
    path, k = [(0, n)], 0
    while k < 20 * n:
        k += 1 + int(x[k % n] > 0.5)
        path.append((k, n))
    return path


def over_pairs(x, n):
    gaps = [x[i] - x[j] for i in range(n) for j in range(i)]
    total = sum(x[i] * j for i, j in itertools.combinations(range(n), 2))
    return gaps, total, min(range(n), key=lambda i: x[i])


@pytest.mark.parametrize("function", [with_history, comprehensions, until_small, over_pairs])
def test_lists_grow_in_loops(function):
    fast = cs.jit(function)
    for size in 3, 9:
        assert_agrees(fast, np.random.default_rng(size).random(size), size)
    assert compilations(fast) == 1


def test_the_items_of_a_list_are_the_arrays_themselves():
    @cs.jit
    def function(x):
        rows, doubles = [row for row in x], [2 * row for row in x]  # noqa: C416
        rows[1][0] = 7
        for row in doubles:
            row += 1
        large = [i for i in range(len(x)) if x[i, 1] > 0.5]
        return np.array(doubles), x[large].sum() if large else -1.0

    assert_agrees(function, RNG.random((3, 2)))


def test_a_long_loop_that_cannot_stay_one_is_refused_at_once():
    @cs.jit
    def function(x, n):
        table = [x] * n
        for i in range(n):
            table[i] = x * i
        return table[-1]

    assert_agrees(function, np.ones(1), 20)
    with pytest.raises(cs.TraceError, match=r"(?s)too long to unroll.*[Mm]ake (it an|the) array"):
        function(np.ones(1), 10**5)


def test_numpys_own_python_is_traced():
    @cs.jit
    def function(x, a):
        return np.unwrap(9 * x), np.nanargmax(x), a[np.diag_indices_from(a)], np.r_[0, x, 1:3], np.c_[x, x]

    assert_agrees(function, RNG.random(5), RNG.random((3, 3)))


def test_code_that_waits_for_its_first_call_has_the_parameters_that_it_was_given():
    params = {"w": np.ones(2)}
    fast = (cs.Id() @ cs.Load("w", cs.f64[2]) >> cs.add).compile(params=params)
    params["w"] += 1
    assert fast(np.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize("layout", [np.asfortranarray, lambda x: x.repeat(2, 1)[:, ::2], lambda x: x[::-1]])
def test_a_write_through_a_reshape_arrives_where_numpy_makes_a_view(layout):
    def write(x):
        x.ravel()[1] = -1
        x.T.ravel()[2] = -2
        x.reshape(2, 6)[1, 0] = -3
        x.reshape(3, 2, 2)[1, 1] = -4
        return x.reshape(-1)

    fast = cs.jit(write)
    for arrange in layout, np.asarray, layout:
        ours, theirs = (arrange(np.arange(12.0).reshape(3, 4)) for _ in range(2))
        fast(ours)[-1] = write(theirs)[-1] = -5
        assert_same(ours, theirs)


def test_a_loop_that_changes_the_order_in_memory_does_not_write_as_in_its_first_round():
    def turn(x, rounds):
        for _ in range(rounds):
            x.ravel()[1] += 1
            x = (x * 1).T
        return x

    with pytest.raises(cs.TraceError, match="may share memory"):
        cs.jit(turn)(np.zeros((2, 2)), 20)


def test_the_text_of_a_size_is_its_value():
    fast = cs.jit(lambda x, n, form: (form % n, "x".join(map(str, x.shape)), x * len(str(n))))
    for n in 5, 15:
        assert_agrees(fast, np.ones((2, n)), n, "%s")


def test_is():
    def search(x):
        found = False
        for value in x:
            found = True if value > 0 else found
        return found is True, found is not False, found is None

    fast = cs.jit(search)
    for x in np.ones(3), np.zeros(3):
        assert_agrees(fast, x)
    assert cs.trace(lambda x: x + (np.asarray(x) is x))(np.zeros(1)) == 1
    with pytest.raises(cs.TraceError, match="whether these are one array"):
        cs.jit(lambda x, y: (x if x[0] else y) is x)(np.ones(1), np.ones(1))


def test_a_loop_shortens_an_array_that_it_writes_into():
    def escapes(c, rounds):
        z, places, counts = np.zeros_like(c), np.arange(len(c)), np.zeros(len(c), int)
        for at in range(rounds):
            z *= z
            z += c
            counts[places] = at
            stays = abs(z) < 2
            z, c, places = z[stays], c[stays], places[stays]
        return counts

    fast = cs.jit(escapes)
    for size in 9, 30:
        assert_agrees(fast, np.linspace(-2.5, 0.5, size), size)
    assert compilations(fast) == 1


def row_of_a_table(x):
    table = np.zeros((3, 2))
    row = table[x.argmax() % 3]
    table += 1
    return row * x[0]


def one_of_two_tables(x):
    first, second = np.zeros(2), np.ones(2)
    chosen = first if x[0] > 0 else second
    first[0] = 5
    return chosen


def each_row_of_a_table(x):
    table = np.zeros((40, 2))
    for row in table:
        row += x[0]
    return table


@pytest.mark.parametrize("function", [row_of_a_table, one_of_two_tables, each_row_of_a_table])
def test_a_plain_array_shares_its_memory_with_the_views_that_wires_choose(function):
    assert_agrees(cs.jit(function), np.arange(1.0, 4))


def test_a_repeated_call_still_sees_what_has_changed():
    scale = 2

    @cs.jit
    def picked(x, y, places, shift):
        return {"sum": (x + y)[places] * scale + shift, "same": x is y}

    x, y, places = np.arange(3.0), np.ones(3), np.array([2])
    for _ in range(3):
        assert picked(x, y, places, 0.5) == {"sum": [6.5], "same": False}
    assert picked(x, x, places, 0.5) == {"sum": [8.5], "same": True}
    assert picked(x[::-1], y, places, 1.5)["sum"] == 3.5
    with pytest.raises(IndexError, match="index 3"):
        picked(x, y, places + 1, 0.5)
    assert picked(x, y, places, 0.5)["sum"] == 6.5
    scale = 3
    assert picked(x, y, places, 0.5)["sum"] == 9.5
