"""The whole model: the types of its inputs, and the attempts that it takes to settle them."""

import keyword
import re
import sys
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cospan.api.diagram import Diagram, boxed
from cospan.backends.onnx.boundary import DTYPE_OF_CODE, linear_in
from cospan.check.arguments import as_array, converted
from cospan.check.naming import as_new_layers
from cospan.check.parameters import loads
from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Wire, lift
from cospan.graph.collector import paused_collector
from cospan.interop.importing.arranging import arranged
from cospan.interop.importing.facts import NotStatic, facts_of
from cospan.interop.importing.symbolic import Array
from cospan.interop.onnx.importing import operators  # noqa: F401 (fills the table)
from cospan.interop.onnx.importing.reading import read_model
from cospan.interop.onnx.importing.survey import survey
from cospan.interop.onnx.importing.table import opsets_of
from cospan.interop.onnx.importing.walk import Frame, NodeError, Walk
from cospan.ir.structure import call_op
from cospan.ir.type_rules import Mismatch, UndecidedMismatch
from cospan.library.basics import dtype_of
from cospan.support.errors import (
    CheckError,
    CospanError,
    FormatError,
    Undecidable,
    caller,
    suggestion,
)
from cospan.types.claims import decide_at_most
from cospan.types.dims import MAX_NAME, Dim, Size, exact_quotient, substitute, symbols
from cospan.types.patterns import is_generic, share_bounds, symbols_of
from cospan.types.tensors import TensorType, as_type

Imported = tuple[Diagram, dict[str, Array]]


class NeedsValues(FormatError):
    """A shape in the model depends on the values of these `inputs`."""

    inputs: Collection[str] = ()


class Importer:
    """A model that has been read and surveyed. Its `inputs` are those that have no initializer."""

    def __init__(self, source: Any) -> None:
        self.model, self.path = read_model(source)
        survey(self.model)
        self.graph = self.model.graph
        self.stored = {each.name for each in self.graph.initializer}
        self.inputs = [value for value in self.graph.input if value.name not in self.stored]

    def diagram(self, given: Sequence[Any], constants: Mapping[str, Any]) -> Imported:
        arrays = {name: self._constant(name, value) for name, value in constants.items()}
        inputs = [value for value in self.inputs if value.name not in arrays]
        types = _given_types(inputs, given) if given else _declared_types(inputs)
        fixed: set[str] = set()
        while True:
            try:
                with paused_collector(sys.maxsize):
                    return self._attempt([value.name for value in inputs], types, arrays, fixed)
            except NodeError as error:
                cause = error.__cause__
                if (
                    isinstance(cause, UndecidedMismatch)
                    and not given
                    and (better := _narrowed(types, cause.pair))
                ):
                    types = better
                elif isinstance(cause, NotStatic) and fixed < fixed | cause.names <= self.stored:
                    fixed |= cause.names | self._used_alike(cause.names)
                else:
                    raise self._public(error) from None
            except FormatError as error:
                raise FormatError(error.cause) from None

    def _used_alike(self, names: set[str]) -> set[str]:
        """The weights on the same ports of the same operators, so that one more attempt fixes them all."""
        uses = [
            ((node.op_type, port), name) for node in self.graph.node for port, name in enumerate(node.input)
        ]
        ports = {
            port for port, name in uses if name in names and port[0] in ("Resize", "Upsample") and port[1]
        }
        return {name for port, name in uses if port in ports} & self.stored

    def _constant(self, name: str, value: Any) -> Array:
        declared = {each.name: each.type.tensor_type.elem_type for each in self.graph.input}
        if name not in declared:
            raise CheckError(f"the model has no input {name!r}{suggestion(str(name), declared)}")
        dtype = DTYPE_OF_CODE[declared[name]]
        array = as_array(converted(dtype[...], value))
        if array.dtype != dtype.numpy:
            raise CheckError(f"the input {name!r} must be {dtype}, but is {array.dtype}")
        return array

    def _attempt(
        self, names: list[str], types: Sequence[TensorType], constants: Mapping[str, Array], fixed: set[str]
    ) -> Imported:
        with Tracer(types, definition=True).open() as flat:
            facts_of(flat).names.update(enumerate(names))
            walk = Walk(self.model, self.path, flat, fixed)
            given = dict(zip(names, flat.inputs)) | {name: lift(array) for name, array in constants.items()}
            outputs = walk.graph(self.graph, given, Frame(ChainMap(), opsets_of(self.model), {}))
        for value, wire in zip(self.graph.output, outputs):
            if not isinstance(wire, Wire):
                raise FormatError(f"the output {value.name!r} is not a tensor")
            if (declared := DTYPE_OF_CODE.get(value.type.tensor_type.elem_type)) not in (
                None,
                dtype_of(wire),
            ):
                raise FormatError(f"the output {value.name!r} is declared as {declared}, but is {wire.type}")
        results = [value.name for value in self.graph.output]
        graph = arranged(flat, walk.scopes, outputs, (names, results), walk.modules)
        used = {path.removeprefix("/") for path in loads(graph)}
        name = self.path.stem if self.path else self.graph.name or None
        diagram = boxed(call_op(as_new_layers(graph), declared=tuple(types)), name, caller())
        return diagram, {path: array for path, array in walk.weights.items() if path in used}

    def _public(self, error: NodeError) -> CospanError:
        cause = error.__cause__
        if isinstance(cause, NotStatic) and cause.names:
            inputs = cause.names & {value.name for value in self.inputs}
            hint = "\n  shapes may depend only on shapes; from_onnx(constants=) fixes the value of an input"
            failure = NeedsValues(f"{error.cause}{hint}")
            failure.inputs = inputs
            return failure
        if isinstance(cause, Undecidable):
            return Undecidable(
                f"{error.cause}\n  give from_onnx the input types, with fixed or related sizes"
            )
        return (CheckError if isinstance(cause, Mismatch) else FormatError)(error.cause)


