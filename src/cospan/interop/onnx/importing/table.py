"""The table of rules by operator, and what a node of a model resolves to."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import onnx

from cospan.frontend.tracer import current
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire
from cospan.interop.importing.facts import Refusal as Refusal
from cospan.ir.structure import call_op

F = TypeVar("F", bound=Callable[..., Any])

OLDEST_OPSET, NEWEST_OPSET = 7, 29
"""The rules follow each version of an operator that is current in one of these."""

DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "stash_type")


@dataclass(frozen=True)
class Rule:
    """A function on wires. Its keyword parameters are attributes, or `version`, or the number of `outputs`.

    What was once an attribute and is now an input is a positional parameter, and gets either. A rule that
    returns NotImplemented leaves the node to the function that ONNX defines the operator by.
    """

    function: Callable[..., Any]
    parameters: frozenset[str]
    ignores: frozenset[str]
    choices: Mapping[str, tuple[Any, ...]]


RULES: dict[str, Rule] = {}


def rule(operators: str, ignores: str = "", **choices: tuple[Any, ...]) -> Callable[[F], F]:
    """`ignores` names attributes that change nothing here, and `choices` the values that others may have."""

    def register(function: F) -> F:
        parameters = frozenset(inspect.signature(function).parameters)
        for operator in operators.split():
            RULES[operator] = Rule(function, parameters, frozenset(ignores.split()), choices)
        return function

    return register


def as_box(name: str, function: Callable[..., Wire], *args: Wire) -> Wire:
    """The function of these wires as one box, for a layer that the library does not have."""
    body = trace_graph(function, [arg.type for arg in args], definition=True)
    return current().add(call_op(body, name=name), args)[0]


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def opsets_of(holder: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in holder.opset_import}


FunctionKey = tuple[str, str, str]


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def function_key(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator at one opset. This holds what is read from its schema for each node, which is slow."""

    schema: onnx.defs.OpSchema
    opset: int
    rule: Rule | None
    version: int
    attributes: Mapping[str, Any]
    defaults: Mapping[str, onnx.AttributeProto]
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]

    def _body_version(self, versions: list[int]) -> int | None:
        return max((each for each in versions if each <= self.opset), default=min(versions, default=None))

    @property
    def has_body(self) -> bool:
        return bool(self.schema.has_function or self.schema.has_context_dependent_function)

    def body(self, node: onnx.NodeProto, types: list[onnx.TypeProto]) -> onnx.FunctionProto:
        """The function that ONNX defines this use of the operator by."""
        schema = self.schema
        if (version := self._body_version(schema.function_opset_versions)) is not None:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        version = self._body_version(schema.context_dependent_function_opset_versions)
        encoded = [each.SerializeToString() for each in types]
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), encoded
        )
        if not data:
            raise Refusal("has inputs or attributes for which ONNX does not define it")
        return onnx.FunctionProto.FromString(data)


@cache
def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    try:
        schema = onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    attributes = schema.attributes
    defaults = {key: each.default_value for key, each in attributes.items() if each.default_value.type}
    found = None if domain else RULES.get(name)
    ports = tuple(schema.inputs), tuple(schema.outputs)
    return Operator(schema, opset, found, schema.since_version, attributes, defaults, *ports)
