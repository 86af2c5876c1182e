"""Python's loops, branches, built-ins and writes in a trace, against Python."""

import bisect
import contextlib
import itertools
import math
import re
import subprocess
import sys
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64
from cospan.frontend.flow.objects import converted
from tests.random_programs import flow

X = np.array([0.5, -1.0, 2.0, -0.25, 1.5])
TABLE = np.arange(6.0) ** 2
CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def constructors(x):
    n = len(x)
    a, b, c, d = np.zeros((n, n)), np.eye(n), np.linspace(0, 1, n), np.empty(2)
    rows, columns = np.mgrid[0:n, 0:1:3j]
    a[0], b[:, -1], c[1:], d[:] = x, x, x[:-1], x[:2]
    rows[0] = columns[1] * x[0]
    return a + b * c + rows.sum() + d.sum() + np.arange(n) + np.full(n, x[0]) + np.arange(0, n / 2, 0.5)[:n]


@case
def fixed_constructors(x):
    table = np.zeros(4)
    table[0] = 3
    view = table[1:]
    total = np.ones(2) * 2
    view[int(table[0]) - 2] = x[2]
    total += x[:2]
    return np.concatenate([table, total])


@case
def built_ins(x):
    at = int(abs(x[2]) + 1)
    numbers = [min(x[0], x[1], 0.1), max(x), float(x[3]), math.hypot(x[0], x[1]), math.floor(x[4]), sum(x)]
    return np.array(
        [*numbers, TABLE[at], [1, 2, 3, 4][at], np.float32(x[0]), math.log(len(x), 2), x[0].item()]
    )


@case
def walruses(x):
    total, last = 0.0, 7.0
    for value in x:
        if value > 0 and (square := value * value) > 0.3:
            total += square
    is_both = x[1] > 0 and (last := x[0]) > 0
    any((hit := value) > 1 for value in x)
    return np.array([total, last, is_both, hit, (side := x[2]) if x[0] > 0 else (side := x[3]), side])


@case
def matching(x):
    total = 0.0
    for value in x:
        match int(value):
            case 0 if value > 0:
                total += 1
            case -1 | 2:
                total *= 3
            case 1:
                break
            case _:
                total -= 5
    return total


@case
def searches(x):
    at, _ = max(enumerate(x), key=lambda pair: -pair[1])
    found = next(i for i, value in enumerate(x) if value > 1), next((v for v in x if v > 9), -1.0)
    return np.array([at, *found, bisect.bisect([-1, 0.5, 1], x[0]), bisect.bisect_left(np.sort(x), 0.5)])


@case
def tables(x):
    moves, row, column = {-1: (1, 0), 0: (0, 1), 1: (-1, 0), 2: (0, -2)}, 0, 0
    for value in x:
        down, right = moves[int(value)]
        row, column = row + down, column + right * [[1, 2], [3, 4]][int(value > 0)][1]
    return np.array([row, column])


@case
def from_iterables(x):
    return np.fromiter((v * v for v in x), float) + np.fromiter(range(len(x)), int) + np.fromiter(x, "f4", 1)


@case
def polynomials(x):
    own = np.poly1d(x)
    return own(x) + own.deriv(2)(x) + own.deriv(9)(x) + np.polynomial.Chebyshev([1, 2, 3], [0, 4])(x)


@case
def masks(x):
    a = np.outer(x, x)
    a[a > 0] *= 2
    a[:, x < 0] = 0
    a[x > 1, 1:] += 1
    a[0, x > 0] = 7
    a[..., x > 1.6] = np.asarray(x)[:, None]
    return a


@case
def writers(x):
    a, places = np.outer(x, x).copy(), np.array([0, 2, 0])
    np.fill_diagonal(a, x + 1)
    a.flat[1] = 9
    np.maximum.at(a, (places, places), x[:3])
    np.multiply.at(a[1], places, 3)
    np.negative.at(a, places)
    np.copyto(a[3], x, where=x > 0)
    np.putmask(a, a > 5, x)
    np.put(a, places, x[:2])
    a[4].sort()
    counts = np.zeros(3)
    np.subtract.at(counts, (x > 0).astype(int), 1)
    return a.sum(0) + a[1] + counts[1]


def first_above(x, level):
    for i, value in enumerate(x):
        if value > level:
            return i, value
    return -1, 0.0


