"""The body of a loop: which variables and arrays it carries from round to round, and at which types."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import combinations
from types import CellType
from typing import Any

import numpy as np

from cospan.frontend import aliasing, control
from cospan.frontend.aliasing import Memory
from cospan.frontend.flow.blocks import Surroundings, sharers, stand_in
from cospan.frontend.flow.extents import Extents
from cospan.frontend.flow.lists import GROWS, LastItem, Rows, item_of, kept_of
from cospan.frontend.flow.lists import joined as joined_rows
from cospan.frontend.flow.session import Unsettled, this_session
from cospan.frontend.flow.state import UNDEFINED, Place
from cospan.frontend.flow.values import (
    at_run_time,
    conformed,
    is_array,
    is_leaf,
    joined,
    paired,
    rebuilt,
    type_is_strong,
    type_of,
    unsettled,
)
from cospan.frontend.padding import padded_to
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, emit, lift
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.type_rules import as_tensor
from cospan.support.errors import TraceError
from cospan.types.dims import maximum, symbols
from cospan.types.fresh import limit_of
from cospan.types.ranges import largest
from cospan.types.tensors import Type, bool_, i64

_SHARED = (
    "this loop gives {!r} an array that has another name too, and one of the two is written in place: "
    "assign a .copy(), or write with [...] ="
)


@dataclass(eq=False)
class _Carry:
    """One leaf of a variable that the loop assigns."""

    place: Place
    first: Any
    type: Type
    is_written: bool = False
    """Whether the array that it holds in some round is written in place."""
    keeps_order: bool = True
    """False once it matters that a later round's array may not be in C order, as the first is."""
    before: Any = None
    after: Any = None

    @property
    def first_type(self) -> Type | None:
        """Without reading the array, which a write in the body may have spoilt."""
        if self.first is UNDEFINED:
            return None
        return self.first.type if isinstance(self.first, Wire) else type_of(self.first)


