"""The interpreter, native code and the optimiser."""

from functools import partial

import cospan as cs
from cospan.backends.numpy.interpreter import RUNS_BEFORE_UNROLLING
from tests.random_programs.passes import joins


@joins
def interpreter(program):
    return partial(program.diagram, params=program.params)


@joins(every=10)
def interpreter_unrolled(program):
    def run(*args):
        for _ in range(RUNS_BEFORE_UNROLLING):
            program.diagram(*args, params=program.params)
        return program.diagram(*args, params=program.params)

    return run


@joins
def native(program):
    return program.diagram.compile(*program.types, params=program.params)


@joins(every=10)
def native_unoptimized(program):
    return program.diagram.compile(*program.types, params=program.params, optimize=False)


@joins(every=50, large=True, dtypes=["f32", "f32", "f64", "bf16", "i32", "i64", "u8"])
def native_large(program):
    return native(program)


@joins
def optimized(program):
    return partial(cs.optimize(program.diagram), params=program.params)
