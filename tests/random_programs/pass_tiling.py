"""Native code cut into tiles and shared among threads, however small the arrays are."""

from unittest import mock

from cospan.backends.llvm.running import variants
from cospan.backends.llvm.scheduling import kernels
from tests.random_programs.passes import joins


def tiny_tiles():
    return mock.patch.multiple(
        kernels, TILE_ELEMENTS=8, WORK_PER_THREAD=1, _PRODUCT_ROWS=3, _VECTOR_MULTIPLE=2
    )


@joins(every=30)
def native_in_tiny_tiles(program):
    with tiny_tiles():
        fast = program.diagram.compile(*program.types, params=program.params, threads=3)

    def run(*args):
        with tiny_tiles():
            return fast(*args)

    return run


@joins(every=30, symbolic=True, params=False)
def native_specialised(program):
    fast = program.diagram.compile(*program.types)

    def run(*args):
        with mock.patch.multiple(variants, PATIENCE=0):
            return fast(*args)

    return run
