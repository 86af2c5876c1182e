"""Derivatives against finite differences in f64, and batches against a loop."""

import numpy as np

import cospan as cs


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def is_float(array):
    return np.asarray(array).dtype.kind == "f"


def draws_like(rng, arrays):
    return [rng.normal(size=np.shape(x)) if is_float(x) else np.zeros_like(x) for x in arrays]


def inner(first, second):
    return sum(np.sum(a * b) for a, b in zip(first, second, strict=True) if is_float(a))


def slopes(function, args, direction, step=1e-6):
    """Central differences of each result, along a direction that has an entry for each argument."""

    def at(distance):
        return as_tuple(function(*(x + distance * d if is_float(x) else x for x, d in zip(args, direction))))

    return [(a - b) / (2 * step) if is_float(a) else np.zeros_like(a) for a, b in zip(at(step), at(-step))]


def assert_close(got, expected, tolerance=1e-5):
    for a, b in zip(got, expected, strict=True):
        assert np.shape(a) == np.shape(b)
        scale = np.max(np.abs(np.nan_to_num(np.asarray(b, float), posinf=0, neginf=0)), initial=1)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)


def assert_derivatives(diagram, args, reference=None, order=1, reverse=True, run=lambda diagram: diagram):
    """Forward mode matches differences of `reference`, and reverse mode is its transpose."""
    rng = np.random.default_rng(0)
    wrt = tuple(port for port, x in enumerate(args) if is_float(x))
    direction = draws_like(rng, args)
    tangents = [direction[port] for port in wrt]
    expected = slopes(reference or diagram, args, direction)
    assert_close(as_tuple(run(cs.jvp(diagram, wrt))(*args, *tangents))[diagram.outputs :], expected)
    if order > 1:
        assert_derivatives(cs.jvp(diagram, wrt), [*args, *tangents], order=order - 1, reverse=reverse)
    if not reverse:
        return
    cotangents = draws_like(rng, expected)
    results = as_tuple(run(cs.vjp(diagram, wrt))(*args, *cotangents))
    assert_close(results[: diagram.outputs], as_tuple((reference or diagram)(*args)))
    assert [np.shape(x) for x in results[diagram.outputs :]] == [np.shape(x) for x in tangents]
    assert_close([inner(results[diagram.outputs :], tangents)], [inner(cotangents, expected)])
    if order > 1:
        assert_derivatives(cs.vjp(diagram, wrt), [*args, *cotangents], order=order - 1)


def assert_batches(diagram, rows, in_axes, reference=None, run=lambda diagram: diagram):
    """`rows` are sets of arguments. An input with no axis has the value of the first row in all."""
    rows = [[first if axis is None else x for x, first, axis in zip(row, rows[0], in_axes)] for row in rows]
    args = [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in zip(zip(*rows), in_axes)]
    expected = [np.stack(ys) for ys in zip(*(as_tuple((reference or diagram)(*row)) for row in rows))]
    results = as_tuple(run(cs.vmap(diagram, in_axes))(*args))
    assert [y.dtype for y in results] == [y.dtype for y in expected]
    assert_close(results, expected, 1e-9)
