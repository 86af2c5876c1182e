"""Calling a program on the arrays of another library, node by node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from cospan.backends.array_api.context import Faults, holds, size_at
from cospan.backends.array_api.domain import Arrays, Autograd, require_rules, supports
from cospan.backends.array_api.finding import carried, family_of
from cospan.backends.array_api.library import Library
from cospan.backends.array_api.narrowed import needs_all_bits, positions
from cospan.backends.array_api.peepholes import with_linear_layers
from cospan.backends.backend import Backend, Options
from cospan.backends.executable import Executable
from cospan.check.arguments import Entry, param_type_of, type_of
from cospan.check.check import check
from cospan.check.lower import Keep
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Program
from cospan.support.errors import CheckError, CospanError
from cospan.types.dims import Dim
from cospan.types.tensors import DType, RecordType, TensorType, Type, as_dtype, i32


class OnArrays(Executable):
    """The framework sees each operation, so that its own transformations work on a call."""

    def __init__(self, library: Library, autograd: Autograd, program: Program, options: Options) -> None:
        require_rules(program, library)
        super().__init__(program.signature)
        self._program, self._library, self._autograd = with_linear_layers(program), library, autograd

    def run(
        self, args: Sequence[Any], params: Mapping[str, Any], sizes: Mapping[str, Any], check_values: bool
    ) -> Any:
        """`sizes` may be the framework's own symbols."""
        program, library, signature = self._program, self._library, self.signature
        narrows = library.narrows()
        with library.scope():
            inputs = [
                leaf for type, arg in zip(signature.inputs, args) for leaf in carried(library, type, arg)
            ]
            weights = [carried(library, type, params[path])[0] for path, type in signature.params.items()]
            if narrows:
                loads = {node.op["path"]: node.outputs[0] for node in program.steps if node.op.kind == "load"}
                inputs = [_restored(library, program, *pair) for pair in zip(program.inputs, inputs)]
                weights = [
                    _restored(library, program, loads[path], x) if path in loads else x
                    for path, x in zip(signature.params, weights)
                ]

        def compute(arrays: Sequence[Any]) -> list[Any]:
            bound, faults = dict(zip(signature.params, arrays[len(inputs) :])), Faults(library)
            results = Arrays(program, library, sizes, bound, faults, self._autograd).results(
                arrays[: len(inputs)]
            )
            if check_values:
                faults.settle()
            return results

        shapes = ([size_at(size, sizes) for size in program.types[wire].shape] for wire in program.outputs)
        with library.scope():
            outputs = library.across_devices(compute, [*inputs, *weights], shapes)
        if narrows:  # With its 64 bits off, JAX cannot index by an i64.
            small = positions(program)
            outputs = [
                library.cast(x, i32) if wire in small else x for x, wire in zip(outputs, program.outputs)
            ]
        leaves = [library.leaving(x, program.types[wire].dtype) for x, wire in zip(outputs, program.outputs)]
        return self._entry.results(leaves, sizes)


Build = Callable[[Sequence[Type], Mapping[str, Any]], OnArrays]
"""From the types of the arguments and of the parameters."""


def backend_for(library: Library, keeps: Keep, autograd: Autograd) -> Backend[OnArrays]:
    only = f"on NumPy arrays, not on those of {library.name}"
    refusals = {"placed": f"a placed diagram runs {only}", "ragged": f"ragged batches run {only}"}
    return Backend(library.name, partial(OnArrays, library, autograd), supports, keeps, refusals)


def _restored(library: Library, program: Program, wire: int, x: Any) -> Any:
    """An argument in its declared dtype. One that `jax.jit` or the like has narrowed may have lost bits."""
    declared = program.types[wire].dtype
    if as_dtype(x.dtype) is declared:
        return x
    if library.is_traced(x) and needs_all_bits(program, wire):
        cause = f"an input is declared as {declared}, but JAX has made it {as_dtype(x.dtype)}"
        raise CospanError(f'{cause}: declare that, or call jax.config.update("jax_enable_x64", True)')
    return library.cast(x, declared)


class _Typer:
    """Finds the types of arguments. A size that a framework keeps symbolic becomes a dim."""

    def __init__(self, symbolic: bool) -> None:
        self.symbolic = symbolic
        self.sizes: dict[str, Any] = {}
        self._names: dict[str, str] = {}

    def __call__(self, value: Any) -> Type:
        if isinstance(value, Mapping):
            return RecordType({name: self(part) for name, part in value.items()})
        if family_of(value):
            return TensorType(as_dtype(value.dtype), map(self._size, value.shape))
        return type_of(value)

    def _size(self, size: Any) -> Any:
        if isinstance(size, int) or not self.symbolic:
            return int(size)
        name = self._names.setdefault(str(size), f"n{len(self._names)}")
        self.sizes[name] = size
        return Dim(name)


def specialised(
    build: Build, graph: Graph[Op], args: Sequence[Any], params: Mapping[str, Any], library: Library
) -> tuple[OnArrays, dict[str, Any]]:
    """The executable for these arguments, and the values of its dims."""
    exact, typer = _Typer(symbolic=False), _Typer(symbolic=True)
    param_types = {path: exact(x) if family_of(x) else param_type_of(x) for path, x in params.items()}
    types = tuple(map(typer, args))
    try:
        executable = _built(build, graph, types, param_types, library)
    except CheckError:
        if not typer.sizes:
            raise
    else:
        sizes = {"empty": 0, **typer.sizes}
        if all(holds(condition, sizes) for condition in executable.signature.conditions):
            return executable, sizes
        if not typer.sizes:
            Entry(executable.signature).solve(types)
    # The program is not right for all sizes, so the framework must specialise on these.
    return _built(build, graph, tuple(map(exact, args)), param_types, library), {"empty": 0}


def _built(
    build: Build, graph: Graph[Op], types: tuple[Type, ...], params: Mapping[str, Any], library: Library
) -> OnArrays:
    try:
        return build(types, params)
    except CheckError:
        declared = check(graph, tolerant=True)
        wanted = declared.signature.params
        wider = tuple(_widened(library, *pair) for pair in zip(types, declared.inputs))
        wider_params = {path: _widened(library, type, wanted.get(path)) for path, type in params.items()}
        if (wider, wider_params) == (types, params):
            raise
        return build(wider, wider_params)


def _widened(library: Library, type: Any, declared: Any) -> Any:
    """A library that narrows has its 32-bit dtype stand for the one that is declared."""
    if isinstance(type, RecordType) and isinstance(declared, RecordType):
        return RecordType({n: _widened(library, t, declared.fields.get(n)) for n, t in type.fields.items()})
    if isinstance(type, TensorType) and isinstance(wide := getattr(declared, "dtype", None), DType):
        is_half = (wide.kind, wide.part.bits, type.dtype.part.bits) == (type.dtype.kind, 64, 32)
        is_narrowed = is_half and library.narrows()
        return type.with_dtype(declared.dtype) if is_narrowed else type
    return type
