"""The scheduler that both kinds of fusion use: it brings a stage next to one that it depends on."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from cospan.backends.llvm.steps import Stage, Step
from cospan.backends.llvm.views import Buffer

Fused = TypeVar("Fused", bound=Step)

_ATTEMPTS = 3


@dataclass(eq=False)
class _Place(Generic[Fused]):
    fused: Fused
    time: int
    followed: bool = False


def fuse(
    steps: Sequence[Step], alone: Callable[[Stage], Fused], join: Callable[[Fused, Stage], Fused | None]
) -> list[Step]:
    """Offers each stage to those that produce what it touches. Other steps are barriers."""
    result: list[Step] = []
    for is_stage, run in itertools.groupby(steps, lambda step: isinstance(step, Stage)):
        stretch = list(run)
        fused = _fuse([step for step in stretch if isinstance(step, Stage)], alone, join)
        result += fused if is_stage else stretch
    return result


def _fuse(
    stages: Sequence[Stage], alone: Callable[[Stage], Fused], join: Callable[[Fused, Stage], Fused | None]
) -> list[Fused]:
    places: list[_Place[Fused]] = []
    writer: dict[Buffer, _Place[Fused]] = {}
    readers: dict[Buffer, set[_Place[Fused]]] = {}
    for time, stage in enumerate(stages):
        touched, written = stage.touched, stage.written
        producers = {writer[buffer] for buffer in touched if buffer in writer}
        before = producers.union(*(readers.get(buffer, ()) for buffer in written))
        latest = max((place.time for place in before), default=-1)
        # The stage can go up to the last thing that it waits for, or a producer can come down to it.
        reachable = [place for place in producers if place.time == latest or not place.followed]
        for place in sorted(reachable, key=lambda place: -place.time)[:_ATTEMPTS]:
            joined = join(place.fused, stage)
            if joined is not None:
                place.fused, place.time = joined, place.time if place.time == latest else time
                break
        else:
            place = _Place(alone(stage), time)
            places.append(place)
        for other in before - {place}:
            other.followed = True
        for buffer in touched:
            readers.setdefault(buffer, set()).add(place)
        for buffer in written:
            writer[buffer], readers[buffer] = place, set()
    return [place.fused for place in sorted(places, key=lambda place: place.time)]
