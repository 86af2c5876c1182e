"""The walk over a model's nodes: each is handed to its rule, or opened into the function that defines it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from cospan.backends.onnx.boundary import CODES, DTYPE_OF_CODE
from cospan.check.arguments import type_of
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, emit, lift
from cospan.interop.importing.arranging import Scope, note_scope
from cospan.interop.importing.facts import facts_of
from cospan.interop.importing.symbolic import Array
from cospan.interop.onnx.importing.provenance import Form, Provenance
from cospan.interop.onnx.importing.reading import read_tensor
from cospan.interop.onnx.importing.survey import MAX_NODES, plain_value
from cospan.interop.onnx.importing.table import (
    DTYPE_ATTRIBUTES,
    Operator,
    Refusal,
    domain_of,
    find_operator,
    function_key,
    functions_of,
    opsets_of,
)
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import cast, dtype_of, permuted, reshape, shape_of, tensor
from cospan.support.errors import CospanError, FormatError, Undecidable
from cospan.types.tensors import DType, i32, i64

Attributes = Mapping[str, onnx.AttributeProto]
_INVALID = (CospanError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
"""What a rule raises on a node that it was not written for."""

_TYPE_NAMES = {
    dtype: f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" for dtype, code in CODES.items()
}
_MOST_LAYERS = 16


class NodeError(CospanError):
    """A node failed, with its `__cause__`."""


@dataclass(frozen=True)
class Frame:
    """What the nodes of one graph or function see."""

    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    attributes: Attributes
    scope: Scope = ()
    """Inside a function, the layer that it is. Elsewhere the names of nodes tell."""


@dataclass(frozen=True)
class Subgraph:
    """A graph in an attribute, as a function on wires."""

    walk: Walk
    graph: onnx.GraphProto
    frame: Frame

    @property
    def outputs(self) -> int:
        return len(self.graph.output)

    def __call__(self, *args: Any) -> list[Any]:
        if len(args) != len(self.graph.input):
            raise Refusal(f"has {len(args)} values for a body that takes {len(self.graph.input)}")
        given = {value.name: arg for value, arg in zip(self.graph.input, args)}
        return self.walk.graph(self.graph, given, self.frame)


class Walk:
    """Writes a model's boxes in one flat list, and notes the scope of each.

    Initializers become parameters, but for scalars, indices and those that are `fixed`.
    """

    def __init__(
        self, model: onnx.ModelProto, path: Path | None, root: Tracer, fixed: Collection[str]
    ) -> None:
        self.path, self.root, self.fixed = path, root, fixed
        self.functions = functions_of(model)
        self.scopes: list[Scope] = []
        self.weights: dict[str, Array] = {}
        self.loads: dict[str, Wire] = {}
        self.provenance = Provenance(model.graph)
        self.modules: set[tuple[str, int]] = set()
        self.visited = 0

    def graph(self, graph: onnx.GraphProto, given: Mapping[str, Any], outer: Frame) -> list[Any]:
        weights = {each.name: self.initializer(each) for each in graph.initializer if each.name not in given}
        frame = replace(outer, values=outer.values.new_child({**weights, **given}))
        return self.nodes(graph.node, [value.name for value in graph.output], frame)

    def initializer(self, stored: onnx.TensorProto) -> Wire:
        array = read_tensor(stored, self.path)
        with self.root.open():
            named = self.provenance.paths  # The exporter writes some of its own numbers with an axis.
            is_number = not array.ndim or (array.size == 1 and named and stored.name not in named)
            if is_number or array.dtype in (i32, i64, bool) or stored.name in self.fixed:
                return lift(array)
            path = stored.name.lstrip("/") or "weight"
            while path in self.weights:  # Subgraphs may use one name for different weights.
                path += "_"
        return self.load(path, array, stored.name)

    def load(self, path: str, array: Array, name: str) -> Wire:
        self.weights[path] = array
        with self.root.open():
            is_buffer = path in self.provenance.buffers
            wire = self.loads[path] = emit("load", path=path, type=type_of(array), buffer=is_buffer)
        facts_of(self.root).names[wire.index] = name
        return wire

    def restored(self, name: str, wire: Wire, path: str, form: Form) -> Wire:
        """An initializer, as computed from the weight that it was made of."""
        if self.loads.get(name) is not wire:
            return wire
        stored = self.weights[name]
        array = {"same": stored, "transposed": stored.T, "flat": stored.reshape(-1)}[form]
        if path not in self.weights:
            self.load(path, np.ascontiguousarray(array), name)
        elif self.weights[path] is not array and not np.array_equal(self.weights[path], array):
            return wire
        weight = self.loads[path]
        return (
            permuted(weight, range(stored.ndim)[::-1])
            if form == "transposed"
            else reshape(weight, stored.shape)
        )

    def nodes(self, nodes: Iterable[onnx.NodeProto], results: Sequence[str], frame: Frame) -> list[Any]:
        for node in nodes:
            modules = self.provenance.modules(node)
            layers = str(node.name).split("/")[:-1] if modules is None else modules
            scope = frame.scope or tuple((name, 0) for name in layers[:_MOST_LAYERS] if name)
            self.modules.update(scope if modules else ())
            args = [_read(frame, name) if name else None for name in node.input]
            try:
                for port, path, form in self.provenance.weights(node):
                    if (arg := args[port]) is not None:
                        args[port] = self.restored(node.input[port], arg, path, form)
                outputs = self.node(node, args, frame, scope)
                if any(node.output[len(outputs) :]):
                    raise Refusal(
                        f"has {len(node.output)} outputs, of which only {len(outputs)} can be given"
                    )
            except NodeError:
                raise
            except _INVALID as error:
                raise NodeError(_described(node, args, scope, error)) from error
            frame.values.update(zip(node.output, outputs))
            if current() is self.root:
                note_scope(self.root, self.scopes, scope, node.op_type)
        return [_read(frame, name) if name else None for name in results]

    def node(self, node: onnx.NodeProto, args: list[Any], frame: Frame, scope: Scope) -> list[Any]:
        self.visited += 1
        if self.visited > MAX_NODES:
            raise Refusal(f"takes the model past {MAX_NODES:,} nodes, once its loops are unrolled")
        given = _attributes(node, frame)
        if (function := self.functions.get(function_key(node))) is not None:
            return self.call(function, node, args, given, frame, scope)
        operator = find_operator(domain_of(node), node.op_type, frame.opsets.get(domain_of(node), 0))
        if operator is None or not (operator.rule or operator.has_body):
            raise Refusal("is an operator that cospan does not have")
        dtypes, attributes = _checked(operator, args, given), {**operator.defaults, **given}
        if operator.rule is not None:
            results = self.apply(operator, node, args, attributes, frame)
            if results is not NotImplemented:
                ports = operator.outputs + operator.outputs[-1:] * len(results)
                return [_typed(result, dtypes.get(port.type_str)) for result, port in zip(results, ports)]
        used = onnx.NodeProto(input=node.input, output=node.output, attribute=given.values())
        used.op_type, used.domain = node.op_type, domain_of(node)
        return self.call(
            operator.body(used, list(map(_type_proto, args))), node, args, attributes, frame, scope
        )

    def apply(
        self, operator: Operator, node: onnx.NodeProto, args: list[Any], given: Attributes, frame: Frame
    ) -> Any:
        rule = operator.rule
        assert rule is not None
        options = {
            key: self.value(key, each, frame) for key, each in given.items() if key not in rule.ignores
        }
        for key, allowed in rule.choices.items():
            value = options.get(key, ())
            if not set(value if isinstance(value, tuple) else (value,)) <= set(allowed):
                raise Refusal(f"has {key}={value!r}, which cospan does not have")
        wanted = max((port + 1 for port, name in enumerate(node.output) if name), default=0)
        context = {"version": operator.version, "outputs": wanted}
        results = rule.function(
            *args, **options, **{k: v for k, v in context.items() if k in rule.parameters}
        )
        return results if results is NotImplemented or isinstance(results, tuple) else (results,)

    def value(self, key: str, attribute: onnx.AttributeProto, frame: Frame) -> Any:
        if attribute.HasField("g"):
            return Subgraph(self, attribute.g, frame)
        if attribute.HasField("t"):
            return read_tensor(attribute.t, self.path)
        if key in DTYPE_ATTRIBUTES:
            return DTYPE_OF_CODE[attribute.i] if attribute.i else None
        return plain_value(attribute)

    def call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        args: list[Any],
        given: Attributes,
        outer: Frame,
        scope: Scope,
    ) -> list[Any]:
        frame = Frame(
            ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, args))),
            {**outer.opsets, **opsets_of(function)},
            {**{each.name: each for each in function.attribute_proto}, **given},
            (*scope, (node.op_type, self.visited)),
        )
        wanted = [inner if outer_name else "" for inner, outer_name in zip(function.output, node.output)]
        return self.nodes(function.node, wanted, frame)


def _read(frame: Frame, name: str) -> Any:
    if name not in frame.values:
        raise FormatError(f"the model uses the value {name!r} before any node gives it")
    return frame.values[name]


def _attributes(node: onnx.NodeProto, frame: Frame) -> Attributes:
    """A node's attributes, with those that refer to the function around it filled in."""
    found = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            found[attribute.name] = attribute
        elif attribute.ref_attr_name in frame.attributes:
            found[attribute.name] = filled = onnx.AttributeProto()
            filled.CopyFrom(frame.attributes[attribute.ref_attr_name])
            filled.name = attribute.name
    return found