class Body:
    """A block traced until its carries settle. `graph` takes `starts` and then `captured`.

    Arrays that change names, as in `a, b = b, a`, carry a tag: which of the first arrays they are, if any.
    An `exact` loop refuses an array whose type changes, since its first round can be run apart.
    One that `stacks` may append to lists, and `graph` gives those items last.
    """

    def __init__(self, around: Surroundings, step: Callable[[], None], exact: bool, stacks: bool) -> None:
        self._stacks = stacks
        self._lists: list[list[Any]] = []
        self._appended: list[list[Any]] = []
        self._rows: list[Rows] = []
        self._lasts: dict[int, Any] = {}
        """By the id of each list whose last item the loop reads: that item."""
        self._around, self._step, self._exact = around, step, exact
        self._patterns: dict[Place, Any] = {}
        self._carries: list[_Carry] = []
        self._extents = Extents()
        self._has_checks = self._drops = self._loses_track = False
        for place in around.live:
            if is_leaf(value := place.get()) and not is_array(value):
                self._carry(place, value, value)
        self._is_repeated = False
        while not around.retrying(self._trace):
            pass
        self.captured = [outer for outer, _ in self._outcome.tracer.captured.values()]
        self.starts = self._held({carry: carry.first for carry in self._carries})
        self.starts += [lift(array).detached() for array in around.held]
        self.starts += [lift(np.int64(tag)) for tag in range(len(self._tagged))]
        self.starts += [lift(carry.first).detached() for carry in self._tagged if self._drops]
        self.starts += [lift(np.True_)] if self._has_checks else []

    @property
    def _tagged(self) -> list[_Carry]:
        return [] if self._shortens_written else self._written

    @property
    def _written(self) -> list[_Carry]:
        return [carry for carry in self._carries if carry.is_written and isinstance(carry.first, Wire)]

    @property
    def _shortens_written(self) -> bool:
        """If so, no tag follows the first arrays, and they cannot be read again."""
        return any(carry in self._extents for carry in self._written)

    def _held(self, values: dict[Hashable, Any]) -> list[Wire]:
        """The values of all the carries as the loop holds them, and then the lengths of those that vary."""
        padded, lengths = self._extents.padded(values)
        return [*(conformed(value, carry.type) for value, carry in zip(padded, self._carries)), *lengths]

    def position(self, place: Place) -> int:
        return [carry.place for carry in self._carries].index(place)

    def _carry(self, place: Place, value: Any, first: Any) -> None:
        self._patterns[place] = value if first is UNDEFINED else first
        for start, later in paired(place, first, value):
            self._carries.append(
                _Carry(place, start, at_run_time(type_of(later if start is UNDEFINED else start)))
            )

    def _trace(self) -> bool:
        """Whether the carries were right."""
        around, carries, tagged = self._around, list(self._carries), self._tagged
        groups = (
            [carry.type for carry in carries],
            [i64[()]] * len(self._extents.all),
            [array.type for array in around.held],
            [i64[()]] * len(tagged),
            [carry.type for carry in tagged if self._drops],
            [bool_[()]] * self._has_checks,
        )
        tracer = Tracer([type for group in groups for type in group], parent=around.outer)
        inputs = iter(tracer.inputs)
        values, sizes, contents, tags, shadows, passed = ([next(inputs) for _ in group] for group in groups)
        with tracer.open():
            values = self._extents.cut(dict(zip(carries, values)), sizes)
        for carry, value in zip(carries, values):
            carry.before = value.detached()
            stand_in(carry.before, [carry.first], sharers(carry.first))
            aliasing.mark_contiguous(carry.before, carry.keeps_order and aliasing.is_contiguous(carry.before))
        for a, b in combinations(carries, 2):
            if sharers(a.first) & sharers(b.first) - {aliasing.memory_of(each.before) for each in carries}:
                aliasing.entangle(aliasing.memory_of(a.before), aliasing.memory_of(b.before))
        own = [aliasing.memory_of(carry.before) for carry in carries]
        for carry, memory in zip(carries, own):
            memory.changes += carry.is_written  # An earlier round may have written it.
        rivalries = Memory.rivalries
        try:
            with around.entered(tracer, contents) as self._outcome:
                leaves = iter([carry.before for carry in carries])
                for place, pattern in self._patterns.items():
                    place.set(this_session().freeze(rebuilt(pattern, leaves)))
                for each in self._lists:
                    each.append(Rows(last=self._lasts.get(id(each))))
                lengths = list(map(len, self._lists))
                try:
                    self._step()
                except LastItem as read:
                    if not self._carry_last(read.items, lengths):
                        raise
                    return False
                self._lasts.update({id(x): item_of(x, -1) for x in self._lists if id(x) in self._lasts})
                grown = [each for each, _ in around.grown() if self._stacks]
                if len(grown) > len(self._lists):
                    self._lists = grown
                    return False
                is_settled = self._settle(around.changes(grown), carries)
                items = self._items(lengths)
                outputs = self._held({carry: carry.after for carry in carries}) if is_settled else []
        finally:
            for memory in own:
                for rival in memory.rivals:
                    rival.rivals.pop(memory, None)
        # A write may spoil an array that the body has read before, which only another trace would find.
        is_confirmed, self._is_repeated = Memory.rivalries == rivalries or self._is_repeated, True
        flags = self._has_checks, self._drops, [carry.is_written for carry in self._carries]
        self._has_checks |= bool(tracer.checks)
        if is_settled:
            self._follow_arrays(own)
        # An array that changes names is carried under those.
        named = {memory for carry in self._carries[len(carries) :] for memory in sharers(carry.first)}
        around.held = [array for array in around.held if aliasing.memory_of(array) not in named]
        if (
            not is_settled
            or not is_confirmed
            or flags != (self._has_checks, self._drops, [c.is_written for c in carries])
        ):
            return False
        with tracer.open():
            sources = [
                next((tag for c, tag in zip(tagged, tags) if c.before is each.after), np.int64(-1))
                for each in tagged
            ]
            dropped = [
                (c.before, tag)
                for c, tag in zip(tagged, tags)
                if all(c.before is not o.after for o in tagged)
            ]
            kept = [_latest(shadow, number, dropped) for number, shadow in enumerate(shadows)]
            tracer.checks += passed
            rest = [
                *self._outcome.contents,
                *map(lift, sources),
                *kept,
                *([tracer.passed()] if passed else []),
            ]
        self.graph: Graph[Op] = tracer.finish([*outputs, *rest, *items])
        return True

    def _carry_last(self, items: object, lengths: list[int]) -> bool:
        for each, length in zip(self._lists, lengths):
            if each is items and id(each) not in self._lasts and length > 1:
                first = each[length - 2]
                first = first.last if type(first) is Rows else first
                if is_leaf(first):
                    self._carry(Place(self._lasts, id(each)), first, first)
                    return True
        return False

    def _items(self, lengths: list[int]) -> list[Wire]:
        for each, length in zip(self._lists, lengths):
            if len(each) <= length or type(each[length - 1]) is not Rows:
                raise TraceError(GROWS)
        added = [each[length:] for each, length in zip(self._lists, lengths)]
        self._rows = [_padded(joined_rows(items)) for items in added]
        self._appended = [[x.array if type(x) is Rows else x for x in items] for items in added]
        return [lift(x) for rows in self._rows for x in (rows.array, rows.kept) if x is not None]

    def _settle(self, changes: dict[Place, Any], carries: list[_Carry]) -> bool:
        """Notes what the block left in each carry. False if there are more, or one needs a wider type."""
        is_settled = True
        for place, pattern in list(self._patterns.items()):
            this_session().freeze(place.get())
            mine = [carry for carry in carries if carry.place == place]
            for carry, (_, after) in zip(mine, paired(place, pattern, place.get()), strict=True):
                carry.after, type = after, carry.type
                if after is not UNDEFINED:
                    carry.type = self._widened(carry, type_of(after))
                is_settled &= carry.type == type and _keeps_order(carry)
        before = self._around.state.changed()
        for place in [place for place in changes if place not in self._patterns]:
            is_variable = isinstance(place.holder, CellType)
            if not is_variable and (before[place] is UNDEFINED) != (changes[place] is UNDEFINED):
                raise Unsettled(f"a round of this loop adds or removes {place.key!r}: give it a value first")
            if not paired(place, before[place], changes[place]):
                self._patterns[place] = changes[place]
                continue
            count, is_settled = len(self._carries), False
            self._carry(place, changes[place], before[place])
            for carry, (_, after) in zip(self._carries[count:], paired(place, before[place], changes[place])):
                carry.after = after
                carry.type = carry.type if after is UNDEFINED else self._widened(carry, type_of(after))
        if current().checker.fresh:
            carried = (c for c in self._carries if c.after is not UNDEFINED)
            is_settled &= self._extents.settle({c: (c.first_type, type_of(c.after)) for c in carried})
            for carry in self._carries:
                carry.type = self._extents.roomy(carry, carry.type)
        return is_settled

    def _widened(self, carry: _Carry, after: Type) -> Type:
        is_fresh = not type_is_strong(carry.type) and carry.first is not UNDEFINED and type_is_strong(after)
        type = joined(carry.type, after)
        type = joined(type_of(carry.first), type) if is_fresh else type
        old, new = as_tensor(carry.type), as_tensor(after)
        is_inexact = type_is_strong(carry.type) and (
            type != carry.type or (old.shape and old.dtype != new.dtype)
        )
        if (old.shape and len(old.shape) != len(new.shape)) or (
            is_inexact and (self._exact or carry.is_written)
        ):
            raise unsettled(carry.place, carry.type, after)
        return type

    def _follow_arrays(self, own: list[Memory]) -> None:
        """Finds the arrays that are written under a name that the loop assigns."""
        arrays = [(carry, memory) for carry, memory in zip(self._carries, own) if is_array(carry.before)]
        for carry, memory in arrays:
            carry.is_written |= memory.writes > 0
        for _ in arrays:
            for carry, _ in arrays:
                for other, memory in arrays:
                    if memory in self._lies_in(carry.after) and (carry.is_written or other.is_written):
                        carry.is_written = other.is_written = True
        held = {aliasing.memory_of(a) for a, writes in zip(self._around.held, self._outcome.writes) if writes}
        for carry, _ in arrays:
            memories = self._lies_in(carry.after)
            outer = {each for each in memories if each.builder in _ancestors(self._around.outer)}
            if memories & set(own):
                outer -= {each for other, _ in arrays for each in sharers(other.first)}
            twins = any(
                o is not carry and is_array(o.after) and _overlap(o.after, carry.after) for o, _ in arrays
            )
            if outer & held or (carry.is_written and (outer or twins)):
                raise TraceError(_SHARED.format(carry.place.key))
            if carry.is_written and is_array(carry.first):
                if not isinstance(carry.first, Wire):
                    raise aliasing.PlainWrite(carry.first)
                if carry.first.type.dtype != as_tensor(carry.type).dtype:
                    raise unsettled(carry.place, carry.first, carry.type)
                aliasing.refuse_outer(carry.first)
            is_whole = any(carry.after is other.before for other in self._tagged)
            self._loses_track |= carry.is_written and bool(memories & set(own)) and not is_whole
        written = held.union(
            *({memory, *sharers(carry.after)} for carry, memory in arrays if carry.is_written)
        )
        if any(self._lies_in(item) & written for items in self._appended for item in items):
            raise TraceError("this loop appends an array to a list, and writes into it: append a .copy()")
        tagged = self._tagged
        self._drops = any(all(carry.before is not other.after for other in tagged) for carry in tagged)

    def _lies_in(self, leaf: Any) -> set[Memory]:
        """With the carries of this trace, which others have been made to forget."""
        found = sharers(leaf)
        mine = (aliasing.memory_of(carry.before) for carry in self._carries)
        inner = {each for each in found if each.builder not in _ancestors(self._around.outer)}
        return found | {memory for memory in mine if inner & memory.rivals.keys()}

    def finish(self, results: list[Wire], has_run: bool) -> None:
        """Gives the variables and the arrays what the loop has left. `has_run` if it surely has a round."""
        around, carries, tagged, rest = (
            self._around,
            self._carries,
            self._tagged,
            iter(results[: len(self.starts)]),
        )
        padded: dict[Hashable, Wire] = {carry: next(rest) for carry in carries}
        values = self._extents.cut(padded, [next(rest) for _ in self._extents.all])
        for array, writes in zip(around.held, self._outcome.writes):
            content = next(rest)
            aliasing.overwrite(array, content) if writes else None
        holders = [(values[carries.index(carry)], next(rest)) for carry in tagged]
        for number, carry in enumerate(tagged):
            shadow = next(rest) if self._drops else self.starts[carries.index(carry)]
            if is_array(carry.first) and self._loses_track:
                aliasing.spoil(aliasing.memory_of(carry.first))
            elif is_array(carry.first):
                aliasing.overwrite(carry.first, _latest(shadow, number, holders))
        for carry in self._written if self._shortens_written else ():
            aliasing.spoil(aliasing.memory_of(carry.first))
        around.outer.checks += rest
        own = {aliasing.memory_of(carry.before): carry for carry in carries}
        firsts = [sharers(carry.first) for carry in carries]
        origins = {carry: self._lies_in(carry.after) for carry in carries}
        for _ in carries:
            for memories in origins.values():
                for other in [own[memory] for memory in memories if memory in own]:
                    memories |= origins[other] | firsts[carries.index(other)]
        for carry, first, value in zip(carries, firsts, values):
            origins[carry] |= set() if has_run else first
            stand_in(value, [carry.first, carry.after], origins[carry] - own.keys())
        pairs = list(combinations(range(len(carries)), 2))
        if any(firsts[a] & firsts[b] or _overlap(carries[a].after, carries[b].after) for a, b in pairs):
            for a, b in pairs:
                if origins[carries[a]] & origins[carries[b]]:
                    aliasing.entangle(aliasing.memory_of(values[a]), aliasing.memory_of(values[b]))
        stacks = iter(results[len(self.starts) :])
        for each, items, own_rows in zip(self._lists, self._appended, self._rows):
            rows, kept = (
                None if x is None else _merged(next(stacks)) for x in (own_rows.array, own_rows.kept)
            )
            assert rows is not None
            memories = {memory for item in items for memory in self._lies_in(item)}
            sharing = [
                aliasing.memory_of(value) for c, value in zip(carries, values) if memories & origins[c]
            ]
            earlier = (
                memory
                for c, first in zip(carries, firsts)
                for memory in first
                if aliasing.memory_of(c.before) in memories
            )
            stand_in(rows, [], {*sharing, *earlier, *memories} - own.keys())
            each.append(Rows(rows, kept, own_rows.form))
        leaves = iter(values)
        left = {place: rebuilt(pattern, leaves) for place, pattern in self._patterns.items()}
        this_session().freeze((*left.values(), *(place.get() for place in left)))
        around.leave(left)


