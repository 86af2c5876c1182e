"""Handing a diagram to another array library: to call it on that library's arrays, or to compile it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cospan.api.running import has_ragged_types, lowered_unless_placed
from cospan.backends.array_api.context import Faults, holds, size_at
from cospan.backends.array_api.devices import compiler_for
from cospan.backends.array_api.domain import Arrays, require_rules
from cospan.backends.array_api.finding import carried, family_of
from cospan.backends.array_api.library import Library
from cospan.backends.array_api.narrowed import needs_all_bits, positions
from cospan.check.arguments import Entry, as_array, type_of
from cospan.check.check import check
from cospan.check.parameters import flatten
from cospan.ir.program import Program
from cospan.ir.type_rules import EmptyReshape
from cospan.passes.derivatives.autograd import AUTOGRAD, stays_closed
from cospan.support.errors import CheckError, CospanError
from cospan.types.dims import Dim
from cospan.types.dtypes import as_dtype, i32
from cospan.types.patterns import with_zero_as
from cospan.types.tensors import RecordType, TensorType, Type

if TYPE_CHECKING:
    from cospan.api.diagram import Diagram

_MAX_PROGRAMS = 32


def run(
    diagram: Diagram,
    args: Sequence[Any],
    params: Mapping[str, Any] | None,
    library: Library,
    check_values: bool = True,
) -> Any:
    """The results, as the library's arrays. Without `check_values`, traced code ignores a stray index."""
    if len(args) != diagram.inputs:
        name = diagram.name or "the diagram"
        raise CheckError(f"{name} takes {diagram.inputs} arguments, but gets {len(args)}")
    values = flatten({} if params is None else params)
    program, sizes = _program(diagram, args, values, library)
    signature, narrows = program.signature, library.narrows()
    with library.scope():
        inputs = [leaf for type, arg in zip(signature.inputs, args) for leaf in carried(library, type, arg)]
        weights = [carried(library, type, values[path])[0] for path, type in signature.params.items()]
        if narrows:
            loads = {node.op["path"]: node.outputs[0] for node in program.steps if node.op.kind == "load"}
            inputs = [_restored(library, program, *pair) for pair in zip(program.inputs, inputs)]
            weights = [
                _restored(library, program, loads[path], x) if path in loads else x
                for path, x in zip(signature.params, weights)
            ]

    def compute(arrays: Sequence[Any]) -> list[Any]:
        bound, faults = dict(zip(signature.params, arrays[len(inputs) :])), Faults(library)
        results = Arrays(program, library, sizes, bound, faults, AUTOGRAD).results(arrays[: len(inputs)])
        if check_values:
            faults.settle()
        return results

    shapes = ([size_at(size, sizes) for size in program.types[wire].shape] for wire in program.outputs)
    with library.scope():
        outputs = library.across_devices(compute, [*inputs, *weights], shapes)
    if narrows:  # With its 64 bits off, JAX cannot index by an i64.
        small = positions(program)
        outputs = [library.cast(x, i32) if wire in small else x for x, wire in zip(outputs, program.outputs)]
    leaves = [library.leaving(x, program.types[wire].dtype) for x, wire in zip(outputs, program.outputs)]
    return Entry(signature).results(leaves, sizes)


def _restored(library: Library, program: Program, wire: int, x: Any) -> Any:
    """An argument in its declared dtype. One that `jax.jit` or the like has narrowed may have lost bits."""
    declared = program.types[wire].dtype
    if as_dtype(x.dtype) is declared:
        return x
    if library.is_traced(x) and needs_all_bits(program, wire):
        cause = f"an input is declared as {declared}, but JAX has made it {as_dtype(x.dtype)}"
        raise CospanError(f'{cause}: declare that, or call jax.config.update("jax_enable_x64", True)')
    return library.cast(x, declared)


