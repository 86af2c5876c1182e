"""The smooth programs with complex numbers in place of their floats, against NumPy."""

import re
from dataclasses import replace

import numpy as np

import cospan as cs
from tests.passes.derivatives.differences import as_tuple
from tests.random_programs.passes import NotApplicable, joins
from tests.random_programs.program import Statement

_INSTEAD = {
    r"np\.arctan2\(": "np.divide(",
    r"emit\('erf', ": "np.conj(",
    r"np\.absolute\(": "np.sign(",
    r"\bf64\b": "'complex128'",
}


def _complex(program):
    random = np.random.default_rng(program.seed)

    def array(x):
        return np.asarray(x + 0.3j * random.normal(size=x.shape)) if x.dtype.kind == "f" else x

    def line(text):
        for pattern, instead in _INSTEAD.items():
            text = re.sub(pattern, instead, text)
        return text

    return replace(
        program,
        types=tuple(type.with_dtype(cs.c128) if type.dtype.is_float else type for type in program.types),
        calls=tuple(tuple(map(array, args)) for args in program.calls),
        statements=tuple(
            Statement(each.targets, tuple(map(line, each.lines))) for each in program.statements
        ),
        arrays={name: array(x) for name, x in program.arrays.items()},
    )


def _assert_agrees(program, prepare):
    program = _complex(program)
    try:
        run = prepare(program)
    except cs.CheckError as error:
        if "needs real numbers" not in str(error):
            raise
        raise NotApplicable from None
    for args in program.calls:
        for ours, theirs in zip(as_tuple(run(*args)), program.expected(args), strict=True):
            size = np.abs(theirs).max(initial=1)
            if size < 1e6:  # Beyond that, a sine of it is noise.
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-7 * size, strict=True)


@joins(every=10, smooth=True)
def complex_optimised(program):
    def prepare(program):
        diagram = cs.optimize(program.diagram)
        return lambda *args: diagram(*args, params=program.params)

    _assert_agrees(program, prepare)


@joins(every=20, smooth=True)
def complex_native(program):
    _assert_agrees(program, lambda program: program.diagram.compile(params=program.params))
