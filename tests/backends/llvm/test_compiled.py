"""Calling compiled code: arguments, results, state, threads, signals, sizes and other processors."""

import os
import signal
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cospan as cs
from cospan import f32, i64
from tests.backends.llvm.compiled_tools import assert_same, compiled, loops_of, normal, run_python, softmax

pytestmark = pytest.mark.emulated

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or guard pages")


@pytest.fixture(scope="module")
def rows():
    return compiled(softmax, f32["n", 64])


def test_arguments_of_any_layout(rows):
    x = normal(64, 64)
    unaligned = np.frombuffer(b"x" + x.tobytes(), "f4", offset=1).reshape(64, 64)
    for array in (x, x.T, x[::-1], x.astype(">f4"), unaligned, np.broadcast_to(x[0], (64, 64)), x[:5], x):
        assert_same(rows(array), softmax(array.astype("f4")))


def test_wrong_arguments_are_refused_after_right_ones(rows):
    x = normal(2, 64)
    for args in [(x.astype("f8"),), (x.view("i4"),), (x[0],), (normal(2, 63),), (), (x, x), ("x",), (None,)]:
        rows(x)
        with pytest.raises(cs.CheckError):
            rows(*args)


def test_repeated_calls_on_records_and_scalars_skip_binding_but_not_checks(monkeypatch):
    def step(p, rate):
        return {"b": p["a"] * rate, "a": p["b"] + 1}, rate + 1

    a, b, rate = normal(3), normal(3), np.float32(2)
    fast = compiled(step, {"a": f32[3], "b": f32[3]}, f32[()])
    fast({"a": a, "b": b}, rate)
    with monkeypatch.context() as patch:
        patch.setattr(fast, "_bind", None)
        moved, more = fast({"b": a, "a": b}, rate)
    assert_same((moved["a"], moved["b"], more), (a + 1, b * 2, np.float32(3)))
    for wrong in [{"a": a}, {"a": a, "c": b}, {"a": a, "b": b, "c": b}, (a, b), a, {"a": a, "b": normal(4)}]:
        with pytest.raises(cs.CheckError):
            fast(wrong, rate)
    with pytest.raises(cs.CheckError):
        fast({"a": a, "b": b}, np.float64(2))


def test_results_never_change_though_their_memory_is_reused(rows):
    x = normal(2000, 64)
    corner = rows(x)[:1]
    for _ in range(5):
        rows(-x)
    assert_same(corner, softmax(x[:1]))
    assert len({rows(x).ctypes.data for _ in range(5)}) == 1


def test_parameters_are_bound_when_compiling():
    layer = cs.nn.Linear(3, 4)
    params, x = layer.init(seed=0), normal(2, 3)
    fast, wanted = layer.compile(f32[2, 3], params=params), layer(x, params=params)
    for array in params.values():
        array += 1
    assert_same(fast(x), wanted)


@pytest.mark.parametrize("memory", ["writable", "locked", "mapped"])
def test_each_program_keeps_the_weights_that_it_was_compiled_with(memory, tmp_path):
    """The matrix is both packed for the product and read as it lies by the gather."""
    diagram = cs.trace(lambda x, at: x @ (w := cs.Load("w", f32[5, 3])()) + w[at])
    x, at, programs = normal(2, 5), np.array([4, 0]), []
    written = weights = np.zeros((5, 3), "f4")
    if memory == "mapped":
        written = np.memmap(tmp_path / "w", "f4", "w+", shape=(5, 3))
        weights = np.memmap(tmp_path / "w", "f4", "r", shape=(5, 3))
    for values in normal(3, 5, 3):
        written.flags.writeable = True
        written[...] = values
        written.flags.writeable = memory != "locked"
        programs.append((diagram.compile(x, at, params={"w": weights}), values))
    for fast, values in programs:
        assert_same(fast(x, at), x @ values + values[at])


def test_programs_on_the_same_weights_share_one_packed_copy():
    layer = cs.nn.Linear(1024, 1024, bias=False)
    params = {path: np.array(array) for path, array in layer.init(seed=0).items()}
    (weights,) = params.values()
    programs = [layer.compile(f32[1, 1024], params=params)]
    tracemalloc.start()
    try:
        programs.append(layer.compile(f32[1, 1024], params=params))
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < weights.nbytes / 2
    x = normal(1, 1024)
    np.testing.assert_allclose(programs[1](x), layer(x, params=params), atol=1e-4)


def test_state_is_fed_back_set_and_reset():
    fast = compiled(lambda total, x: (total + x, total * 1), f32["n"], f32["n"], state={0: 0})
    x = normal(5)
    before = [fast(x) for _ in range(3)]
    assert_same(tuple(before), (0 * x, x, 2 * x))
    with pytest.raises(cs.CheckError):
        fast(normal(6))
    saved = fast.state
    fast.explain(x)
    assert_same(fast(x), 3 * x)
    fast.set_state(saved)
    assert_same(fast(x), 3 * x)
    assert_same(saved[0], 3 * x)
    fast.reset_state()
    assert_same(fast(normal(6)), np.zeros(6, "f4"))


