"""What a function under `cs.jit` prints, logs and draws, against the function itself."""

import array
import hashlib
import io
import logging
import math
import os
import queue
import random
import secrets
import sqlite3
import threading
import warnings

import numpy as np
import pytest
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet
from scipy.interpolate import CubicSpline

import cospan as cs
from tests.api.test_jit import assert_agrees, assert_same, compilations


@cs.jit
def chatty(x, limit):
    print("start", x, len(x), [x[0]], sep="|")
    for i in range(len(x)):
        if x[i] > limit:
            print("too large: %.1f" % x[i])  # noqa: UP031
            raise ValueError(f"{x[i]:.1f} is too large")
        if i % 2 == 0:
            line = f"{i:3d} {x[i]:.{2}e} " + f"{x[:i].sum()} " + str(i)
            print(line)


def test_it_prints_at_each_call_and_before_it_raises(capsys):
    for x in np.arange(3.0), np.arange(5.0) / 3:
        chatty(x, 5.0)
        ours = capsys.readouterr().out
        chatty.__wrapped__(x, 5.0)
        assert ours == capsys.readouterr().out
    with pytest.raises(ValueError, match="is too large"):
        chatty(np.arange(9.0), 0.5)
    assert capsys.readouterr().out.splitlines()[1:] == ["  0 0.00e+00 0.0 0", "too large: 1.0"]
    assert compilations(chatty) == 1


def test_the_diagram_prints_nothing(capsys):
    assert cs.jit(lambda x: print(x) or -x).diagram(np.ones(1))(np.ones(1)) == -1
    assert not capsys.readouterr().out


def test_a_call_that_starts_again_prints_once(capsys):
    assert cs.jit(lambda k: print("once") or np.bincount(k).sum())(np.array([5000])) == 1
    assert capsys.readouterr().out == "once\n"


def test_logs_and_warnings_have_the_users_line(caplog):
    @cs.jit
    def noisy(x):
        logging.getLogger("solver").info("norm %.1f", x.sum())
        if x[0] < 0:
            warnings.warn(f"{x[0]} is negative", stacklevel=1)

    noisy(np.ones(2))
    with caplog.at_level(logging.INFO), pytest.warns(UserWarning, match="-1.0 is negative") as caught:
        noisy(-np.ones(2))
    assert [(r.getMessage(), r.pathname, r.funcName) for r in caplog.records] == [
        ("norm -2.0", __file__, "noisy")
    ]
    assert (caught[0].filename, caught[0].lineno) == (__file__, caplog.records[0].lineno + 2)


def test_a_file_is_opened_outside(tmp_path):
    with (tmp_path / "log").open("w") as log:
        write = cs.jit(lambda x: log.write(f"{x[0]}\n"))
        write(np.ones(1)), write(np.zeros(1))
    assert (tmp_path / "log").read_text() == "1.0\n0.0\n"

    def opens(x):
        with open(tmp_path / "other", "w") as file:
            print(x, file=file)

    with pytest.raises(cs.TraceError, match="open it outside"):
        cs.jit(opens)(np.ones(1))


def metropolis(rng, n):
    x, chain = np.zeros(2), np.empty((n, 2))
    for i in range(n):
        proposal = x + rng.normal(size=2)
        if rng.random() < np.exp(x @ x - proposal @ proposal):
            x = proposal
        chain[i] = x
    return chain


def test_it_draws_what_the_function_draws():
    fast = cs.jit(metropolis)
    for seed in 5, 40:
        ours, theirs = (np.random.default_rng(seed) for _ in range(2))
        assert_same((fast(ours, seed), ours.random()), (metropolis(theirs, seed), theirs.random()))
    assert compilations(fast) == 1


def test_generators_that_it_makes_or_seeds():
    @cs.jit
    def draws(x, seed):
        rng = np.random.default_rng(seed)
        np.random.seed(seed), random.seed(seed), rng.shuffle(x)
        scalars = (
            rng.integers(9),
            rng.poisson(3),
            np.random.rand(),
            random.gauss(0, 1),
            random.choice([1, -1]),
        )
        arrays = rng.choice(x, 3), rng.permutation(len(x)), rng.normal(x, 1), np.random.randn(len(x), 2)
        return scalars, arrays, rng.multivariate_normal(np.zeros(2), np.eye(2), len(x)), math.gamma(x[0])

    for seed in 2, 3:
        assert_agrees(draws, np.arange(1.0, 2 + seed), seed)
    unseeded = cs.jit(lambda: np.random.default_rng().random())
    assert unseeded() != unseeded()


