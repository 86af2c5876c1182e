"""How a primitive that has no kernel becomes a call back into Python, where the interpreter runs it."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cospan.backends.llvm.kernel_ir import Formula, load
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.steps import ExternalCall
from cospan.backends.llvm.views import whole
from cospan.backends.numpy.interpreter import Interpreter
from cospan.ir.attributes import with_sizes
from cospan.ir.op import Primitive, flat
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.support.caches import BoundedCache
from cospan.support.errors import CospanError
from cospan.types.dims import Dim
from cospan.types.patterns import symbols_of
from cospan.types.tensors import NatType, TensorType, Type

_Prepared = tuple[Interpreter, list[tuple[int, ...]], Callable[..., object] | None]

_SIZES_KEPT = 256
_memory_at = (ctypes.c_char * sys.maxsize).from_address


def call_back(scope: Scope, node: Node) -> list[Formula]:
    operation = node.op.operation
    if not isinstance(operation, Primitive) or operation.impl is None:
        raise CospanError(f"the native back end cannot run {node.op.name!r}", node.origin)
    operands = [scope.wires[wire] for wire in node.inputs]
    views = tuple(map(scope.contiguous, operands))
    results = [scope.temporary(type.dtype, type.shape) for type in node.types]
    callback = Callback(node, [TensorType(operand.dtype, operand.shape) for operand in operands])
    sizes = tuple(callback.dims.values())
    scope.steps.append(ExternalCall(callback, views, tuple(map(whole, results)), sizes, scope.box))
    return [load(whole(result), result.shape) for result in results]


class Callback:
    """One node as a program. It works on copies, which an `impl` may keep, unless that only borrows."""

    def __init__(self, node: Node, takes: Sequence[TensorType]) -> None:
        types = [*takes, *node.types]
        inputs, outputs = tuple(range(len(takes))), tuple(range(len(takes), len(types)))
        self.program = Program([replace(node, inputs=inputs, outputs=outputs)], inputs, outputs, types)
        parts = [NatType(p) if isinstance(p, Dim) else p for p in flat(tuple(node.op.attrs.values()))]
        self.dims = symbols_of([*types, *(part for part in parts if isinstance(part, Type))])
        self._prepared = BoundedCache[tuple[int, ...], _Prepared](_SIZES_KEPT)

    def __call__(self, *words: int) -> None:
        program = self.program
        sizes = words[program.wire_count :][: len(self.dims)]
        if (prepared := self._prepared.get(sizes)) is None:
            interpreter = Interpreter(program, dict(zip(self.dims, sizes, strict=True)))
            op, direct = with_sizes(program.steps[0].op, interpreter.sizes), None
            if op.has(Trait.BORROWS) and isinstance(op.operation, Primitive) and op.operation.impl:
                direct = op.operation.impl(**op.attrs)
            prepared = interpreter, list(map(interpreter.shape, program.types)), direct
            self._prepared[sizes] = prepared
        interpreter, shapes, direct = prepared

        def tensor(wire: int) -> np.ndarray:
            memory = memoryview(_memory_at(words[wire]))
            return np.ndarray(shapes[wire], program.types[wire].dtype.numpy, memory)

        if direct is not None:
            try:
                with np.errstate(all="ignore"):
                    lent = direct(*(np.broadcast_to(tensor(wire), shapes[wire]) for wire in program.inputs))
                for wire, result in zip(program.outputs, lent if isinstance(lent, tuple) else (lent,)):
                    tensor(wire)[...] = result
                return
            except Exception:
                pass  # It fails again below, with a traceback that holds only copies.
            except BaseException as interrupt:
                raise interrupt.with_traceback(None) from None
        results = interpreter([tensor(wire).copy() for wire in program.inputs])
        for wire, result in zip(program.outputs, results, strict=True):
            tensor(wire)[...] = result
