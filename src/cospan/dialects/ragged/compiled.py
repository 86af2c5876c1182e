"""Native code for a diagram whose inputs are ragged."""

from collections.abc import Mapping
from typing import Any

from cospan.backends.llvm.compiled import Compiled
from cospan.backends.llvm.explain import Explanation
from cospan.backends.llvm.running.state import checked_feedback
from cospan.dialects.ragged.boundary import Boundary, is_ragged_type, pack
from cospan.ir.program import Program
from cospan.support.errors import CheckError


class RaggedCompiled(Compiled):
    """The packed program, compiled once for all lengths, which takes and gives `Ragged` values."""

    def __init__(
        self,
        program: Program,
        params: Mapping[str, Any] | None,
        state: Mapping[int, int] | None,
        threads: int | None,
        fast_math: bool,
    ) -> None:
        feedback = checked_feedback(program.signature, state)
        for port in feedback:
            if is_ragged_type(type_ := program.signature.inputs[port]):
                raise CheckError(f"state cannot be ragged, but input {port} is {type_}")
        packed = pack(program)
        super().__init__(packed.program, params, feedback, threads, fast_math)
        self.signature = program.signature
        self._boundary = Boundary(packed, feedback)

    def __call__(self, *args: Any) -> Any:
        dense, sizes = self._boundary.arguments(args)
        return self._boundary.results(super().__call__(*dense), sizes)

    def explain(self, *args: Any) -> Explanation:
        return super().explain(*self._boundary.arguments(args)[0]) if args else super().explain()
