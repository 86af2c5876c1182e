"""A program with f64 in place of fixed point and of the narrower floats: what its numbers stand for."""

import numpy as np

from cospan.ir.op import Constant
from cospan.ir.program import Node, Program
from cospan.types.dtypes import f64
from cospan.types.tensors import TensorType


def is_real(type: TensorType) -> bool:
    return type.dtype.is_real


def in_f64(program: Program) -> Program:
    """Wires keep their numbers. `memo["source"]` is the program that each one, or each body, came from."""
    if "in_f64" not in program.memo:
        types = [type.with_dtype(f64) if is_real(type) else type for type in program.types]
        steps = [_node_in_f64(node, types) for node in program.steps]
        program.memo["in_f64"] = Program(steps, program.inputs, program.outputs, types, program.signature)
        program.memo["in_f64"].memo["source"] = program
    retyped: Program = program.memo["in_f64"]
    return retyped


def _node_in_f64(node: Node, types: list[TensorType]) -> Node:
    op, results = node.op, tuple(types[wire] for wire in node.outputs)
    if op.kind == "cast":
        op = op.replace(dtype=results[0].dtype)
    elif op.kind == "constant" and is_real(results[0]):
        op = op.replace(value=Constant(op["value"].array.astype(np.float64)))
    bodies = tuple(map(in_f64, node.bodies))
    return Node(op, node.inputs, node.outputs, results, bodies, node.origin, node.path)
