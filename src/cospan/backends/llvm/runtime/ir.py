"""LLVM's types, values and functions, each holding the text that stands for it.

llvmlite's own classes for these take about as long to build and print a module as LLVM takes to compile it.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache


class Type:
    """There is one object for each type, so they compare by identity."""

    def __init__(
        self, text: str, mangled: str = "", bits: int = 0, element: Type | None = None, count: int = 0
    ) -> None:
        self.text = text
        self.mangled = mangled or text
        """How the name of an overloaded intrinsic spells it."""
        self.bits = bits
        self.element = element or self
        self.count = count
        """The lanes of a vector, or 0."""

    def __call__(self, number: float) -> Value:
        """The constant with this number in every lane."""
        scalar = self.element
        if scalar in (F32, F64):
            number = struct.unpack("f", struct.pack("f", number))[0] if scalar is F32 else float(number)
            text = f"0x{struct.pack('>d', number).hex()}"
        else:
            text = str(number := int(number))
        return Value(self, f"splat ({scalar.text} {text})" if self.count else text, known=number)

    @property
    def zero(self) -> Value:
        """All bits clear, which for a pointer is null."""
        return Value(self, "zeroinitializer")


@cache
def integer(bits: int) -> Type:
    return Type(f"i{bits}", bits=bits)


@cache
def vector(element: Type, count: int) -> Type:
    return Type(f"<{count} x {element.text}>", f"v{count}{element.mangled}", element.bits, element, count)


@cache
def array(element: Type, length: int) -> Type:
    return Type(f"[{length} x {element.text}]")


I1, I8, I16, I32, I64 = map(integer, (1, 8, 16, 32, 64))
F16, F32, F64 = Type("half", "f16", 16), Type("float", "f32", 32), Type("double", "f64", 64)
PTR, VOID = Type("ptr", "p0", 64), Type("void")


class Value:
    __slots__ = ("known", "owner", "text", "type")

    def __init__(
        self, type: Type, text: str, owner: Function | None = None, known: float | None = None
    ) -> None:
        self.type, self.text = type, text
        self.owner = owner
        """The function that computes it, unless it is a constant."""
        self.known = known
        """The number in every lane of a constant."""


def listed(element: Type, numbers: Sequence[int]) -> Value:
    """A constant vector of integers."""
    lanes = ", ".join([f"{element.text} {number}" for number in numbers])
    return Value(vector(element, len(numbers)), f"<{lanes}>")


class Block:
    def __init__(self, label: str) -> None:
        self.label = label
        self.lines: list[str] = []
        self.is_closed = False


class Function(Value):
    """A pointer to code. With no blocks, it is only declared."""

    def __init__(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
        super().__init__(PTR, f'@"{name}"')
        self.result = result
        self.parameters = [parameter.text for parameter in parameters]
        self.linkage = ""
        self.blocks: list[Block] = []
        self.captured: dict[str, Value] = {}
        """The values of other functions that it uses, by their text."""

    def __str__(self) -> str:
        head = f"{self.result.text} {self.text}({', '.join(self.parameters)})"
        if not self.blocks:
            return f"declare {head}"
        lines = [f"define {self.linkage} {head} #0 {{"]
        for block in self.blocks:
            lines += [f"{block.label}:", *block.lines]
        return "\n".join([*lines, "}"])
