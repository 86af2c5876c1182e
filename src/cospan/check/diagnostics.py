"""Adding to a refusal where it happened, and where the offending wire came from."""

from collections.abc import Sequence

from cospan.graph.step import Step
from cospan.ir.op import Op
from cospan.ir.structure import is_scope
from cospan.ir.type_rules import Mismatch, UndecidedMismatch
from cospan.support.errors import CheckError, Origin, Undecidable
from cospan.types.tensors import Type


def as_mismatch(error: CheckError) -> Mismatch:
    if isinstance(error, Mismatch):
        return error
    kind = UndecidedMismatch if isinstance(error, Undecidable) else Mismatch
    return kind(f": {str(error).splitlines()[0]}", None)


def title(op: Op) -> str:
    return str(op["prefix"] or op.name) if op.kind == "call" else op.name


def locate(
    error: Mismatch, step: Step[Op], args: Sequence[Type], boxes: Sequence[Step[Op]], inputs: Sequence[int]
) -> None:
    """Passes the error out of one box of a graph. Its `port` is then an input of that graph, or None."""
    op = step.label
    if not is_scope(op):
        error.path.insert(0, title(op))
        if not error.has_named_subject and (error.subject is None or op.kind == "call" or not op.graphs):
            error.subject, error.has_named_subject = title(op), op.kind == "call"
    error.origin = error.origin or step.origin
    if error.port is None or error.port >= len(args):
        error.port = None
        return
    if error.got is None:
        error.got, error.others = args[error.port], [*args[: error.port], *args[error.port + 1 :]]
    wire = step.inputs[error.port]
    error.port = inputs.index(wire) if wire in inputs else None
    error.source = _source(boxes, wire) if error.port is None else (f"input {error.port}", None)


def _source(boxes: Sequence[Step[Op]], wire: int) -> tuple[str, Origin | None] | None:
    """The box that wrote a wire, followed into the layers that it came out of."""
    names: list[str] = []
    origin = None
    while producer := next((box for box in reversed(boxes) if wire in box.outputs), None):
        op = producer.label
        if names and op.kind != "call":
            break
        origin = producer.origin or origin
        names += [] if is_scope(op) else [title(op)]
        if op.kind != "call":
            break
        boxes, wire = op["body"].boxes, op["body"].outputs[producer.outputs.index(wire)]
    return (" / ".join(names), origin) if names else None
