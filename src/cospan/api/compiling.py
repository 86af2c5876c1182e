"""Handing a diagram to a compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cospan.api.running import has_ragged_types, lowered_unless_placed
from cospan.api.sources import remember
from cospan.backends.llvm.compiled import Compiled
from cospan.backends.llvm.runtime.threads import set_thread_count, thread_count
from cospan.ir.program import Program
from cospan.passes.simplify.optimize import optimize_program
from cospan.passes.simplify.stats import RewriteStats
from cospan.types.tensors import Type

if TYPE_CHECKING:
    from cospan.api.diagram import Diagram

__all__ = ["Compiled", "set_thread_count", "thread_count"]


def compile_diagram(
    diagram: Diagram,
    types: Sequence[Type],
    params: Mapping[str, Any] | None,
    state: Mapping[int, int] | None,
    threads: int | None,
    device: str | None,
    optimize: bool,
    reorder: bool,
    fast_math: bool,
) -> Any:
    stats = RewriteStats()

    def optimized(program: Program) -> Program:
        if not optimize:
            return program
        return optimize_program(program, reorder=reorder, fast_math=fast_math, stats=stats)

    if device is not None and str(device) != "cpu":
        from cospan.api import foreign

        return foreign.compile_for_device(
            diagram, types, params, state, threads, device, optimized, fast_math
        )
    program = lowered_unless_placed(diagram, types, params)
    if program is None:
        from cospan.api import protocol

        return protocol.compile_placed(diagram, types, params, state, threads)
    kind: type[Compiled] = Compiled
    if has_ragged_types(program.signature.inputs):
        from cospan.dialects.ragged.calling import with_named_batch
        from cospan.dialects.ragged.compiled import RaggedCompiled

        kind, program = RaggedCompiled, with_named_batch(diagram, program, params)
    compiled = kind(optimized(program), params, state, threads, fast_math)
    compiled._note_rules(stats.fired)
    if not state:
        remember(compiled, diagram, types, params)
    return compiled
