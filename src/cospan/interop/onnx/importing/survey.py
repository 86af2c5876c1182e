"""A look over a whole model before it is imported, which lists all that is missing at once."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from cospan.backends.onnx.boundary import DTYPE_OF_CODE
from cospan.interop.onnx.importing.table import (
    DTYPE_ATTRIBUTES,
    NEWEST_OPSET,
    OLDEST_OPSET,
    FunctionKey,
    Operator,
    domain_of,
    find_operator,
    function_key,
    functions_of,
    opsets_of,
)
from cospan.support.errors import FormatError

MAX_NODES = 1_000_000
"""With the model's own functions opened."""

MAX_DEPTH = 32
"""Of functions and subgraphs inside each other."""


def survey(model: onnx.ModelProto) -> None:
    walk = _Survey(functions_of(model))
    opsets = opsets_of(model)
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if opsets.get("", 0) > newest:
        walk.missing[f"opset {opsets['']}: the newest is {newest}"] += 1
    for side, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            kind = value.type.WhichOneof("value")
            if kind == "tensor_type":
                walk.dtype(value.type.tensor_type.elem_type)
            elif kind:
                walk.missing[f"{kind.removesuffix('_type')} values as an {side}"] += 1
    if walk.graph(model.graph, opsets, 0) > MAX_NODES:
        raise FormatError(f"with its functions opened, the model has more than {MAX_NODES:,} nodes")
    if walk.missing:
        lines = [what + f" ({n} times)" * (n > 1) for what, n in sorted(walk.missing.items())]
        raise FormatError("\n  - ".join(["the model needs what cospan does not have:", *lines]))


class _Survey:
    """Each method that looks at nodes gives their number."""

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self.functions = functions
        self.sizes: dict[FunctionKey, int] = {}
        self.missing: Counter[str] = Counter()

    def dtype(self, code: int) -> None:
        if code and code not in DTYPE_OF_CODE:
            names = onnx.TensorProto.DataType
            self.missing[f"the element type {names.Name(code) if code in names.values() else code}"] += 1

    def graph(self, graph: onnx.GraphProto, opsets: Mapping[str, int], depth: int) -> int:
        for tensor in graph.initializer:
            self.dtype(tensor.data_type or -1)
        self.missing.update("sparse initializers" for _ in graph.sparse_initializer)
        return self.nodes(graph.node, opsets, depth)

    def nodes(self, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise FormatError(f"the model's functions and subgraphs nest more than {MAX_DEPTH} deep")
        count = 0
        for node in nodes:
            count += 1 + sum(
                self.graph(each.g, opsets, depth + 1) for each in node.attribute if each.HasField("g")
            )
            if (key := function_key(node)) not in self.functions:
                self.node(node, opsets)
                continue
            if key not in self.sizes:
                function = self.functions[key]
                self.sizes[key] = self.nodes(function.node, {**opsets, **opsets_of(function)}, depth + 1)
            count += self.sizes[key]
        return count

    def node(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        domain = domain_of(node)
        name, opset = f"{domain}.{node.op_type}".removeprefix("."), opsets.get(domain, 0)
        operator = find_operator(domain, node.op_type, opset)
        if operator is None or not (operator.rule or operator.has_body):
            self.missing[f"the operator {name}"] += 1
            return
        oldest = find_operator(domain, node.op_type, OLDEST_OPSET) if not domain else None
        if oldest and operator.version < oldest.version:
            self.missing[f"{name} of opset {opset}: convert the model with onnx.version_converter"] += 1
            return
        for attribute in node.attribute:
            self.attribute(name, operator, attribute)

    def attribute(self, name: str, operator: Operator, attribute: onnx.AttributeProto) -> None:
        key, found = attribute.name, operator.rule
        if key not in operator.attributes or (found and key not in found.parameters | found.ignores):
            self.missing[f"the attribute {key} of {name}"] += 1
        elif attribute.ref_attr_name:
            return
        elif attribute.type != operator.attributes[key].type.value:
            raise FormatError(f"the attribute {key} of a {name} node has the wrong type")
        elif attribute.HasField("t"):
            self.dtype(attribute.t.data_type or -1)
        elif key in DTYPE_ATTRIBUTES:
            self.dtype(attribute.i)
        elif found and key in found.choices:
            value = plain_value(attribute)
            for each in value if isinstance(value, tuple) else (value,):
                if each not in found.choices[key]:
                    self.missing[f"{key}={each!r} in {name}"] += 1


def plain_value(attribute: onnx.AttributeProto) -> Any:
    """The value of an attribute, with tuples for lists and str for bytes."""

    def decoded(part: Any) -> Any:
        return part.decode(errors="replace") if isinstance(part, bytes) else part

    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(decoded, value)) if isinstance(value, list) else decoded(value)