def _checked(operator: Operator, args: Sequence[Any], given: Attributes) -> dict[str, DType]:
    """Holds a node to its schema. Gives the dtype that each type variable stands for."""
    schema, ports = operator.schema, operator.inputs
    if not schema.min_input <= len(args) <= schema.max_input:
        raise Refusal(f"cannot have {len(args)} inputs")
    for key, attribute in operator.attributes.items():
        if attribute.required and key not in given:
            raise Refusal(f"lacks the attribute {key}")
    dtypes: dict[str, DType] = {}
    for arg, port in zip(args, ports + ports[-1:] * len(args)):
        if arg is None and port.option != port.option.Optional:
            raise Refusal(f"lacks its input {port.name}")
        if isinstance(arg, Wire) and port.is_homogeneous:
            dtype = dtype_of(arg)
            if _TYPE_NAMES[dtype] not in port.types:
                raise Refusal(f"cannot have {dtype} as its input {port.name}")
            if dtypes.setdefault(port.type_str, dtype) != dtype:
                raise Refusal(f"needs inputs of one type, but gets {dtypes[port.type_str]} and {dtype}")
    return dtypes


def _typed(result: Any, dtype: DType | None) -> Any:
    """A result in the dtype that the schema gives it, where NumPy's differs. A list is a sequence."""
    if isinstance(result, list):
        return result
    return tensor(result) if dtype is None else cast(result, dtype)


def _type_proto(arg: object) -> onnx.TypeProto:
    if not isinstance(arg, Wire):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in shape_of(arg)]
    return onnx.helper.make_tensor_type_proto(CODES[dtype_of(arg)], shape)


def _described(node: onnx.NodeProto, args: Sequence[Any], scope: Scope, error: Exception) -> str:
    name = node.name or next(iter(node.output), "")
    functions = "".join(f" in {function}" for function, call in reversed(scope) if call)
    if isinstance(error, Refusal | Mismatch):
        cause = f" {error.cause}".replace(" : ", ": ", 1)
    elif isinstance(error, Undecidable):
        cause = " needs a fixed size where it has a dim"
    else:
        cause = f" is not valid: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
    types = ", ".join(str(arg.type) for arg in args if isinstance(arg, Wire))
    return f"the {node.op_type} node {name!r}{functions}{cause}" + f"\n  got     {types}" * bool(types)
