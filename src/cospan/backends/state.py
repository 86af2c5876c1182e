"""The state of an executable: which outputs feed which inputs, and the tensors that it holds for them."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from cospan.check.arguments import Entry, converted, flat_arguments, type_of
from cospan.check.lower import assemble
from cospan.ir.program import Signature
from cospan.support.errors import CheckError, CospanError
from cospan.types.patterns import Bindings, symbols_of
from cospan.types.tensors import DType, TensorType, Type, leaf_types, named_parts

Tensor = Any
"""An array of whichever library the back end computes with."""
Region = tuple[EllipsisType | slice, ...]


class Memory:
    """Where a back end keeps its tensors. These are NumPy's."""

    def tensors(self, type: Type, value: Any) -> list[Tensor]:
        """Those of a value that fits the type. They may share the value's memory."""
        return flat_arguments([type], [value])

    def owned(self, type: Type, value: Any) -> list[Tensor]:
        return list(map(np.array, self.tensors(type, value)))

    def zeros(self, shape: Sequence[Any], dtype: DType) -> Tensor:
        return np.zeros(shape, dtype.numpy)

    def copy_out(self, tensor: Tensor, dtype: DType) -> Any:
        return np.array(tensor)

    def resized(self, old: Tensor | None, type: TensorType, kept: Region | None) -> Tensor:
        """Zeros, but for a region of a tensor that is needed no more."""
        array = Memory.zeros(self, type.shape, type.dtype)
        if kept:
            array[kept] = self.copy_out(old, type.dtype)[kept]
        return self.owned(type, array)[0]

    def use_state(self, tensors: Sequence[Tensor]) -> None:
        """Is told when the state moves to other tensors, and gets none while some are missing."""


class _Held(NamedTuple):
    type: Type
    tensors: list[Tensor]


