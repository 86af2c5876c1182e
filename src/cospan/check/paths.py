"""Patterns for the dotted paths of parameters and boxes, in which `*` stands for any text."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from cospan.support.errors import CheckError


def checked_paths(name: str, given: str | Iterable[str]) -> tuple[str, ...]:
    paths = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(path, str) for path in paths):
        raise CheckError(f"{name} is a path or a list of paths, not {given!r:.80}")
    return tuple(sorted(map(str, paths)))


def is_under(path: str, pattern: str) -> bool:
    """Whether the pattern matches the path from its start, or a prefix of it in whole parts."""
    match = Match.start(pattern, anchored=True)
    if "*" not in pattern:
        return f".{path}.".startswith(f"{match.pattern}.")
    return any((match := match.inside([part])).is_whole for part in path.split("."))


def nearest(pattern: str, known: Iterable[str]) -> str:
    """`; did you mean ...?` with the few paths that are most like a pattern, or with the first few."""
    import difflib

    paths = list(dict.fromkeys(known))
    near = difflib.get_close_matches(pattern.replace("*", "0"), paths, n=3, cutoff=0.5)
    shown = [repr(path) for path in near or paths[:5]]
    if near:
        return f"; did you mean {' or '.join(shown)}?"
    return f"; there are {', '.join(shown)}{' and more' * (len(paths) > 5)}" if shown else ""


def looks_like_path(text: str) -> bool:
    """A lone sign such as `*` is the name of a box."""
    return bool(re.search(r"[./*]", text) and re.search(r"\w", text))


class Match(NamedTuple):
    """How far a pattern has matched the path of a box. Boxes with equal matches need only one visit."""

    pattern: str
    positions: frozenset[int]

    @staticmethod
    def start(text: str, anchored: bool = False) -> "Match":
        """A path may be written as errors show it, `h / mlp`. With no `/` first, it may start anywhere."""
        pattern = "." + text.removeprefix("/").replace(" / ", ".")
        return Match(pattern if anchored or text.startswith("/") else f"*{pattern}", frozenset([0]))

    @property
    def is_whole(self) -> bool:
        return len(self.pattern) in self._skipping(self.positions)

    def inside(self, names: Iterable[str | None]) -> "Match":
        """After a box that goes by any of these names. None is among them if a path may leave it out."""
        return _inside(self, tuple(names))

    def _skipping(self, positions: Iterable[int]) -> set[int]:
        """A star may stand for nothing."""
        return {k for at in positions for k in (at, len(self.pattern) - len(self.pattern[at:].lstrip("*")))}


@lru_cache(maxsize=8192)
def _inside(match: Match, names: tuple[str | None, ...]) -> Match:
    pattern, reached = match.pattern, set[int]()
    for name in names:
        positions = set(match.positions)
        for character in "" if name is None else f".{name.removeprefix('/')}":
            ahead = [(at, pattern[at : at + 1]) for at in match._skipping(positions)]
            positions = {at + (wanted != "*") for at, wanted in ahead if wanted in ("*", character)}
        reached |= positions
    # The next name starts with a dot, so a match that stops inside a part can go no further.
    return Match(pattern, frozenset(at for at in reached if pattern[at : at + 1] in ".*"))


def is_named_as_statistic(path: str) -> bool:
    """An update sees only paths and gradients, so these are the running statistics that it can tell."""
    return path.rpartition(".")[2] in ("running_mean", "running_var")
