"""Double buffering: where a loop copies an array that it then drops, the two exchange addresses instead."""

from collections.abc import Sequence

from cospan.backends.llvm.lowering.in_place import ends_of_copy
from cospan.backends.llvm.scheduling.nests import is_nest
from cospan.backends.llvm.steps import (
    Branch,
    Group,
    LeaveUnless,
    Repeat,
    Step,
    Swap,
    copying,
    redirected,
    touched,
)
from cospan.backends.llvm.views import Buffer


def swap_copies(steps: Sequence[Step], depth: int = 0) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            sides = (swap_copies(side, depth + 1) for side in (step.if_true, step.if_false))
            result.append(Branch(step.symbol, *sides))
        elif isinstance(step, Repeat) and not is_nest(step):
            result += _loop(step._replace(body=swap_copies(step.body, depth + 1)), depth)
        else:
            result.append(step)
    return result


def _loop(loop: Repeat, depth: int) -> list[Step]:
    """The caller's memory cannot move, so a result that takes part lives elsewhere during the loop."""
    body = [_swap(loop.body, position, depth) or step for position, step in enumerate(loop.body)]
    swapped = dict.fromkeys(buffer for step in body if isinstance(step, Swap) for buffer in step)
    moved = {
        buffer: Buffer("temporary", buffer.dtype, buffer.shape, depth=depth)
        for buffer in swapped
        if buffer.role == "output"
    }
    stages = [copying(*ends) for pair in moved.items() for ends in (pair, pair[::-1])]
    copies = [Group(stage.shape, (stage,)) for stage in stages]
    return [*copies[::2], loop._replace(body=redirected(body, moved)), *copies[1::2]]


def _swap(body: Sequence[Step], position: int, depth: int) -> Swap | None:
    if (ends := _copy(body[position])) is None:
        return None
    source, target = ends
    if source.bytes != target.bytes or not {source.role, target.role} <= {"temporary", "output"}:
        return None
    rest = body[position + 1 :]
    following = next(
        (step for step in rest if isinstance(step, LeaveUnless) or source in touched(step)), None
    )
    if following is None:
        is_dropped = source.role == "temporary" and source.depth > depth
    else:
        is_dropped = (later := _copy(following)) is not None and later[1] is source is not later[0]
    return Swap(source, target) if is_dropped else None


def _copy(step: Step) -> tuple[Buffer, Buffer] | None:
    is_alone = isinstance(step, Group) and not step.is_inline and len(step.stages) == 1
    return ends_of_copy(step.stages[0]) if isinstance(step, Group) and is_alone else None