class State:
    """Whoever uses it holds its lock."""

    def __init__(self, signature: Signature, state: object, memory: Memory) -> None:
        self.lock = threading.RLock()
        self.is_spoiled = False
        self.feedback = _checked_feedback(signature, state)
        """Output positions by input position, in the order of the inputs."""
        self.passed = [port for port in range(len(signature.inputs)) if port not in self.feedback]
        self.fed: dict[int, int] = {}
        """For each output tensor that is fed back, the input tensor that it replaces."""
        self._types, self._memory = signature.inputs, memory
        self._held: dict[int, _Held] = {}
        if self.feedback:
            inputs, outputs = _leaf_ranges(signature.inputs), _leaf_ranges(signature.outputs)
            for taken, given in self.feedback.items():
                self.fed.update(zip(outputs[given], inputs[taken], strict=True))
            _STATES.add(self)

    @property
    def is_ready(self) -> bool:
        return len(self._held) == len(self.feedback)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for port in self.feedback for tensor in self._held[port].tensors]

    def solve(self, entry: Entry, types: tuple[Type, ...]) -> dict[str, int]:
        """The dims that arguments of these types and the state give. Missing state becomes zeros."""
        if not self.feedback:
            return entry.solve(types)
        known = dict(zip(self.passed, types, strict=True))
        held = self._completed(known)
        known |= {port: each.type for port, each in held.items()}
        sizes = entry.solve(tuple(known[port] for port in range(len(known))))
        if held is not self._held:
            self._hold(held)
        return sizes

    def joined(self, state: Sequence[Tensor], passed: Sequence[Tensor]) -> list[Tensor]:
        """All the input tensors, in the program's order."""
        held, rest = dict(zip(self.fed.values(), state)), iter(passed)
        return [held[leaf] if leaf in held else next(rest) for leaf in range(len(held) + len(passed))]

    def parted(self, outputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The next state, and the results."""
        return [outputs[leaf] for leaf in self.fed], [x for k, x in enumerate(outputs) if k not in self.fed]

    def advance(self, tensors: Sequence[Tensor]) -> None:
        """Takes the next state, from a back end that does not write it in place."""
        remaining = iter(tensors)
        for port in self.feedback:
            self._held[port].tensors[:] = itertools.islice(remaining, len(self._held[port].tensors))
        self.is_spoiled = False

    def _sizes_from(self, types: Mapping[int, Type]) -> dict[str, Any]:
        declared = tuple(self._types[port] for port in types)
        return Entry(Signature(declared, ())).solve(tuple(types.values()))

    def _completed(self, passed: Mapping[int, Type]) -> dict[int, _Held]:
        if self.is_spoiled:
            raise CospanError("a call stopped while it was writing the state: use set_state or reset_state")
        if self.is_ready:
            return self._held
        held = dict(self._held)
        bound = Bindings(self._sizes_from({**passed, **{port: each.type for port, each in held.items()}}))
        for port in (port for port in self.feedback if port not in held):
            type = bound.apply(self._types[port])
            for leaf, declared in zip(leaf_types(type), leaf_types(self._types[port])):
                if symbols_of([leaf]) or any(size < 0 for size in leaf.shape):
                    cause = f"the arguments do not tell the shape of the state {declared} at input {port}"
                    raise CheckError(f"{cause}: give it with set_state")
            held[port] = _Held(type, [self._memory.zeros(x.shape, x.dtype) for x in leaf_types(type)])
        return held

    def _hold(self, held: dict[int, _Held]) -> None:
        self._held = held
        self._memory.use_state(self.tensors if self.is_ready else [])

    def copy(self) -> dict[int, Any]:
        held, values = self._completed({}), {}
        for port in self.feedback:
            type, tensors = held[port]
            dtypes = (leaf.dtype for leaf in leaf_types(type))
            values[port] = assemble(type, map(self._memory.copy_out, tensors, dtypes))
        return values

    def set(self, values: Mapping[int, Any]) -> None:
        if not isinstance(values, Mapping) or any(port not in self.feedback for port in values):
            given = list(values) if isinstance(values, Mapping) else type(values).__name__
            ports = list(self.feedback)
            raise CheckError(f"set_state takes a dict by the input positions {ports}, not {given!s:.80}")
        values = {port: converted(self._types[port], value) for port, value in values.items()}
        types = {port: type_of(value) for port, value in values.items()}
        self._sizes_from(types)
        new = {port: _Held(types[port], self._memory.owned(types[port], x)) for port, x in values.items()}
        self._hold(new if self.is_spoiled else self._held | new)
        self.is_spoiled = False

    def resize(self, port: int, type: Type, kept: Region | None) -> None:
        """Gives one position other sizes, a tensor at a time, so that it is never in memory twice."""
        old = self._held[port].tensors if port in self._held else []
        self._hold({other: each for other, each in self._held.items() if other != port})
        tensors = [self._memory.resized(old.pop(0) if old else None, x, kept) for x in leaf_types(type)]
        self._hold(self._held | {port: _Held(type, tensors)})
        self.is_spoiled &= bool(kept) or len(self.feedback) > 1

    def reset(self) -> None:
        self._hold({})
        self.is_spoiled = False

    @contextmanager
    def borrowed(self) -> Iterator[Callable[[], None]]:
        """Lets calls that write in place work on a copy. It gives a function that rewinds that copy."""
        kept = self._held

        def rewind() -> None:
            for port, (_, tensors) in self._held.items():
                for number, tensor in enumerate(tensors):
                    tensor[...] = kept[port].tensors[number] if port in kept else 0

        def blank(type: Type) -> _Held:
            return _Held(type, [self._memory.zeros(leaf.shape, leaf.dtype) for leaf in leaf_types(type)])

        try:
            self._hold({port: blank(each.type) for port, each in kept.items()})
            yield rewind
        finally:
            self._hold(kept)

    def after_fork(self) -> None:
        """A thread that was in the middle of a call is gone, and has left the state half written."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock, self.is_spoiled = threading.RLock(), True


def _checked_feedback(signature: Signature, state: object) -> dict[int, int]:
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise CheckError(f"state is a dict such as {{0: 0}}, from inputs to outputs, not {state!r:.80}")
    feedback: dict[int, int] = {}
    for pair in state.items():
        for position, side, types in zip(pair, ("input", "output"), (signature.inputs, signature.outputs)):
            if type(position) is not int or not 0 <= position < len(types):
                raise CheckError(f"state names the {side} {position!r:.80}, but {signature} has no such")
        taken, given = signature.inputs[pair[0]], signature.outputs[pair[1]]
        if taken != given:
            raise CheckError(f"state feeds output {pair[1]}, {given}, to input {pair[0]}, which is {taken}")
        if not all(isinstance(part, TensorType) for _, part in named_parts(taken)):
            raise CheckError(f"state holds tensors and records of them, but input {pair[0]} is {taken}")
        if pair[1] in feedback.values():
            raise CheckError(f"state feeds output {pair[1]} to two inputs: return it twice")
        feedback[pair[0]] = pair[1]
    return dict(sorted(feedback.items()))


def _leaf_ranges(types: Sequence[Type]) -> list[range]:
    ends = [0, *itertools.accumulate(len(leaf_types(type)) for type in types)]
    return [range(*pair) for pair in itertools.pairwise(ends)]


_STATES: "weakref.WeakSet[State]" = weakref.WeakSet()


def _after_fork() -> None:
    for state in _STATES:
        state.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