def test_states_may_swap():
    fast = compiled(lambda a, b: (b, a + b, a), i64[3], i64[3], state={0: 0, 1: 1})
    fast.set_state({1: np.ones(3, "i8")})
    assert [fast()[0] for _ in range(7)] == [0, 1, 1, 2, 3, 5, 8]


@pytest.mark.parametrize("state", [{2: 0}, {0: 2}, {0: 1}, {0: 0, 1: 0}, {"x": 0}, [0]])
def test_state_that_does_not_fit_is_refused(state):
    with pytest.raises(cs.CheckError):
        compiled(lambda x, y: (x + y, x.sum()), f32[2], f32[2], state=state)


def test_state_that_no_argument_sizes_must_be_given():
    fast = compiled(lambda x: (x + 1, x.sum()), f32["n"], state={0: 0})
    with pytest.raises(cs.CheckError, match="set_state"):
        fast()
    with pytest.raises(cs.CheckError):
        fast.set_state({0: np.zeros((2, 2), "f4")})


def test_a_cache_is_updated_in_place_and_survives_a_bad_position():
    def step(cache, row, position):
        cache = cs.update_slice(cache, row * 2, position, axis=0)
        return cache, cache.sum(axis=0)

    fast = compiled(step, f32[4, 3], f32[1, 3], i64[()], state={0: 0})
    assert () not in [loop for kernel in loops_of(fast) for loop in kernel]
    row = np.ones((1, 3), "f4")
    fast(row, np.int64(0))
    with pytest.raises(IndexError):
        fast(row, np.int64(4))
    assert fast(row, np.int64(3)).tolist() == [4, 4, 4]


def test_a_failure_midway_is_not_forgotten():
    def step(counts, table):
        counts = counts + 1
        return counts, np.take(table, counts)

    fast = compiled(step, i64[2], f32[2], state={0: 0})
    fast(normal(2))
    with pytest.raises(IndexError):
        fast(normal(2))
    with pytest.raises(cs.CospanError, match="reset_state"):
        fast(normal(2))
    fast.reset_state()
    fast(normal(2))


def test_calls_from_several_threads(rows):
    inputs = [normal(size, 64) for size in (3000, 3000, 1, 700) * 10]
    counter = compiled(lambda n, x: (n + 1, x), i64[200_000], f32[()], state={0: 0})
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(rows, inputs))
        list(pool.map(counter, np.zeros(40, "f4")))
    assert_same(tuple(results), tuple(map(softmax, inputs)))
    assert (counter.state[0] == 40).all()


@pytest.mark.heavy
def test_sizes_past_two_to_the_31():
    def function(x, i):
        return np.take(x, i), x.argmax(), x[-3:] + 1

    x = np.zeros(2**31 + 9, "u1")  # Pages that are only read take no memory.
    x[-2] = 7
    fast = compiled(function, cs.u8[cs.Dim("n", min=3)], i64[1])
    assert_same(fast(x, np.array([2**31 + 7])), (x[-2:-1], np.int64(2**31 + 7), np.uint8([1, 8, 1])))


def test_memory_that_cannot_be_had():
    def outer(x):
        return x[:, None, None, None] * x[:, None, None] * x[:, None] * x

    for function in (outer, lambda x: np.cumsum(outer(x), axis=0).max()):
        fast = compiled(function, f32[cs.Dim("n", min=1)])
        for size in (20_000, 1 << 16):
            with pytest.raises(MemoryError):
                fast(normal(size))
        assert_same(fast(np.ones(2, "f4")), function(np.ones(2, "f4")))


@posix
def test_a_signal_stops_an_endless_loop():
    def interrupt(*_):
        raise KeyboardInterrupt

    fast = compiled(lambda x: cs.while_loop(lambda x: x >= 0, lambda x: x * 2, x), f32[()])
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            fast(np.float32(1))
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert fast(np.float32(-1)) == -1


@posix
def test_a_forked_child_has_its_own_state():
    done = run_python("""
        fast = cs.trace(lambda n, x: (n + x, n.sum())).compile(f32["n"], f32["n"], state={0: 0})
        x = np.ones(1 << 20, "f4")
        fast(x)
        if os.fork() == 0:
            os._exit(0 if [fast(x), fast(x)] == [1 << 20, 2 << 20] else 1)
        assert os.wait()[1] == 0 and fast(x) == 1 << 20
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's stacks are measured")
@pytest.mark.heavy
def test_small_thread_stacks_do_not_crash():
    source = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        threading.stack_size(128 << 10)
        fast, x = cs.trace(lambda x: x @ x).compile(f32["n", "n"]), np.ones((1024, 1024), "f4")
        assert (fast(x) == 1024).all()
        print(ThreadPoolExecutor().submit(fast, x).exception())
        assert threading.stack_size(2 << 20) == 128 << 10
        assert (ThreadPoolExecutor().submit(fast, x).result() == 1024).all()
    """
    done = run_python(source, COSPAN_THREADS="2", COSPAN_CACHE="off")
    assert done.returncode == 0, done.stderr
    assert "this thread has 128" in done.stdout
