"""Placements: which parties hold a value, and whether they can read it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, ClassVar

from cospan.support.errors import CheckError

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,62}")
_PLACEMENT = re.compile(r"(\w+)\(([^()]*)\)")


class Placement:
    """Where a value lives. `type @ placement` puts a type there."""

    __slots__ = ("parties",)
    word: ClassVar[str]
    is_shared: ClassVar[bool] = False
    """Whether the value is split into shares, so that no one party can read it."""

    def __init__(self, parties: Iterable[Host | str]) -> None:
        self.parties: tuple[str, ...] = tuple(map(_name_of, parties))
        if len(set(self.parties)) < len(self.parties):
            raise CheckError(f"{self} needs different parties")

    @property
    def hosts(self) -> tuple[Host, ...]:
        return tuple(map(Host, self.parties))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.parties == other.parties

    def __hash__(self) -> int:
        return hash((self.word, self.parties))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parties

    def __repr__(self) -> str:
        return f"{self.word}({', '.join(self.parties)})"


class Host(Placement):
    """One party. What is on a host is in the clear there, and secret from everyone else."""

    __slots__ = ()
    word = "host"

    def __init__(self, name: str) -> None:
        super().__init__([name])

    @property
    def name(self) -> str:
        return self.parties[0]

    def __repr__(self) -> str:
        return self.name


class Replicated(Placement):
    """Secret-shared among three: the value is a sum of three shares, of which each party holds two."""

    __slots__ = ()
    word = "rep"
    is_shared = True

    def __init__(self, a: Host | str, b: Host | str, c: Host | str) -> None:
        super().__init__([a, b, c])


class Additive(Placement):
    """Secret-shared between two: the value is the sum of one share from each."""

    __slots__ = ()
    word = "add"
    is_shared = True

    def __init__(self, a: Host | str, b: Host | str) -> None:
        super().__init__([a, b])


class Mirrored(Placement):
    """Public: each of three parties has the value in the clear."""

    __slots__ = ()
    word = "mir"

    def __init__(self, a: Host | str, b: Host | str, c: Host | str) -> None:
        super().__init__([a, b, c])


def _name_of(party: Any) -> str:
    if isinstance(party, Host):
        return party.name
    if not isinstance(party, str) or not _NAME.fullmatch(party):
        rule = "up to 63 letters, digits, _ and -, starting with a letter"
        raise CheckError(f"a party is a Host, or a name of {rule}, not {party!r:.80}")
    return party


def is_secret(placement: Any) -> bool:
    """Whether a value there is hidden from some party."""
    return placement is not None and not isinstance(placement, Mirrored)


def as_placement(value: Any) -> Placement:
    """A placement, or the one that prints as this text: `alice`, `rep(alice, bob, carol)`."""
    if isinstance(value, Placement):
        return value
    if not isinstance(value, str):
        raise CheckError(f'expected a placement such as Host("alice"), but got {value!r:.80}')
    found = _PLACEMENT.fullmatch(value)
    if found is None:
        return Host(value)
    names = [name.strip() for name in found[2].split(",")]
    for kind, count in ((Replicated, 3), (Additive, 2), (Mirrored, 3)):
        if (kind.word, count) == (found[1], len(names)):
            return kind(*names)
    raise CheckError(f"{value!r:.80} is not a placement: write rep(a, b, c), add(a, b) or mir(a, b, c)")
