"""A program as it is called, on any back end: arguments in, results out, and state in between."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cospan.backends.backend import Params
from cospan.backends.state import Memory, Region, State, Tensor
from cospan.check.arguments import Entry, converted, in_order, type_of
from cospan.ir.program import Program, Signature
from cospan.support.errors import CheckError, CospanError
from cospan.types.results import Result
from cospan.types.tensors import Type

if TYPE_CHECKING:
    from cospan.backends.llvm.explain import Explanation

Sizes = Mapping[str, int]


class Executable:
    """Tests the arguments, finds the dims, holds the state and shapes the results, around `execute`."""

    def __init__(
        self,
        signature: Signature,
        state: Mapping[int, int] | None = None,
        memory: Memory | None = None,
        in_words: Program | None = None,
    ) -> None:
        """`in_words` is a program whose sizes will be computed in 64 bits, which they must then fit."""
        self.signature = signature
        """The types of all the inputs, outputs and parameters, those of the state among them."""
        self._memory = memory or Memory()
        self._state = State(signature, state, self._memory)
        self._takes = [signature.inputs[port] for port in self._state.passed]
        if fed := self._state.feedback.values():
            gives = tuple(type for port, type in enumerate(signature.outputs) if port not in fed)
            signature = replace(signature, outputs=gives)
        self._entry = Entry(signature, in_words)

    def execute(self, inputs: Sequence[Tensor], sizes: Sizes, params: Params) -> Sequence[Tensor]:
        """A tensor for each output of the program, from one for each input. `params` came with the call."""
        raise NotImplementedError

    def apply(self, args: Sequence[Any], params: Params = None) -> Result:
        """What the user gets for these arguments."""
        state = self._state
        if not state.feedback:
            passed, sizes = self._bind(args)
            return self._results(self._step([], passed, sizes, params)[1], sizes, args)
        with state.lock:
            passed, sizes = self._bind(args)
            state.is_spoiled = True
            held, results = self._step(state.tensors, passed, sizes, params)
            state.advance(held)
        return self._results(results, sizes, args)

    def _bind(self, args: Sequence[Any]) -> tuple[list[Tensor], Sizes]:
        """The arguments' tensors, and the value of each dim. Raises CheckError if they do not fit."""
        takes = self._takes
        if len(args) != len(takes):
            types = ", ".join(map(str, takes))
            raise CheckError(f"this takes {len(takes)} arguments ({types}), but gets {len(args)}")
        values = list(map(converted, takes, args))
        sizes = self._state.solve(self._entry, tuple(map(type_of, values)))
        return [tensor for part in map(self._memory.tensors, takes, values) for tensor in part], sizes

    def _step(
        self, state: list[Tensor], passed: list[Tensor], sizes: Sizes, params: Params
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The next state, and the results."""
        return self._state.parted(self.execute(self._state.joined(state, passed), sizes, params))

    def _results(self, tensors: Sequence[Tensor], sizes: Sizes, args: Sequence[Any]) -> Result:
        result: Result = self._entry.results(tensors, sizes)
        return result


class Compiled(Executable):
    """Compiled code for a diagram, called like the diagram but without the inputs that hold state."""

    names: Sequence[str] = ()
    """Those of its arguments, by which it also takes them."""

    def __call__(self, /, *args: Any, **named: object) -> Result:
        return self.apply(in_order(self.names, args, named) if named else args)

    def _fitting(self, args: Sequence[Any]) -> Compiled:
        """Itself, unless it would refuse these arguments."""
        self._bind(args)
        return self

    def _fits(self, args: Sequence[Any]) -> bool:
        try:
            return self._fitting(args) is self
        except CheckError:
            return False

    @property
    def state(self) -> dict[int, Result]:
        """A copy of the state, by input position."""
        with self._state.lock:
            return self._state.copy()

    def set_state(self, values: Mapping[int, Any]) -> None:
        """Copies values into the state, by input position. The other positions stay as they are."""
        with self._state.lock:
            self._state.set(values)

    def _resize_state(self, port: int, type: Type, kept: Region | None) -> None:
        with self._state.lock:
            self._state.resize(port, type, kept)

    def reset_state(self) -> None:
        """Makes the state zeros again, shaped by the next call."""
        with self._state.lock:
            self._state.reset()

    def explain(self, *args: Any) -> Explanation:
        """Which boxes fused into which kernels; with arguments, their times too. The state stays as it is."""
        raise CospanError(f"explain is for one native program, which this is not: {self}")

    def __repr__(self) -> str:
        return f"<compiled {self.signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        hint = "pickle the diagram, and compile it where it arrives; on Dask, use interop.dask.map_rows"
        raise TypeError(f"machine code cannot be pickled: {hint}")