@case
def exits(x):
    total = 0
    for a, b in zip(x, reversed(x)):
        if a < 0 and b < 0:
            continue
        if total > 3:
            break
        total += a * b
    else:
        total = -100.0
    return np.array([total, *first_above(x, 1), *first_above(x, 9)])


@case
def logic(x):
    return np.array([x[0] > 0 and x[1], x[0] - 0.5 or x[2], 0 < x[0] < x[2] <= 2, not x[1] < 0], float)


@case
def newton(x):
    root = x[2]
    while True:
        better = (root + 2 / root) / 2
        if abs(better - root) < 1e-12:
            return better
        root = better


class Particle:
    def __init__(self, x):
        self.x, self.time = x.copy(), 0.0

    def advance(self, dt):
        self.x *= 1 - dt
        self.time += dt


@case
def objects_and_closures(x):
    particle, state, count = Particle(x), {"best": -np.inf}, 0

    def note(value):
        nonlocal count
        if value > state["best"]:
            state["best"], count = value, count + 1

    for i in range(len(x)):
        particle.advance(0.1)
        note(particle.x[i])
    return particle.x * particle.time + state["best"] + count


@case
def weak_carries_keep_the_dtype(x):
    y, t, k = x.astype("f4"), 0.0, 0
    for _ in range(len(x)):
        t, k = t + 0.25, k + 1
        y = y * t + k
    return y


@case
def arrays_that_change_names(x):
    a, b, kept = x.copy(), np.zeros_like(x), x.copy()
    first, c = a, kept
    for i in range(len(x)):
        b[:] = a + i
        a, b = b, a
        c[i] = -1
        c = c * 2
    return np.stack([a, b, first, c, kept])


@case
def a_branch_decides_what_is_shared(x):
    a, b = x.copy(), x.copy()
    c, d = a if x[0] > 0 else a * 2, b if x[1] > 0 else b * 2
    c[0] = d[0] = 7
    a[1] = b[1] = 8
    return np.stack([a, b, c, d])


@case
def appends(x):
    path, times = [x], []
    for i, j in np.ndindex(len(x), 2):
        x = x + np.sin(x) * j
        path.append(x)
        times.append(i / 2)
    return np.array(path)[1:] * np.asarray(times)[:, None] + path[-1] + len(times)


@case
def other_iterators(x):
    total = np.zeros(())
    for i, value in itertools.product(range(len(x)), x):
        np.sum(x * i * value + total / 9, out=total)
    for k in itertools.count(1):
        if total / k < 1:
            return total + k


@case
def long_loops_that_need_unrolling(x):
    history, before, total, count = [], None, 0, 0
    for _ in range(40):
        history.append(x * len(history))
    for _ in range(40):
        x, before = x if before is None else x - before / 64, x
    for weight in iter(range(40)):
        total = total + weight * x
    for _ in range(40):
        x, count = x * 0.9, count + 1
    return history[-1] + total + np.ones(count).sum() + x


@pytest.mark.parametrize("types", [(f64["n"],), ()], ids=["symbolic", "untyped"])
@pytest.mark.parametrize("function", CASES)
def test_it_does_what_python_does(function, types):
    np.testing.assert_allclose(cs.trace(function, *types)(X), function(X.copy()), rtol=1e-6, strict=True)


def test_functions_with_no_source_are_read_from_their_bytecode():
    for seed in range(12):
        function = flow.program(seed, has_source=False)[0]
        if (again := converted(function)) is function:
            pytest.skip("this Python keeps the source of the prompt")
        ours, theirs = flow.arguments(seed, 4), flow.arguments(seed, 4)
        np.testing.assert_equal((again(*ours), ours), (function(*theirs), theirs))


def test_a_source_that_was_edited_is_not_believed(tmp_path):
    path, scope = tmp_path / "edited.py", {}
    exec(compile("def f(x):\n    return x + 1 if x > 0 else x\n", str(path), "exec"), scope)
    path.write_text("def f(x):\n    return x - 1 if x > 0 else x\n")
    try:
        assert cs.trace(scope["f"], f64[()])(np.float64(1)) == 2
    except cs.TraceError as error:
        assert "cannot branch" in str(error)


def decay(steps):
    def run(x):
        for _ in range(steps):
            x = x * 0.999 + 1
        return x, x.sum()

    return run


@pytest.mark.parametrize("types", [(f32["n"],), ()], ids=["typed", "untyped"])
def test_the_size_does_not_depend_on_the_count(types):
    short, long = (cs.trace(decay(steps), *types).typed(f32["n"]).to_text() for steps in (200, 900_000))
    assert "scan" in short and re.sub(r"\d+", "", short) == re.sub(r"\d+", "", long)
    assert "scan" not in cs.trace(decay(3), *types).to_text()


