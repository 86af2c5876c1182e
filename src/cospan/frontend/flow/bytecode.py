"""A function's loops and branches, recovered from its jumps. Before 3.13 the prompt keeps no source."""

import ast
import dis
import inspect
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from cospan.frontend.flow.exits import assign, at
from cospan.frontend.flow.instructions import NULL, Reader, Unreadable, name
from cospan.frontend.flow.source import function_node

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS")
_MAX_BLOCKS = 5000
"""Code that two ways share is written out for each, unless they meet in front of it."""


def decompiled(code: CodeType) -> ast.FunctionDef | None:
    if code.co_exceptiontable or sys.version_info >= (3, 13):
        return None
    flow, reader = _Flow(code), Reader(code, [])
    try:
        flow.follow(reader, 0, None)
    except Unreadable:
        return None
    stored = {(each.opname, each.argval) for each in dis.get_instructions(code) if "STORE" in each.opname}
    declared = [ast.Global([text]) for kind, text in stored if kind == "STORE_GLOBAL"]
    shared = [ast.Nonlocal([text]) for text in code.co_freevars if ("STORE_DEREF", text) in stored]
    node, names = function_node(code.co_name, [], [*declared, *shared, *reader.out]), iter(code.co_varnames)
    node.args.posonlyargs = [ast.arg(next(names)) for _ in range(code.co_posonlyargcount)]
    node.args.args = [ast.arg(next(names)) for _ in range(code.co_argcount - code.co_posonlyargcount)]
    node.args.kwonlyargs = [ast.arg(next(names)) for _ in range(code.co_kwonlyargcount)]
    node.args.kw_defaults = [None] * code.co_kwonlyargcount
    node.args.vararg = ast.arg(next(names)) if code.co_flags & inspect.CO_VARARGS else None
    node.args.kwarg = ast.arg(next(names)) if code.co_flags & inspect.CO_VARKEYWORDS else None
    return at(ast.Pass(lineno=code.co_firstlineno), node)


@dataclass
class _Loop:
    header: int
    after: int | None
    escapes: dict[int, str] = field(default_factory=dict)
    """A flag for each jump out of it that goes on in a loop around it."""


