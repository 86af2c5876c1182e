"""At random sizes and dtypes, a traced expression has the type and the values that NumPy gives.

Set COSPAN_TRIALS for a longer run.
"""

import ast
import os
import warnings
import zlib

import numpy as np
import pytest

import cospan as cs
from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry
from cospan.frontend.control import flat
from cospan.types.dims import substitute
from cospan.types.tensors import as_dtype
from tests.library.cases import CASES
from tests.lowering import lowered

TRIALS = int(os.environ.get("COSPAN_TRIALS", "6"))
DTYPES = {
    "f": ["f2", "f4", "f8"],
    "w": ["f8"],
    "i": ["i1", "i4", "i8", "u1", "u8"],
    "k": ["i1", "i8"],
    "b": ["?"],
    "": ["f2", "f4", "f4", "f8", "f8", "i1", "i2", "i8", "u1", "u4", "?"],
}
EDGES = [0.0, -0.0, 1.0, -1.0, np.nan, np.inf, -np.inf]
REFUSALS = (cs.CospanError, IndexError, ValueError)


def draw(rng, spec, sizes, edges):
    family, _, letters = spec.rpartition(":")
    dtype = np.dtype(rng.choice(DTYPES[family]))
    shape = [sizes[letter.lower()] if letter.isalpha() else int(letter) for letter in letters.strip("_")]
    if dtype.kind != "f":
        low, high = (
            (-2, 2) if family == "k" else (0, 2) if dtype.kind == "b" else (-3 * (dtype.kind == "i"), 5)
        )
        return np.asarray(rng.integers(low, high, shape), dtype)
    values = rng.integers(-20, 21, shape) / 8
    return np.asarray(np.where(rng.random(shape) < 0.25 * edges, rng.choice(EDGES, shape), values), dtype)


def symbolic(spec, array):
    letters = spec.rpartition(":")[2]
    return as_dtype(array.dtype)[
        [letter if letter.islower() else n for letter, n in zip(letters, array.shape)]
    ]


def as_list(results):
    return [np.asarray(x) for x in flat(results)]


def numpy_results(function, args):
    """None where NumPy refuses."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return as_list(function(*args))
        except (ValueError, TypeError, IndexError, OverflowError):
            return None


def assert_agree(got, wanted, args):
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in wanted], args
    coarsest = max((np.finfo(x.dtype).eps for x in (*args, *wanted) if x.dtype.kind == "f"), default=0)
    for port, (ours, theirs) in enumerate(zip(got, wanted)):
        tolerance, context = 16 * float(coarsest), f"result {port} of {args}"
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=context)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=context)


def symbolic_runner(function, types):
    """Runs the one program for all sizes, whose results must have the types that its signature predicts."""
    program = lowered(cs.trace(function, *types), types, None)
    entry, outputs = Entry(program.signature), program.signature.outputs

    def run(args):
        leaves, sizes = entry.bind(args)
        results = as_list(entry.results(Interpreter(program, sizes)(leaves), sizes))
        predicted = [(type.dtype.numpy, tuple(substitute(n, sizes) for n in type.shape)) for type in outputs]
        assert predicted == [(x.dtype, x.shape) for x in results]
        return results

    return run


def compare(function, args, types=None):
    wanted = numpy_results(function, args)
    ways = [lambda: as_list(cs.trace(function, *args)(*args))]
    ways += [lambda: symbolic_runner(function, types)(args)] if types else []
    for way in ways:
        if wanted is None:
            with pytest.raises(REFUSALS):
                way()
        else:
            assert_agree(way(), wanted, args)


def misshapen(rng, args):
    """The operands with one axis a little longer, which NumPy broadcasts or refuses."""
    port = rng.integers(len(args))
    shape = np.array(args[port].shape, int)
    shape[rng.integers(len(shape)) if len(shape) else ()] += 1
    return [np.resize(x, shape) if k == port else x for k, x in enumerate(args)]


def functions(source, count):
    """The whole line as a function, and each of its expressions as one."""
    parts = [ast.unparse(part) for part in ast.parse(f"[{source}]", mode="eval").body.elts]
    return [
        eval(f"lambda {', '.join('xyz'[:count])}: flat([{text}])", {"np": np, "flat": flat})
        for text in (source, *parts)
    ]


@pytest.mark.parametrize(("specs", "source"), CASES, ids=[f"{' '.join(s)}: {e[:50]}" for s, e in CASES])
def test_expression(specs, source):
    rng = np.random.default_rng(zlib.crc32(source.encode()))
    whole, *parts = functions(source, len(specs))

    keeps_infinities = "einsum" not in source  # Which sum is taken first decides between inf and NaN.

    def trial(args, types=None):
        for function in parts if numpy_results(whole, args) is None else [whole]:
            compare(function, args, types)

    for number in range(TRIALS):
        sizes = {letter: int(rng.choice([0, 1, 2, 3, 5] if number % 2 else [2, 3, 4])) for letter in "abcde"}
        args = [draw(rng, spec, sizes, edges=number % 3 == 2 and keeps_infinities) for spec in specs]
        if "average" in source and not args[0].size:
            continue  # np.average divides by the result's size, and by the weights' sum, in Python.
        trial(args, list(map(symbolic, specs, args)))
        if len(specs) > 1 and number % 3 == 0:
            trial(misshapen(rng, args))