def test_each_round_keeps_layers_of_its_own():
    def deep(x):
        for _ in range(33):
            x = cs.nn.Linear(1, 1, bias=False)(x)
        return x

    assert len(cs.trace(deep, f32[1]).init()) == 33


def solve(lower, b):
    x = np.zeros(len(b))
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


SOLVE = cs.trace(solve, f64["n", "n"], f64["n"])
LOWER = np.tril(np.outer(X, X)) + np.eye(5)


def test_an_index_is_proved_in_range():
    assert str(SOLVE.check()) == "f64[n, n], f64[n] -> f64[n]"
    (plan,) = [SOLVE.compile()._machine.plan]
    assert not [exit for exit in plan.exits if exit.failure]


def slopes(function, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + step) - function(x - step)) / 2e-6 for step in steps], x.shape)


def bounded_newton(x):
    return cs.while_loop(
        lambda r: abs(r * r - x[2]) > 1e-13, lambda r: (r + x[2] / r) / 2, x[4], max_steps=30
    )


def sweep(x):
    x = x.copy()
    for _ in range(50):
        for i in range(1, len(x) - 1):
            x[i] = np.sin(x[i - 1]) + x[i + 1] * 0.5 if x[i] > 0 else x[i] * x[0] + 0.3
    return x @ x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: solve(np.outer(x, x) + np.eye(len(x)), x).sum(),
        lambda x: exits(x).sum(),
        sweep,
        bounded_newton,
    ],
)
def test_derivatives(function):
    traced, want = cs.trace(function, f64["n"]), slopes(function, X)
    np.testing.assert_allclose(cs.grad(traced)(X), want, atol=1e-6)
    np.testing.assert_allclose(cs.grad(traced).compile(f64["n"])(X), want, atol=1e-6)
    np.testing.assert_allclose(cs.jvp(traced)(X, X)[1], want @ X, atol=1e-6)


def test_an_optimised_gradient_is_saved():
    gradient = cs.optimize(cs.grad(lambda a, b: SOLVE(a, b).sum()), f64["n", "n"], f64["n"])
    np.testing.assert_allclose(
        cs.from_text(gradient.to_text())(LOWER, X), slopes(lambda a: solve(a, X).sum(), LOWER), atol=1e-6
    )


def test_falling_off_the_end_raises():
    @cs.trace(f64["n"])
    def first_negative(x):
        for value in x:
            if value < 0:
                return value

    assert first_negative(X) == -1
    with pytest.raises(RuntimeError, match="no result"):
        first_negative(abs(X))


def test_max_steps_stops_a_loop():
    assert cs.while_loop(lambda x: x > 0, lambda x: x + 1, np.int64(1), max_steps=4) == 5
    assert cs.while_loop(lambda x: x < 3, lambda x: x + 1, max_steps=4)(np.int64(1)) == 3


@pytest.mark.parametrize("diagram", [SOLVE, cs.trace(lambda a, b: exits(a @ b), f64["n", "n"], f64["n"])])
def test_loops_draw_save_and_batch(diagram):
    want = diagram(LOWER, X)
    again = cs.from_text(diagram.to_text())
    assert again == diagram
    np.testing.assert_allclose(again(LOWER, X), want)
    np.testing.assert_allclose(cs.vmap(diagram)(np.stack([LOWER] * 2), np.stack([X] * 2))[1], want)
    picture = ET.fromstring(diagram.draw(depth=4).svg)
    assert {"with_size", "matmul"} <= {text.strip() for text in picture.itertext()}


def test_exports_take_loops_whose_shapes_stay():
    scope = {}
    exec(cs.to_python(cs.trace(sweep, f64["n"])), scope)
    np.testing.assert_allclose(scope["sweep"](X), sweep(X))
    with pytest.raises(cs.CheckError, match=r"no with_size, by which a shape depends on i(.|\n)*range\(len"):
        cs.to_python(SOLVE)
    exec(cs.to_python(fixed := cs.trace(solve, f64[34, 34], f64[34])), scope)
    assert "with_size" in fixed.to_text()
    lower = np.tri(34)
    np.testing.assert_allclose(scope["solve"](lower, lower[:, 0]), solve(lower, lower[:, 0]))


def grows(x):
    items = []
    while x.sum() > 1:
        items.append(x := x / 2)
    return np.array(items)


