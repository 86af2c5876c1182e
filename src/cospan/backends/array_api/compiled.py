"""A program compiled by a framework, with its weights and state kept on that framework's device."""

from collections.abc import Sequence
from typing import Any

from cospan.backends.array_api.context import Faults
from cospan.backends.array_api.devices import Compiler, compiler_for
from cospan.backends.array_api.domain import Arrays, require_rules, supports
from cospan.backends.array_api.finding import carried, family_of, foreign_arrays, has_foreign
from cospan.backends.array_api.library import Array, Fault
from cospan.backends.array_api.windows import WINDOWS
from cospan.backends.backend import Backend, Options, Params
from cospan.backends.executable import Compiled, Sizes
from cospan.backends.state import Memory
from cospan.check.parameters import flatten
from cospan.ir.program import Program
from cospan.support.errors import CheckError
from cospan.types.solve import read_dims
from cospan.types.tensors import DType, Type, f32, leaf_types


class _Device(Memory):
    def __init__(self, compiler: Compiler) -> None:
        self.library, self.scope = compiler.library, compiler.scope

    def tensors(self, type: Type, value: Any) -> list[Array]:
        return carried(self.library, type, value)

    def owned(self, type: Type, value: Any) -> list[Array]:
        with self.scope():
            tensors = self.tensors(type, value)
            return list(map(self.library.copy, tensors)) if has_foreign([value]) else tensors

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        with self.scope():
            return self.library.full(shape, 0, dtype)

    def copy_out(self, tensor: Array, dtype: DType) -> Any:
        with self.scope():
            return self.library.to_numpy(self.library.leaving(self.library.copy(tensor), dtype))


class OnDevice(Compiled):
    """Results are NumPy arrays, unless an argument is one of the framework's."""

    def __init__(self, program: Program, options: Options, compiler: Compiler) -> None:
        self._program, self._compiler, self._library = program, compiler, compiler.library
        require_rules(program, self._library)
        super().__init__(signature := program.signature, options.state, memory := _Device(compiler))
        # A dim that is read from an axis can stay symbolic for the framework. The others are passed.
        self._axes = read_dims([program.types[wire].shape for wire in program.inputs]).axes
        self._other_dims = sorted(self._entry.dims.keys() - self._axes.keys())
        self._dtypes = [leaf.dtype for type in self._entry.signature.outputs for leaf in leaf_types(type)]
        self._faults: list[Fault] = []
        values = flatten(options.params or {})
        self._params = [memory.owned(type, values[path])[0] for path, type in signature.params.items()]
        self._zero = None if options.fast_math else memory.zeros((), f32)
        self._function = compiler.compiled(self._traced, program)

    @property
    def device(self) -> Any:
        """The framework's device."""
        return self._library.device

    def _traced(
        self,
        state: list[Array],
        params: list[Array],
        passed: list[Array],
        given: tuple[int, ...],
        zero: Array,
    ) -> tuple[list[Array], list[Array], Array]:
        """What the framework compiles. It gives the next state, the results, and the code of a fault."""
        inputs = self._state.joined(state, passed)
        sizes = dict(zip(self._other_dims, given))
        sizes |= {name: inputs[leaf].shape[axis] for name, (leaf, axis) in self._axes.items()}
        faults = Faults(self._library, self._faults)
        bound = dict(zip(self.signature.params, params))
        outputs = Arrays(self._program, self._library, sizes, bound, faults, zero=zero).results(inputs)
        return *self._state.parted(outputs), faults.current()

    def apply(self, args: Sequence[Any], params: Params = None) -> Any:
        with self._state.lock, self._compiler.scope():
            return super().apply(args)

    def _step(
        self, state: list[Array], passed: list[Array], sizes: Sizes, params: Params
    ) -> tuple[list[Array], list[Array]]:
        given = tuple(map(sizes.get, self._other_dims))
        state, results, code = self._function(state, self._params, passed, given, self._zero)
        if self._faults and (number := int(code)):
            kind, message = self._faults[number - 1]
            raise kind(message)
        return state, results

    def _results(self, tensors: Sequence[Array], sizes: Sizes, args: Sequence[Any]) -> Any:
        library = self._library
        results = list(map(library.leaving, tensors, self._dtypes))
        stays = any(family_of(array) == library.name for array in foreign_arrays(args))
        return self._entry.results(results if stays else list(map(library.to_numpy, results)), sizes)

    def __repr__(self) -> str:
        return f"<compiled by {self._library.name} for {self.device} {self.signature}>"


def backend_for(device: object) -> Backend[Compiled]:
    def compile(program: Program, options: Options) -> Compiled:
        if options.threads is not None:
            raise CheckError(f"threads= is for native code, so it cannot go with the device {device!r:.80}")
        return OnDevice(program, options, compiler_for(device))

    alone = f'diagram compiles for the device "cpu" alone, not {device!r:.80}'
    refusals = {kind: f"a {kind} {alone}" for kind in ("placed", "ragged")}
    return Backend(str(device), compile, supports, lambda op: op.kind in WINDOWS, refusals)
