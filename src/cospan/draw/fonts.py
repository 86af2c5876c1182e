"""The size of a line of text, from fixed metrics, so that layout is the same on every machine."""

import re
import unicodedata
from functools import lru_cache

from cospan.support.errors import CospanError

FAMILY = "DejaVu Sans, Helvetica, Arial, sans-serif"
"""The fall-backs are narrower than DejaVu Sans, so text fits whichever a viewer has."""

LINE_HEIGHT = 1.2
BASELINE = 0.35
"""How far the baseline lies below the middle of a line, in ems."""

# Advances of DejaVu Sans from the space to the tilde, in hundredths of an em.
_ASCII = (
    32, 40, 46, 84, 64, 95, 78, 27, 39, 39, 50, 84, 32, 36, 32, 34, 64, 64, 64, 64, 64, 64, 64, 64,
    64, 64, 34, 34, 84, 84, 84, 53, 100, 68, 69, 70, 77, 63, 58, 77, 75, 29, 29, 66, 56, 86, 75, 79,
    60, 79, 69, 63, 61, 73, 68, 99, 69, 61, 69, 39, 34, 39, 84, 50, 50, 61, 63, 55, 63, 62, 35, 63,
    63, 28, 28, 58, 28, 97, 63, 61, 63, 63, 41, 52, 39, 63, 59, 82, 59, 59, 52, 64, 34, 64, 84,
)  # fmt: skip
_ADVANCES = {chr(32 + i): advance for i, advance in enumerate(_ASCII)} | {"·": 32, "–": 50, "…": 100}
_BOLD_STRETCH = 1.17
_UNSAFE = re.compile(
    r"\^\^|\\(input|include\w*|write|open(in|out)|read\w*|catcode|csname|[egx]?def|let|directlua)(?![a-zA-Z])"
)


def _advance(character: str) -> int:
    if character in _ADVANCES:
        return _ADVANCES[character]
    if unicodedata.combining(character):
        return 0
    if unicodedata.east_asian_width(character) in "WF":
        return 125
    return 72 if character.islower() else 88


@lru_cache(maxsize=4096)
def text_width(text: str, size: float, bold: bool = False) -> float:
    """The width of one line in pixels."""
    return sum(map(_advance, text)) * size / 100 * (_BOLD_STRETCH if bold else 1)


def legible(text: str, limit: int = 80) -> str:
    """The text on one line of at most `limit` characters, with those that do not print escaped."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def checked_latex(given: object) -> str:
    """Mathematics without its dollar signs, which cannot run on past its label in a TikZ file."""
    latex = " ".join(given.split()) if isinstance(given, str) else ""
    if latex.startswith("$") and latex.endswith("$"):
        latex = latex[1:-1].strip()
    depth, bare = 0, re.sub(r"\\.", "", latex)
    is_nested = all((depth := depth + (c == "{") - (c == "}")) >= 0 for c in bare) and depth == 0
    if not latex or not is_nested or re.search(r"[$%#\\]", bare) or _UNSAFE.search(latex):
        raise CospanError(f'latex= takes one formula with balanced braces, such as "f_1", not {given!r:.80}')
    return latex
