"""Runs of nodes that a library may have as one operation."""

from dataclasses import replace

from cospan.ir.builder import op_of
from cospan.ir.dce import compacted, live_steps, read_counts
from cospan.ir.patterns import Definition, Pattern, tree
from cospan.ir.program import Node, Program
from cospan.types.dims import same_shape
from cospan.types.tensors import f32, f64

_AFFINE = Pattern(tree("add", tree("matmul", "x", tree("transpose", "weight")), "bias"))


def with_linear_layers(program: Program) -> Program:
    """Each `x @ weight.T + bias` as a `linear`, in which the library adds the bias as it multiplies."""
    makers = {wire: node for node in program.steps for wire in node.outputs}
    types, reads = program.types, read_counts(program)

    def fused(node: Node) -> Node:
        if node.op.kind != "add" or node.types[0].dtype not in (f32, f64):
            return node
        for found, _ in _AFFINE.matches(Definition(node.outputs[0], makers)):
            x, weight, bias = wires = tuple([found[name].wire for name in ("x", "weight", "bias")])
            product = makers[node.inputs[node.inputs[0] == bias]]
            turn, rows = makers[product.inputs[1]], types[weight].shape[:-1]
            is_layer = turn.op["axes"] == (1, 0) and same_shape(types[bias].shape, rows)
            if is_layer and reads[product.outputs[0]] == 1 and x not in (weight, *turn.outputs):
                body = compacted(Program([], wires, node.outputs, types), [turn, product, node])
                return replace(node, op=op_of("linear", 3), inputs=wires, bodies=(body,))
        return node

    program = replace(program, steps=list(map(fused, program.steps)))
    return replace(program, steps=live_steps(program))
