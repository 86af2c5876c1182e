"""`for` and `while`: unrolled where they are short or go over Python's objects, and otherwise one box."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cospan.check.naming import contains
from cospan.frontend import control
from cospan.frontend.aliasing import OuterWrite, PlainWrite
from cospan.frontend.building import is_tracing
from cospan.frontend.flow.blocks import Function, Surroundings
from cospan.frontend.flow.branches import both, branch, negation, require, truth
from cospan.frontend.flow.carries import Body
from cospan.frontend.flow.lists import GROWS, as_array, has_rows, joined
from cospan.frontend.flow.session import Block, Unsettled, this_session
from cospan.frontend.flow.state import Place, State
from cospan.frontend.repeating import require_repeatable
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.type_rules import NeedsRank, as_tensor, size_of
from cospan.support.errors import TraceError, Undecidable
from cospan.types.claims import decide_at_most
from cospan.types.dims import as_poly
from cospan.types.patterns import symbols_of
from cospan.types.polynomial import limiting_atoms
from cospan.types.tensors import NatType, RecordType, ShapeType, i64

Stop = Callable[[], Any] | None
"""Reads the flag that a `break` or a `return` sets."""

_UNTYPED = 128
"""A longer loop makes a function wait for its types."""
_PEELED = 2
_FOR_EVER = 1 << 62
_MAX_GUARDED = 2000
_GO = "whether the loop goes on"


@dataclass
class Counted:
    """Items by position. There are `count` of them, or none if that is negative."""

    count: Any
    item: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.count, Wire):
            advice = "only a for statement or sum() can go over it, so fill an array from np.zeros in a loop"
            raise Undecidable(f"the length {self.count!r} is not known until the program runs: {advice}")
        return map(self.item, range(self.count))


def integer(value: Any) -> Any:
    """A Python int where it is known, and otherwise a Nat or an i64."""
    if not isinstance(value, Wire):
        return range(value).stop
    if value.type.is_generic:
        raise NeedsRank("the types of its inputs")
    if (size := size_of(value.type)) is not None:
        return size if isinstance(size, int) else value + 0 if not isinstance(value.type, NatType) else value
    if as_tensor(value.type).shape or not as_tensor(value.type).dtype.is_integral:
        raise TraceError(f"range needs integers, but gets {value.type}: write int(x)")
    return emit("cast", value, dtype=i64)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Wire) and size_of(value.type) is None


def range_of(*args: Any) -> range | Counted:
    ends = list(map(integer, args))
    if not any(isinstance(end, Wire) for end in ends) or len(ends) > 3:
        return range(*ends)
    start, stop, step = [0, *ends, 1] if len(ends) == 1 else [*ends, 1][:3]
    sign = None if _is_tensor(step) else decide_at_most(0, size_of(lift(step).type) or 0)
    if not isinstance(step, Wire):
        range(0, 0, step)
    elif sign is None:
        step = emit("cast", step, dtype=i64)
        require(step != 0, ValueError("range() arg 3 must not be zero"))
    if sign is None:
        count = -((start - stop) // step)
    else:
        span, stride = (stop - start, step) if sign else (start - stop, -step)
        count = span if isinstance(stride, int) and stride == 1 else (span + stride - 1) // stride
    return Counted(integer(count), lambda at: _stepped(start, step, at))


def positions_of(*shape: Any) -> Counted:
    """`np.ndindex`"""
    sizes = list(map(integer, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape))

    def item(at: Any) -> tuple[Any, ...]:
        return tuple(at // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))

    return Counted(integer(math.prod(sizes)), item)


def _stepped(start: Any, step: Any, at: Any) -> Any:
    moved = at if isinstance(step, int) and step == 1 else at * step
    value = moved if isinstance(start, int) and start == 0 else start + moved
    return emit("as_number", value) if _is_tensor(value) else value


def _counted(items: Any) -> Counted | None:
    if has_rows(items):
        array, form = as_array(items), partial(emit, "as_number") if joined(items).are_numbers else lift
        return Counted(array.shape[0], lambda at: form(array[at]))
    if isinstance(items, range):
        return Counted(len(items), lambda at: _stepped(items.start, items.step, at))
    if isinstance(items, Wire) and not isinstance(items.type, RecordType | ShapeType) and items.ndim:
        return Counted(items.shape[0], items.__getitem__)
    if type(items) is np.ndarray and items.ndim and items.dtype.kind in "biufc":
        return Counted(len(items), lambda at: (lift(items) if isinstance(at, Wire) else items)[at])
    return items if isinstance(items, Counted) else None


def iterating(function: Function) -> Function:
    """`enumerate`, `zip`, `reversed`, or `count` or `product` of itertools, at the head of a loop."""

    def call(*args: Any, **options: Any) -> Any:
        if function is itertools.count and not options and all(type(arg) is int for arg in args):
            start, step = args[0] if args else 0, args[1] if args[1:] else 1
            return Counted(_FOR_EVER, partial(_stepped, start, step))
        sources = args[:1] if function is enumerate else args
        parts = [part for source in sources if is_tracing() and (part := _counted(source))]
        is_product = function is itertools.product and not options
        if (
            not (is_product or function in (enumerate, zip, reversed))
            or not parts
            or len(parts) < len(sources)
        ):
            return function(*args, **options)
        if is_product:
            places = positions_of(*(emit("maximum", part.count, 0) for part in parts))
            return Counted(places.count, lambda at: tuple(p.item(k) for p, k in zip(parts, places.item(at))))
        count = parts[0].count
        if function is reversed:
            return Counted(count, lambda at: parts[0].item(count - 1 - at))
        if function is enumerate:
            start = args[1] if len(args) > 1 else options.get("start", 0)
            return Counted(count, lambda at: (_stepped(start, 1, at), parts[0].item(at)))
        for part in parts[1:]:
            if options.get("strict") and (agree := truth(part.count == count)) is not True:
                require(lift(agree), ValueError("zip() has arguments of different lengths"))
            are_known = isinstance(count, int) and isinstance(part.count, int)
            count = min(count, part.count) if are_known else integer(emit("minimum", count, part.count))
        return Counted(count, lambda at: tuple(part.item(at) for part in parts))

    return call


@contextmanager
def _unrolling(rounds: int) -> Iterator[None]:
    session = this_session()
    before, session.copies = session.copies, session.copies * max(rounds, 1)
    try:
        yield
    finally:
        session.copies = before


def _goes_on(stop: Stop) -> Any:
    return stop is None or negation(stop())


def _unrolled(facts: Block, items: Iterable[Any], stop: Stop, body: Function) -> None:
    guarded = 0
    for item in items:
        if stop is None:
            body(item)
            continue
        if (guarded := guarded + isinstance(stop(), Wire)) > _MAX_GUARDED:
            cause = f"a wire ends this loop, which is unrolled and has more than {_MAX_GUARDED} rounds"
            raise TraceError(f"{cause}: write a while loop, or go over a range or an array")
        branch(facts, _goes_on(stop), lambda item=item: body(item), _nothing, body)
        if _goes_on(stop) is False:
            return


def _nothing() -> None:
    pass


def _is_short(facts: Block, rounds: int) -> bool:
    session = this_session()
    return rounds <= 1 or rounds * session.copies * (4 if facts.has_loops else 1) <= session.short


def _may_roll(*reached: Any) -> bool:
    """Whether a loop that could be unrolled has wires, and nothing that a trial would use up."""
    if not this_session().rolls or not is_tracing():
        return False
    state = State(reached, copies_arrays=False)
    world = this_session().world
    may_draw = world is not None and world.count is not None
    return (may_draw if state.is_random else state.has_wires) and not state.is_opaque


def _tried(roll: Callable[[], None]) -> bool | None:
    """Whether a loop that could be unrolled became a box. None if it might after one more round."""
    builder = current()
    count, checks = len(builder.steps), len(builder.checks)
    try:
        roll()
    except (OuterWrite, NeedsRank):
        raise
    except Exception as error:
        site = error.is_in(this_session().made) if isinstance(error, PlainWrite) else None
        if site is not None:
            raise
        del builder.steps[count:], builder.checks[checks:]
        return None if isinstance(error, Unsettled) else False
    this_session().has_rolled = True
    return True


def for_loop(facts: Block, items: Any, stop: Stop, body: Function) -> None:
    counted, session = _counted(items) if is_tracing() else None, this_session()
    if counted is None:
        return _unrolled(facts, items, stop, body)
    if isinstance(counted.count, Wire):
        return _counted_by_wire(facts, counted, stop, body)
    count, item, done = counted.count, counted.item, 0
    is_long = not _is_short(facts, count) and (session.is_typed or count * session.copies > _UNTYPED)
    if is_long and _may_roll(body, item):
        if not session.is_typed:
            session.is_waiting, count = True, 1
        while session.is_typed and done <= min(_PEELED, count - 1) and _goes_on(stop) is not False:
            rest = Counted(count - done, partial(_from, item, done))
            if (rolled := _tried(partial(_rolled_for, facts, rest, stop, body, exact=True))) is not None:
                done = count if rolled else done
                break
            _unrolled(facts, [item(done)], stop, body)
            done += 1
    if _goes_on(stop) is not False:
        with _unrolling(count):
            _unrolled(facts, map(item, range(done, count)), stop, body)


def _counted_by_wire(facts: Block, items: Counted, stop: Stop, body: Function) -> None:
    """Where the first round changes a variable's type, as from None, the loop must have that round."""
    builder = current()
    count, checks = len(builder.steps), len(builder.checks)
    try:
        return _rolled_for(facts, items, stop, body, exact=False)
    except Unsettled:
        if this_session().blocks or _is_tensor(items.count):
            raise
    del builder.steps[count:], builder.checks[checks:]
    emit_many("require", claim="at_most", left=1, right=items.count)
    _unrolled(facts, [items.item(0)], stop, body)
    if _goes_on(stop) is not False:
        _rolled_for(facts, Counted(items.count - 1, partial(_from, items.item, 1)), stop, body, exact=False)


