"""The optimiser's families of rules: those that compute the attributes of their right side, or count readers.

Each takes the simplifier, the value `y` to improve, and the operands of `y`. It returns a value of the same
type, or None. The laws that are single equations are in `laws.py`.
"""

from collections.abc import Callable

from cospan.ir.builder import Value, untransposed
from cospan.ir.patterns import splat
from cospan.ir.traits import Trait
from cospan.passes.simplify.laws import NO_MOVE
from cospan.passes.simplify.simplifier import Rewrite, Simplifier
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size

Apply = Callable[..., Value | None]

FAMILIES: list[Rewrite] = []

AROUND_A_MAP = "cancel transposes around a map"
"""This law depends on how often a value is read, which a pass knows only of the program before it."""


def family(name: str, kind: str, fast_math: bool = False) -> Callable[[Apply], Apply]:
    def register(apply: Apply) -> Apply:
        FAMILIES.append(Rewrite(name, apply, kind, fast_math))
        return apply

    return register


@family(NO_MOVE, "transpose")
def _(s: Simplifier, y: Value, x: Value) -> Value | None:
    return x if tuple(y.op["axes"]) == tuple(range(len(x.shape))) else None


@family(NO_MOVE, "slice")
def _(s: Simplifier, y: Value, x: Value) -> Value | None:
    return x if x.shape == y.shape and y.op["step"] == 1 else None


@family(NO_MOVE, "concatenate")
def _(s: Simplifier, y: Value, *parts: Value) -> Value | None:
    filled = [part for part in parts if part.shape[y.op["axis"]] != 0 or part.wire in s.raising] or parts[:1]
    return filled[0] if len(filled) == 1 else s.again(y, *filled) if len(filled) < len(parts) else None


@family("merge transposes", "transpose")
def _(s: Simplifier, y: Value, x: Value) -> Value | None:
    if x.kind != "transpose":
        return None
    return s.again(y, *x.operands, axes=tuple(x.op["axes"][axis] for axis in y.op["axes"]))


@family(AROUND_A_MAP, "transpose")
def _(s: Simplifier, y: Value, x: Value) -> Value | None:
    if not x.kind or not x.op.has(Trait.ELEMENTWISE) or s.readers[x.wire] != 1:
        return None
    if any(len(each.shape) not in (0, len(x.shape)) for each in x.operands):
        return None
    undone = [untransposed(each, y.op["axes"]) if each.shape else each for each in x.operands]
    operands = [operand for operand in undone if operand is not None]
    return s.emit(x.op, operands, y.type) if len(operands) == len(undone) else None


@family("merge slices", "slice")
def _(s: Simplifier, y: Value, x: Value) -> Value | None:
    if x.kind != "slice" or x.op["axis"] != y.op["axis"]:
        return None
    start = x.op["start"] + y.op["start"] * x.op["step"]
    return s.again(y, *x.operands, start=start, step=x.op["step"] * y.op["step"])


@family("slice a concatenation", "slice")
def _(s: Simplifier, y: Value, x: Value) -> Value | None:
    axis = y.op["axis"]
    if x.kind != "concatenate" or x.op["axis"] != axis or y.op["step"] != 1 or x.wire in s.raising:
        return None
    start: Size = y.op["start"]
    for part in x.operands:
        if decide_at_most(0, start) and decide_at_most(start + y.op["size"], part.shape[axis]):
            return s.again(y, part, start=start)
        start -= part.shape[axis]
    return None


@family("rejoin slices", "concatenate")
def _(s: Simplifier, y: Value, *parts: Value) -> Value | None:
    axis = y.op["axis"]
    if not all(part.kind == "slice" and (part.op["axis"], part.op["step"]) == (axis, 1) for part in parts):
        return None
    whole, start = parts[0].operands[0], parts[0].op["start"]
    stop = start
    for part in parts:
        if part.operands[0] is not whole or part.op["start"] != stop:
            return None
        stop += part.op["size"]
    return whole.shaped("slice", y.shape, axis=axis, start=start, size=y.shape[axis], step=1)


@family("scatter into the other term", "add", fast_math=True)
def _(s: Simplifier, y: Value, a: Value, b: Value) -> Value | None:
    # Where nothing is scattered, this keeps a -0.0 that adding the zero would have made 0.0.
    for x, sparse in ((a, b), (b, a)):
        if sparse.kind == "scatter" and sparse.op["mode"] == "add" and s.readers[sparse.wire] == 1:
            base, *rest = sparse.operands
            if splat(base) == 0 and x.type == sparse.type:
                return s.again(sparse, x, *rest)
    return None
