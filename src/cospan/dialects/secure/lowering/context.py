"""One node that runs on shares: its operands in the forms that the protocols take, and the table of rules."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cospan.dialects.fixed.encoding import decode, guarded, scaled
from cospan.dialects.fixed.formats import headroom, missing_bits, no_room
from cospan.dialects.fixed.rewriting import box_name
from cospan.dialects.fixed.words import Word
from cospan.dialects.secure.lowering.values import Held, Holding, is_hidden, mapped
from cospan.dialects.secure.protocols import bits
from cospan.dialects.secure.protocols.numbers import Number
from cospan.dialects.secure.protocols.shares import Secret
from cospan.ir.builder import Value
from cospan.ir.evaluate import RuleTable
from cospan.ir.program import Node
from cospan.support.errors import CheckError, CospanError
from cospan.types.dims import Size
from cospan.types.fixed import Fixed
from cospan.types.tensors import DType, bool_, f64, u64

RULES: RuleTable[Held] = RuleTable()
"""Each takes a `RuleContext`, and then the operands, of which at least one is secret."""

rule = RULES.rule

ON_BOOLS: RuleTable[Held] = RuleTable()
"""Rules for nodes on bools. Those with none here go through integers."""

_FACTOR_GUARD_BITS = 16


@dataclass
class RuleContext:
    """`dtype` is that of the operands that the node computes on."""

    holding: Holding
    node: Node
    dtype: DType
    tests: list[Secret] | None = None
    """If it is tested: along a new last axis, numbers that must not be negative, and bits that must be 0."""

    def require_sign(self, x: Secret) -> None:
        assert self.tests is not None
        x = x.shared()
        if self.node.op.kind != "prod":
            x = x.broadcast(self.shape)
        shape = (*self.shape, x.shape[-1] if self.node.op.kind == "prod" else 1)
        self.tests.append(x.map(lambda word: word.map(lambda limb: limb.reshape(shape))))

    @property
    def is_tested(self) -> bool:
        return self.tests is not None

    @property
    def format(self) -> Fixed:
        return self.holding.format(self.dtype)

    @property
    def is_integer(self) -> bool:
        return self.dtype.is_integer

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.node.types[0].shape

    def refusal(self, cause: str, error: type[CospanError] = CospanError) -> CospanError:
        circuit = self.holding.circuit
        inside = [f"in      {box_name(self.node, circuit)}"] if circuit.path else []
        return error(f"{self.node.op.name} {cause}", circuit.origin, inside)

    def count(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        cause = f"on secrets takes a number of rounds that depends on {size}: give that axis a fixed size"
        raise self.refusal(cause, CheckError)

    def roomy(self) -> Fixed:
        """The format, if it has room for a product."""
        if missing_bits(self.format) and not self.is_integer:
            raise self.refusal(no_room(self.format), CheckError)
        return self.format

    def hidden(self, x: Held, dtype: DType | None = None) -> Any:
        return self.holding.hidden(x, dtype or self.dtype, self.node.types[0].placement)

    def number(self, x: Held) -> Number:
        """With exactly the format's fractional bits."""
        number: Number = self.hidden(x)
        return number

    def as_it_is(self, x: Held) -> Number:
        return x if isinstance(x, Number) else self.number(x)

    def public(self, x: Held) -> Value:
        """An operand that is not secret, as ordinary numbers that every party has alike."""
        assert not is_hidden(x)
        value: Value | Word = mapped(x, self.holding.circuit.agreed)
        return value if isinstance(value, Value) else decode(value, self.format.fractional)

    def constant(self, x: Held) -> float | None:
        """The operand, if it is one number that is known already."""
        if isinstance(x, Number | Secret) or (x if isinstance(x, Value) else x.low).known is None:
            return None
        known = self.public(x).known
        return None if known is None or known.size != 1 else float(known.reshape(()))

    @property
    def factor_bits(self) -> int:
        """The fractional bits of a public factor that is known only at run time."""
        return min(headroom(self.format), self.format.fractional + _FACTOR_GUARD_BITS)

    def factor(self, x: Held, is_summed: bool = False) -> tuple[Word, int]:
        """A public operand of a product, and its fractional bits: no more than it needs, or than fit."""
        format = self.roomy()
        if self.is_integer or (isinstance(x, Word) and x.low.known is None):
            assert isinstance(x, Value | Word)
            return self.holding.word(x, self.dtype), format.fractional
        value = self.public(x).cast(f64)
        value = guarded(value, value.apply("absolute") < format.limit, format, "a public factor")
        fraction, whole_bits = self.factor_bits, format.integral
        if value.known is not None and value.known.size:
            whole_bits = math.frexp(float(np.abs(value.known).max()))[1]
            most = min(fraction + max(0, -whole_bits), format.bits - 3)
            most = min(most, headroom(format)) if is_summed else most  # Small terms may fill the range.
            fraction = next((k for k in range(most) if not np.any(np.ldexp(value.known, k) % 1)), most)
        return scaled(value, fraction, format.bits, whole_bits + fraction + 1), fraction

    def wrapped(self, x: Number) -> Number:
        """An integer brought back into the range of a dtype that is narrower than the ring."""
        if not self.is_integer or self.dtype.bits == 64:
            return x
        return Number(bits.field(x.secret, 0, self.dtype.bits, 64, self.dtype.is_signed), 0)

    def less(self, x: Number, y: Number) -> Secret:
        if self.dtype is u64:
            x, y = x + 2**63, y + 2**63
        narrow = self.is_integer and self.dtype.bits < 64
        return bits.is_less(x.secret, y.secret, self.dtype.bits if narrow else self.format.magnitude_bits)

    def is_negative(self, x: Number) -> Secret:
        if self.dtype.is_unsigned:
            return self.hidden(self.holding.circuit.scalar(False, bool_).broadcast(x.shape), bool_)  # type: ignore[no-any-return]
        return bits.is_negative(x.secret, self.format.magnitude_bits)


def chosen(bit: Secret, if_true: Number, if_false: Number) -> Number:
    return Number(bits.select(bit, if_true.secret, if_false.secret), if_true.fraction)