class _Flow:
    """Basic blocks by their offsets."""

    def __init__(self, code: CodeType) -> None:
        self.blocks: dict[int, list[dis.Instruction]] = {}
        block: list[dis.Instruction] = []
        for each in dis.get_instructions(code):
            if each.is_jump_target or not block or _is_last(block[-1]) or block[-1].opname == "GET_ITER":
                block = self.blocks[each.offset] = []
            block.append(each)
        self.next: dict[int, list[int]] = {}
        for start, following in zip(self.blocks, [*list(self.blocks)[1:], -1]):
            last = self.blocks[start][-1]
            falls = last.opname not in _ENDS and not last.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD"))
            self.next[start] = [following] * falls + [last.argval] * (last.opcode in dis.hasjrel)
        self.headers = {
            target for start, targets in self.next.items() for target in targets if target <= start
        }
        self.headers |= {start for start, own in self.blocks.items() if own[-1].opname == "FOR_ITER"}
        self.ends = {
            header: self.next[header][1]
            if self.blocks[header][-1].opname == "FOR_ITER"
            else max(start for start, targets in self.next.items() if header in targets) + 1
            for header in self.headers
        }
        self.loops: list[_Loop] = []
        self.budget = _MAX_BLOCKS

    @property
    def _exits(self) -> set[int | None]:
        return {end for loop in self.loops for end in (loop.header, loop.after)}

    def _reached(self, starts: Sequence[int], walls: Collection[int | None]) -> set[int]:
        found, waiting = set(starts), list(starts)
        while waiting:
            if (start := waiting.pop()) not in walls:
                waiting += (new := [each for each in self.next[start] if each not in found])
                found.update(new)
        return found

    def _meeting(self, starts: Sequence[int], stop: int | None) -> int | None:
        """The first block that several ways reach, that none can go round, and that is in no loop ahead."""
        walls = self._exits | {stop}
        ways = [self._reached([start], walls) for start in starts]
        reached = set().union(*ways) - walls
        ahead = [(header, self.ends[header]) for header in self.headers & reached]
        for block in sorted(reached):
            if sum(block in way for way in ways) > 1 and not any(a < block < b for a, b in ahead):
                around = self._reached(starts, walls | {block}) - {block}
                if stop not in around and not (around & self._reached([block], walls)) - walls:
                    return block
        return stop

    def follow(self, reader: Reader, start: int | None, stop: int | None, enters: bool = False) -> bool:
        """Writes the code from one block up to another. Whether any way gets there."""
        while start is not None:
            if (start == stop or start in self._exits) and not enters:
                return start == stop or self._leave(reader, start)
            self.budget -= 1
            if self.budget < 0:
                raise Unreadable("too many ways")
            is_loop, enters = start in self.headers and not enters, False
            start = self._loop(reader, start, stop) if is_loop else self._block(reader, start, stop)
        return False

    def _leave(self, reader: Reader, target: int) -> bool:
        loop = self.loops[-1]
        if target not in (loop.header, loop.after):
            flag = loop.escapes.setdefault(target, reader.fresh())
            reader.emit(assign(reader.place, [flag], ast.Constant(True)))
        reader.emit(ast.Continue() if target == loop.header else ast.Break())
        return False

    def _block(self, reader: Reader, start: int, stop: int | None) -> int | None:
        *body, last = self.blocks[start]
        kind, targets = last.opname, self.next[start]
        reader.read(body if _is_last(last) else [*body, last])
        if kind == "RAISE_VARARGS":
            reader.emit(ast.Raise(*reader.pop(last.argval)))
        elif kind in _ENDS:
            reader.emit(
                ast.Return(ast.Constant(last.argval) if kind == "RETURN_CONST" else reader.stack.pop())
            )
        if len(targets) < 2:
            return targets[0] if targets else None
        reader.spill()
        stacks = [reader.stack[:-1], reader.stack[: None if kind.endswith("OR_POP") else -1]]
        test = reader.stack[-1]
        if kind.endswith("NONE"):
            test = ast.Compare(test, [ast.IsNot() if "NOT_NONE" in kind else ast.Is()], [ast.Constant(None)])
        meeting = self._meeting(targets, stop)
        sides = [Reader(reader.code, stack, reader.numbers) for stack in stacks]
        arriving = [side for side, target in zip(sides, targets) if self.follow(side, target, meeting)]
        reader.stack = self._merged(reader, arriving)
        jumps_if_true = "FALSE" not in kind
        yes, no = (sides[jumps_if_true].out, sides[not jumps_if_true].out)
        reader.out.append(at(reader.place, ast.If(test, yes or [ast.Pass()], no)))
        return meeting if arriving else None

    def _merged(self, reader: Reader, sides: list[Reader]) -> list[Any]:
        stack = []
        for values in zip(*(side.stack for side in sides)):
            held = reader.fresh()
            is_shared = all(value is values[0] for value in values) and len(sides) > 1
            for side, value in zip(sides, () if is_shared or values[0] is NULL else values):
                side.out.append(assign(side.place, [held], value))
            stack.append(values[0] if is_shared or values[0] is NULL else name(held))
        return stack

    def _loop(self, reader: Reader, header: int, stop: int | None) -> int | None:
        walls = self._exits | {header}
        later = self._reached(self.next[header], walls) - walls
        inside = {header} | {
            block for block in later if block > header and header in self._reached([block], walls)
        }
        is_for = self.blocks[header][-1].opname == "FOR_ITER"
        ways_out = sorted({target for block in inside for target in self.next[block]} - inside)
        after = self._meeting(ways_out, stop) if len(ways_out) > 1 else next(iter(ways_out), None)
        if is_for and not any(
            after in self._reached([way], walls | {stop}) for way in ways_out if way != self.next[header][1]
        ):
            after = self.next[header][1]
        items = reader.stack.pop() if is_for else None
        reader.spill()
        item = reader.fresh()
        body = Reader(reader.code, [*reader.stack, *([NULL, name(item)] if is_for else [])], reader.numbers)
        rest, place = Reader(reader.code, reader.stack, reader.numbers), items or reader.place
        self.loops.append(loop := _Loop(header, after))
        self.follow(body, self.next[header][0] if is_for else header, header, enters=not is_for)
        self.loops.pop()
        block = body.out or [ast.Pass()]
        if items is None:
            node: ast.stmt = ast.While(ast.Constant(True), block, [])
        else:
            self.follow(rest, self.next[header][1], after)
            node = ast.For(ast.Name(item, ast.Store()), items, block, rest.out)
            _name_target(node, item)
        reader.out += [
            *(assign(place, [flag], ast.Constant(False)) for flag in loop.escapes.values()),
            at(place, node),
        ]
        for target, flag in loop.escapes.items():
            self._leave(going := Reader(reader.code, [], reader.numbers), target)
            reader.out.append(at(place, ast.If(name(flag), going.out, [])))
        return after


def _name_target(loop: ast.For, item: str) -> None:
    """`for x in` where the body starts with `x = item`, so that the index has the user's name."""
    first = loop.body[0]
    if isinstance(first, ast.Assign) and getattr(first.value, "id", "") == item:
        loop.target, loop.body = first.targets[0], loop.body[1:] or [ast.Pass()]


def _is_last(instruction: dis.Instruction) -> bool:
    return instruction.opname in _ENDS or instruction.opcode in dis.hasjrel
