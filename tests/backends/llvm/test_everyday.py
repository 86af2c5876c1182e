"""The benchmark's everyday programs give NumPy's results, at small sizes that fill no vector evenly."""

import pytest

from benchmarks.programs import PROGRAMS
from benchmarks.workloads.everyday import assert_close


def _check(name, is_fixed):
    program = PROGRAMS[name]
    sizes = {
        dim: 1203 if size >= 50_000 else min(size, 11 + size % 26) for dim, size in program.sizes.items()
    }
    args = program.arguments(sizes)
    assert_close(program.compiled(sizes if is_fixed else {})(*args), program.function(*args))


@pytest.mark.parametrize("name", PROGRAMS)
def test_with_fixed_sizes(name):
    _check(name, is_fixed=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_with_symbolic_sizes(name):
    _check(name, is_fixed=False)
