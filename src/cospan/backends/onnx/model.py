"""The whole model: its named inputs and outputs, its weights and its opset."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx import ModelProto, helper

import cospan
from cospan.backends.backend import Backend, Options
from cospan.backends.onnx.boundary import CODES
from cospan.backends.onnx.layers import LAYERS
from cospan.backends.onnx.rules import RULES, Walk
from cospan.backends.onnx.sizes import Sizes
from cospan.backends.onnx.writer import Value, Writer, described
from cospan.check.arguments import Entry
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Program, refuse_complex
from cospan.ir.structure import is_scope
from cospan.library.basics import Shape
from cospan.support.errors import CospanError
from cospan.types.tensors import (
    DType,
    NatType,
    ShapeType,
    TensorType,
    Type,
    f64,
    i64,
    leaf_types,
    named_parts,
)


def backend_for(graph: Graph[Op], name: str | None) -> Backend[ModelProto]:
    """The ports of the model are called what the wires of the graph are."""
    remedy = "export it before placing it, or run it with cospan party"
    refusals = {
        "placed": f"to_onnx cannot keep the secrets of a placed diagram: {remedy}",
        "ragged": "ONNX has no ragged tensors: export the diagram at padded types",
    }
    export = partial(_model, graph, name or "diagram")
    return Backend("ONNX", export, lambda node: node.op.kind in RULES, lambda op: op.kind in LAYERS, refusals)


def _model(graph: Graph[Op], title: str, program: Program, options: Options) -> ModelProto:
    refuse_complex(program, "to_onnx")
    signature, writer = program.signature, Writer()
    arrays = Entry(signature).bind_params(options.params)
    weights = {path: Value(writer, writer.fresh(path), type.dtype) for path, type in signature.params.items()}
    takes = _ports(graph, "input", signature.inputs)
    gives = _ports(graph, "output", signature.outputs)
    inputs = [Value(writer, writer.fresh(name), _tensor(type)[0]) for name, type in takes]
    outputs = [Value(writer, writer.fresh(name), _tensor(type)[0]) for name, type in gives]

    def read(port: int, axis: int) -> Value:
        value, type = inputs[port], takes[port][1]
        if isinstance(type, NatType):
            return value
        shape = value if isinstance(type, ShapeType) else value.apply("Shape", gives=i64)
        return shape.apply("Gather", writer.constant(axis))

    writer.size = Sizes(writer, [_sizes(type) for _, type in takes], read, signature.conditions)
    tensors = [value for value, (_, type) in zip(inputs, takes) if leaf_types(type)]
    results = iter(Walk(writer, weights).run(program, tensors))
    for output, (_, type) in zip(outputs, gives):
        result = next(results) if leaf_types(type) else _static(writer, type)
        writer.nodes.append(helper.make_node("Identity", [result.name], [output.name]))
    boundary = (
        [described(value, _tensor(type)[1]) for value, (_, type) in zip(*side)]
        for side in ((inputs, takes), (outputs, gives))
    )
    model = helper.make_model_gen_version(
        helper.make_graph(writer.nodes, title, *boundary),
        opset_imports=[helper.make_opsetid("", writer.opset)],
        producer_name="cospan",
        producer_version=cospan.__version__,
    )
    for path, array in arrays.items():  # Added in place, since each helper would copy the weights again.
        model.graph.initializer.add(
            name=weights[path].name,
            data_type=CODES[weights[path].dtype],
            dims=array.shape,
            raw_data=array.tobytes(),
        )
    return model


def _ports(graph: Graph[Op], side: str, types: Sequence[Type]) -> list[tuple[str, Type]]:
    """The names and types on one side, with a port for each field of a record."""
    while (op := graph.only_label) and is_scope(op):
        graph = op["body"]
    wires = graph.inputs if side == "input" else graph.outputs
    names = [
        graph.wire_names.get(wire, side if len(wires) == 1 else f"{side}_{port}")
        for port, wire in enumerate(wires)
    ]
    return [port for pair in zip(types, names) for port in named_parts(*pair)]


def _tensor(type: Type) -> tuple[DType, Shape]:
    """How a value crosses the boundary."""
    if isinstance(type, NatType | ShapeType):
        return i64, () if isinstance(type, NatType) else (len(type.shape),)
    if isinstance(type, TensorType):
        return f64 if type.dtype.is_fixed else type.dtype, type.shape
    if not leaf_types(type) and getattr(type, "value", None) is None:
        raise CospanError(f"an ONNX model takes and gives tensors, so it cannot have a {type}")
    return f64, ()


def _sizes(type: Type) -> Shape:
    return (type.size,) if isinstance(type, NatType) else getattr(type, "shape", ())


def _static(writer: Writer, type: Any) -> Value:
    if isinstance(type, NatType):
        return writer.size(type.size)
    return writer.vector(type.shape) if isinstance(type, ShapeType) else writer.constant(type.value, f64)
