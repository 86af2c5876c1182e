"""A cursor over the tokens of a text, and errors that give its line and column."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from cospan.frontend.text.limits import MAX_BRACKETS, MAX_DIGITS
from cospan.support.errors import CospanError, FormatError

T = TypeVar("T")

NAME = re.compile(r"[^\W\d]\w*")
WORDS = {"None": None, "True": True, "False": False, "nan": float("nan"), "inf": float("inf")}
RESERVED = frozenset({*WORDS, "return", "wires"})

_TOKENS = (
    rf"(?:(?P<name>{NAME.pattern})"
    r"|(?P<number>(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"""|(?P<string>"(?:[^"\\\n]|\\.)*+"|'[^'\\\n]*')"""
    r"|(?P<newline>\n)"
    r"|(?P<sign>\.\.\.|->|\*\*|//|<<|>>|[<>=!]=|.)"
    r"|(?P<end>\Z))"
)
# Between round or square brackets a line may go on, as in Python.
_OUTSIDE = re.compile(r"(?:[^\S\n]+|#.*)*+" + _TOKENS)
_INSIDE = re.compile(r"(?:\s+|#.*)*+" + _TOKENS)
_KEYWORD = re.compile(r"\s*=(?!=)")
_DEPTH = {"(": 1, "[": 1, ")": -1, "]": -1}


class Cursor:
    """`token` is the next one to be read, and `kind` is name, number, string, sign, newline or end."""

    def __init__(self, text: str, source: str) -> None:
        self.text, self.source = text, source
        self.token = self.kind = ""
        self.start = self.stop = self.brackets = self.nesting = 0
        self._line = (0, 1)
        self._last_error: FormatError | None = None
        self.advance()

    def advance(self) -> str:
        """Moves on, and gives the token that was passed."""
        passed = self.token
        self.brackets += _DEPTH.get(passed, 0)
        found = (_INSIDE if self.brackets else _OUTSIDE).match(self.text, self.stop)
        assert found is not None and found.lastgroup is not None
        self.kind = kind = found.lastgroup
        self.token = found[kind]
        self.start, self.stop = found.span(kind)
        return passed

    def skip_to(self, position: int) -> str:
        """Gives the raw text from this token up to the position, and goes on from there."""
        raw = self.text[self.start : position]
        self.token, self.stop = "", position
        self.advance()
        return raw

    def take(self, token: str) -> bool:
        if self.token != token:
            return False
        self.advance()
        return True

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise self.unexpected(repr(token))

    def name(self, what: str = "a name") -> str:
        if self.kind != "name" or self.token in RESERVED:
            raise self.unexpected(what)
        return self.advance()

    def string(self) -> str:
        if self.kind != "string":
            raise self.unexpected("text in double quotes")
        try:
            value = self.token[1:-1] if self.token[0] == "'" else str(json.loads(self.token))
        except json.JSONDecodeError as error:
            raise self.error(
                f"this string is not as JSON has it: {error.msg}", self.start + error.pos
            ) from None
        self.advance()
        return value

    def name_or_string(self) -> str:
        return self.string() if self.kind == "string" else self.name()

    def number(self) -> int | float:
        if self.kind != "number":
            raise self.unexpected("a number")
        if len(self.token) > MAX_DIGITS:
            raise self.error(f"a number has at most {MAX_DIGITS} digits")
        return int(self.advance()) if self.token.isdigit() else float(self.advance())

    def at_keyword(self) -> bool:
        """Whether `name=` comes next."""
        return self.kind == "name" and _KEYWORD.match(self.text, self.stop) is not None

    def listed(self, item: Callable[[], T], closing: str) -> list[T]:
        """Items between commas, up to and past the closing bracket."""
        items = []
        while self.token != closing:
            items.append(item())
            if not self.take(",") and self.token != closing:
                raise self.unexpected(f"',' or {closing!r}")
        self.advance()
        return items

    def skip_lines(self) -> None:
        while self.kind == "newline":
            self.advance()

    def end_line(self) -> None:
        if self.kind != "newline" and self.token != "}":
            raise self.unexpected("the end of the line")
        self.skip_lines()

    def descend(self) -> None:
        """Counts one more level of an expression or a value; the caller lowers `nesting` again."""
        self.nesting += 1
        if self.nesting > MAX_BRACKETS:
            raise self.error(f"an expression or a value may be nested at most {MAX_BRACKETS} deep")

    def line(self, position: int) -> int:
        """Counts from the last position that was asked for, so that a whole text takes linear time."""
        last, line = self._line
        line += self.text.count("\n", last, position) - self.text.count("\n", position, last)
        self._line = position, line
        return line

    def error(self, cause: str, position: int | None = None) -> FormatError:
        position = self.start if position is None else position
        first = self.text.rfind("\n", 0, position) + 1
        left = max(first, position - 60)
        excerpt = self.text[left : position + 50].partition("\n")[0]
        shown = "".join(character if character.isprintable() else " " for character in excerpt)
        place = f"{self.source}, line {self.line(position)}, column {position - first + 1}"
        self._last_error = FormatError(f"{place}: {cause}\n  {shown}\n  {' ' * (position - left)}^")
        return self._last_error

    def unexpected(self, wanted: str) -> FormatError:
        if self.token in ('"', "'"):
            return self.error("this string does not end on its line")
        found = {"end": "the end of the text", "newline": "the end of the line"}.get(self.kind)
        return self.error(f"expected {wanted}, but found {found or repr(self.token[:40])}")

    @contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        """Turns what a lower layer refuses into an error at this place."""
        try:
            yield
        except CospanError as error:
            if error is self._last_error:
                raise
            raise self.error(str(error).partition("\n")[0], position) from None
