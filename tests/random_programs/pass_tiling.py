"""Native code cut into tiles and shared among threads, however small the arrays are."""

from unittest import mock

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
