"""The type rules of branches and loops."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from cospan.check.checked import Checked, Typing, rules_of
from cospan.graph.hypergraph import Graph
from cospan.ir.attributes import free_dims, relabelled, with_sizes
from cospan.ir.op import Op, make_op
from cospan.ir.structure import BODIES
from cospan.ir.type_rules import Mismatch, NeedsRank, Use, as_tensor, need_rank, size_of
from cospan.support.caches import memoized
from cospan.types.claims import Condition, without_zero_divisors
from cospan.types.dims import Dim, Size, as_poly, as_size, is_ragged, limited, same
from cospan.types.feasibility import follows, only_where
from cospan.types.fresh import has_symbol
from cospan.types.patterns import symbols_of
from cospan.types.polynomial import limiting_atoms
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import (
    UNKNOWN,
    NatType,
    RecordType,
    ScalarType,
    TensorType,
    Type,
    WeakType,
    bool_,
    f64,
    i64,
    map_parts,
    plain,
)


class CheckBody(Protocol):
    def __call__(self, graph: Graph[Op], types: Sequence[Type], tolerant: bool = False, /) -> Checked: ...


NEVER = Condition.at_most(1, 0)
"""The condition of a branch that cannot run at these sizes."""

_WEAK = NatType | ScalarType
_BOOL = TensorType(bool_, ())


def _each_tensor(type: Type, change: Callable[[TensorType], Type], port: int = 0) -> Type:
    return map_parts(lambda part: part if part is UNKNOWN else change(as_tensor(part, port)), type)


def _agreed(use: Use, first: Type, second: Type, cause: str) -> Type:
    """The one type of two values that meet. A Python number takes the type of the other."""
    if first == second or UNKNOWN in (first, second):
        return second if first is UNKNOWN else first
    if (first := plain(first)) == (second := plain(second)):
        return first
    if (
        isinstance(first, RecordType)
        and isinstance(second, RecordType)
        and [*first.fields] == [*second.fields]
    ):
        return RecordType(
            {name: _agreed(use, part, second[name], cause) for name, part in first.fields.items()}
        )
    if isinstance(first, _WEAK) and isinstance(second, _WEAK):
        return as_tensor(first) if type(first) is type(second) else TensorType(f64, ())
    weak, other = (first, second) if isinstance(first, _WEAK) else (second, first)
    if isinstance(weak, _WEAK) and isinstance(other, TensorType):
        if not (other.dtype.is_bool if isinstance(weak, NatType) else other.dtype.is_integral):
            return other
    elif isinstance(first, TensorType) and isinstance(second, TensorType):
        pair = (first.dtype, second.dtype)
        if (
            first.dtype == second.dtype
            and len(first.shape) == len(second.shape)
            and first.has_rank == second.has_rank
        ):
            joined = first
            for rules in rules_of((first, second)):
                joined = rules.joined(joined, second)
            try:
                shape = [a if a is b else use.equal(a, b) for a, b in zip(first.shape, second.shape)]
                return joined.with_shape(shape)
            except Mismatch as error:
                pair = error.pair or pair
        raise Mismatch(cause.format(first, second), None, pair=pair)
    raise Mismatch(cause.format(first, second), None)


def agreed(first: Type, second: Type) -> Type:
    """The type that a carry keeps, from one that it has and the next."""
    return _agreed(Use(make_op("nat", value=0)), first, second, "")


def row_type(sequence: Type) -> Type:
    """The type of one step of a sequence."""
    return _each_tensor(sequence, lambda type: type.with_shape(type.shape[1:]) if type.has_rank else UNKNOWN)


def _require_flag(type: Type, what: str, port: int | None) -> None:
    if type is not UNKNOWN and not (isinstance(type, TensorType) and type.dtype.is_bool and not type.shape):
        pair = None
        if isinstance(type, TensorType):
            pair = (type.shape[0], False) if not type.has_rank else (type.dtype, _BOOL.dtype)
        hint = "; to choose element by element, use np.where" if getattr(type, "shape", ()) else ""
        raise Mismatch(f"needs {_BOOL} as {what}, but gets {type}{hint}", port, pair=pair)


def _require_wires(body: Graph[Op], what: str, inputs: int, outputs: int) -> None:
    if (len(body.inputs), len(body.outputs)) != (inputs, outputs):
        found = f"{len(body.inputs)} -> {len(body.outputs)}"
        raise Mismatch(f"needs {what} with {inputs} -> {outputs} wires, but it has {found}", None)


def cond(use: Use, args: Sequence[Type], check: CheckBody) -> Typing:
    """A branch's conditions apply only where it runs: on entry if sizes decide that, or else when taken."""
    if not args:
        raise Mismatch("needs a predicate", None)
    _require_flag(args[0], "its predicate", 0)
    for name in BODIES["cond"]:
        _require_wires(use[name], "branches", len(args) - 1, use.op.outputs)
    defers = all(rules.defers_conditions for rules in rules_of(args[:1]))
    truth = size_of(args[0])
    truths = (None, None) if truth is None or is_ragged(truth) else (truth, 1 - truth)
    bodies: list[Checked] = []
    for name, runs in zip(BODIES["cond"], truths):
        try:
            bodies.append(check(use[name], args[1:]))
        except Mismatch as error:
            may_skip = same(runs, 0) or (error.is_refutation and not same(runs, 1) and defers)
            if isinstance(error, NeedsRank) or not may_skip or not all(body.can_run for body in bodies):
                error.port = None if error.port is None else error.port + 1
                raise
            bodies.append(replace(check(use[name], args[1:], True), conditions=(NEVER,)))
    outputs = _branch_results(use, bodies, truths, check)
    tests: list[list[Condition]] = [[], []]
    for side, (body, runs) in enumerate(zip(bodies, truths)):
        taken = [] if runs is None else [Condition.at_most(1, runs)]
        for condition in body.conditions:
            if same(runs, 1) or not defers or any(map(is_ragged, (condition.left, condition.right))):
                use.conditions.append(condition)
            elif runs is None:
                tests[side].append(condition)
            elif not follows(condition, taken):
                use.require(only_where(runs, condition), port=None)
        bodies[side] = replace(body, conditions=(*taken, *body.conditions)) if taken else body
    return Typing(use.op, outputs, (), tuple(bodies), use.conditions, tests=tests)


