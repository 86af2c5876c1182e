"""The rule for each primitive, and the lowering of a whole program."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cospan.backends.llvm.elementwise import ELEMENTWISE
from cospan.backends.llvm.kernel_ir import REDUCTIONS, Formula, load
from cospan.backends.llvm.lowering import (
    attention,
    blocks,
    control,
    indexing,
    matrices,
    sorting,
    tensors,
    tied,
)
from cospan.backends.llvm.lowering.scope import Lowering, Rule, Scope
from cospan.backends.llvm.products.weights import Slabs
from cospan.backends.llvm.steps import Step
from cospan.backends.llvm.views import Buffer, whole
from cospan.ir.program import Node, Program, has_complex, nodes_of
from cospan.types.dims import Size

_WINDOWED = (
    "convolution",
    "transposed_convolution",
    "convolution_by_input",
    "convolution_by_weight",
    "pooling",
    "pooling_by_input",
)
_FUNCTIONS = ("log2", "log10", "tan", "cbrt", "common_divisor")
KEPT = (*_WINDOWED, *_FUNCTIONS, "count_before", "is_among", "partitioned", "running_extreme", "true_places")
"""The definitions that reach this back end closed."""


def _windowed(scope: Scope, node: Node) -> Sequence[Formula]:
    # Most programs start sooner without.
    from cospan.backends.llvm.lowering import convolutions, planar, pooling

    return (convolutions.RULES | planar.RULES | pooling.RULES)[node.op.kind](scope, node)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, "cast", "bitcast"), tensors.elementwise),
    **dict.fromkeys(_FUNCTIONS, tensors.defined_function),
    **dict.fromkeys(REDUCTIONS, tensors.reduction),
    **dict.fromkeys(("cumsum", "cumprod", "running_extreme"), tensors.cumulative),
    "constant": tensors.constant,
    "load": tensors.parameter,
    "size": tensors.size,
    "arange": tensors.arange,
    "reshape": tensors.reshape,
    "transpose": tensors.transpose,
    "broadcast_to": tensors.broadcast_to,
    "slice": tensors.slice_,
    "concatenate": tensors.concatenate,
    "argmax": tensors.arg_extremum,
    "argmin": tensors.arg_extremum,
    "argsort": sorting.argsort,
    "partitioned": sorting.partition,
    "count_before": sorting.count_before,
    "is_among": sorting.is_among,
    "true_places": indexing.true_places,
    "gather": tied.gather,
    "scatter": indexing.scatter,
    "update_slice": indexing.update_slice,
    "matmul": matrices.matmul,
    attention.ATTENTION.name: attention.attention,
    **dict.fromkeys((*_WINDOWED, "planar_convolution"), _windowed),
    "dequantize": blocks.dequantize,
    "cond": control.cond,
    "scan": control.scan,
    "while_loop": control.while_loop,
    "with_size": control.with_size,
    "guard": control.guard,
    "each_row": control.each_row,
}


def _lower(scope: Scope, node: Node) -> Sequence[Formula]:
    if node.op.kind in RULES:
        return RULES[node.op.kind](scope, node)
    from cospan.backends.llvm.lowering import routines

    return routines.call(scope, node)


def supports(node: Node) -> bool:
    if node.op.kind in RULES:
        return True
    from cospan.backends.llvm.lowering import routines

    return routines.is_called(node)


class Lowered(NamedTuple):
    steps: list[Step]
    inputs: list[Buffer]
    """One for each input of the program; some hold state."""
    outputs: list[Buffer]
    """One for each output that is not fed back."""
    boxes: list[Node]
    limits: dict[str, Size]


def lower_to_stages(
    program: Program, params: Mapping[str, NDArray[Any]], feedback: Mapping[int, int], fast_math: bool = False
) -> Lowered:
    """`feedback` maps the position of an output tensor to that of the input which it replaces."""
    written = program
    if any(node.op.kind in _WINDOWED for node in nodes_of(program)):
        from cospan.backends.llvm.convolution.layouts import channels_last

        program = channels_last(program)
    if has_complex(program):
        from cospan.backends.llvm.complex.pairs import as_pairs
        from cospan.backends.llvm.complex.splitting import split_complex

        program, params = split_complex(program), {path: as_pairs(array) for path, array in params.items()}
    lowering = Lowering(_lower, params, Slabs(sum(array.nbytes for array in params.values())), fast_math)
    scope = Scope(lowering)
    state = set(feedback.values())
    inputs = [
        Buffer("state" if position in state else "input", type_.dtype, type_.shape, position)
        for position, type_ in enumerate(program.types[wire] for wire in program.inputs)
    ]
    results = scope.run(
        attention.with_attention(program), [load(whole(buffer), buffer.shape) for buffer in inputs]
    )
    targets = [
        inputs[feedback[position]]
        if position in feedback
        else Buffer("output", type_.dtype, type_.shape, position)
        for position, type_ in enumerate(program.types[wire] for wire in program.outputs)
    ]
    for buffer, wire in zip((*inputs, *targets), (*written.inputs, *written.outputs)):
        buffer.is_complex = written.types[wire].dtype.is_complex
    # What is returned may read the old state, so it is computed first.
    order = sorted(range(len(targets)), key=feedback.__contains__)
    steps = scope.finish([results[position] for position in order], [targets[position] for position in order])
    outputs = [target for target in targets if target.role == "output"]
    return Lowered(lowering.aliases.applied(steps), inputs, outputs, lowering.boxes, lowering.limits)
