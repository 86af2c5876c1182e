"""`for` and `while`: unrolled where they are short or go over Python's objects, and otherwise one box."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np

from cospan.check.naming import contains
from cospan.frontend import control
from cospan.frontend.aliasing import OuterWrite, PlainWrite
from cospan.frontend.building import is_tracing
from cospan.frontend.flow.blocks import Function, Surroundings
from cospan.frontend.flow.branches import both, branch, negation, require, truth
from cospan.frontend.flow.carries import Body
from cospan.frontend.flow.iterables import Counted, counted_of, is_tensor, stepped
from cospan.frontend.flow.lists import GROWS, Rows
from cospan.frontend.flow.objects import special
from cospan.frontend.flow.session import Block, Unsettled, this_session
from cospan.frontend.flow.state import Place, State
from cospan.frontend.repeating import require_repeatable
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.type_rules import NeedsRank
from cospan.support.errors import TraceError
from cospan.types.dims import as_poly
from cospan.types.patterns import symbols_of
from cospan.types.polynomial import limiting_atoms
from cospan.types.tensors import i64

Stop = Callable[[], Any] | None
"""Reads the flag that a `break` or a `return` sets."""

_UNTYPED = 128
"""A longer loop makes a function wait for its types."""
_PEELED = 2
_MAX_GUARDED = 2000
_MAX_UNROLLED = 50_000
NO_ROOM = "this loop needs more room for what it appends"
_GO = "whether the loop goes on"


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


def unrolled(facts: Block, items: Iterable[Any], stop: Stop, body: Function) -> None:
    guarded = 0
    for item in cast(Iterable[object], own()) if (own := special(items, "iter")) else items:
        if type(item) is Rows:
            item.refuse()
        if stop is None:
            body(item)
            continue
        if (guarded := guarded + isinstance(stop(), Wire)) > _MAX_GUARDED:
            cause = f"a wire ends this loop, which is unrolled and has more than {_MAX_GUARDED} rounds"
            raise TraceError(f"{cause}: write a while loop, or go over a range or an array")
        branch(facts, _goes_on(stop), lambda item=item: body(item), nothing, body)
        if _goes_on(stop) is False:
            return


def nothing() -> None:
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
    count, checks, frozen = len(builder.steps), len(builder.checks), len(this_session().frozen)
    try:
        roll()
    except (OuterWrite, NeedsRank):
        raise
    except Exception as error:
        site = error.is_in(this_session().made) if isinstance(error, PlainWrite) else None
        if site is not None or this_session().list_in(error):
            raise
        del builder.steps[count:], builder.checks[checks:], this_session().frozen[frozen:]
        this_session().obstacle = this_session().obstacle or str(error)
        return None if isinstance(error, Unsettled) else False
    this_session().has_rolled = True
    return True


def for_loop(facts: Block, items: Any, stop: Stop, body: Function) -> None:
    counted, session = counted_of(items) if is_tracing() else None, this_session()
    if counted is None:
        return unrolled(facts, items, stop, body)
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
            unrolled(facts, [item(done)], stop, body)
            done += 1
    if _goes_on(stop) is not False:
        with _unrolling(count):
            unrolled(facts, map(item, _rounds(done, count, stop)), stop, body)


def _rounds(start: int, count: int, stop: Stop) -> Iterator[int]:
    """Under `cs.jit`, a loop is refused as soon as it is plain that unrolling it would take minutes."""
    session, steps = this_session(), current().steps if is_tracing() else []
    before = len(steps)
    for at in range(start, count):
        may_end = stop is not None and not isinstance(stop(), Wire)
        boxes = (len(steps) - before) * (1 if may_end or at < start + 4 else count / (at - start))
        if session.world and session.obstacle and boxes > _MAX_UNROLLED:
            cause = f"this loop of {count} rounds is too long to unroll, and cannot stay a loop"
            raise TraceError(f"{cause}: {session.obstacle}")
        yield at


def _counted_by_wire(facts: Block, items: Counted, stop: Stop, body: Function) -> None:
    """Where the first round changes a variable's type, as from None, the loop must have that round."""
    builder = current()
    count, checks = len(builder.steps), len(builder.checks)
    try:
        return _rolled_for(facts, items, stop, body, exact=False)
    except Unsettled:
        if this_session().blocks or is_tensor(items.count):
            raise
    del builder.steps[count:], builder.checks[checks:]
    emit_many("require", claim="at_most", left=1, right=items.count)
    unrolled(facts, [items.item(0)], stop, body)
    if _goes_on(stop) is not False:
        _rolled_for(facts, Counted(items.count - 1, partial(_from, items.item, 1)), stop, body, exact=False)


def _from(item: Function, start: int, at: Any) -> Any:
    return item(stepped(start, 1, at))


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

    try:
        body = _body(around, step, exact, block)
    except TraceError as error:
        if error.cause != GROWS:
            raise
        return _all_rounds(
            facts, None, go, lambda _: block() or both(_goes_on(stop), test), exact, test, block
        )
    args, count, port = [*body.starts, *body.captured], len(body.starts), body.position(place)
    asking = Tracer([wire.type for wire in args])
    graphs = {"test": asking.finish([asking.inputs[port]]), "body": body.graph}
    body.finish(emit_many("while_loop", *args, **graphs, carries=count), go is True)
    return None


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
        if error.cause != GROWS or (stop is None and not is_tensor(items.count)):
            raise

        def step(at: Wire) -> Any:
            block(items.item(at))
            return both(_goes_on(stop), lambda: at + 1 < items.count)

        go = both(_goes_on(stop), lambda: items.count > 0)
        _all_rounds(facts, None if is_tensor(items.count) else items.count, go, step, exact, block)


def _all_rounds(facts: Block, most: Any, go: Any, step: Function, exact: bool, *inner: Function) -> None:
    """Only a loop that makes all its rounds can stack what they append, so the last ones here do nothing.

    `step` gives whether to go on. Where no count is the `most`, `cs.jit` finds one that is enough.
    """
    world, held = this_session().world, {_GO: go}
    if most is None:
        if world is None or world.count is None:
            raise TraceError(GROWS)
        world.use()

    def one_round(at: Wire) -> None:
        branch(facts, held[_GO], lambda: held.update({_GO: truth(step(at))}), nothing, *inner)

    _as_one_box(
        facts, Counted(world.room if most is None else most, lambda at: at), None, one_round, exact, *inner
    )
    if most is None:
        require(lift(negation(held[_GO])), ValueError(NO_ROOM))


def _as_one_box(
    facts: Block, items: Counted, stop: Stop, block: Function, exact: bool, *inner: Function
) -> None:
    count, name, held = items.count, _fresh(facts.target), {_GO: _goes_on(stop)}
    limit, rounds = None if is_tensor(count) else count - 1, emit("maximum", count, 0)
    around = Surroundings(facts, [block, *inner], held)
    around.live += [Place(held, _GO)] if stop else []

    def step() -> None:
        block(items.item(control.bound_size(name, limit)))
        held[_GO] = _goes_on(stop)

    this_session().indices.append(name)
    try:
        body = _body(around, step, exact, block, stacks=stop is None and not is_tensor(count))
    finally:
        this_session().indices.pop()
    carries, has_run = len(body.starts), held[_GO] is True and not is_tensor(count) and (count >= 1) is True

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
        results = control.with_size(rounds, run, _fresh("rounds")) if is_tensor(count) else run(rounds)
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
