"""The whole model: its inputs, its weights and its conditions, and the diagram around them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode

from cospan.api.diagram import Configurable, boxed
from cospan.check.arguments import Array, as_array
from cospan.check.naming import as_new_layers
from cospan.check.parameters import loads
from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.graph.collector import paused_collector
from cospan.interop.importing.arranging import arranged
from cospan.interop.importing.facts import Refusal
from cospan.interop.pytorch.aliasing import Tensor
from cospan.interop.pytorch.archive import read_archive
from cospan.interop.pytorch.exporting import Call, evaluating, exported, exported_training, types_in
from cospan.interop.pytorch.modes import merged
from cospan.interop.pytorch.probing import Probe, holds, is_about_small_sizes
from cospan.interop.pytorch.program import Port, Program, mapped, of_exported, ports
from cospan.interop.pytorch.sizes import Sizes, dtype_of_torch, expression, is_about_one
from cospan.interop.pytorch.translation import SYMBOLIC, Translation
from cospan.ir.structure import call_op
from cospan.support.errors import (
    CheckError,
    CospanError,
    FormatError,
    Undecidable,
    caller,
    counted,
    suggestion,
)
from cospan.support.progress import progress_bar
from cospan.types.claims import Condition, simplify_conditions
from cospan.types.dims import Dim
from cospan.types.patterns import Clash, match, symbols_of
from cospan.types.tensors import RecordType, TensorType, Type

Imported = tuple[Configurable, dict[str, Array]]


def imported(source: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Imported:
    with paused_collector(sys.maxsize):
        if isinstance(source, torch.nn.Module):
            return _of_module(source, args, keywords)
        if isinstance(source, str | os.PathLike):
            program = read_archive(source)
        elif isinstance(source, torch.export.ExportedProgram):
            program = of_exported(source)
            if not getattr(program.environment, "guards", ()):  # It was loaded, and has them as text.
                program.assume(source._guards_code)
        else:
            kinds = "a torch.nn.Module, an ExportedProgram or the path of a .pt2 file"
            raise CheckError(f"from_torch needs {kinds}, not {source!r:.80}")
        importer = Importer(program, _in_order(program, args, keywords), with_ranges=True)
        return importer.diagram(importer.guards), importer.weights.arrays


def _of_module(module: torch.nn.Module, args: Sequence[Any], keywords: Mapping[str, Any]) -> Imported:
    call = Call(getattr(module, "_orig_mod", module), args, keywords)
    if not call.types:
        raise CheckError("from_torch needs the module's inputs, as in from_torch(module, f32['b', 64])")
    with evaluating(module), progress_bar("Importing", 3) as bar:
        program, example = exported(call)
        bar.advance()
        training, left_out = exported_training(call, example, program)
        bar.advance()
        importer = Importer(merged(program, training) if training else program, call.types, causes=left_out)
        guards, params = _without_idle_limits(importer, program, call, example), importer.weights.arrays
        guards = {Condition.at_most(2, dim): True for dim in symbols_of(call.types).values()} | guards
        doubts = [each for each, incidental in guards.items() if incidental and is_about_small_sizes(each)]
        certain = [each for each in guards if each not in doubts]
        probe = Probe(call, example, importer.bare, params, [*certain, *importer.own_conditions])
        return importer.diagram([*certain, *filter(probe.shows_need_of, doubts)]), params


def _without_idle_limits(
    importer: Importer, own: Program, call: Call, example: dict[str, int]
) -> dict[Condition, bool]:
    """A slice sets a limit even if nothing uses it. That goes if sizes beyond it give the same diagram."""
    guards = importer.guards
    for limit in [each for each, incidental in guards.items() if incidental and not importer.has(each)]:
        if limit.kind != "at_most" or not isinstance(limit.right, int) or len(limit.symbols) > 1:
            continue
        name = str(*limit.symbols)
        try:
            program, _ = exported(call, [example | {name: example[name] + limit.right}])
            beyond = Importer(program, call.types)
        except CospanError:
            continue
        if beyond.bare == Importer(own, call.types).bare:
            new = {c: flag for c, flag in beyond.guards.items() if not flag or holds(c, example)}
            guards = {c: flag for c, flag in (new | guards).items() if c != limit}
    return guards


def _in_order(program: Program, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[TensorType, ...]:
    names = list(program.inputs)
    for name in keywords.keys() - names[len(args) :]:
        raise CheckError(f"the program has no further input {name!r}{suggestion(name, names)}")
    return types_in([*args, *(keywords[name] for name in names if name in keywords)])


class _Translation(Translation):
    weights: _Weights

    def statistics(self, mean: Wire) -> tuple[list[Wire], bool] | None:
        """One of torch's batch norms is frozen if it has no count."""
        owner, dot, _ = self.weights.paths.get(mean.index, "").rpartition(".")
        path = f"{owner}{dot}num_batches_tracked"
        if mean.builder is not self.root or mean.index not in self.weights.paths:
            return None
        if path not in self.weights.types:
            return ([], False) if self.updates else None
        return [self.weights.load(path).get()], owner in self.weights.program.cumulative


