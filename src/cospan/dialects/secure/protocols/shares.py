"""Secrets as sums of words, and the exchanges that turn one kind of sum into another.

A `Shared` value has three parts, and party i holds parts i and i + 1. A `Split` one has a term at each of
some parties: an input at its owner, an additive pair, or a product before it is shared again. A part that is
zero by construction is left out, and so is all the work on it. A `boolean` secret adds by exclusive or.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from cospan.dialects.fixed.words import Word
from cospan.dialects.secure.circuit import Circuit, circuit_of, mask_for, tell
from cospan.ir.rules import Shape
from cospan.support.caches import Memo
from cospan.types.dims import broadcast_shape, same_shape

Trio = tuple[str, ...]
Bilinear = Callable[[Word, Word], Word]


@dataclass(eq=False)
class Secret:
    """`trio` is the three parties that compute on it, and is empty for an additive pair."""

    trio: Trio
    boolean: bool
    memo: Memo = field(default_factory=dict, init=False, repr=False)
    _paid_for: Shared | None = field(default=None, init=False, repr=False)

    @property
    def words(self) -> list[Word]:
        raise NotImplementedError

    def map(self, linear: Callable[[Word], Word]) -> Self:
        raise NotImplementedError

    def shared(self) -> Shared:
        raise NotImplementedError

    def split(self, among: Iterable[str] = ()) -> Split:
        """As terms, at the parties in `among` where they hold the parts."""
        raise NotImplementedError

    def plus(self, public: Word | int) -> Secret:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self.words[0].shape

    @property
    def bits(self) -> int:
        return self.words[0].bits

    @property
    def circuit(self) -> Circuit:
        return circuit_of(self.words[0])

    def total(self, words: Iterable[Word | None]) -> Word:
        present = [word for word in words if word is not None]
        add = operator.xor if self.boolean else operator.add
        return functools.reduce(add, present) if present else _broadcast(self.words[0].like(0), self.shape)

    def without(self, word: Word, mask: Word) -> Word:
        return word ^ mask if self.boolean else word - mask

    def latest(self) -> Secret:
        """The three parts, if they have been paid for already."""
        return self._paid_for or self

    def broadcast(self, shape: Shape) -> Secret:
        if same_shape(shape, self.shape):
            return self.latest()
        # Terms cost a message for each element, so they are shared while they are few.
        return (self.shared() if self.trio else self).map(lambda word: _broadcast(word, shape))

    def __add__(self, other: Secret) -> Secret:
        return combine([self, other], lambda x, y: self.total([x, y]), broadcasts=True)

    def __sub__(self, other: Secret) -> Secret:
        def difference(x: Word | None, y: Word | None) -> Word:
            return self.total([x, y]) if self.boolean or y is None else -y if x is None else x - y

        return combine([self, other], difference, broadcasts=True)

    def __neg__(self) -> Secret:
        return self if self.boolean else self.latest().map(operator.neg)

    def __mul__(self, other: Secret) -> Secret:
        return product(self, other, operator.and_ if self.boolean else operator.mul)


def _broadcast(word: Word, shape: Shape) -> Word:
    return word.map(lambda limb: limb.broadcast(shape))


@dataclass(eq=False)
class Shared(Secret):
    parts: tuple[Word | None, ...]

    @staticmethod
    def known_to_pair(word: Word, trio: Trio, boolean: bool = False) -> Shared:
        """A value that the first two parties both know, such as a public one."""
        return Shared(trio, boolean, (None, word, None))

    @property
    def words(self) -> list[Word]:
        return [part for part in self.parts if part is not None]

    def map(self, linear: Callable[[Word], Word]) -> Self:
        return replace(self, parts=tuple(None if part is None else linear(part) for part in self.parts))

    def shared(self) -> Shared:
        return self

    def split(self, among: Iterable[str] = ()) -> Split:
        terms: dict[str, Word] = {}
        preferred = set(among)
        for index, part in enumerate(self.parts):
            if part is not None:
                pair = self.trio[index], self.trio[index - 1]
                holder = next((party for party in pair if party in preferred or party in terms), pair[0])
                terms[holder] = self.total([terms.get(holder), part])
        return Split(self.trio, self.boolean, terms)

    def plus(self, public: Word | int) -> Secret:
        word = self.words[0].like(public)
        parts = list(self.broadcast(broadcast_shape(self.shape, word.shape)).shared().parts)
        index = next(index for index, part in enumerate(parts) if part is not None)
        parts[index] = self.total([parts[index], word])
        return replace(self, parts=tuple(parts))

    def halves(self) -> tuple[Word, Word]:
        """Two words that add up to the value: one that the third party knows, and one that the others do."""
        return self.total([self.parts[0], self.parts[2]]), self.total([self.parts[1]])


@dataclass(eq=False)
class Split(Secret):
    terms: dict[str, Word]

    @property
    def words(self) -> list[Word]:
        return list(self.terms.values())

    def map(self, linear: Callable[[Word], Word]) -> Self:
        return replace(self, terms={party: linear(term) for party, term in self.terms.items()})

    def split(self, among: Iterable[str] = ()) -> Split:
        return self

    def plus(self, public: Word | int) -> Secret:
        word = self.words[0].like(public)
        wide = self.broadcast(broadcast_shape(self.shape, word.shape))
        if not isinstance(wide, Split):
            return wide.plus(word)
        party = next(iter(wide.terms))
        return replace(wide, terms=wide.terms | {party: self.total([wide.terms[party], word])})

    def shared(self) -> Shared:
        """One round, with one message from each party that has a term."""
        if self._paid_for is None:
            self._paid_for = Shared(self.trio, self.boolean, tuple(self._parts()))
        return self._paid_for

    def _parts(self) -> list[Word | None]:
        trio, terms = self.trio, [self.terms.get(party) for party in self.trio]

        def mask(index: int) -> Word:
            """Known to the two holders of a part."""
            return mask_for(self.words[0], trio[index - 1], trio[index])

        if len(self.terms) == 3:
            masks = [mask(index) for index in range(3)]
            hidden = [self.without(self.total([terms[i], masks[i - 2]]), masks[i]) for i in range(3)]
            return [tell(hidden[i], trio[i], trio[i - 1]) for i in range(3)]
        first = next(i for i in range(3) if terms[i] is not None and terms[i - 1] is None)
        second, third = (first + 1) % 3, (first + 2) % 3
        parts: list[Word | None] = [None] * 3
        parts[first] = own = mask(first)
        parts[second] = tell(self.without(self.terms[trio[first]], own), trio[first], trio[second])
        if (term := terms[second]) is not None:
            parts[third] = theirs = mask(third)
            parts[second] = self.total(
                [parts[second], tell(self.without(term, theirs), trio[second], trio[first])]
            )
        return parts

    def handed_to(self, parties: Sequence[str], trio: Trio) -> Split:
        """The same sum with its terms among these parties. Any other splits its term between two of them."""
        terms = {party: term for party, term in self.terms.items() if party in parties}
        for party, term in self.terms.items():
            if party not in parties:
                first, second = parties[:2]
                mask = mask_for(term, party, first)
                terms[first] = self.total([terms.get(first), mask])
                terms[second] = self.total([terms.get(second), tell(self.without(term, mask), party, second)])
        return Split(trio, self.boolean, terms)

    def blinded(self, parties: Sequence[str]) -> Split:
        """The same sum, in which these parties' terms are uniform but for their total."""
        terms = dict(self.terms)
        for first, second in itertools.pairwise(parties):
            mask = mask_for(self.words[0], first, second)
            terms[first] = self.total([terms.get(first), mask])
            terms[second] = self.without(self.total([terms.get(second)]), mask)
        return replace(self, terms=terms)


