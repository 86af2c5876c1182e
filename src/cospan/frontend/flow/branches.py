"""`if`, `and`, `or`, `not`, `assert` and `raise`, where the truth is known only at run time."""

from collections import Counter
from collections.abc import Callable
from itertools import combinations
from types import CellType
from typing import Any

import numpy as np

from cospan.frontend import aliasing
from cospan.frontend.flow.blocks import Function, Outcome, Surroundings, sharers, stand_in
from cospan.frontend.flow.effects import after_effects, sketched
from cospan.frontend.flow.lists import Rows, common_form, has_rows, kept_of, length_of
from cospan.frontend.flow.lists import joined as joined_rows
from cospan.frontend.flow.objects import special
from cospan.frontend.flow.session import Block, containers_in, this_session
from cospan.frontend.flow.state import UNDEFINED, Place
from cospan.frontend.flow.values import (
    at_run_time,
    conformed,
    is_array,
    joined,
    paired,
    rebuilt,
    type_of,
    unsettled,
)
from cospan.frontend.padding import Padding
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.ir.type_rules import NeedsRank, as_tensor, size_of
from cospan.ops.assertions import ERRORS
from cospan.support.errors import Origin, TraceError, caller
from cospan.types.dims import same
from cospan.types.tensors import NatType, RecordType, ShapeType, Type, bool_


def truth(value: Any) -> Any:
    """A Python bool, or a wire of one."""
    if own := special(value, "bool") or (not hasattr(type(value), "__bool__") and special(value, "len")):
        value = own()
    if has_rows(value):
        value = length_of(value)
    if not isinstance(value, Wire) or isinstance(value.type, RecordType | ShapeType):
        return bool(value)
    if value.type.is_generic:
        raise NeedsRank("the types of its inputs")
    tensor = as_tensor(value.type)
    if not all(same(size, 1) for size in tensor.shape):
        advice = "use .any() or .all(), or choose element by element with np.where"
        raise TraceError(f"an array of {value.type} is neither true nor false: {advice}")
    if tensor.shape:
        value = emit("reshape", value, shape=())
    flag = value if tensor.dtype is bool_ else value != 0
    known = size_of(flag.type) if isinstance(flag, Wire) else flag
    return bool(known) if isinstance(known, int) else flag


def negation(value: Any) -> Any:
    flag = truth(value)
    return emit("invert", flag) if isinstance(flag, Wire) else not flag


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, second, lambda: False if _is_flag(first) else first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, lambda: True if _is_flag(first) else first, second)


def _is_flag(value: Any) -> bool:
    return isinstance(value, Wire) and as_tensor(value.type) == bool_[()]


