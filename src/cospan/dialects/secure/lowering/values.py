"""How a tensor is held, by its placement, and how it passes from one placement to another.

In the clear it is a `Value`, or a `Word` if it is fixed point. In shares it is a `Number`, or a `Secret` if
it is a bool. A public value stays in the clear when it is moved into shares, as there is nothing to hide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from cospan.dialects.fixed.encoding import decode, encode
from cospan.dialects.fixed.lowering import stored_as
from cospan.dialects.fixed.words import Word, limb_dtypes
from cospan.dialects.secure.circuit import Circuit, Group
from cospan.dialects.secure.protocols.numbers import Number
from cospan.dialects.secure.protocols.shares import Secret, Shared, Split, reveal
from cospan.ir.builder import Value
from cospan.types.fixed import Fixed, fixed64
from cospan.types.placements import Host, Placement, Replicated
from cospan.types.tensors import DType, TensorType, bool_

Held = Value | Word | Number | Secret
Slot = tuple[TensorType, Group]
"""One wire of a tensor, and who holds it."""

INTEGERS = fixed64(63, 0)
"""How integers of every width are shared."""


def is_hidden(x: Held) -> bool:
    return isinstance(x, Number | Secret)


def secret_of(x: Number | Secret) -> Secret:
    return x.secret if isinstance(x, Number) else x


def mapped(x: Held, function: Callable[[Value], Value]) -> Any:
    """The same form, with a function applied to each wire."""
    if isinstance(x, Value):
        return function(x)
    return x.map(function) if isinstance(x, Word) else x.map(lambda word: word.map(function))


def wires_of(x: Held) -> list[Value]:
    if isinstance(x, Value):
        return [x]
    return [limb for word in ([x] if isinstance(x, Word) else secret_of(x).words) for limb in word.limbs]


class Holding:
    """Changes how values are held in one circuit. Secret floats are computed in the dtype `floats`."""

    def __init__(self, circuit: Circuit, floats: Fixed) -> None:
        self.circuit, self.floats = circuit, floats
        self._moved: dict[Any, Held] = {}

    def format(self, dtype: DType) -> Fixed:
        """The fixed-point dtype that shares of this dtype are in."""
        return dtype if isinstance(dtype, Fixed) else self.floats if dtype.is_float else INTEGERS

    def word(self, x: Value | Word, dtype: DType, what: str = "a value") -> Word:
        """A value in the clear, as what its shares would add up to."""
        x = mapped(x, self.circuit.agreed)
        if isinstance(x, Word):
            return x
        if dtype.is_float:
            return encode(x, self.format(dtype), what)
        return Word.of(x, 8 if dtype is bool_ else 64)

    def typed(self, secret: Secret, dtype: DType) -> Number | Secret:
        return secret if dtype is bool_ else Number(secret, self.format(dtype).fractional)

    def hidden(self, x: Held, dtype: DType, where: Placement) -> Any:
        """A secret with its dtype's fractional bits. A public value is given the form of one."""
        if isinstance(x, Number):
            return x.at(self.format(dtype).fractional)
        if isinstance(x, Secret):
            return x
        word, boolean = self.word(x, dtype), dtype is bool_
        if isinstance(where, Replicated):
            return self.typed(Shared.known_to_pair(word, where.parties, boolean), dtype)
        return self.typed(Split((), boolean, {where.parties[0]: word}), dtype)

    def moved(self, x: Held, type: TensorType, target: Placement | None) -> Held:
        """The value on another placement, where nobody learns it."""
        source = type.placement
        if target is None or not target.is_shared or source == target:
            return x
        if not is_hidden(x) and not isinstance(source, Host):
            return x
        key = (*(value.wire for value in wires_of(x)), getattr(x, "fraction", None), type.dtype, target)
        if key not in self._moved:
            self._moved[key] = self.typed(self._shares(x, type, target), type.dtype)
        return self._moved[key]

    def _shares(self, x: Held, type: TensorType, target: Placement) -> Secret:
        if isinstance(x, Value | Word):
            owner = type.placement.name
            split = Split((), type.dtype is bool_, {owner: self.word(x, type.dtype, f"a value of {owner}'s")})
        else:
            split = secret_of(self.hidden(x, type.dtype, type.placement)).latest().split(target.parties)
        if isinstance(target, Replicated):
            return split.handed_to(target.parties, target.parties).shared()
        return split.handed_to(target.parties, ()).blinded(target.parties)

    def revealed(self, x: Held, type: TensorType, target: Placement) -> Held:
        if isinstance(x, Value | Word):
            return mapped(x, lambda value: self._spread(value, target))  # type: ignore[no-any-return]
        secret = secret_of(self.hidden(x, type.dtype, type.placement))
        if secret.boolean:  # The other bits are left over from the protocol, and are not to be seen.
            secret = secret.latest().map(lambda word: word & 1)
        if set(target.parties) == set(secret.trio):
            parts = zip(secret.shared().parts, secret.trio)
            word = secret.total(
                part.map(lambda v, by=by: self._spread(v, target, by)) for part, by in parts if part
            )
        else:
            word = reveal(secret, target.parties[0]).map(lambda value: self._spread(value, target))
        if isinstance(type.dtype, Fixed):
            return word
        if type.dtype.is_float:
            return decode(word, self.format(type.dtype).fractional, type.dtype)
        return word.low.cast(type.dtype)

    def _spread(self, value: Value, target: Placement, sender: str | None = None) -> Value:
        holders = self.circuit.holders[value.wire]
        missing = set(target.parties) - holders
        return (
            self.circuit.told(self.circuit.agreed(value), sender or min(holders), missing)
            if missing
            else value
        )

    def slots(self, type: TensorType) -> list[Slot]:
        """The wires of a tensor in its standard form, in which it crosses a boundary."""
        where = type.placement
        if where is None or not where.is_shared:
            holders = self.circuit.parties if where is None else frozenset(where.parties)
            return [(part, holders) for part in stored_as(type)]
        parties = where.parties
        pairs = isinstance(where, Replicated)
        groups = [frozenset({party, parties[k - pairs]}) for k, party in enumerate(parties)]
        dtypes = limb_dtypes(8 if type.dtype is bool_ else self.format(type.dtype).bits)
        return [(TensorType(dtype, type.shape), group) for group in groups for dtype in dtypes]

    def standard(self, x: Held, type: TensorType) -> list[Value]:
        """The wires for `slots`, of a value that is on the type's placement."""
        where = type.placement
        if where is None or not where.is_shared:
            return wires_of(x if isinstance(where, Host) else mapped(x, self.circuit.agreed))
        secret = secret_of(self.hidden(x, type.dtype, where))
        parts = (
            secret.shared().parts
            if secret.trio
            else [secret.split().terms.get(party) for party in where.parties]
        )
        return [limb for part in parts for limb in secret.total([part]).limbs]

    def assembled(self, type: TensorType, wires: Iterator[Value]) -> Held:
        where, values = type.placement, [next(wires) for _ in self.slots(type)]
        if where is None or not where.is_shared:
            return Word(*values) if isinstance(type.dtype, Fixed) else values[0]
        parties, boolean = where.parties, type.dtype is bool_
        limbs = len(values) // len(parties)
        words = [Word(*values[start : start + limbs]) for start in range(0, len(values), limbs)]
        if isinstance(where, Replicated):
            return self.typed(Shared(parties, boolean, tuple(words)), type.dtype)
        return self.typed(Split((), boolean, dict(zip(parties, words))), type.dtype)