def _branch_results(
    use: Use, bodies: list[Checked], truths: Sequence[Size | None], check: CheckBody
) -> tuple[Type, ...]:
    """The types that both branches give. A branch gets the conditions under which it gives them."""
    cause = "needs branches with one type, but they give {} and {}"
    sides = [body.outputs if body.can_run else _outline(body, check) for body in bodies]
    outputs = []
    for pair in zip(sides[0], sides[1]):
        meeting = Use(use.op)
        if truths[0] is not None and all(isinstance(type, _WEAK) for type in pair):
            outputs.append(_chosen(truths[0], *pair))
            continue
        try:
            outputs.append(_agreed(meeting, *pair, cause))
        except Mismatch as error:
            idle = [side for side in (0, 1) if same(truths[side], 0) or not bodies[side].can_run]
            if not idle or not error.is_about_sizes:
                raise
            bodies[idle[0]] = replace(bodies[idle[0]], conditions=(NEVER,))
            outputs.append(pair[1 - idle[0]])
        for side, type in enumerate(pair):
            if meeting.conditions and type != outputs[-1]:
                bodies[side] = replace(
                    bodies[side], conditions=(*bodies[side].conditions, *meeting.conditions)
                )
    return tuple(outputs)


def _chosen(truth: Size, yes: Type, no: Type) -> Type:
    """Of two Python numbers, the one that sizes choose is a Python number still."""
    if isinstance(truth, int) or yes == no:
        return no if same(truth, 0) else yes
    if isinstance(yes, NatType) and isinstance(no, NatType) and not has_ragged((yes.size, no.size)):
        sizes = (as_size(without_zero_divisors(as_poly(type.size))) for type in (yes, no))
        return NatType(truth * next(sizes) + (1 - truth) * next(sizes))
    return ScalarType() if ScalarType in (type(yes), type(no)) else as_tensor(yes)


def _outline(body: Checked, check: CheckBody) -> tuple[Type, ...]:
    """The dtypes of the scalars that a branch would give at other sizes, which Python numbers must take."""

    def loosened(type: Type) -> Type:
        if not isinstance(type, TensorType):
            return type
        return type.with_shape(Dim(f"size{size}") if isinstance(size, int) else size for size in type.shape)

    others = check(body.graph, list(map(loosened, body.inputs)), True).outputs
    pairs = zip(body.outputs, others)
    return tuple(new if old is UNKNOWN and not getattr(new, "shape", True) else old for old, new in pairs)


def _settled(use: Use, carries: Sequence[Type], rest: Sequence[Type], check: CheckBody) -> Checked:
    """The body, checked at carry types that it gives back. Each round makes a Python number a tensor."""
    cause = "needs its carry to keep its type, but {} becomes {}"
    while True:
        body = check(use["body"], [*carries, *rest])
        agreed = [_agreed(use, *pair, cause) for pair in zip(carries, body.outputs)]
        if agreed == list(carries):
            return body
        carries = agreed


def _count(use: Use, name: str, least: int, most: int) -> int:
    count = use[name]
    if type(count) is not int or not least <= count <= most:
        raise Mismatch(f"needs from {least} to {most} {name}, not {count!r}", None)
    return count


