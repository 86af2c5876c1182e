"""Python's operators on IR scalars and vectors, so that a kernel reads like its formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, lanes_of, shaped
from cospan.backends.llvm.runtime.ir import F32, F64, I1

Operand: TypeAlias = "Lanes | float"


@dataclass(frozen=True, eq=False)
class Lanes:
    """A value in registers. Float arithmetic is rounded as written; only `times_plus` may be fused."""

    b: Builder
    value: ir.Value
    signed: bool = True

    @property
    def is_float(self) -> bool:
        return self.value.type.element in (F32, F64)

    @property
    def bits(self) -> int:
        return self.value.type.bits

    @property
    def known(self) -> float | None:
        """The number in every lane, if this is a constant."""
        return self.value.known

    def like(self, other: Operand) -> Lanes:
        """`other`, or a constant of this type."""
        if isinstance(other, Lanes):
            return other
        return self._new(self.value.type(float(other) if self.is_float else other))

    def _new(self, value: ir.Value) -> Lanes:
        return Lanes(self.b, value, self.signed)

    def apply(self, instruction: str, other: Operand) -> Lanes:
        return self._new(self.b.binary(instruction, self.value, self.like(other).value))

    def call(self, intrinsic: str, *others: Operand) -> Lanes:
        values = [self.value, *(self.like(other).value for other in others)]
        return self._new(self.b.intrinsic(f"llvm.{intrinsic}", self.value.type, values, [self.value.type]))

    def convert(self, instruction: str, element: ir.Type) -> Lanes:
        return self._new(self.b.convert(instruction, self.value, shaped(element, lanes_of(self.value))))

    def as_bits(self) -> Lanes:
        return self.convert("bitcast", ir.integer(self.bits))

    def as_float(self) -> Lanes:
        return self.convert("bitcast", F32 if self.bits == 32 else F64)

    def __add__(self, other: Operand) -> Lanes:
        return self.apply("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Lanes:
        return self.apply("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Lanes:
        return self.apply("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Lanes:
        return self.apply("fdiv", other)

    def __and__(self, other: Operand) -> Lanes:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Lanes:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Lanes:
        return self.apply("xor", other)

    def __lshift__(self, other: Operand) -> Lanes:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Lanes:
        return self.apply("ashr" if self.signed else "lshr", other)

    def __neg__(self) -> Lanes:
        return self._new(self.b.unary("fneg", self.value)) if self.is_float else 0 - self

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __abs__(self) -> Lanes:
        if self.is_float:
            return self.call("fabs")
        return (self < 0).choose(-self, self) if self.signed else self

    def compare(self, relation: str, other: Operand) -> Lanes:
        """As in Python: with a NaN, only `!=` holds."""
        b, operands = self.b, (self.value, self.like(other).value)
        holds = b.fcmp(relation, *operands) if self.is_float else b.icmp(relation, *operands, self.signed)
        return Lanes(b, holds, signed=False)

    def __lt__(self, other: Operand) -> Lanes:
        return self.compare("<", other)

    def __le__(self, other: Operand) -> Lanes:
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> Lanes:
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> Lanes:
        return self.compare(">=", other)

    def equals(self, other: Operand) -> Lanes:
        return self.compare("==", other)

    def differs(self, other: Operand) -> Lanes:
        return self.compare("!=", other)

    def is_nan(self) -> Lanes:
        return self.differs(self)

    def choose(self, if_true: Operand, if_false: Operand) -> Lanes:
        """Selects by this mask. At least one branch must have a type."""
        model = if_true if isinstance(if_true, Lanes) else if_false
        assert isinstance(model, Lanes)
        return model._new(self.b.select(self.value, model.like(if_true).value, model.like(if_false).value))

    def any(self) -> ir.Value:
        if lanes_of(self.value) is None:
            return self.value
        return self.b.intrinsic("llvm.vector.reduce.or", I1, [self.value], [self.value.type])

    def at_most(self, limit: float) -> Lanes:
        """NaN passes through. This order of operands is one instruction on x86."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: float) -> Lanes:
        return (self < limit).choose(limit, self)

    def times_plus(self, factor: Operand, addend: Operand) -> Lanes:
        return self.call("fmuladd", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> Lanes:
        """Horner's rule, with the constant term first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total
