"""Memory for sizes that values decide and nothing limits: a call that runs out of room is run with more."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cospan.backends.backend import Backend, Options, Params
from cospan.backends.executable import Compiled
from cospan.ir.builder import Builder, Value
from cospan.ir.program import Node, Program, Signature, nodes_of
from cospan.ir.verify import verified
from cospan.ops.assertions import OutOfRoom, guard
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError
from cospan.types.fresh import ROOM, has_symbol
from cospan.types.results import Result
from cospan.types.tensors import NatType

if TYPE_CHECKING:
    from cospan.backends.llvm.explain import Explanation

_FIRST, _GROWTH, _MOST = 256, 4, 1 << 40


def _is_unlimited(node: Node) -> bool:
    """The positions that a loop goes along need no memory."""
    if node.op.kind != "with_size" or node.op["limit"] is not None:
        return False
    makers = (inner for inner in nodes_of(node.bodies[0]) if inner.op.kind != "arange")
    gives = (node.bodies[0].types[wire] for wire in node.bodies[0].outputs)
    return any(has_symbol(type, node.op["symbol"]) for inner in makers for type in inner.types) or any(
        has_symbol(type, str(ROOM)) for type in gives
    )


def _needs_room(program: Program, plans_memory: bool) -> bool:
    if any(has_symbol(program.types[wire], str(ROOM)) for wire in program.outputs):
        return True
    return plans_memory and any(map(_is_unlimited, nodes_of(program)))


def _with_room(program: Program) -> Program:
    """The program with the room as its last input. It raises `OutOfRoom` if a size is more than that."""
    signature = replace(program.signature, inputs=(*program.signature.inputs, NatType(ROOM)))
    return replace(_limited(program), signature=signature)


def _limited(program: Program) -> Program:
    if not any(map(_is_unlimited, nodes_of(program))):
        return program
    builder = Builder(folds=False)

    def write(node: Node, args: list[Value]) -> list[Value]:
        op = node.op
        if _is_unlimited(node):
            fits = args[0].apply("less_equal", builder.size(ROOM))
            args[0] = guard(args[0], fits, f"the size {op['symbol']} is too large", OutOfRoom.__name__)
            op = op.replace(limit=ROOM)
        return builder.append(op, args, node.types, tuple(map(_limited, node.bodies)))

    return builder.finish(builder.inline(program, builder.inputs_of(program), write), program.signature)


def growing(backend: Backend[Any], plans_memory: bool) -> Backend[Any]:
    """The target that gives room to the programs that need it."""

    def compile(program: Program, options: Options) -> object:
        if not _needs_room(program, plans_memory):
            return backend.compile(program, options)
        if options.state:
            raise CheckError("code with state= needs a limit on each size that values decide")
        return Growing(program.signature, backend.compile(verified(_with_room(program)), options))

    return replace(backend, compile=compile)


class Growing(Compiled):
    """Calls a program that takes its room. It remembers how much was enough for arguments of each shape."""

    def __init__(self, signature: Signature, inner: Compiled) -> None:
        super().__init__(signature)
        self._inner = inner
        self._enough = BoundedCache[Hashable, int](256)

    def apply(self, args: Sequence[Any], params: Params = None) -> Result:
        if len(args) != len(self._takes):
            self._bind(args)
        room = self._enough.get(key := _shapes(args)) or _FIRST
        while True:
            try:
                result = self._inner.apply((*args, room), params)
            except OutOfRoom:
                if (room := room * _GROWTH) > _MOST:
                    raise
            else:
                self._enough[key] = room
                return result

    def explain(self, *args: Any) -> "Explanation":
        if not args:
            return self._inner.explain()
        self.apply(args)
        return self._inner.explain(*args, self._enough.get(_shapes(args)))


def _shapes(args: Sequence[Any]) -> Hashable:
    return tuple([getattr(arg, "shape", None) for arg in args])