def _given_types(inputs: Sequence[Any], given: Sequence[Any]) -> list[TensorType]:
    if len(given) != len(inputs):
        names = ", ".join(value.name for value in inputs)
        raise CheckError(f"the model has {len(inputs)} inputs ({names}), but is given {len(given)} types")
    types = []
    for value, type in zip(inputs, share_bounds(list(map(as_type, given)))):
        dtype = DTYPE_OF_CODE.get(value.type.tensor_type.elem_type)
        if not isinstance(type, TensorType) or is_generic(type) or dtype not in (None, type.dtype):
            raise CheckError(f"the input {value.name!r} needs {dtype or 'a dtype'} and its axes, not {type}")
        types.append(type)
    return types


def _declared_types(inputs: Sequence[Any]) -> list[TensorType]:
    """To ONNX the name of a dim is only a name, even `n + 1`. An axis with none has a dim of its own."""
    dims: dict[Any, Dim] = {}
    taken = {axis.dim_param for value in inputs for axis in value.type.tensor_type.shape.dim}

    def size(owner: str, position: int, axis: Any) -> Size:
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            return int(axis.dim_value)
        label = axis.dim_param if axis.dim_param not in ("?", "None", "-1") else ""
        key = label or (owner, position)
        if key not in dims:
            name = re.sub(r"\W+", "_", label or f"{owner}_{position}", flags=re.ASCII)[: MAX_NAME // 2]
            name = name if name.isidentifier() else f"n_{name}"
            while keyword.iskeyword(name) or (name != label and name in taken):
                name += "_"
            taken.add(name)
            dims[key] = Dim(name)
        return dims[key]

    types = []
    for value in inputs:
        declared = value.type.tensor_type
        if not declared.HasField("shape") or not declared.elem_type:
            cause = f"the model does not declare the axes of its input {value.name!r}"
            raise CheckError(f"{cause}: give the input types, as in from_onnx(model, f32['b', 64])")
        shape = [size(value.name, position, axis) for position, axis in enumerate(declared.shape.dim)]
        types.append(TensorType(DTYPE_OF_CODE[declared.elem_type], shape))
    return types


def _narrowed(types: Sequence[TensorType], pair: Any) -> list[TensorType] | None:
    """The types with one dim fewer, so that two sizes which a node needs to be equal are."""
    if pair is None or not all(isinstance(side, int | Dim) for side in pair):
        return None
    difference, order = pair[0] - pair[1], list(symbols_of(types))
    for symbol in sorted(symbols(difference), key=lambda each: (each not in pair, -order.index(str(each)))):
        factor, rest = linear_in(difference, str(symbol)) or (0, 0)
        if isinstance(factor, int) and factor and (solution := exact_quotient(-rest, factor)) is not None:
            if decide_at_most(0, solution) is False:
                continue
            value = {str(symbol): solution}
            return [type.with_shape([substitute(size, value) for size in type.shape]) for type in types]
    return None
