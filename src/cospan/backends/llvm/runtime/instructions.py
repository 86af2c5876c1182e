"""A module of LLVM IR, and the writing of single instructions into its functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.ir import I1, I32, I64, PTR, VOID, Block, Function, Type, Value
from cospan.backends.llvm.runtime.target import Target, host_target

CACHE_LINE = 64

T = TypeVar("T")
Condition = Value | bool
"""A comparison of indices that are both known is already decided."""

_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_WEIGHTS = {None: "", True: ", !prof !0", False: ", !prof !1"}
# Probes make large frames touch the stack's guard page. Windows has them unasked, and no inline kind.
# A prologue that shrink-wrapping moves past an early exit probes with r11, even where r11 is in use. LLVM
# does not shrink-wrap a function that is marked for a sanitizer, and the mark alone adds no code.
_STACK_PROBES = '"probe-stack"="inline-asm" sanitize_type'


class Module:
    """Functions and data for one target, with the symbols it exports and the shared libraries it needs."""

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or host_target()
        self.exports: list[str] = []
        self.is_optimised = True
        """Code with no arithmetic to speak of runs as fast without, and compiles in a third of the time."""
        self.imports: set[str] = set()
        self.numbers = itertools.count()
        """Every name has its own, so a value that a closure captures can keep its name there."""
        self._functions: dict[str, Function] = {}
        self._data: list[str] = []
        self._made: dict[Hashable, Any] = {}

    @property
    def instruction_count(self) -> int:
        return sum(len(block.lines) for function in self._functions.values() for block in function.blocks)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def define(self, name: str, result: Type, parameters: Sequence[Type], export: bool = False) -> Function:
        """A function with no body yet. One that is not exported gets a name of its own."""
        function = self.declare(name if export else f"{name}.{next(self.numbers)}", result, parameters)
        if export:
            self.exports.append(name)
        else:
            function.linkage = "internal"
        return function

    def declare(
        self, name: str, result: Type, parameters: Sequence[Type], library: str | None = None
    ) -> Function:
        """An intrinsic, or a function of the C library or of one of our shared libraries."""
        if library is not None:
            self.imports.add(library)
        if name not in self._functions:
            self._functions[name] = Function(name, result, parameters)
        return self._functions[name]

    def zeros(self, nbytes: int, export_as: str | None = None) -> Value:
        """A pointer to bytes that start on a pair of cache lines. Only exported ones may be written."""
        name, kind = (
            (export_as, "global") if export_as else (f"zeros.{next(self.numbers)}", "private constant")
        )
        self._data.append(f'@"{name}" = {kind} [{nbytes} x i8] zeroinitializer, align {2 * CACHE_LINE}')
        if export_as:
            self.exports.append(export_as)
        return Value(PTR, f'@"{name}"')

    def table(self, contents: bytes) -> Value:
        name, escaped = f'@"table.{next(self.numbers)}"', "".join([f"\\{byte:02X}" for byte in contents])
        self._data.append(
            f'{name} = private constant [{len(contents)} x i8] c"{escaped}", align {CACHE_LINE}'
        )
        return Value(PTR, name)

    def text(self, data_layout: str) -> str:
        width = f'"min-legal-vector-width"="{8 * self.target.vector_bytes}"'
        haste = "" if self.is_optimised else "optnone noinline"
        probes = "" if self.target.is_windows else _STACK_PROBES
        return "\n".join(
            [
                f'target triple = "{self.target.triple}"',
                f'target datalayout = "{data_layout}"',
                *self._data,
                *map(str, self._functions.values()),
                f"attributes #0 = {{ nounwind {haste} {probes} {width} }}",
                '!0 = !{!"branch_weights", i32 99, i32 1}',
                '!1 = !{!"branch_weights", i32 1, i32 99}',
            ]
        )


def _value(given: Condition) -> Value:
    return I1(given) if isinstance(given, bool) else given


def _binary(opcode: str) -> Callable[[Writer, Condition, Condition], Value]:
    return lambda writer, x, y: writer.binary(opcode, _value(x), _value(y))


def _conversion(opcode: str) -> Callable[[Writer, Value, Type], Value]:
    return lambda writer, value, type: writer.convert(opcode, value, type)


class Writer:
    """Appends instructions to `block`. The methods are named after LLVM's instructions."""

    unit: Module
    function: Function
    block: Block

    def _name(self, value: Value) -> str:
        if value.owner is not self.function and value.owner is not None:
            self.function.captured[value.text] = value
        return value.text

    def _typed(self, *values: Value) -> str:
        return ", ".join([f"{value.type.text} {self._name(value)}" for value in values])

    def fresh(self, type: Type) -> Value:
        """A name for a value that is yet to be defined."""
        return Value(type, f"%v{next(self.unit.numbers)}", self.function)

    def _emit(self, type: Type, instruction: str) -> Value:
        result = self.fresh(type)
        self.block.lines.append(instruction if type is VOID else f"{result.text} = {instruction}")
        return result

    # Arithmetic

    def binary(self, opcode: str, x: Value, y: Value) -> Value:
        """The opcode may be followed by its flags."""
        return self._emit(x.type, f"{opcode} {x.type.text} {self._name(x)}, {self._name(y)}")

    add, sub, mul, shl, lshr = map(_binary, ("add", "sub", "mul", "shl", "lshr"))
    and_, or_, xor, fadd, fmul = map(_binary, ("and", "or", "xor", "fadd", "fmul"))

    def unary(self, opcode: str, x: Value) -> Value:
        return self._emit(x.type, f"{opcode} {self._typed(x)}")

    def not_(self, x: Condition) -> Value:
        x = _value(x)
        return self.binary("xor", x, x.type(-1))

    def convert(self, opcode: str, value: Value, type: Type) -> Value:
        return (
            value if value.type is type else self._emit(type, f"{opcode} {self._typed(value)} to {type.text}")
        )

    bitcast, zext, trunc = map(_conversion, ("bitcast", "zext", "trunc"))

    def _compare(self, instruction: str, x: Value, y: Value) -> Value:
        result = ir.vector(I1, x.type.count) if x.type.count else I1
        return self._emit(result, f"{instruction} {self._typed(x)}, {self._name(y)}")

    def icmp(self, relation: str, x: Value, y: Value, signed: bool = True) -> Value:
        prefix = "" if relation in ("==", "!=") else "s" if signed else "u"
        return self._compare(f"icmp {prefix}{_RELATIONS[relation]}", x, y)

    def fcmp(self, relation: str, x: Value, y: Value) -> Value:
        """As in Python: with a NaN, only `!=` holds."""
        return self._compare(f"fcmp {'u' if relation == '!=' else 'o'}{_RELATIONS[relation]}", x, y)

    def select(self, condition: Condition, if_true: Value, if_false: Value) -> Value:
        return self._emit(if_true.type, f"select {self._typed(_value(condition), if_true, if_false)}")

    # Vectors

    def splat(self, scalar: Value, lanes: int | None) -> Value:
        if lanes is None:
            return scalar
        type, single = ir.vector(scalar.type, lanes), ir.vector(scalar.type, 1)
        if scalar.known is not None:
            return type(scalar.known)
        first = self._emit(single, f"insertelement {single.text} poison, {self._typed(scalar)}, i32 0")
        return self._emit(type, f"shufflevector {self._typed(first, first, ir.vector(I32, lanes).zero)}")

    def shuffle(self, vector: Value, picks: Sequence[int], second: Value | None = None) -> Value:
        if isinstance(picks, range) and picks == range(vector.type.count):
            return vector
        operands = self._typed(vector, second or vector, ir.listed(I32, picks))
        return self._emit(ir.vector(vector.type.element, len(picks)), f"shufflevector {operands}")

    def first_lane(self, vector: Value) -> Value:
        return self._emit(vector.type.element, f"extractelement {self._typed(vector)}, i32 0")

    # Memory

    def gep(self, pointer: Value, element: Type, offset: Value) -> Value:
        result = ir.vector(PTR, offset.type.count) if offset.type.count else PTR
        return self._emit(result, f"getelementptr {element.text}, {self._typed(pointer, offset)}")

    def load(self, pointer: Value, type: Type, align: int | None = None) -> Value:
        alignment = f", align {align}" if align else ""
        return self._emit(type, f"load {type.text}, ptr {self._name(pointer)}{alignment}")

    def store(self, value: Value, pointer: Value, align: int | None = None) -> None:
        self.block.lines.append(
            f"store {self._typed(value, pointer)}" + (f", align {align}" if align else "")
        )

    def slot(self, type: Type, align: int | None = None) -> Value:
        """A stack slot that is allocated once, on entry to the current function."""
        slot, alignment = self.fresh(PTR), f", align {align}" if align else ""
        self.function.blocks[0].lines.insert(-1, f"{slot.text} = alloca {type.text}{alignment}")
        return slot

    def alloca(self, nbytes: Value) -> Value:
        return self._emit(PTR, f"alloca i8, {self._typed(nbytes)}, align {CACHE_LINE}")

    def load_atomic(self, pointer: Value, ordering: str) -> Value:
        return self._emit(I64, f"load atomic i64, {self._typed(pointer)} {ordering}, align 8")

    def store_atomic(self, value: Value, pointer: Value, ordering: str) -> None:
        self._emit(VOID, f"store atomic {self._typed(value, pointer)} {ordering}, align 8")

    def atomic_rmw(self, operation: str, pointer: Value, value: Value, ordering: str) -> Value:
        return self._emit(value.type, f"atomicrmw {operation} {self._typed(pointer, value)} {ordering}")

    def cmpxchg(self, pointer: Value, old: Value, new: Value) -> Value:
        """Whether the word was `old`, and so is now `new`."""
        pair = self._emit(Type("{i64, i1}"), f"cmpxchg {self._typed(pointer, old, new)} seq_cst seq_cst")
        return self._emit(I1, f"extractvalue {self._typed(pair)}, 1")

    def fence(self) -> None:
        self._emit(VOID, "fence seq_cst")

    # Control

    def call(self, callee: Value, args: Sequence[Value], result: Type = VOID) -> Value:
        """`result` is for a callee that is only a pointer."""
        result = callee.result if isinstance(callee, Function) else result
        return self._emit(result, f"call {result.text} {self._name(callee)}({self._typed(*args)})")

    def new_block(self) -> Block:
        self.function.blocks.append(Block(f"b{next(self.unit.numbers)}"))
        return self.function.blocks[-1]

    def phi(self, block: Block, value: Value, *incoming: tuple[Value, Block]) -> None:
        """Defines a `fresh` value at the top of a block."""
        sources = ", ".join(f"[{self._name(given)}, %{source.label}]" for given, source in incoming)
        block.lines.insert(0, f"{value.text} = phi {value.type.text} {sources}")

    def _close(self, instruction: str) -> None:
        self.block.lines.append(instruction)
        self.block.is_closed = True

    def branch(self, target: Block) -> None:
        self._close(f"br label %{target.label}")

    def cbranch(
        self, condition: Condition, if_true: Block, if_false: Block, likely: bool | None = None
    ) -> None:
        labels = f"label %{if_true.label}, label %{if_false.label}"
        self._close(f"br {self._typed(_value(condition))}, {labels}{_WEIGHTS[likely]}")

    def ret(self, value: Value) -> None:
        self._close(f"ret {self._typed(value)}")

    def ret_void(self) -> None:
        self._close("ret void")
