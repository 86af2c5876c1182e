"""Patterns for the dotted paths of parameters and boxes, in which `*` stands for any text."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple


def is_under(path: str, pattern: str) -> bool:
    """Whether the pattern matches the path, or a prefix of it in whole parts."""
    pattern = pattern.removeprefix("/").replace("[", "[[]").replace("?", "[?]")
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


def looks_like_path(text: str) -> bool:
    """A lone sign such as `*` is the name of a box."""
    return bool(re.search(r"[./*]", text) and re.search(r"\w", text))


class Match(NamedTuple):
    """How far a pattern has matched the path of a box. Boxes with equal matches need only one visit."""

    pattern: str
    positions: frozenset[int]

    @staticmethod
    def start(text: str) -> "Match":
        """A path may be written as errors show it, `h / mlp`. With no `/` first, it may start anywhere."""
        pattern = "." + text.removeprefix("/").replace(" / ", ".")
        return Match(pattern if text.startswith("/") else f"*{pattern}", frozenset([0]))

    @property
    def is_whole(self) -> bool:
        return len(self.pattern) in self._skipping(self.positions)

    def inside(self, names: Iterable[str | None]) -> "Match":
        """After a box that goes by any of these names. None is among them if a path may leave it out."""
        reached: set[int] = set()
        for name in names:
            positions = set(self.positions)
            for character in "" if name is None else f".{name.removeprefix('/')}":
                ahead = [(at, self.pattern[at : at + 1]) for at in self._skipping(positions)]
                positions = {at + (wanted != "*") for at, wanted in ahead if wanted in ("*", character)}
            reached |= positions
        # The next name starts with a dot, so a match that stops inside a part can go no further.
        return Match(self.pattern, frozenset(at for at in reached if self.pattern[at : at + 1] in ".*"))

    def _skipping(self, positions: Iterable[int]) -> set[int]:
        """A star may stand for nothing."""
        return {k for at in positions for k in (at, len(self.pattern) - len(self.pattern[at:].lstrip("*")))}