def scan(use: Use, args: Sequence[Type], check: CheckBody) -> Typing:
    carries = _count(use, "carries", 0, min(len(args), use.op.outputs))
    stop = carries + _count(use, "sequences", 1, len(args) - carries)
    _require_wires(use["body"], "a body", len(args), use.op.outputs)
    lengths: list[Size] = []

    def row(type: TensorType) -> Type:
        need_rank(type.shape)
        if not type.shape:
            raise Mismatch("needs a sequence with at least one axis, but gets a scalar", port)
        lengths.append(use.equal(type.shape[0], lengths[-1], "a length", port) if lengths else type.shape[0])
        return type.with_shape(type.shape[1:])

    rows = []
    for port in range(carries, stop):
        rows.append(_each_tensor(args[port], row, port))
    body = _settled(use, args[:carries], [*rows, *args[stop:]], check)

    def stacked(type: TensorType) -> Type:
        need_rank(type.shape)
        return type.with_shape((lengths[-1], *type.shape)) if lengths else UNKNOWN

    outputs = (*body.inputs[:carries], *(_each_tensor(y, stacked) for y in body.outputs[carries:]))
    return _loop(use, outputs, body)


def while_loop(use: Use, args: Sequence[Type], check: CheckBody) -> Typing:
    carries = _count(use, "carries", use.op.outputs, min(len(args), use.op.outputs))
    _require_wires(use["body"], "a body", len(args), carries)
    _require_wires(use["test"], "a test", len(args), 1)
    if use["max_steps"] is not None:
        use.size("max_steps", use["max_steps"])
    body = _settled(use, args[:carries], args[carries:], check)
    test = check(use["test"], body.inputs)
    _require_flag(test.outputs[0], "the result of its test", None)
    return _loop(use, body.inputs[:carries], test, body)


def _loop(use: Use, outputs: tuple[Type, ...], *bodies: Checked) -> Typing:
    return Typing(use.op, outputs, (), bodies, [*use.conditions, *(c for b in bodies for c in b.conditions)])


def _require_count(type: Type) -> None:
    if type is not UNKNOWN and ((value := as_tensor(type)).shape or not value.dtype.is_integer):
        raise Mismatch(f"needs one integer, but gets {type}")


def fresh_size(use: Use, count: Type, name: str) -> Typing:
    _require_count(count)
    if count.dialects:
        raise Mismatch(f"cannot make a size of {count}: keep the shape with np.where")
    limit = None if use["limit"] is None else use.size("limit", use["limit"], None)
    if limit is not None and is_ragged(limit):
        raise Mismatch("cannot select along a ragged axis: keep the shape with np.where")
    dim = limited(name, limit)
    return Typing(use.op, (NatType(dim),), fresh=(dim,))


def sealed(body: Checked) -> Checked:
    """The body of a branch or a loop, outside which its fresh dims have no meaning."""
    if not body.fresh:
        return body
    outputs = body.outputs
    for name in map(str, body.fresh):
        outputs = tuple(_outside(type, name) if has_symbol(type, name) else type for type in outputs)
    return replace(body, gives=outputs)


def with_size(use: Use, args: Sequence[Type], check: CheckBody) -> Typing:
    """The body's conditions are tested when it runs, so none of them reaches the signature."""
    if not args:
        raise Mismatch("needs an integer to bind", None)
    _require_count(args[0])
    _require_wires(use["body"], "a body", len(args) - 1, use.op.outputs)
    limit = None if use["limit"] is None else use.size("limit", use["limit"], None)
    sizes = [*symbols_of(args).values(), *([] if limit is None else [limit])]
    taken, name = {atom.name for size in sizes for atom in limiting_atoms(as_poly(size))}, use["symbol"]
    while name in taken or (name != use["symbol"] and name in free_dims(use["body"])):
        name += "_"
    graph = _with_symbol(use["body"], use["symbol"], limited(name, limit))
    body = check(graph, args[1:])
    outputs = tuple(_outside(type, name) for type in body.outputs)
    return Typing(use.op.replace(symbol=name, body=graph), outputs, (), (body,))


@memoized
def _with_symbol(graph: Graph[Op], name: str, symbol: Dim) -> Graph[Op]:
    return relabelled(graph, lambda op: with_sizes(op, {name: symbol}))


def _outside(type: Type, name: str) -> Type:
    """The type of a result, where the dim of this name has no meaning."""
    if isinstance(type, RecordType):
        return map_parts(lambda part: _outside(part, name), type)
    if isinstance(type, WeakType):
        return WeakType(type.dtype)
    if isinstance(type, ScalarType):
        return plain(type)
    if name not in symbols_of([type]):
        return type
    if isinstance(type, NatType):
        return WeakType(i64)
    raise Mismatch(f"gives {type}, whose size {name} is known only inside it: keep a mask instead", None)


RULES = {"cond": cond, "scan": scan, "while_loop": while_loop, "with_size": with_size}
