"""Ragged programs against a Python loop over their rows."""

import numpy as np
import pytest

import cospan as cs
from cospan import f64
from tests.dialects.ragged.programs import (
    LONGEST,
    STEPS,
    WIDTH,
    by_rows,
    program_of,
    random_arguments,
    random_names,
)

TYPES = f64["b", cs.RaggedDim("j0"), WIDTH], f64["b", WIDTH], f64[WIDTH, WIDTH], f64[LONGEST, WIDTH]


def ragged(rows):
    return cs.Ragged.from_lengths(np.concatenate([np.empty((0, WIDTH)), *rows]), [len(row) for row in rows])


def assert_matches_loop(run, program, rng, lengths):
    rows, *dense = random_arguments(rng, lengths)
    for got, expected in zip(run(ragged(rows), *dense).rows(), by_rows(program, rows, *dense), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-9, strict=True)


def assert_gradient_matches_loop(prepare, program, rng, lengths):
    def loss(x, each, weights, table):
        return np.sum(np.tanh(program(x, each, weights, table) / 8))

    def looped(values, each, weights, table):
        rows = cs.Ragged.from_lengths(values, lengths).rows()
        return sum(loss(row[None], each[r : r + 1], weights, table) for r, row in enumerate(rows))

    rows, *dense = random_arguments(rng, lengths)
    x = ragged(rows)
    dx, *others = prepare(cs.grad(cs.trace(loss), wrt=(0, 1, 2, 3)))(x, *dense)
    assert dx.shape == x.shape
    point = [x.values, *dense]
    for position, gradient in enumerate([dx.values, *others]):
        direction = rng.normal(size=gradient.shape)
        ends = (
            looped(*(value + step * direction if i == position else value for i, value in enumerate(point)))
            for step in (1e-7, -1e-7)
        )
        assert np.sum(gradient * direction) == pytest.approx(
            (next(ends) - next(ends)) / 2e-7, rel=1e-4, abs=1e-5
        )


@pytest.mark.parametrize("name", STEPS)
def test_each_step_and_its_gradient(name):
    rng, program = np.random.default_rng(0), program_of(["linear", name])
    # Batches of 1, 2 and WIDTH rows have the size of other axes, which must not confuse them.
    for lengths in ([3, 0, 5], [2], [1, 4], [4, 4, 0, 2], []):
        assert_matches_loop(cs.trace(program), program, rng, lengths)
    assert_gradient_matches_loop(lambda diagram: diagram, program, rng, [3, 0, 5, 1])


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("batch", [1, 2, WIDTH])
def test_a_batch_of_fixed_size(name, batch):
    program = program_of([name])
    typed = cs.trace(program, f64[batch, cs.RaggedDim("j0"), WIDTH], f64[batch, WIDTH], *TYPES[2:])
    assert_matches_loop(typed, program, np.random.default_rng(0), [3, 0, 5, 1][:batch])


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    program = program_of(random_names(rng, 4))
    assert_matches_loop(cs.trace(program), program, rng, rng.integers(0, 7, rng.integers(1, 6)))
    assert_gradient_matches_loop(lambda diagram: diagram, program, rng, rng.integers(0, 7, 3))


@pytest.mark.parametrize("seed", range(4))
def test_one_compiled_program_serves_all_lengths(seed):
    rng = np.random.default_rng(100 + seed)
    program = program_of(["attention", *random_names(rng, 3)])
    fast = cs.trace(program).compile(*TYPES)
    for lengths in ([3, 0, 5], [1], [], [0, 0], [15, 2, 9, 1, 1]):
        assert_matches_loop(fast, program, rng, lengths)
    if seed == 0:
        assert_gradient_matches_loop(lambda diagram: diagram.compile(*TYPES), program, rng, [3, 0, 5])
