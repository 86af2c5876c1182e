"""The state of a compiled program: which outputs feed which inputs, and the arrays that hold them."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cospan.backends.llvm.running.machine import Machine
from cospan.backends.llvm.running.memory import Array
from cospan.check.arguments import Entry
from cospan.check.lower import assemble
from cospan.ir.program import Signature
from cospan.support.errors import CheckError, CospanError
from cospan.types.dims import substitute
from cospan.types.tensors import RecordType, TensorType, Type, leaf_types


def checked_feedback(signature: Signature, state: Any) -> dict[int, int]:
    """`state=` as output positions by input position, in the order of the inputs."""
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
        if not _holds_only_tensors(taken):
            raise CheckError(f"state holds tensors and records of them, but input {pair[0]} is {taken}")
        if pair[1] in feedback.values():
            raise CheckError(f"state feeds output {pair[1]} to two inputs: return it twice")
        feedback[pair[0]] = pair[1]
    return dict(sorted(feedback.items()))


def _holds_only_tensors(type: Type) -> bool:
    if isinstance(type, RecordType):
        return all(map(_holds_only_tensors, type.fields.values()))
    return isinstance(type, TensorType)


def _leaf_ranges(types: Sequence[Type]) -> list[range]:
    ends = [0, *itertools.accumulate(len(leaf_types(type)) for type in types)]
    return [range(*pair) for pair in itertools.pairwise(ends)]


def leaf_feedback(signature: Signature, feedback: Mapping[int, int]) -> dict[int, int]:
    """For each output tensor that is fed back, the input tensor that it replaces."""
    inputs, outputs = _leaf_ranges(signature.inputs), _leaf_ranges(signature.outputs)
    return dict(
        pair for taken, given in feedback.items() for pair in zip(outputs[given], inputs[taken], strict=True)
    )


class State:
    """Whoever uses it holds its lock."""

    def __init__(self, signature: Signature, positions: Sequence[int], machine: Machine) -> None:
        self.lock = threading.RLock()
        self.is_spoiled = False
        self._types = signature.inputs
        self._positions = positions
        self._machine = machine
        self._arrays: dict[int, list[Array]] = {}
        ranges = _leaf_ranges(self._types)
        self._passed = [position for position in range(len(self._types)) if position not in positions]
        self._passed_leaves = [leaf for position in self._passed for leaf in ranges[position]]
        if positions:
            _STATES.add(self)

    @property
    def is_ready(self) -> bool:
        return len(self._arrays) == len(self._positions)

    def bind(self, entry: Entry, args: Sequence[Any]) -> tuple[list[Array], dict[str, int]]:
        """The arguments' tensors, and the dims that they and the state give. Missing state becomes zeros."""
        self._refuse_if_spoiled()
        passed = dict(zip(self._passed, args, strict=True))
        arrays = self._arrays if self.is_ready else self._completed(passed)
        values = passed | self._values(arrays)
        leaves, sizes = entry.bind([values[position] for position in range(len(self._types))])
        if arrays is not self._arrays:
            self._use(arrays)
        return [leaves[leaf] for leaf in self._passed_leaves], sizes

    def _values(self, arrays: Mapping[int, list[Array]]) -> dict[int, Any]:
        return {
            position: assemble(self._types[position], iter(leaves)) for position, leaves in arrays.items()
        }

    def _partly_bound(self, values: Mapping[int, Any]) -> tuple[list[Array], dict[str, int]]:
        return Entry(Signature(tuple(self._types[position] for position in values), ())).bind(
            list(values.values())
        )

    def _completed(self, passed: Mapping[int, Any]) -> dict[int, list[Array]]:
        _, sizes = self._partly_bound({**passed, **self._values(self._arrays)})
        arrays = dict(self._arrays)
        for position in (position for position in self._positions if position not in arrays):
            arrays[position] = []
            for leaf in leaf_types(self._types[position]):
                shape = [
                    size for size in (substitute(size, sizes) for size in leaf.shape) if isinstance(size, int)
                ]
                if len(shape) < len(leaf.shape) or min(shape, default=0) < 0:
                    cause = f"the arguments do not tell the shape of the state {leaf} at input {position}"
                    raise CheckError(f"{cause}: give it with set_state")
                arrays[position].append(self._machine.new_state(shape, leaf.dtype.numpy))
        return arrays

    def _use(self, arrays: dict[int, list[Array]]) -> None:
        self._arrays = arrays
        ready = self.is_ready
        self._machine.use_state(
            [leaf for position in self._positions for leaf in arrays[position]] if ready else []
        )

    def _refuse_if_spoiled(self) -> None:
        if self.is_spoiled:
            raise CospanError("a call stopped while it was writing the state: use set_state or reset_state")

    def copy(self) -> dict[int, Any]:
        self._refuse_if_spoiled()
        arrays = self._arrays if self.is_ready else self._completed({})
        return self._values(
            {position: [leaf.copy() for leaf in arrays[position]] for position in self._positions}
        )

    def set(self, values: Mapping[int, Any]) -> None:
        if not isinstance(values, Mapping) or any(position not in self._positions for position in values):
            given = list(values) if isinstance(values, Mapping) else type(values).__name__
            cause = (
                f"set_state takes a dict by the input positions {list(self._positions)}, not {given!s:.80}"
            )
            raise CheckError(cause)
        leaves = iter(self._partly_bound(values)[0])
        arrays = {} if self.is_spoiled else dict(self._arrays)
        for position in values:
            arrays[position] = [self._owned(next(leaves)) for _ in leaf_types(self._types[position])]
        self._use(arrays)
        self.is_spoiled = False

    def _owned(self, array: Array) -> Array:
        copy = self._machine.new_state(array.shape, array.dtype)
        copy[...] = array
        return copy

    def reset(self) -> None:
        self._use({})
        self.is_spoiled = False

    @contextmanager
    def borrowed(self) -> Iterator[Callable[[], None]]:
        """Lets calls work on a copy of the state. It gives a function that rewinds that copy."""
        kept = self._arrays

        def rewind() -> None:
            for position, leaves in self._arrays.items():
                for number, leaf in enumerate(leaves):
                    leaf[...] = kept[position][number] if position in kept else 0

        try:
            self._use({position: list(map(self._owned, leaves)) for position, leaves in kept.items()})
            yield rewind
        finally:
            self._use(kept)

    def after_fork(self) -> None:
        """A thread that was in the middle of a call is gone, and has left the state half written."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock, self.is_spoiled = threading.RLock(), True


_STATES: "weakref.WeakSet[State]" = weakref.WeakSet()


def _after_fork() -> None:
    for state in _STATES:
        state.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