def combine(secrets: Sequence[Secret], linear: Callable[..., Word], broadcasts: bool = False) -> Secret:
    """A linear function of several secrets, part by part. It is given None for a part that is left out."""
    shape = broadcast_shape(*(secret.shape for secret in secrets)) if broadcasts else None
    secrets = [secret.latest() if shape is None else secret.broadcast(shape) for secret in secrets]
    first = secrets[0]
    among = [party for secret in secrets if isinstance(secret, Split) for party in secret.terms]
    if not among:
        columns = zip(*(secret.shared().parts for secret in secrets))
        parts = (None if all(part is None for part in column) else linear(*column) for column in columns)
        return Shared(first.trio, first.boolean, tuple(parts))
    splits = [secret.split(among) for secret in secrets]
    parties = dict.fromkeys(party for split in splits for party in split.terms)
    terms = {party: linear(*(split.terms.get(party) for split in splits)) for party in parties}
    return Split(first.trio, first.boolean, terms)


def product(first: Secret, second: Secret, times: Bilinear) -> Secret:
    """A bilinear function of two secrets. Every product of two parts has a party that holds both."""
    x, y = first.shared(), second.shared()
    lefts, rights = (tuple(i for i in range(3) if z.parts[i] is not None) for z in (x, y))
    if len(lefts) == 1 and lefts == rights:
        return x.map(lambda part: times(part, y.words[0]))
    terms = {
        x.trio[party]: x.total(
            times(x.total(x.parts[i] for i in rows), y.total(y.parts[j] for j in columns))
            for rows, columns in blocks
        )
        for party, blocks in _shared_out(lefts, rights)
    }
    return Split(x.trio, x.boolean, terms)


Block = tuple[tuple[int, ...], tuple[int, ...]]


@functools.cache
def _shared_out(lefts: tuple[int, ...], rights: tuple[int, ...]) -> list[tuple[int, list[Block]]]:
    """Who multiplies which sums of parts: as few parties as can be, and then as few products."""

    def plans() -> Iterator[list[tuple[int, list[Block]]]]:
        for goes_back in itertools.product((0, 1), repeat=3):
            work: dict[int, dict[int, tuple[int, ...]]] = {}
            for i, j in itertools.product(lefts, rights):
                party = (i - goes_back[i]) % 3 if i == j else i if (i + 1) % 3 == j else j
                row = work.setdefault(party, {})
                row[i] = (*row.get(i, ()), j)
            yield [(party, _blocks(rows)) for party, rows in sorted(work.items())]

    return min(plans(), key=lambda plan: (len(plan), sum(len(blocks) for _, blocks in plan)))


def _blocks(rows: dict[int, tuple[int, ...]]) -> list[Block]:
    return [
        (tuple(i for i in rows if rows[i] == columns), columns) for columns in dict.fromkeys(rows.values())
    ]


def reveal(secret: Secret, party: str) -> Word:
    """The value, at one party. What that party is sent follows from the value and what it held already."""
    split = secret.latest().split([party])
    senders = [holder for holder in split.terms if holder != party]
    terms = split.blinded(senders).terms
    return secret.total(
        term if holder == party else tell(term, holder, party) for holder, term in terms.items()
    )
