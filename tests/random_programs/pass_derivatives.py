"""Derivatives against finite differences of NumPy in f64, and `vmap` against NumPy on each row."""

from dataclasses import replace

import numpy as np

import cospan as cs
from tests.passes.derivatives.differences import as_tuple, assert_close, draws_like, inner, is_float, slopes
from tests.random_programs.passes import joins


def _assert_derivatives(program, prepare):
    """Both modes, by the inputs and the parameters together."""
    rng, paths = (
        np.random.default_rng(program.seed),
        [path for path, x in program.params.items() if is_float(x)],
    )
    count = len(program.types)
    opened = program.diagram.open_params()
    wrt = tuple(range(0 if paths else 1, count + 1))
    outputs = program.diagram.check(params=program.params).outputs

    def reference(*values):
        return replace(program, arrays=program.arrays | dict(zip(paths, values[count:]))).expected(
            values[:count]
        )

    tangent_types = [*([{path: program.params[path] for path in paths}] if paths else []), *program.types]
    forwards = prepare(cs.jvp(opened, wrt), program.params, *program.types, *tangent_types)
    backwards = prepare(cs.vjp(opened, wrt), program.params, *program.types, *outputs)
    for args in program.calls:
        point = [*args, *(program.params[path] for path in paths)]
        direction = draws_like(rng, point)
        expected = slopes(reference, point, direction)
        # Where two step sizes disagree, the differences themselves are not to be trusted that far.
        coarse = slopes(reference, point, direction, 1e-5)
        doubts = [np.abs(a - b) / (1 + np.abs(a)) for a, b in zip(expected, coarse) if is_float(a)]
        tolerance = 1e-5 + max((doubt.max(initial=0) for doubt in doubts), default=0)
        tangents = [*([dict(zip(paths, direction[count:]))] if paths else []), *direction[:count]]
        pushed = forwards(program.params, *args, *tangents)[len(outputs) :]
        assert_close(pushed, expected, tolerance)
        cotangents = draws_like(rng, expected)
        pulled = backwards(program.params, *args, *cotangents)[len(outputs) :]
        gradients = [*pulled[-count:], *(pulled[0][path] for path in paths)]
        assert_close([inner(gradients, direction)], [inner(cotangents, pushed)], 1e-7)


@joins(every=20, smooth=True)
def finite_differences(program):
    _assert_derivatives(program, lambda diagram, *types: diagram)


@joins(every=200, smooth=True)
def native_derivatives(program):
    _assert_derivatives(program, lambda diagram, *types: diagram.compile(*types))


@joins(every=10)
def batched(program):
    """The first input is mapped, and the others are shared. The second of two rows is compared."""
    mapped = cs.vmap(program.diagram, (0, *[None] * (len(program.types) - 1)))

    def second_row(first, *others):
        return tuple(
            rows[1, ...] for rows in as_tuple(mapped(np.stack([first] * 2), *others, params=program.params))
        )

    return second_row