def is_none_at_first(x):
    best = None
    for value in x:
        if value > 0:
            best = value
    return best


def test_a_loop_whose_first_round_sets_a_type_needs_that_round():
    def largest(x):
        best = None
        for value in x:
            best = value if best is None else max(best, value)
        return best

    diagram = cs.trace(largest, f64["n"])
    assert diagram(X) == X.max() and str(diagram.check()).endswith("n >= 1")


def test_reverse_mode_through_a_count_that_is_a_tensor():
    def squares(x, k):
        for _ in range(k):
            x = x * x
            if x > 50:
                break
        return x

    slope = cs.grad(cs.trace(squares)).compile(f64[()], cs.i64[()])
    assert [slope(np.float64(3), np.int64(k)) for k in (0, 1, 2, 9)] == [1, 6, 108, 108]


def may_be_shared(x):
    a = x.copy()
    b = a[::-1] if x[0] > 0 else a * 2
    b[0] = 1
    return a


def draws(x):
    for _ in range(len(x)):
        x = x + np.random.default_rng().random()
    return x


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (grows, "np.zeros"),
        (is_none_at_first, "'best' is .* None on another"),
        (may_be_shared, r"\.copy\(\)"),
        (draws, "pass its values in"),
        (lambda x: x if x > 0 else -x, r"\.any\(\)"),
        (lambda x: np.array([*(x[i] for i in range(len(x)))]), "fill an array"),
    ],
)
def test_what_cannot_be_traced_has_the_line_and_advice(function, advice):
    with pytest.raises(cs.CospanError, match=advice) as caught:
        cs.trace(function, f64["n"])
    assert "test_flow.py:" in str(caught.value)


def test_at_the_prompt():
    session = """
import numpy as np, cospan as cs
def steps(n):
    count = 0
    while n != 1 and count < 999:
        n = 3 * n + 1 if n % 2 else n // 2
        count += 1
    return np.array([count * k for k in (1, 2)])

print(cs.trace(steps, cs.i64[()])(np.int64(27)))
"""
    done = subprocess.run([sys.executable, "-i"], input=session, capture_output=True, text=True, timeout=120)
    assert "[111 222]" in done.stdout, done.stderr


def first_above_one(x):
    for value in x:
        if value > 1:
            found = value
            break
    return found


def set_on_one_way(x):
    if x[2] > 1:
        y = x * 2
    y += 1
    return y


def read_on_the_same_way(x):
    if x[2] > 1:
        y = x[0]
    return sum([y * k for k in (1, 2)]) if x[2] > -1 else x[1]


def last_index(x):
    for i in range(int(x[2])):  # noqa: B007
        pass
    return x[i]


def read_by_a_closure(x):
    def twice(k):
        if k:
            return y * k

    if x[2] > 1:
        y = x[0]
    return twice(2)


def deleted(x):
    y = x[0]
    if x[2] < 1:
        del y
    return y


def updated_by_a_closure(x):
    def double():
        nonlocal y
        y *= 2

    def start():
        nonlocal y
        y = x[0]

    if x[2] > 1:
        start()
    elif x[2] < 0:
        y = x[1]
    double()
    return y


def named_in_an_expression(x):
    for each in x:
        if each > 1:
            (y := each)
    return y


@pytest.mark.parametrize(
    "function",
    [
        *(first_above_one, set_on_one_way, read_on_the_same_way, last_index, read_by_a_closure),
        *(deleted, named_in_an_expression, updated_by_a_closure),
    ],
)
def test_a_variable_with_no_value_raises_as_in_python(function):
    diagram = cs.trace(function, f64["n"])
    np.testing.assert_equal(diagram(X), function(X))
    with pytest.raises(NameError):
        function(X / 10)
    with pytest.raises(UnboundLocalError, match=r"is read before it has a value\s+test_flow.py:\d+"):
        diagram(X / 10)


def test_a_print_is_not_lost_in_a_loop(capsys):
    def chatty(x):
        for i in range(len(x)):
            print("round")
            x = x + i
        return x

    with pytest.raises(cs.TraceError, match=r"(?s)print would run.*test_flow.py:\d+ +print"):
        cs.trace(chatty, f64["n"])
    cs.trace(chatty, f64[40])
    assert capsys.readouterr().out == "round\n" * 40


def test_a_variable_with_no_value_is_no_error_where_it_is_not_read():
    assert cs.trace(read_on_the_same_way, f64["n"])(-X) == read_on_the_same_way(-X)


