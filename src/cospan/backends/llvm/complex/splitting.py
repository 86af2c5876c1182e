"""Rewrites a program so that each complex wire is two real ones, its planes.

At the boundary, and for a primitive that is called back, a complex tensor is floats with a last axis of 2,
which is how NumPy lays it out.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import cospan.library  # noqa: F401 (the formulas call NumPy on wires)
from cospan.backends.llvm.complex.formulas import FORMULAS, WHOLE_POWERS
from cospan.backends.llvm.complex.pairs import on_pairs, paired
from cospan.check.checker import Checker
from cospan.check.lower import lower
from cospan.frontend.tracing import trace_graph
from cospan.ir.builder import Builder, Value
from cospan.ir.dce import walk
from cospan.ir.op import Op, Primitive
from cospan.ir.program import Node, Program, has_complex
from cospan.ir.traits import Trait
from cospan.types.tensors import DType, TensorType

Planes = list[Value]
"""A real value alone, or the two parts of a complex one."""

_FEW_ROWS = 8
_BY_PLANES = ("add", "subtract", "negative", "rint", "where", "sum", "cumsum", "guard")
"""These treat the two parts alike and apart, as what only moves elements does."""


def split_complex(program: Program) -> Program:
    """The program on floats. Its signature stays the one that callers see."""
    splitter = _Splitter()
    types = [program.types[wire] for wire in program.inputs]
    inputs = [_unpaired(splitter.input(paired(type)), type) for type in types]
    return splitter.finish(
        list(map(_interleaved, splitter.inline(program, inputs, splitter.write))), program.signature
    )


def _plane_types(types: Iterable[TensorType]) -> list[TensorType]:
    return [type.with_dtype(type.dtype.part) for type in types for _ in range(1 + type.dtype.is_complex)]


def _grouped(planes: Iterable[Value], types: Iterable[TensorType]) -> list[Planes]:
    remaining = iter(planes)
    return [[next(remaining) for _ in _plane_types([type])] for type in types]


def _flat(values: Iterable[Planes]) -> Planes:
    return [plane for value in values for plane in value]


def _unpaired(pairs: Value, type: TensorType) -> Planes:
    if not type.dtype.is_complex:
        return [pairs]
    return [pairs.slice(-1, part, 1).reshape(type.shape) for part in range(2)]


def _interleaved(planes: Planes) -> Value:
    if len(planes) == 1:
        return planes[0]
    real, imag = (plane.reshape((*plane.shape, 1)) for plane in planes)
    if real.shape[:-1] and (pairs := _source(planes)) is not None:
        return pairs
    # Unlike a concatenation this is one loop, so what the parts share is computed once.
    return (real.builder.arange(2) < 1).where(real, imag)


def _source(planes: Planes) -> Value | None:
    """The pairs that the planes were just taken from, if they were."""
    slices = [plane.operands[0] for plane in planes if plane.kind == "reshape"]
    if [
        (each.kind == "slice" and (each.op["axis"], each.op["start"], each.op["size"])) for each in slices
    ] != [(len(planes[0].shape), part, 1) for part in range(2)]:
        return None
    pairs = slices[0].operands[0]
    return pairs if pairs is slices[1].operands[0] and pairs.shape == (*planes[0].shape, 2) else None


def _side_by_side(planes: Planes) -> Value:
    """Complex matrices as real ones of twice the width, which is how they lie in memory."""
    *others, width = planes[0].shape
    return _interleaved(planes).reshape((*others, 2 * width))


def _turned(matrix: Value) -> Value:
    *batch, rows, columns = range(len(matrix.shape))
    return matrix.transpose((*batch, columns, rows))


class _Lying(NamedTuple):
    """Complex matrices as they lie in memory, and what is done to them on the way to a product."""

    planes: Planes
    is_turned: bool = False
    is_conjugated: bool = False


def _lying(planes: Planes) -> _Lying | None:
    if _source(planes) is not None:
        return _Lying(planes)
    (real, imag), rank = planes, len(planes[0].shape)
    if imag.kind == "negative" and (inner := _lying([real, imag.operands[0]])):
        return inner._replace(is_conjugated=not inner.is_conjugated)
    turn = (*range(rank - 2), rank - 1, rank - 2)
    is_turned = all(part.kind == "transpose" and tuple(part.op["axes"]) == turn for part in planes)
    if is_turned and (inner := _lying([part.operands[0] for part in planes])):
        return inner._replace(is_turned=not inner.is_turned)
    return None


def _few_rows(left: Planes, right: _Lying, type: TensorType) -> Planes:
    """Both parts of the left are rows of one product, so the right is read once."""
    (a, b), rows, matrix = left, type.shape[-2], _side_by_side(right.planes)

    def halves(x: Value, y: Value, matrix: Value) -> list[Value]:
        both = x.join(y, -2) @ matrix
        return [both.slice(-2, start, rows) for start in (0, rows)]

    if right.is_turned:
        real, imag = ([a, b], [b, -a]) if right.is_conjugated else ([a, -b], [b, a])
        return halves(_side_by_side(real), _side_by_side(imag), _turned(matrix))
    (ac, ad), (bc, bd) = (_unpaired(half.reshape(paired(type).shape), type) for half in halves(a, b, matrix))
    return [ac + bd, bc - ad] if right.is_conjugated else [ac - bd, ad + bc]


def _product(left: Planes, right: Planes, type: TensorType) -> Planes:
    """One real product. The operand that is likely to be larger is read as it lies."""
    (c, d), (*batch, rows, columns) = right, type.shape
    if columns == 1 and rows != 1 and (lying := _lying(left)):
        lying = lying._replace(is_turned=not lying.is_turned)
        result = _few_rows(list(map(_turned, right)), lying, type.with_shape((*batch, 1, rows)))
        return [part.reshape(type.shape) for part in result]
    lying = None if rows == columns == 1 else _lying(right)
    if rows == 1 and lying is None:  # Pairs would be a copy, as of all the windows of a filter.
        a, b = left
        return [a @ c - b @ d, a @ d + b @ c]
    if isinstance(rows, int) and rows <= _FEW_ROWS:
        return _few_rows(left, lying or _Lying(right), type)
    *batch, depth, width = c.shape
    even, odd = (_side_by_side(each).reshape((*batch, depth, 1, 2 * width)) for each in ([c, d], [-d, c]))
    blocks = even.join(odd, -2).reshape((*batch, 2 * depth, 2 * width))
    return _unpaired((_side_by_side(left) @ blocks).reshape(paired(type).shape), type)


@lru_cache(256)
def _traced(formula: Callable[..., Any], *types: TensorType) -> Program:
    return lower(Checker().graph(trace_graph(formula, types, definition=True), types), nested=True)


class _Splitter(Builder):
    def write(self, node: Node, args: list[Planes]) -> list[Planes]:
        op, planes, types = node.op, _flat(args), _plane_types(node.types)
        if node.bodies:
            return _grouped(self.append(_recounted(node, args), planes, types, _bodies(node)), node.types)
        if len(planes) == len(args) and len(types) == len(node.types):
            # Folded, positions would be looked up, and windows no longer be views.
            is_shared = len(types) == 1 and op.kind not in ("load", "arange") and not op.operation.is_users
            return _grouped(
                [self.emit(op, planes, *types)] if is_shared else self.append(op, planes, types), types
            )
        if (result := self._split(node, args, types[0])) is not None:
            return [result]
        takes = tuple(len(arg) == 2 for arg in args)
        assert isinstance(op.operation, Primitive)
        called = Op(on_pairs(op.operation, takes), op.inputs, op.outputs, op.attrs)
        results = self.append(called, list(map(_interleaved, args)), list(map(paired, node.types)))
        return list(map(_unpaired, results, node.types))

    def _split(self, node: Node, args: list[Planes], plane: TensorType) -> Planes | None:
        op, kind, type = node.op, node.op.kind, node.types[0]
        if kind == "constant":
            return [self.constant(op["value"].array.real), self.constant(op["value"].array.imag)]
        if kind == "load":
            return _unpaired(self.append(op, (), [paired(type)])[0], type)
        if kind == "complex":
            return [part.broadcast(type.shape) for part in _flat(args)]
        if kind in ("real_part", "imag_part"):
            return [args[0][kind == "imag_part"]]
        if kind == "cast":
            return self._cast(args[0], type.dtype)
        if kind == "reshape" and type.shape and args[0][0].shape and (pairs := _source(args[0])) is not None:
            return _unpaired(pairs.reshape(paired(type).shape), type)  # They stay as they lie in memory.
        if kind in _BY_PLANES or op.has(Trait.LAYOUT | Trait.INDEXING):
            return [self.emit(op, [arg[side] for arg in args], plane) for side in (0, -1)]
        if kind == "matmul":
            return _product(args[0], args[1], type)
        if kind not in FORMULAS:
            return None
        formula, planes = FORMULAS[kind], _flat(args)
        if kind == "power" and all(part.known is not None and not part.shape for part in args[1]):
            formula = WHOLE_POWERS.get(complex(*(part.op["value"].array.item() for part in args[1])), formula)
        program = _traced(formula, *(part.type for part in planes))
        return [
            part.broadcast(type.shape) for part in _flat(walk(program, [[x] for x in planes], self.write))
        ]

    def _cast(self, planes: Planes, dtype: DType) -> Planes:
        if dtype.is_bool:
            return [planes[0].cast(dtype) | planes[1].cast(dtype)]
        cast = [plane.cast(dtype.part) for plane in planes]
        zeros = self.scalar(0, dtype.part).broadcast(planes[0].shape)
        return [*cast, zeros][: 1 + dtype.is_complex]


def _bodies(node: Node) -> tuple[Program, ...]:
    return tuple(_by_planes(body) if has_complex(body) else body for body in node.bodies)


def _by_planes(body: Program) -> Program:
    splitter, types = _Splitter(), [body.types[wire] for wire in body.inputs]
    outputs = splitter.inline(body, _grouped(map(splitter.input, _plane_types(types)), types), splitter.write)
    program = splitter.finish(_flat(outputs))
    return replace(program, signature=replace(program.signature, conditions=body.signature.conditions))


def _recounted(node: Node, args: list[Planes]) -> Op:
    """The label of a branch or a loop, whose attributes count its wires."""
    op, first = node.op, 0
    for group in ("carries", "sequences"):
        if group in op.attrs:
            op = op.replace(**{group: len(_flat(args[first : first + node.op[group]]))})
            first += node.op[group]
    if "starts" in op.attrs:
        pairs = zip(op["starts"], node.types)
        op = op.replace(starts=tuple(start for start, type in pairs for _ in _plane_types([type])))
    return op
