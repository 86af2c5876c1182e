"""The words in a picture: how types, constants, operations and failures are written."""

import textwrap
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from cospan.check.checked import Failure
from cospan.draw.fonts import legible
from cospan.draw.sheet import Line, Role, Wire
from cospan.ir.op import REQUIRED, Macro, Op, Operand
from cospan.ir.traits import Trait
from cospan.types.dims import is_ragged
from cospan.types.tensors import (
    UNKNOWN,
    DtypeType,
    DtypeVar,
    NatType,
    RecordType,
    ScalarType,
    ShapeType,
    TensorType,
    Type,
)

HOLE = "·"
"""In a formula, the operand that arrives by wire."""

SIGNS = {
    "add": "+",
    "subtract": "−",
    "multiply": "×",
    "divide": "÷",
    "power": "^",
    "floor_divide": "//",
    "remainder": "%",
    "equal": "=",
    "not_equal": "≠",
    "less": "<",
    "less_equal": "≤",
    "greater": ">",
    "greater_equal": "≥",
    "bitwise_and": "&",
    "bitwise_or": "|",
}
_REARRANGING = {
    *("matrix_transpose", "swapaxes", "moveaxis", "expand_dims", "squeeze", "getitem", "stack", "split"),
    *("astype", "record", "field", "with_field", "shape_of", "dtype_of", "size_of", "pack", "unpack"),
}
"""These look like the primitives that only move or convert elements."""
DROPOUTS = ("dropout", "dropout_in_training", "indexed_dropout")
_LOOKUPS = ("embedding", "gather", "take", "take_along_axis")
_SHOWN_BY_WIRES = ("keepdims", "allow_empty", "count", "carries", "sequences", "names", "sections")
_PER_AXIS = ("kernel_size", "stride", "padding", "dilation")
_SHOWN_BY_TYPES = ("shape", "dtype")
_MOST_FIELDS = 200
_SORTS = {NatType: "nat", ShapeType: "shape", DtypeType: "dtype", ScalarType: "scalar"}


def literal(value: Any) -> str:
    """A number, a size or a tuple of them, briefly."""
    if isinstance(value, np.ndarray):
        return f"[{', '.join(map(literal, value))}]" if value.ndim else literal(value.item())
    if isinstance(value, np.generic):
        return literal(value.item())
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))})"
    if isinstance(value, float):
        return f"{value:.4g}".replace("e-0", "e-").replace("-", "−").replace("inf", "∞")
    return str(value).replace("-", "−") if isinstance(value, int) else str(value)


def type_text(type: Type) -> str:
    """What is known of a type, bar its placement, which a region shows."""
    if isinstance(type, TensorType):
        text = str(type @ None)
        if isinstance(type.dtype, DtypeVar):
            text = "" if len(type.shape) == 1 and not type.has_rank else text.removeprefix(str(type.dtype))
        return legible(text, 60)
    if isinstance(type, RecordType):
        texts = [str(type), f"{{{', '.join(type.fields)}}}", f"{{{len(type.fields):,} fields}}"]
        return legible(next(text for text in texts if len(text) <= 36))
    if isinstance(type, ShapeType):
        type = ShapeType(type.shape)
    return "" if type is UNKNOWN else legible(str(type), 60)


def wire_of(type: Type) -> Wire:
    placement = getattr(type, "placement", None)
    party = None if placement is None else legible(str(placement))
    sort, line = _look(type)
    sizes = tuple(map(str, type.shape)) if isinstance(type, TensorType) else ()
    fields = islice(type.fields.items(), _MOST_FIELDS) if isinstance(type, RecordType) else ()
    whole = "\n".join(legible(f"{name}: {part}") for name, part in fields)
    return Wire(type_text(type), sort, line, party, sizes=sizes, whole=whole)


def _look(type: Type) -> tuple[str, Line]:
    if isinstance(type, TensorType):
        sort = "" if isinstance(type.dtype, DtypeVar) else type.dtype.name
        return sort, "ragged" if any(map(is_ragged, type.shape)) else "plain"
    if isinstance(type, RecordType):
        return "record", "bundle"
    sort = _SORTS.get(type.__class__, "")
    return sort, "thin" if sort else "plain"


