"""Loops of small stages, such as scalar code, which are compiled whole and launch nothing."""

from collections.abc import Collection, Sequence

from cospan.backends.llvm.kernel_ir import SORTS
from cospan.backends.llvm.steps import (
    SYMBOL_PREFIX,
    Branch,
    ExternalCall,
    Group,
    LeaveUnless,
    Locate,
    Read,
    Repeat,
    Require,
    Stage,
    Step,
    Swap,
    flattened,
    inside,
    leaves,
    resized,
    sizes_of,
)
from cospan.backends.llvm.views import Buffer, element_count
from cospan.types import polynomial as ring
from cospan.types.dims import as_poly, symbols

CELL_ELEMENTS = 16
_SMALL = 256
_MAX_INSTRUCTIONS = 4000


def inline_small_stages(steps: Sequence[Step], depth: int = 0, whole: bool = False) -> list[Step]:
    """Scalar stages in loops are inlined, and so are all the stages of a loop that has only small ones."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Repeat):
            length = sum(len(leaf.code) for leaf in leaves(step.body) if isinstance(leaf, Stage))
            is_nest = whole or (length <= _MAX_INSTRUCTIONS and _are_small(step.body, depth + 1))
            step = step._replace(body=inline_small_stages(step.body, depth + 1, is_nest))
        elif isinstance(step, Branch):
            sides = (inline_small_stages(side, depth, whole) for side in (step.if_true, step.if_false))
            step = Branch(step.symbol, *sides)
        elif isinstance(step, Group) and (whole or (depth and not any(each.shape for each in step.stages))):
            step = step._replace(is_inline=True)
        result.append(step)
    return result


def _are_small(steps: Sequence[Step], depth: int) -> bool:
    for step in steps:
        if isinstance(step, ExternalCall) or not _are_small(inside(step), depth + isinstance(step, Repeat)):
            return False
        if isinstance(step, Group) and not all(is_small(stage.coalesced(), depth) for stage in step.stages):
            return False
    return True


def is_small(stage: Stage, depth: int) -> bool:
    """A row of a matrix counts, and so does a window in a nest of loops: threads would not repay either."""
    if stage.product or stage.is_in_blocks or stage.code[-1].kind in (*SORTS, "attend", "places"):
        return False
    if isinstance(count := element_count(stage.shape), int) and count <= _SMALL:
        return True
    sizes = (*stage.shape, *(view.offset for view in stage.views))
    moves = any(str(symbol).startswith(SYMBOL_PREFIX) for size in sizes for symbol in symbols(size))
    return moves + (depth > 1) + (len(stage.shape) <= 1) >= 2


def is_nest(loop: Repeat) -> bool:
    return all(
        step.is_inline if isinstance(step, Group) else not isinstance(step, ExternalCall | Swap)
        for step in flattened(loop.body)
    )


def scalar_cells(steps: Sequence[Step]) -> Collection[Buffer]:
    """The temporaries of a few elements that no kernel sees, which can live in registers."""
    cells: dict[Buffer, bool] = {}
    for step in flattened(steps):
        is_local = isinstance(step, Read) or (isinstance(step, Group) and step.is_inline)
        for buffer in (buffer for leaf in leaves([step]) for buffer in leaf.touched):
            count = element_count(buffer.shape)
            is_small = buffer.role == "temporary" and isinstance(count, int) and count <= CELL_ELEMENTS
            cells[buffer] = is_local and is_small and cells.get(buffer, True)
    return [buffer for buffer, is_cell in cells.items() if is_cell]


def hoisted_tests(loop: Repeat) -> tuple[list[Require], list[Step]]:
    """Tests to make once if the loop runs, and the body without them.

    A test that is linear in the counter holds in every round if it holds in the first and the last.
    """
    if loop.times is None or any(isinstance(step, LeaveUnless) for step in loop.body):
        return [], loop.body
    read = {str(step.symbol) for step in flattened(loop.body) if isinstance(step, Read | Locate)}
    tests, body = list[Step](), []
    for step in loop.body:
        if isinstance(step, Require) and _is_linear(step, str(loop.counter), read):
            tests += [
                test for end in (0, loop.times - 1) for test in resized([step], {str(loop.counter): end})
            ]
        else:
            body.append(step)
    return [test for test in dict.fromkeys(tests) if isinstance(test, Require)], body


def _is_linear(test: Require, counter: str, varying: Collection[str]) -> bool:
    if any(str(symbol) in varying for size in sizes_of(test) for symbol in symbols(size)):
        return False
    for monomial, _ in as_poly(test.high - test.low):
        inner = (each for atom in monomial for part in atom.operands for each in ring.nested_atoms(part))
        if sum(atom.name == counter for atom in monomial) > 1 or any(atom.name == counter for atom in inner):
            return False
    return True
