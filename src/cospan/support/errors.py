"""The errors that cospan raises, and the user's line that they point at."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable
from types import FrameType

import numpy

Origin = tuple[str, int]
"""A file name and a line number."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USER = (
    *(os.path.join(folder, "") for folder in (_PACKAGE, *numpy.__path__)),
    os.path.join(os.path.dirname(numpy.__path__[0]), "scipy", ""),
    functools.__file__,
    contextlib.__file__,
)
_COMMANDS = os.path.join(_PACKAGE, "cli", "")


class CospanError(Exception):
    """The base of every error that cospan raises about a program, a value or a file."""

    def __init__(self, cause: str = "", origin: Origin | None = None, details: Iterable[str] = ()) -> None:
        """The message is the cause, the line of `origin` or else of the caller, and then the details."""
        super().__init__(cause)
        self.cause, self.origin, self.details = cause, origin or caller(), tuple(details)

    def __str__(self) -> str:
        return "\n  ".join([self.cause, *([quote(self.origin)] if self.origin else []), *self.details])


class CheckError(CospanError, TypeError):
    """A diagram is ill-typed, or its arguments or parameters do not fit it."""


class Undecidable(CheckError):
    """A claim about dims is neither proved nor refuted."""


class TraceError(CospanError):
    """Python code does something that cannot become a diagram."""


class FormatError(CospanError):
    """A file or a text is not a program that this version can read."""


for _error in (CospanError, CheckError, Undecidable, TraceError, FormatError):
    _error.__module__ = "cospan"  # A traceback should name the class as a user catches it.


def caller() -> Origin | None:
    """The innermost line on the stack that is not in cospan, NumPy or SciPy. A command has none."""
    frame: FrameType | None = sys._getframe(1)
    inner = ""
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_NOT_THE_USER):
            return None if inner.startswith(_COMMANDS) else (filename, frame.f_lineno)
        frame, inner = frame.f_back, filename
    return None


def is_unforeseen(error: Exception) -> bool:
    """Whether a caught error is none of ours, and came through no code of the user's."""
    import traceback

    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, CospanError) and all(file.startswith(_NOT_THE_USER) for file in files)


def place(origin: Origin) -> str:
    """An origin as `model.py:7`."""
    return f"{os.path.basename(origin[0])}:{origin[1]}"


def quote(origin: Origin) -> str:
    """An origin with its source text, as `model.py:7   model = encoder >> relu`."""
    import linecache

    return f"{place(origin)}   {linecache.getline(*origin).strip()}".rstrip()


def located(message: str, origin: Origin | None = None) -> str:
    """A message with the user's line, for a warning or for one of Python's own exceptions."""
    return str(CospanError(message, origin))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """`; did you mean 'x'?` for the nearest known name, or nothing when none is near."""
    import difflib

    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
