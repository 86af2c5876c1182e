"""Searching for a chain of rewrites between two graphs, from both ends at once."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from operator import eq
from typing import Generic, TypeVar

State = TypeVar("State", bound=Hashable)
Move = TypeVar("Move")

Offer = tuple[float, Iterator[tuple[Move, State]]]
"""Lazy moves, after the distance that their results will have."""

_PER_MOVE = 0.25
"""A rule that fits in many places says little, so each use makes its next a little less urgent."""

_Trail = dict[State, tuple[State, State, Move] | None]
"""How each state was first reached. It holds the very object that the move gave, not just an equal one."""


@dataclass(frozen=True)
class Link(Generic[State, Move]):
    """Two neighbours in a chain. `move` takes `before` to `after`, or the other way if `reverse`."""

    before: State
    after: State
    move: Move
    reverse: bool


@dataclass(frozen=True)
class Outcome(Generic[State, Move]):
    chain: list[Link[State, Move]] | None
    tried: int
    exhausted: bool = False
    """Whether every rewrite of everything reached was tried."""


def connect(
    start: State,
    goal: State,
    offers: Callable[[State, State], Iterable[Offer[Move, State]]],
    budget: int,
    advance: Callable[[], object] = lambda: None,
    stands_for: Callable[[State, State], bool] = eq,
) -> Outcome[State, Move]:
    """Best-first search with partial expansion, of at most `budget` moves.

    Moves that lead away cost nothing until all better ones are tried, however many there are.
    The chain may stop at a state that `stands_for` an end.
    """
    if start == goal:
        return Outcome([], 0)
    trails: list[_Trail[State, Move]] = [{start: None}, {goal: None}]
    frontiers: list[list[tuple[float, int, int, State, Iterator[tuple[Move, State]]]]] = [[], []]
    tried, ticks = 0, count()

    def offer(side: int, state: State, depth: int) -> None:
        for distance, moves in offers(state, (goal, start)[side]):
            heapq.heappush(frontiers[side], (distance + depth, next(ticks), depth, state, moves))

    offer(0, start, 1)
    offer(1, goal, 1)
    while any(frontiers):
        side = min((side for side in (0, 1) if frontiers[side]), key=lambda side: len(trails[side]))
        cost, tick, depth, state, moves = heapq.heappop(frontiers[side])
        for move, reached in islice(moves, 1):
            if tried >= budget:
                return Outcome(None, tried)
            tried += 1
            advance()
            heapq.heappush(frontiers[side], (cost + _PER_MOVE, tick, depth, state, moves))
            if reached in trails[side]:
                continue
            trails[side][reached] = state, reached, move
            if reached not in trails[1 - side] and stands_for(reached, (goal, start)[side]):
                trails[1 - side][reached] = None
            if reached in trails[1 - side]:
                there = [Link(old, new, move, False) for old, new, move in _unwind(trails[0], reached)]
                back = [Link(new, old, move, True) for old, new, move in _unwind(trails[1], reached)]
                return Outcome(there[::-1] + back, tried)
            offer(side, reached, depth + 1)
    return Outcome(None, tried, exhausted=True)


def _unwind(trail: _Trail[State, Move], state: State) -> list[tuple[State, State, Move]]:
    steps = []
    while (last := trail[state]) is not None:
        steps.append(last)
        state = last[0]
    return steps