class _Weights:
    """Of the paths that hold one tensor, the first is the parameter's."""

    def __init__(self, program: Program, root: Tracer) -> None:
        self.program, self.root = program, root
        self.types: dict[str, TensorType] = {}
        self.first: dict[str, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.paths: dict[int, str] = {}
        seen: dict[object, str] = {}
        for path, tensor in program.state.items():
            place = (tensor.data_ptr() or path, tensor.dtype, tensor.shape, tensor.stride())
            self.first[path] = seen.setdefault(place, path)
            if self.first[path] == path:
                self.types[path] = _type(path, tensor)

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {path: as_array(self.program.state[path]).copy() for path in self.types}

    def load(self, path: str) -> Tensor:
        path = self.first.get(path, path)
        if path not in self.tensors:
            with self.root.open():
                self.tensors[path] = Tensor(self._wire(path))
        return self.tensors[path]

    def _wire(self, path: str) -> Wire:
        if path not in self.types:
            _type(path, self.program.constants[path])
            return lift(as_array(self.program.constants[path]).copy())
        type = self.types[path]
        is_scale = path.endswith(("weight", "gamma", "running_var"))
        init = ("constant", float(is_scale)) if len(type.shape) < 2 else None
        is_float, is_buffer = type.dtype.is_float, path in self.program.buffers
        wire = emit(
            "load", path=path, type=type, init=init, any_float=is_float, buffer=is_float and is_buffer
        )
        self.paths[wire.index] = path
        return wire

    def spare(self, used: set[str]) -> tuple[tuple[str, str | Type], ...] | None:
        return (
            tuple(
                (path, self.types[path] if first == path else first)
                for path, first in self.first.items()
                if path not in used
            )
            or None
        )


def _type(path: str, tensor: torch.Tensor) -> TensorType:
    if tensor.is_meta or tensor.layout != torch.strided or type(tensor.data) is not torch.Tensor:
        raise FormatError(f"{path!r} is not a plain tensor with values, which is all that cospan can import")
    try:
        return TensorType(dtype_of_torch(tensor.dtype), tensor.shape)
    except Refusal as error:
        raise FormatError(f"{path!r} {error.cause}") from None


class Importer:
    """A program written as one flat list of boxes. Ranges that no guard explains are the user's own."""

    def __init__(
        self,
        program: Program,
        given: Sequence[TensorType],
        with_ranges: bool = False,
        causes: Sequence[str] = (),
    ) -> None:
        """`causes` say what of its training the program lacks."""
        self.program, self.fakes, self.causes = program, program.arguments, causes
        self.mode = (
            detect_fake_mode([node.meta.get("val") for node in program.placeholders]) or FakeTensorMode()
        )
        tensors = mapped(program.inputs, lambda k: k if isinstance(self.fakes[k], torch.Tensor) else None)
        self.ports = [port for name, tree in tensors.items() for port in ports(name, tree)]
        try:
            self.sizes, types = self._sizes(given)
            self.types = [_typed(port, types) for _, port in self.ports]
            with Tracer(self.types, definition=True).open() as self.flat:
                self._translate()
        except Refusal as error:
            raise FormatError(f"the model {error.cause}") from None
        self.guards: dict[Condition, bool] = {}
        """Each with whether it may be incidental, and no branch of the model."""
        self._read_guards(with_ranges)
        self.bare = self._arranged()

    def _sizes(self, given: Sequence[TensorType]) -> tuple[Sizes, dict[int, TensorType]]:
        """The dims are first named after their axes, and then matched with the types that the user gives."""
        if any(isinstance(each, SYMBOLIC) for each in self.fakes):
            raise Refusal("has a number as an input that varies: pass it as a tensor")
        names = {place: name for name, port in self.ports for place in _places(port)}
        names = dict(sorted(names.items()))
        dims: dict[Any, Dim] = {}
        for place, name in names.items():
            for axis, size in enumerate(self.fakes[place].shape):
                for symbol in expression(size).free_symbols - dims.keys():
                    stem = f"{name if name.isidentifier() else 'input'}_{axis}"
                    dims[symbol] = Dim(f"{stem}_{len(dims)}" if Dim(stem) in dims.values() else stem)
        sizes = Sizes(self.mode.shape_env, dims)
        own = [sizes.type(self.fakes[place]) for place in names]
        if not given:
            return sizes, dict(zip(names, own))
        if len(given) != len(own):
            takes = f"{counted(len(own), 'tensor')} ({', '.join(names.values())})"
            raise CheckError(f"the model takes {takes}, but is given {counted(len(given), 'type')}")
        try:
            bound = match(own, given).sizes
        except Clash as clash:
            name, port = list(names.values())[clash.port], clash.port
            cause = f"the model needs its input {name!r} to be {own[port]}, but is given {given[port]}"
            hint = "a size that the model fixes must be a number, and sizes that it ties must be one dim"
            raise CheckError(cause, details=[hint]) from None
        symbols = {symbol: bound[str(dim)] for symbol, dim in dims.items()}
        return Sizes(self.mode.shape_env, symbols), dict(zip(names, given))

    def _translate(self) -> None:
        program, flat = self.program, self.flat
        self.translation = translation = _Translation(flat, self.sizes, program.prefix)
        self.weights = translation.weights = weights = _Weights(program, flat)
        for (_, port), wire in zip(self.ports, flat.inputs):
            for place, part in zip(_places(port), _fields(port, wire)):
                translation.bind(self.fakes[place], Tensor(part))
        for node in program.placeholders:
            if node.name in program.stored:
                translation.bind(node.meta["val"], tensor := weights.load(path := program.stored[node.name]))
                if path in program.buffers or path in program.state:
                    translation.stored[tensor] = path
        translation.scopes += [()] * len(flat.steps)
        with translation.running(self.mode):
            results = translation.graph(
                program.graph, [node.meta.get("val") for node in program.placeholders]
            )
        for path in program.written:
            hint = "a diagram keeps no state between calls; if it trains, call .eval() before exporting"
            raise FormatError(f"the model writes to {path!r}", details=[hint])
        values = [results[place] for place in program.results]
        tensors = [place for place, value in enumerate(values) if isinstance(value, torch.Tensor)]
        if tensors and (causes := dict.fromkeys([*self.causes, *translation.left_out])):
            cause = "; ".join(list(causes)[:3])
            values[tensors[0]] = emit("only_evaluates", translation.operand(values[tensors[0]]), cause=cause)
        tree = mapped(program.outputs, lambda k: None if isinstance(values[k], str | None) else k)
        self.outputs = [
            (name, lift(mapped(port, lambda k: translation.operand(values[k]))))
            for name, port in ports("output", tree)
        ]
        if not self.outputs:
            raise CheckError("the model returns no tensor")

    def _read_guards(self, with_ranges: bool) -> None:
        sizes = self.sizes
        claims = [*self.translation.claims, *(sizes.ranges() if with_ranges else ())]
        own = [(each, False) for each in claims if each.free_symbols <= sizes.symbols.keys()]
        for claim, is_torchs in dict.fromkeys([*sizes.guards(), *own]):
            try:
                conditions = sizes.conditions(claim)
            except Refusal as error:
                raise Undecidable(f"the model {error.cause}: give that size as a number") from None
            for condition in (each for each in conditions if not each.decide()):
                is_incidental = is_torchs or is_about_one(claim)
                self.guards[condition] = is_incidental and self.guards.get(condition, True)

    def diagram(self, conditions: Iterable[Condition] = ()) -> Configurable:
        """With a box for each of these conditions that its other boxes do not have."""
        if not (needed := simplify_conditions(each for each in conditions if not self.has(each))):
            return self.bare
        with self.flat.open():
            for condition in needed:
                if condition.decide() is False:
                    raise CheckError(f"the model needs {condition}, which its types rule out")
                sides = {"left": condition.left, "right": condition.right}
                cause = f"fails: the module was imported for sizes with {condition}"
                emit_many("require", claim=condition.kind, cause=cause, **sides)
        return self._arranged()

    def has(self, condition: Condition) -> bool:
        return any(each.implies(condition) for each in self.own_conditions)

    @cached_property
    def own_conditions(self) -> Sequence[Condition]:
        return self.bare.check().conditions

    def _arranged(self) -> Configurable:
        names = [name for name, _ in self.ports], [name for name, _ in self.outputs]
        wires, translation = [wire for _, wire in self.outputs], self.translation
        graph = arranged(self.flat, translation.scopes, wires, names, translation.modules)
        spare = self.weights.spare({path.removeprefix("/") for path in loads(graph)})
        op = call_op(as_new_layers(graph), declared=tuple(self.types), spare=spare)
        return Configurable(boxed(op, None, caller()).graph, self.program.name)


def _places(port: Port) -> list[int]:
    return [port] if isinstance(port, int) else [place for part in port.values() for place in _places(part)]


def _fields(port: Port, wire: Wire) -> list[Wire]:
    if isinstance(port, int):
        return [wire]
    return [field for name, part in port.items() for field in _fields(part, wire[name])]


def _typed(port: Port, types: Mapping[int, TensorType]) -> Type:
    if isinstance(port, int):
        return types[port]
    return RecordType({name: _typed(part, types) for name, part in port.items()})
