"""A program compiled by a framework, with its weights and state kept on that framework's device."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from cospan.backends.array_api.context import Faults
from cospan.backends.array_api.devices import Compiler
from cospan.backends.array_api.domain import Arrays, require_rules
from cospan.backends.array_api.finding import carried, family_of, foreign_arrays
from cospan.backends.array_api.library import Array, Fault
from cospan.backends.llvm.running.state import checked_feedback
from cospan.check.arguments import Entry, converted, type_of
from cospan.check.lower import assemble
from cospan.check.parameters import flatten
from cospan.ir.program import Program, Signature
from cospan.support.errors import CheckError, CospanError
from cospan.types.dims import Dim
from cospan.types.dtypes import f32
from cospan.types.patterns import Bindings, symbols_of
from cospan.types.tensors import Type, leaf_types

Leaves = dict[int, list[Array]]
"""The tensors of some inputs or outputs, by position."""


class DeviceCompiled:
    """Called like `Compiled`. Results are NumPy arrays, unless an argument is one of the framework's."""

    def __init__(
        self,
        program: Program,
        params: Mapping[str, Any] | None,
        state: Mapping[int, int] | None,
        compiler: Compiler,
        fast_math: bool = False,
    ) -> None:
        self.signature = signature = program.signature
        """The types of all the inputs and outputs, those of the state among them."""
        self._program, self._compiler, self._library = program, compiler, compiler.library
        require_rules(program, self._library)
        self._feedback = checked_feedback(signature, state)
        self._passed = [
            position for position in range(len(signature.inputs)) if position not in self._feedback
        ]
        self._given = [p for p in range(len(signature.outputs)) if p not in self._feedback.values()]
        gives = tuple(signature.outputs[position] for position in self._given)
        self._entry = Entry(Signature(signature.inputs, gives, signature.params, signature.conditions))
        self._axes = _axes_of_dims(program)
        self._other_dims = sorted(set(symbols_of(signature.inputs)) - set(self._axes))
        self._lock = threading.RLock()
        self._state: Leaves = {}
        self._state_types: dict[int, Type] = {}
        self._is_spoiled = False
        self._faults: list[Fault] = []
        values = flatten({} if params is None else params)
        with compiler.scope():
            self._params = [self._owned(type, values[path])[0] for path, type in signature.params.items()]
            self._zero = None if fast_math else self._library.full((), 0, f32)
        self._function = compiler.compiled(self._traced, program)

    @property
    def device(self) -> Any:
        """The framework's device."""
        return self._library.device

    def _traced(
        self,
        state: list[list[Array]],
        params: list[Array],
        passed: list[list[Array]],
        given: tuple[int, ...],
        zero: Array,
    ) -> tuple[list[list[Array]], list[Array], Array]:
        """What the framework compiles. It gives the next state, the results, and the code of a fault."""
        by_position = dict(zip([*self._feedback, *self._passed], [*state, *passed]))
        inputs = [leaf for position in sorted(by_position) for leaf in by_position[position]]
        sizes = dict(zip(self._other_dims, given))
        sizes |= {name: inputs[leaf].shape[axis] for name, (leaf, axis) in self._axes.items()}
        faults = Faults(self._library, self._faults)
        bound = dict(zip(self.signature.params, params))
        run = Arrays(
            self._program,
            self._library,
            sizes,
            bound,
            faults,
            zero=zero,
        )
        remaining = iter(run.results(inputs))
        outputs = [[next(remaining) for _ in leaf_types(type)] for type in self.signature.outputs]
        results = [leaf for position in self._given for leaf in outputs[position]]
        return [outputs[position] for position in self._feedback.values()], results, faults.current()

    def __call__(self, *args: Any) -> Any:
        declared, library = self.signature.inputs, self._library
        if len(args) != len(self._passed):
            takes = ", ".join(str(declared[position]) for position in self._passed)
            raise CheckError(f"this takes {len(self._passed)} arguments ({takes}), but gets {len(args)}")
        values = {position: converted(declared[position], arg) for position, arg in zip(self._passed, args)}
        types = {position: type_of(value) for position, value in values.items()}
        with self._lock, self._compiler.scope():
            state, state_types = self._completed(types)
            sizes = self._entry.solve(tuple(type for _, type in sorted((types | state_types).items())))
            passed = [carried(library, declared[position], value) for position, value in values.items()]
            held = [state[position] for position in self._feedback]
            self._is_spoiled = bool(state)
            held, leaves, code = self._function(
                held, self._params, passed, tuple(map(sizes.get, self._other_dims)), self._zero
            )
            if self._faults and (number := int(code)):
                kind, message = self._faults[number - 1]
                raise kind(message)
            self._state, self._state_types, self._is_spoiled = (
                dict(zip(self._feedback, held)),
                state_types,
                False,
            )
            stays = any(family_of(array) == library.name for array in foreign_arrays(args))
            results = self._leaving(self._entry.signature.outputs, leaves, to_numpy=not stays)
        return self._entry.results(results, sizes)

    def _leaving(self, types: Sequence[Type], leaves: Sequence[Array], to_numpy: bool) -> list[Any]:
        dtypes = [leaf.dtype for type in types for leaf in leaf_types(type)]
        results = list(map(self._library.leaving, leaves, dtypes))
        return list(map(self._library.to_numpy, results)) if to_numpy else results

    def _owned(self, type: Type, value: Any) -> list[Array]:
        leaves = carried(self._library, type, value)
        return list(map(self._library.copy, leaves)) if any(True for _ in foreign_arrays([value])) else leaves

    def _sizes_from(self, types: Mapping[int, Type]) -> dict[str, int]:
        declared = tuple(self.signature.inputs[position] for position in types)
        return Entry(Signature(declared, ())).solve(tuple(types.values()))

    def _completed(self, passed: Mapping[int, Type]) -> tuple[Leaves, dict[int, Type]]:
        """The state and its types, with zeros where there is none yet."""
        if self._is_spoiled:
            raise CospanError("a call stopped while it was writing the state: use set_state or reset_state")
        state, types = dict(self._state), dict(self._state_types)
        for position in self._feedback.keys() - state.keys():
            sizes: dict[str, Any] = self._sizes_from({**passed, **types})
            types[position] = type = Bindings(dict(sizes)).apply(self.signature.inputs[position])
            if symbols_of([type]):
                cause = f"the arguments do not tell the shape of the state {type} at input {position}"
                raise CheckError(f"{cause}: give it with set_state")
            state[position] = [self._library.full(leaf.shape, 0, leaf.dtype) for leaf in leaf_types(type)]
        return state, types

    @property
    def state(self) -> dict[int, Any]:
        """A copy of the state in NumPy arrays, by input position."""
        with self._lock, self._compiler.scope():
            state, types = self._completed({})
            copies = {
                p: self._leaving([types[p]], list(map(self._library.copy, state[p])), True) for p in state
            }
        return {position: assemble(types[position], iter(copies[position])) for position in self._feedback}

    def set_state(self, values: Mapping[int, Any]) -> None:
        """Copies values into the state, by input position. The other positions stay as they are."""
        if not isinstance(values, Mapping) or any(position not in self._feedback for position in values):
            given = list(values) if isinstance(values, Mapping) else type(values).__name__
            positions = list(self._feedback)
            raise CheckError(f"set_state takes a dict by the input positions {positions}, not {given!s:.80}")
        values = {position: converted(self.signature.inputs[position], v) for position, v in values.items()}
        types = {position: type_of(value) for position, value in values.items()}
        self._sizes_from(types)
        with self._lock, self._compiler.scope():
            if self._is_spoiled:
                self.reset_state()
            self._state |= {position: self._owned(types[position], v) for position, v in values.items()}
            self._state_types |= types

    def reset_state(self) -> None:
        """Makes the state zeros again, shaped by the next call."""
        with self._lock:
            self._state, self._state_types, self._is_spoiled = {}, {}, False

    def __repr__(self) -> str:
        return f"<compiled by {self._library.name} for {self.device} {self.signature}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "compiled code cannot be pickled: pickle the diagram, and compile it where it arrives"
        )


def _axes_of_dims(program: Program) -> dict[str, tuple[int, int]]:
    """For each dim that is a whole axis, an input and that axis. Read from there, it can stay symbolic."""
    return {
        size.name: (leaf, axis)
        for leaf, wire in enumerate(program.inputs)
        for axis, size in enumerate(program.types[wire].shape)
        if isinstance(size, Dim) and size.name
    }