def formula(op: Op, operands: Sequence[str | None]) -> str:
    """An operation with its constant operands written in. None is an operand that arrives by wire."""
    if all(operand is None for operand in operands):
        return op.name
    if op.kind not in SIGNS or len(operands) != 2:
        return f"{op.name}({', '.join(operand or HOLE for operand in operands)})"
    left, right = (f"({text})" if text and " " in text and text[0] not in "[(" else text for text in operands)
    if left is None or (right is None and op.has(Trait.COMMUTATIVE)):
        return f"{SIGNS[op.kind]} {right or left}"
    return f"{left} {SIGNS[op.kind]} {right or HOLE}"


def subscript(op: Op, operands: Sequence[str | None]) -> str:
    """A `getitem` as Python writes it."""
    indices = iter(operands[1:])

    def written(entry: Any) -> str:
        if isinstance(entry, Operand):
            return operands[entry.port] or HOLE
        if isinstance(entry, tuple) and len(entry) == 3:
            return ":".join(
                "" if end is None else written(end) for end in entry[: 2 + (entry[2] is not None)]
            )
        is_index = isinstance(entry, tuple) or (isinstance(entry, str) and entry == "wire")
        return (next(indices, None) or HOLE) if is_index else literal(entry)

    return f"{operands[0] or ''}[{', '.join(map(written, op['key']))}]"


def attributes(op: Op, operands: Sequence[str | None], brief: bool = False, typed: bool = False) -> list[str]:
    """The attributes that are not at their defaults. `brief` leaves out those that the wires show."""

    def written(value: Any) -> str:
        if isinstance(value, tuple):
            return written(value[0]) if len(value) == 1 else f"({', '.join(map(written, value))})"
        return (operands[value.port] or HOLE) if isinstance(value, Operand) else literal(value)

    if op.kind == "contract":  # Its other attributes are the whole network.
        return [op["semiring"]]
    skipped = {*op.graphs, *(_SHOWN_BY_WIRES * brief), *(_SHOWN_BY_TYPES * (brief and typed))}
    attrs = {name: _evenly(value) if name in _PER_AXIS else value for name, value in op.attrs.items()}
    return [
        name if value is True else f"{name} {written(value)}"
        for name, value in attrs.items()
        if name not in skipped and repr(value) != repr(op.operation.defaults.get(name, REQUIRED))
    ]


def settings(op: Op, weight: Sequence[object]) -> str:
    """What a paper says of a layer: a dropout's rate, or a window's size and stride. `weight` is a shape."""
    if op.kind in DROPOUTS:
        return f"rate {literal(op['rate'])}" if isinstance(op["rate"], int | float) else ""
    window = op.attrs.get("kernel_size") or (tuple(weight[2:]) if op.kind.startswith("conv") else ())
    if not window or isinstance(window, Operand):
        return ""
    if not isinstance(window, tuple):
        window = (window,) * next((rank for rank in (2, 3) if op.kind.endswith(f"{rank}d")), 1)
    words = ["×".join(map(str, window)) if len(window) > 1 else f"kernel {window[0]}"]
    for name in ("stride", "dilation", "groups"):
        if (value := _evenly(op.attrs.get(name))) not in (None, 1):
            words.append(f"{name} {literal(value)}")
    return ", ".join(words)


def _evenly(value: Any) -> Any:
    """One number for a setting that is the same along every axis, as a user would give it."""
    if not isinstance(value, tuple):
        return value
    parts = tuple(map(_evenly, value))
    return parts[0] if len(set(parts)) == 1 and isinstance(parts[0], int) else value


def role_of(op: Op) -> Role:
    if op.kind == "box":
        return "free"
    if op.kind in _LOOKUPS:
        return "lookup"
    if op.kind.endswith("_norm"):
        return "norm"
    if op.has(Trait.LAYOUT | Trait.CONVERSION) or op.kind in _REARRANGING:
        return "shape"
    return "function" if isinstance(op.operation, Macro) or op.kind == "deferred" else "primitive"


def failure_lines(failure: Failure, name: str) -> tuple[str, ...]:
    """Why a box failed, then the two types that clash."""
    cause = failure.message.removeprefix(f"{name} ").removeprefix("the diagram ")
    lines = textwrap.wrap(cause, 44, max_lines=5, placeholder=" …")
    others = getattr(failure.error, "others", ())
    if failure.got is not None:
        lines.append(f"got {failure.got}")
    if failure.needs is not None:
        lines.append(f"needs {failure.needs}")
    elif others:
        lines.append(f"beside {', '.join(map(str, others[:4]))}")
    return tuple(map(legible, lines))