def _keeps_order(carry: _Carry) -> bool:
    is_used = aliasing.memory_of(carry.before).is_reshaped and aliasing.is_contiguous(carry.before)
    if is_used and not (isinstance(carry.after, Wire) and aliasing.is_contiguous(carry.after)):
        carry.keeps_order = False
        return False
    return True


def _padded(rows: Rows) -> Rows:
    """As many rows in each round, where the loop's index decides how many it has."""
    assert rows.array is not None
    length, limits = rows.array.type.shape[0], {}
    for symbol in symbols(length):
        if (limit := limit_of(symbol)) is not None and symbol.name in this_session().indices[-1:]:
            limits[symbol.name] = limit
    if not limits:
        return rows
    most = maximum(largest(length, limits), 0)
    return Rows(padded_to(rows.array, 0, most), padded_to(kept_of(rows), 0, most), rows.form)


def _merged(stack: Wire) -> Wire:
    """The rows of all rounds."""
    rounds, rows, *rest = stack.shape
    return emit("reshape", stack, shape=(rounds * rows, *rest))


def _ancestors(tracer: Tracer | None) -> list[Tracer]:
    return [] if tracer is None else [tracer, *_ancestors(tracer.parent)]


def _overlap(first: Any, second: Any) -> bool:
    return bool(sharers(first)) and bool(sharers(second)) and aliasing.memory_of(first) in sharers(second)


def _latest(content: Wire, number: int, holders: list[tuple[Wire, Wire]]) -> Wire:
    """What the array with this tag holds: that of the holder with its tag, if one has it."""
    for array, tag in holders:
        if array.type == content.type:
            options = lambda new, old: new, lambda new, old: old
            content = control.cond(emit("equal", tag, number), *options, lift(array).detached(), content)
    return content