def test_a_key_that_only_one_branch_adds_is_refused():
    def lookup(x):
        found = {}
        if x[0] > 1:
            found["big"] = x[0]
        return found.get("big", x[1])

    with pytest.raises(cs.TraceError, match="'big' exists on only one way"):
        cs.trace(lookup, f64["n"])


def test_what_is_computed_only_to_see_it_fail_still_fails():
    def factorise(a):
        np.linalg.cholesky(a)

    def is_definite(a):
        try:
            factorise(a)
        except np.linalg.LinAlgError:
            return False
        return True

    def has(x, at):
        try:
            _ = x[at]
        except IndexError:
            return False
        return True

    assert cs.jit(is_definite)(np.eye(2)) and cs.jit(has)(np.arange(3), np.int64(2))
    with pytest.raises(np.linalg.LinAlgError):
        cs.jit(is_definite)(-np.eye(2))
    with pytest.raises(IndexError):
        cs.jit(has)(np.arange(3), np.int64(3))


def test_type_gives_the_class_that_a_wire_stands_for():
    def classes(x):
        return [type(each) for each in (x, x[0], len(x), len(x) / 2, len(x) > 2, (x,), x[0] > 0, int(x[0]))]

    seen = []
    cs.trace(lambda x: (seen.append(classes(x)), x)[1], f64["n"])
    assert seen[-1] == classes(X)
    np.testing.assert_equal(cs.trace(lambda x: -x if type(x) is np.ndarray else x)(X), -X)


def test_a_handler_does_not_hide_what_tracing_needs():
    def guarded(x):
        y = np.zeros(5)
        try:
            for i in range(5):
                y[i] = x[i] * x.ndim
        except Exception:
            return -x
        return y

    np.testing.assert_equal(cs.trace(guarded)(X), X)
    np.testing.assert_equal(cs.jit(guarded)(X), X)


def test_a_handler_hides_what_cannot_be_traced_only_if_it_names_our_error():
    def suppressed(x):
        with contextlib.suppress(Exception):
            x = x * len(x.tolist())
        return x

    def named(x):
        try:
            return x * len(x.tolist())
        except cs.TraceError:
            return x * x.shape[0]

    with pytest.raises(cs.TraceError, match="tolist"):
        cs.trace(suppressed, f64["n"])
    np.testing.assert_equal(cs.trace(named, f64["n"])(X), named(X))


@pytest.mark.parametrize("result", [lambda x: {"x": x}, lambda x: int(x[2]), lambda x: float(x[2])])
def test_an_assertion_stops_a_function_whatever_it_gives(result):
    def checked(x):
        assert x[0] > 0
        return result(x)

    diagram = cs.trace(checked, f64["n"])
    np.testing.assert_equal(diagram(X), checked(X))
    with pytest.raises(AssertionError):
        diagram(-X)


def test_an_assertion_that_no_result_could_depend_on_is_refused():
    def length(x):
        assert x[0] > 0
        return len(x)

    with pytest.raises(cs.TraceError, match="sizes alone"):
        cs.trace(length, f64["n"])


def test_derivatives_fail_where_their_function_does():
    def cubes(x):
        if x[0] < 0:
            raise ValueError("negative")
        return (x**3).sum()

    slope = cs.grad(cubes)
    curvature = cs.grad(slope >> cs.sum)
    for diagram, wanted in (slope, 3 * X**2), (curvature, 6 * X), (slope.compile(f64["n"]), 3 * X**2):
        np.testing.assert_allclose(diagram(X), wanted)
        with pytest.raises(ValueError, match="negative"):
            diagram(-X)
    np.testing.assert_allclose(cs.jvp(cubes)(X, X)[1], 3 * cubes(X))
    np.testing.assert_allclose(cs.vmap(slope)(X[None]), [3 * X**2])


def test_arrays_are_told_from_outer_ones_under_a_debugger_too():
    outer, before = np.zeros(3), sys.gettrace()

    def writes(x, own=True):
        view = (np.zeros(3) if own else outer)[1:]
        view[0] = x[0]
        return view

    def debugger(frame, event, argument):
        return debugger

    sys.settrace(debugger)
    try:
        assert cs.trace(writes, cs.f64[1])(np.ones(1)).tolist() == [1, 0]
        with pytest.raises(cs.TraceError, match="from outside"):
            cs.trace(lambda x: writes(x, False), cs.f64[1])
    finally:
        sys.settrace(before)