def compile_for_device(
    diagram: Diagram,
    types: Sequence[Type],
    params: Mapping[str, Any] | None,
    state: Mapping[int, int] | None,
    threads: int | None,
    device: Any,
    optimized: Callable[[Program], Program],
    fast_math: bool,
) -> Any:
    from cospan.backends.array_api.compiled import DeviceCompiled

    if threads is not None:
        raise CheckError(f"threads= is for native code, so it cannot go with the device {device!r:.80}")
    program = lowered_unless_placed(diagram, types, params)
    if program is None or has_ragged_types(program.signature.inputs):
        kind = "placed" if program is None else "ragged"
        raise CheckError(f'a {kind} diagram compiles for the device "cpu" alone, not {device!r:.80}')
    compiler = compiler_for(device)
    return DeviceCompiled(optimized(program), params, state, compiler, fast_math)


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


def _program(
    diagram: Diagram, args: Sequence[Any], params: Mapping[str, Any], library: Library
) -> tuple[Program, dict[str, Any]]:
    """The program for these arguments, and the values of its dims."""
    param_types = {path: _param_type(value) for path, value in params.items()}
    typer = _Typer(symbolic=True)
    types = tuple(map(typer, args))
    try:
        program = _cached(diagram, types, param_types, library)
    except CheckError:
        if not typer.sizes:
            raise
    else:
        sizes = {"empty": 0, **typer.sizes}
        if all(holds(condition, sizes) for condition in program.signature.conditions):
            return program, sizes
        if not typer.sizes:
            Entry(program.signature).solve(types)
    # The program is not right for all sizes, so the framework must specialise on these.
    return _cached(diagram, tuple(map(_Typer(symbolic=False), args)), param_types, library), {"empty": 0}


def _param_type(value: Any) -> Any:
    if family_of(value):
        return _Typer(symbolic=False)(value)
    array = as_array(value)
    return type_of(array) if array.dtype.kind in "biufV" else None  # What nothing loads may be anything.


def _cached(
    diagram: Diagram, types: tuple[Type, ...], params: Mapping[str, Any], library: Library
) -> Program:
    programs: dict[Any, Program] = diagram.graph.memo.setdefault("foreign programs", {})
    key = types, library.narrows(), *params.items()
    if (program := programs.get(key)) is not None:
        return program
    if has_ragged_types(types):
        raise CheckError(f"ragged batches run on NumPy arrays, not on those of {library.name}")
    try:
        program = lowered_unless_placed(diagram, types, params, stays_closed)
    except EmptyReshape:
        symbolic = [with_zero_as(Dim("empty"), type) for type in types]
        program = lowered_unless_placed(diagram, symbolic, params, stays_closed)
    except CheckError:
        declared = check(diagram.graph, tolerant=True)
        wanted = declared.signature.params
        wider = tuple(_widened(library, *pair) for pair in zip(types, declared.inputs))
        wider_params = {path: _widened(library, type, wanted.get(path)) for path, type in params.items()}
        if (wider, wider_params) == (types, params):
            raise
        return _cached(diagram, wider, wider_params, library)
    if program is None:
        raise CheckError(f"a placed diagram runs on NumPy arrays, not on those of {library.name}")
    require_rules(program, library)
    if len(programs) >= _MAX_PROGRAMS:
        programs.clear()
    programs[key] = program
    return program


def _widened(library: Library, type: Any, declared: Any) -> Any:
    """A library that narrows has its 32-bit dtype stand for the one that is declared."""
    if isinstance(type, RecordType) and isinstance(declared, RecordType):
        return RecordType({n: _widened(library, t, declared.fields.get(n)) for n, t in type.fields.items()})
    if isinstance(type, TensorType) and getattr(getattr(declared, "dtype", None), "bits", 0) == 64:
        is_narrowed = library.narrows() and (declared.dtype.kind, 32) == (type.dtype.kind, type.dtype.bits)
        return type.with_dtype(declared.dtype) if is_narrowed else type
    return type