def choose(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if not isinstance(flag := truth(test), Wire):
        return if_true() if flag else if_false()
    held: dict[str, Any] = {}
    sides = [lambda side=side: held.update({"this expression": side()}) for side in (if_true, if_false)]
    _branch(Surroundings(Block(), [if_true, if_false], held), flag, sides)
    return held.popitem()[1]


def branch(facts: Block, test: Any, if_true: Function, if_false: Function, *inner: Function) -> None:
    """`inner` are blocks that the branches call."""
    if isinstance(flag := truth(test), Wire):
        _branch(Surroundings(facts, [if_true, if_false, *inner]), flag, [if_true, if_false])
    else:
        if_true() if flag else if_false()


def returned(flag: Any, result: Callable[[], Any]) -> Any:
    """What a function gives, where the flag says whether it has met a `return`."""
    if (flag := truth(flag)) is False:
        return None
    if isinstance(flag, Wire) and result() is not None:
        require(flag, RuntimeError("the function ends with no result here, and has one on its other ways"))
    return result()


def if_assigned(value: Any, flag: Any, name: str) -> Any:
    """The value of a variable, where the flag says whether it has been given one."""
    if isinstance(flag, Wire) and isinstance(flag := truth(flag), Wire):
        require(flag, UnboundLocalError(f"the variable {name!r} is read before it has a value"))
    return value


def raised(error: Any) -> Any:
    """Notes what the user's own `raise` raises, which a branch puts off until it is taken."""
    error = error() if isinstance(error, type) else error
    error.args = sketched(error.args)
    this_session().raised.append((error, caller()))
    return error


def assertion(test: Any, message: Callable[[], object] | None = None) -> None:
    flag = truth(test)
    if isinstance(flag, Wire):
        require(flag, AssertionError(message() if message else "an assertion failed"))
    elif not flag:
        raise raised(AssertionError(message()) if message else AssertionError())


def require(flag: Wire, error: BaseException, origin: Origin | None = None) -> None:
    """Makes the program raise, as near to this error as it can, unless the flag holds."""
    kinds = (name for base in type(error).__mro__ for name, known in ERRORS.items() if known is base)
    kind = next(kinds, "RuntimeError")
    error.args = sketched(error.args)
    message = str(error) if ERRORS[kind] is type(error) else f"{type(error).__name__}: {error}"
    builder = current()
    builder.checks.append(emit("guard", np.True_, after_effects(flag), message=message, error=kind))
    builder.steps[-1] = builder.steps[-1]._replace(origin=origin or builder.steps[-1].origin)


class _Side:
    """One branch, traced. Its values are read while its writes are still in force."""

    def __init__(self, around: Surroundings, function: Function) -> None:
        self.values: dict[Place, Any] = {}
        self.wires: dict[int, Wire] = {}
        self.error: tuple[BaseException, Origin | None] | None = None
        self.outcome: Outcome
        with around.entered(Tracer((), parent=around.outer)) as self.outcome:
            try:
                function()
            except Exception as error:
                self.error = next((each for each in this_session().raised if each[0] is error), None)
                if self.error is None:
                    raise
            grown = around.grown()
            self.values = around.changes([items for items, _ in grown])
            self.grown = {id(items): (items, joined_rows(items[length:])) for items, length in grown}
            """By the id of each list that it appends to: the list, and the new items."""
            for key, (_, rows) in self.grown.items():
                self.values[Place(around.appended, key)] = lift(rows.array), kept_of(rows)
            self.appended = [x.array if type(x) is Rows else x for items, n in grown for x in items[n:]]
            for value in (*self.values.values(), *(place.get() for place in around.live)):
                for leaf, _ in paired(Place(None, None), value, UNDEFINED):
                    if isinstance(leaf, Wire) and leaf.alias and leaf.alias.memory.builder is current():
                        self.wires[id(leaf)] = lift(leaf).detached()

    def read(self, leaf: Any) -> Any:
        return self.wires.get(id(leaf), leaf)


def _branch(around: Surroundings, flag: Wire, functions: list[Any]) -> None:
    outer = around.outer.checker.fresh
    yes, no = sides = around.retrying(lambda: [_Side(around, function) for function in functions])
    for side in sides:
        if side.error:
            _keep_effects(around, side, flag if side is yes else negation(flag))
    if yes.error and no.error:
        require(flag, *no.error)
        raise yes.error[0]
    if failure := yes.error or no.error:
        require(negation(flag) if yes.error else flag, *failure)
        functions[1 if yes.error else 0]()
        return
    places = list(yes.values | no.values)
    values = [[side.values.get(place, place.get()) for side in sides] for place in places]
    for place, (first, second) in zip(places, values):
        if (
            type(place.holder) is not CellType
            and place.holder is not around.appended
            and (first is UNDEFINED) != (second is UNDEFINED)
        ):
            raise TraceError(
                f"{place.key!r} exists on only one way through this branch: give it a value first"
            )
    pairs = [(place, pair) for place, two in zip(places, values) for pair in paired(place, *two)]
    tracers, given = [side.outcome.tracer for side in sides], [pair for _, pair in pairs]
    padding = Padding(tracers, outer, given, lambda side, leaf: sides[side].read(leaf))
    pairs = list(
        zip([*(place for place, _ in pairs), *[Place(None, None)] * len(padding.pairs)], padding.pairs)
    )
    types = [_common(place, pair, sides, flag) for place, pair in pairs]
    written = [port for port, (a, b) in enumerate(zip(yes.outcome.writes, no.outcome.writes)) if a or b]
    has_checks = any(side.outcome.tracer.checks for side in sides)
    outputs = []
    for port, side in enumerate(sides):
        with side.outcome.tracer.open() as tracer:
            leaves = [side.read(pair[port]) for _, pair in pairs]
            own = [lift(x) if type is None else conformed(x, type) for x, type in zip(leaves, types)]
            own += [side.outcome.contents[each] for each in written]
            outputs.append([*own, tracer.passed()] if has_checks else own)
    captured = {index: outer for each in tracers for index, (outer, _) in each.captured.items()}
    graphs = [each.finish(own, list(map(each.own, captured.values()))) for each, own in zip(tracers, outputs)]
    results = []
    if outputs[0]:
        results = emit_many("cond", flag, *captured.values(), if_true=graphs[0], if_false=graphs[1])
    around.outer.checks += results[len(pairs) + len(written) :]
    for port, content in zip(written, results[len(pairs) :]):
        aliasing.overwrite(around.held[port], content)
    results = padding.cut(results[: len(pairs)])
    _note_sharing(given, results, flag)
    merged = iter(results)
    patterns = (first if first is not UNDEFINED else second for first, second in values)
    left = {place: rebuilt(pattern, merged) for place, pattern in zip(places, patterns)}
    names = Counter(
        map(id, (*(x for x, _ in around.state.containers), *containers_in(tuple(map(tuple, values)))))
    )
    for two, value in zip(values, left.values()):
        if any(names[id(each)] > 1 for each in containers_in(tuple(two))):
            this_session().freeze((*two, value))
    around.leave(left)
    for key, (items, _) in (yes.grown | no.grown).items():
        array, kept = around.appended[key]
        stand_in(array, [], {memory for side in sides for x in side.appended for memory in sharers(x)})
        items.append(Rows(array, kept, common_form([s.grown[key][1].form for s in sides if key in s.grown])))


def _keep_effects(around: Surroundings, side: _Side, is_taken: Wire) -> None:
    """Of a branch that raises, nothing else is left but what it prints before."""
    outcome, count = side.outcome, getattr(this_session().world, "count", None)
    for array, content, writes in zip(around.held, outcome.contents, outcome.writes):
        if array is count and writes:
            graph, captured = outcome.tracer.finish([content]), outcome.tracer.captured
            args = [outer for outer, _ in captured.values()]
            idle = Tracer([wire.type for wire in args])
            same = idle.finish([idle.inputs[list(captured).index(lift(array).index)]])
            aliasing.overwrite(array, emit("cond", is_taken, *args, if_true=graph, if_false=same))


def _common(place: Place, pair: tuple[Any, Any], sides: list[_Side], flag: Wire) -> Type | None:
    """The type of a leaf after the branch. None where sizes choose a size, which stays one."""
    types = []
    for leaf, side in zip(pair, sides):
        with side.outcome.tracer.open():
            types += [] if leaf is UNDEFINED else [type_of(side.read(leaf))]
    if len(types) == 1:
        return types[0] if isinstance(types[0], NatType) else at_run_time(types[0])
    if all(isinstance(type, NatType) for type in types) and (
        size_of(flag.type) is not None or len({*types}) == 1
    ):
        return None
    if any(map(is_array, pair)):
        first, second = map(as_tensor, types)
        if first.dtype != second.dtype or len(first.shape) != len(second.shape):
            raise unsettled(place, first, second)
    this_session().mixes += len({getattr(as_tensor(type), "dtype", None) for type in types}) > 1
    return joined(*types)


def _note_sharing(pairs: list[tuple[Any, Any]], results: list[Wire], flag: Wire) -> None:
    memories = [list(map(sharers, pair)) for pair in pairs]
    for pair, (first, second), result in zip(pairs, memories, results):
        stand_in(result, pair, first | second)
        for side, leaf in enumerate(pair):
            is_whole = isinstance(leaf, Wire) and is_array(leaf) and aliasing.base_of(leaf) is leaf
            if (
                is_whole
                and not first & second
                and leaf.builder is result.builder
                and leaf.type == result.type
            ):

                def chosen(new: Wire, old: Wire, side: int = side) -> Wire:
                    return emit("where", flag, *((old, new) if side else (new, old)))

                own, other = aliasing.memory_of(result), aliasing.memory_of(leaf)
                own.twins[other], other.twins[own] = (result, chosen), (leaf, chosen)
    for (ours, a), (theirs, b) in combinations(zip(memories, results), 2):
        if ours[0] & theirs[0] or ours[1] & theirs[1]:
            aliasing.entangle(aliasing.memory_of(a), aliasing.memory_of(b))
