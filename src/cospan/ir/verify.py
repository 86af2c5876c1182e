"""The verifier: what every pass may assume of a program, and must leave true of the one that it gives."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache

from cospan.ir.op import Op, Primitive
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use
from cospan.support.caches import memoized
from cospan.support.errors import Undecidable, located
from cospan.types.claims import decide_equal
from cospan.types.dims import same
from cospan.types.tensors import TensorType, bool_

Types = Sequence[TensorType]


class InvalidProgram(AssertionError):
    """A pass wrote a malformed program. It is no `CospanError`, so that nothing takes it for the user's."""


def verified(program: Program) -> Program:
    """The result of a pass. It is verified first if the environment has `COSPAN_VERIFY=1`."""
    if os.environ.get("COSPAN_VERIFY") == "1":
        verify(program)
    return program


@memoized
def verify(program: Program) -> None:
    """Raises unless each wire is written once before it is read, and each node is well typed at any depth."""
    written = set(program.inputs)
    if len(written) < len(program.inputs) or not all(0 <= wire < program.wire_count for wire in written):
        raise InvalidProgram(f"the inputs {program.inputs} are not different wires with types")
    for position, node in enumerate(program.steps):
        for fault in _faults(node, program.types, written):
            raise InvalidProgram(located(f"node {position}, {node.op.name}, {fault}", node.origin))
        written.update(node.outputs)
        for body in node.bodies:
            verify(body)
    for wire in set(program.outputs) - written:
        raise InvalidProgram(f"nothing writes the output wire {wire}")


def _faults(node: Node, types: Types, written: set[int]) -> Iterator[str]:
    """Only the first is asked for, so each test may assume that those before it passed."""
    op, counts = node.op, (len(node.inputs), len(node.outputs))
    if not written.issuperset(node.inputs):
        yield f"reads wire {min(set(node.inputs) - written)} before it is written"
    for port, wire in enumerate(node.outputs):
        if wire in written or wire in node.outputs[:port]:
            yield f"writes wire {wire} a second time"
    if node.types != tuple([types[wire] for wire in node.outputs if 0 <= wire < len(types)]):
        yield f"has the types {node.types}, which are not those of its wires {node.outputs}"
    if not len(node.types) == len(node.outputs) == op.outputs or op.inputs != len(node.inputs):
        yield f"has {counts} inputs and outputs, but its label has {op.inputs, op.outputs}"
    operands = tuple([types[wire] for wire in node.inputs])
    if node.bodies or op.has(Trait.CONTROL):
        yield from _body_faults(node, operands)
    elif isinstance(op.operation, Primitive) and op.operation.impl:
        if op.operation.inputs not in (None, op.inputs):
            yield f"takes {op.operation.inputs} inputs, but gets {op.inputs}"
        # The cache would hash the contents of a constant, and keep it alive.
        if fault := (_cached_rule_fault if operands else _rule_fault)(op, operands, node.types):
            yield fault


def _rule_fault(op: Op, operands: Types, results: Types) -> str | None:
    assert isinstance(op.operation, Primitive)
    use = Use(op)
    try:
        inferred = op.operation.infer(use, *operands)
    except Mismatch as error:  # A claim about sizes may rest on a condition, or lie in a branch not taken.
        return None if isinstance(error, Undecidable) or error.is_refutation else error.cause
    for port, (operand, dtype) in enumerate(zip(operands, use.operands)):
        if dtype is not None and operand.dtype != dtype:
            return f"computes in {dtype}, but its input {port} is {operand}"
    inferred = inferred if isinstance(inferred, tuple) else (inferred,)
    return None if _agree(inferred, results) else f"gives {results}, but its rule gives {inferred}"


_cached_rule_fault = lru_cache(1 << 12)(_rule_fault)


def _body_faults(node: Node, operands: Types) -> Iterator[str]:
    kind, results = node.op.kind, list[Types | None]([node.types] * len(node.bodies))
    if len(node.bodies) != (2 if kind in ("cond", "while_loop") else 1):
        yield f"has {len(node.bodies)} bodies"
    carries, flag = node.op.attrs.get("carries", 0), [TensorType(bool_, ())]
    if node.op.has(Trait.LOOP) and not _agree(operands[:carries], node.types[:carries]):
        yield f"starts from {operands[:carries]}, but ends with {node.types[:carries]}"
    if kind == "cond" and not _agree(operands[:1], flag):
        yield f"has {operands[:1]} as its predicate"
    if node.op.has(Trait.STEERED):
        operands = operands[1:]
    elif kind == "while_loop":
        results[0] = flag
    elif kind == "scan":
        stop = carries + node.op["sequences"]
        operands = (*operands[:carries], *map(_item, operands[carries:stop]), *operands[stop:])
        results = [(*node.types[:carries], *map(_item, node.types[carries:]))]
    elif kind == "each_row":  # Its body sees no table, and gives one row's part of each result.
        operands, results = operands[1:], [None]
    for body, wanted in zip(node.bodies, results):
        takes, gives = ([body.types[wire] for wire in side] for side in (body.inputs, body.outputs))
        if not _agree(takes, operands):
            yield f"passes {list(operands)} to a body that takes {takes}"
        if len(gives) != len(node.types) if wanted is None else not _agree(gives, wanted):
            yield f"needs {list(wanted or node.types)} of a body that gives {gives}"


def _item(sequence: TensorType) -> TensorType:
    return sequence.with_shape(sequence.shape[1:])


def _agree(first: Types, second: Types) -> bool:
    """Sizes need only not be refuted, since conditions may make them equal. Dialects check placements."""
    return len(first) == len(second) and all(
        a.dtype == b.dtype
        and len(a.shape) == len(b.shape)
        and all(same(m, n) or decide_equal(m, n) is not False for m, n in zip(a.shape, b.shape))
        for a, b in zip(first, second)
    )
