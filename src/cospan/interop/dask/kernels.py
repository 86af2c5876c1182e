"""A program as it travels to workers, each of which compiles it once."""

import functools
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import cospan.pipeline as pipeline
from cospan.backends.backend import Options
from cospan.backends.executable import Compiled
from cospan.backends.llvm.compiled import NATIVE
from cospan.ir.dce import needed
from cospan.ir.program import Program, Signature
from cospan.types.tensors import Type

_COMPILING = threading.Lock()


class Kernel:
    """The part of a program that gives some wires from others. `inputs` are those of them that it reads."""

    def __init__(
        self,
        program: Program,
        known: Sequence[int],
        wanted: Sequence[int],
        threads: int | None,
        sizes: Sequence[Type],
    ) -> None:
        """`sizes` are the types of further arguments that tell dims, which come last."""
        given = set(known)
        steps = needed([node for node in program.steps if given.isdisjoint(node.outputs)], wanted)
        read = {*wanted, *(wire for node in steps for wire in node.inputs)}
        self.inputs = tuple(wire for wire in known if wire in read)
        takes, gives = (tuple(program.types[wire] for wire in side) for side in (self.inputs, wanted))
        part = Program(steps, self.inputs, tuple(wanted), program.types, Signature((*takes, *sizes), gives))
        self._recipe = pickle.dumps((pipeline.simplified(part, Options())[0], threads))

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        with _COMPILING:
            compiled = _compiled(self._recipe)
        results = compiled(*args)
        return results if isinstance(results, tuple) else (results,)


@functools.lru_cache(maxsize=32)
def _compiled(recipe: bytes) -> Compiled:
    program, threads = pickle.loads(recipe)
    return NATIVE.compile(program, Options(threads=threads))