@pytest.mark.parametrize("rounds", [1, 40])
def test_a_print_in_a_derivative_is_not_lost(rounds):
    @cs.jit
    def slope(x):
        def loss(y):
            print("called")
            for _ in range(rounds):
                y = y * y
            return y.sum()

        return cs.grad(loss)(x)

    with pytest.raises(cs.TraceError, match="return the values"):
        slope(np.ones(2))


def counted_calls(x):
    def square(value):
        square.calls += 1
        return value * value

    square.calls = 0
    return sum(square(value) for value in x), square.calls


def other_containers(x):
    numbers, waiting, matrix, total = array.array("d", [0]), queue.Queue(), sparse.lil_array((1, 1)), 0
    for value in x:
        numbers[0] += 1
        waiting.put(1)
        matrix[0, 0] += 1
        total += value
    return total * numbers[0], waiting.qsize(), matrix.toarray()


def objects_that_hide_their_state(x):
    digest, tickets, seeds, total = hashlib.sha256(), threading.Semaphore(0), np.random.SeedSequence(0), 0
    for value in x:
        digest.update(b"round")
        tickets.release()
        total += value * seeds.spawn(1)[0].generate_state(1)[0]
    return total * digest.digest()[0], sum(tickets.acquire(blocking=False) for _ in range(30))


def objects_of_packages(x):
    groups, total = DisjointSet([0]), 0
    for value in x:
        groups.add(len(groups))
        total += value
    return total * len(groups)


def new_keys(x):
    counts, seen, total = {}, {}, 0
    for value in x:
        counts["all"] = counts.get("all", 0) + 1
        total += value * len(counts)
    for value in x:
        seen[len(seen)] = True
        total += value
    return total, counts["all"], len(seen)


@pytest.mark.parametrize(
    "function",
    [counted_calls, other_containers, objects_that_hide_their_state, objects_of_packages, new_keys],
)
def test_each_round_changes_any_kind_of_object(function):
    assert_agrees(cs.jit(function), np.arange(20.0))


def test_a_sparse_matrix_is_never_stale():
    matrix = sparse.csr_array(np.eye(2))
    fast = cs.jit(lambda x: matrix.toarray() @ x)
    for _ in range(2):
        matrix.data *= 2
        assert_agrees(fast, np.ones(2))


def test_a_packages_object_is_never_stale():
    spline, database = CubicSpline([0, 1, 2], [0, 1, 4]), sqlite3.connect(":memory:")
    database.execute("create table rows (x)")
    scaled = cs.jit(lambda x: x * spline(1.5))
    counted = cs.jit(lambda x: x * database.execute("select count(*) from rows").fetchone()[0])
    for _ in range(2):
        spline.c = spline.c * 2
        database.execute("insert into rows values (1)")
        assert_agrees(scaled, np.ones(2))
        assert_agrees(counted, np.ones(2))


def test_what_is_written_later_cannot_be_read_back():
    def describe(x):
        text = io.StringIO()
        print(x, file=text)
        return text.getvalue()

    with pytest.raises(cs.TraceError, match="written only when the program runs"):
        cs.jit(describe)(np.ones(2))


def test_a_file_is_read_at_each_call(tmp_path):
    path = tmp_path / "scale.txt"
    fast = cs.jit(lambda x: x * np.loadtxt(path))
    for text in "1", "2":
        path.write_text(text)
        assert_agrees(fast, np.ones(2))


@pytest.mark.parametrize("draw", [lambda: secrets.randbits(60), lambda: int.from_bytes(os.urandom(7))])
def test_the_systems_random_numbers_never_become_constants(draw):
    with pytest.raises(cs.TraceError, match="another program each time"):
        cs.jit(lambda x: x * draw())(np.ones(2))