def _from(item: Function, start: int, at: Any) -> Any:
    return item(_stepped(start, 1, at))


def while_loop(facts: Block, stop: Stop, test: Function, body: Function) -> None:
    session, rounds, tries = this_session(), 0, _PEELED + 1
    while (go := truth(both(_goes_on(stop), test))) is not False:
        if isinstance(go, Wire):
            return _rolled_while(facts, go, stop, test, body, exact=False)
        rounds += 1
        if tries and session.is_typed and not _is_short(facts, rounds * 4):
            rolled = _may_roll(test, body) and _tried(
                lambda: _rolled_while(facts, True, stop, test, body, True)
            )
            if rolled:
                return None
            tries = tries - 1 if rolled is None else 0
        with _unrolling(2):
            body()
    return None


def _one_term(spreads: bool, test: Function, take: Function, term: Function) -> Function:
    def body(item: Any) -> None:
        row = item if spreads else (item,)
        branch(Block(), test(*row), lambda: take(term(*row)), _nothing, term, take)

    return body


def listed(items: Any, spreads: bool, term: Function, test: Function) -> list[Any]:
    """`[term(x) for x in items if test(x)]`, which stays a loop if it could not be unrolled."""
    counted = _counted(items) if is_tracing() else None
    result: list[Any] = []
    body = _one_term(spreads, test, lambda value: result.append(value), term)
    if counted is not None and isinstance(counted.count, Wire):
        for_loop(Block(), counted, None, body)
    else:
        _unrolled(Block(), items, None, body)
    return result


def total(function: Function, items: Any, spreads: bool, term: Function, test: Function) -> Any:
    """`sum(term(x) for x in items if test(x))`, and likewise `any` and `all`."""
    if function not in _FOLDS:
        return function(listed(items, spreads, term, test))
    result, combine = _FOLDS[function]

    def take(value: Any) -> None:
        nonlocal result
        result = combine(result, value)

    stop = {any: lambda: result, all: lambda: negation(result)}.get(function)
    for_loop(Block(), items, stop, _one_term(spreads, test, take, term))
    return emit("as_number", result) if function is not sum and isinstance(result, Wire) else result


_FOLDS: dict[Function, tuple[Any, Function]] = {
    sum: (0, operator.add),
    any: (False, lambda _, value: truth(value)),
    all: (True, lambda _, value: truth(value)),
}


def _has_layers(op: Op) -> bool:
    return op.kind == "load"


def _body(
    around: Surroundings, step: Callable[[], None], exact: bool, function: Function, stacks: bool = False
) -> Body:
    with _unrolling(max(this_session().short // 4 // this_session().copies, 1)):
        body = Body(around, step, exact, stacks)
        if exact and contains(body.graph, _has_layers):
            raise TraceError("each round may make layers of its own")
        if around.state.is_opaque or around.state.is_random:
            require_repeatable(function, body.graph, lambda: Body(around, step, exact, stacks).graph)
    return body


def _rolled_while(facts: Block, go: Any, stop: Stop, test: Function, block: Function, exact: bool) -> None:
    held = {_GO: go}
    around = Surroundings(facts, [test, block], held)
    around.live.append(place := Place(held, _GO))

    def step() -> None:
        block()
        held[_GO] = truth(both(_goes_on(stop), test))

    body = _body(around, step, exact, block)
    args, count, port = [*body.starts, *body.captured], len(body.starts), body.position(place)
    asking = Tracer([wire.type for wire in args])
    graphs = {"test": asking.finish([asking.inputs[port]]), "body": body.graph}
    body.finish(emit_many("while_loop", *args, **graphs, carries=count), go is True)


def _fresh(name: str) -> str:
    builder = current()
    while builder.parent is not None:
        builder = builder.parent
    dims = symbols_of(wire.type for wire in builder.inputs).values()
    taken = {
        *this_session().indices,
        *map(str, builder.checker.fresh),
        *(atom.name for dim in dims for atom in limiting_atoms(as_poly(dim))),
    }
    name = name.strip("_") if name.strip("_").isidentifier() else "step"
    return next(
        each for each in (name, *(f"{name}{k}" for k in range(2, len(taken) + 3))) if each not in taken
    )


def _rolled_for(facts: Block, items: Counted, stop: Stop, block: Function, exact: bool) -> None:
    try:
        _as_one_box(facts, items, stop, block, exact)
    except TraceError as error:
        if stop is None or error.cause != GROWS:
            raise

        def unless_stopped(item: Any) -> None:
            branch(facts, _goes_on(stop), lambda: block(item), _nothing, block)

        # Only a loop that makes all its rounds can stack what they append.
        _as_one_box(facts, items, None, unless_stopped, exact, block)


def _as_one_box(
    facts: Block, items: Counted, stop: Stop, block: Function, exact: bool, *inner: Function
) -> None:
    count, name, held = items.count, _fresh(facts.target), {_GO: _goes_on(stop)}
    limit, rounds = None if _is_tensor(count) else count - 1, emit("maximum", count, 0)
    around = Surroundings(facts, [block, *inner], held)
    around.live += [Place(held, _GO)] if stop else []

    def step() -> None:
        block(items.item(control.bound_size(name, limit)))
        held[_GO] = _goes_on(stop)

    this_session().indices.append(name)
    try:
        body = _body(around, step, exact, block, stacks=stop is None and not _is_tensor(count))
    finally:
        this_session().indices.pop()
    carries, has_run = len(body.starts), held[_GO] is True and not _is_tensor(count) and (count >= 1) is True

    def one_round(at: Wire, *values: Wire) -> list[Wire]:
        return emit_many("with_size", at, *values, *body.captured, body=body.graph, symbol=name, limit=limit)

    def scanned(length: Wire) -> list[Wire]:
        positions = emit("arange", size=length)
        graph, captured = _traced(
            lambda *args: one_round(args[-1], *args[:-1]), [*body.starts, lift(np.int64(0))]
        )
        return emit_many("scan", *body.starts, positions, *captured, body=graph, carries=carries)

    def stopped(length: Wire) -> list[Wire]:
        return _until_stopped(body, one_round, length, body.position(Place(held, _GO)))

    run = scanned if stop is None else stopped
    results: list[Wire] = []
    if body.graph.outputs:
        results = control.with_size(rounds, run, _fresh("rounds")) if _is_tensor(count) else run(rounds)
    body.finish(results, has_run)


def _traced(function: Function, like: list[Wire]) -> tuple[Graph[Op], list[Wire]]:
    with Tracer([wire.type for wire in like], parent=current()).open() as tracer:
        graph = tracer.finish(function(*tracer.inputs))
    return graph, [outer for outer, _ in tracer.captured.values()]


def _until_stopped(body: Body, one_round: Function, rounds: Wire, port: int) -> list[Wire]:
    starts = [*body.starts, lift(np.int64(0))]
    last = emit("cast", rounds, dtype=i64)

    def step(*args: Wire) -> list[Wire]:
        return [*one_round(args[-2], *args[:-2]), args[-2] + 1]

    graph, captured = _traced(step, [*starts, last])
    args = [*starts, last, *captured]
    test, _ = _traced(lambda *wires: [wires[port] & (wires[len(starts) - 1] < wires[len(starts)])], args)
    return emit_many("while_loop", *args, test=test, body=graph, carries=len(starts), max_steps=rounds)[:-1]
