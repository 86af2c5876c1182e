"""Outlines of mathematics and of rare characters, from matplotlib's typesetter and the installed fonts."""

import re
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.path import Path
from matplotlib.textpath import TextPath

from cospan.support.errors import CospanError

MATH_FONT = "stix"
_DEFAULT = "DejaVu Sans"

Stroke = tuple[tuple[float, float], ...]
"""One point to move or draw a line to, or the two controls and the end of a cubic curve."""


class Outline(NamedTuple):
    """Closed contours in ems, with y growing downwards from the baseline."""

    contours: tuple[tuple[Stroke, ...], ...]
    left: float
    top: float
    right: float
    bottom: float


def _outline(text: str, font: font_manager.FontProperties) -> Outline:
    with matplotlib.style.context("default"):
        path = TextPath((0, 0), text, size=1, prop=font)
    contours: list[list[Stroke]] = []
    for numbers, code in path.iter_segments(simplify=False):
        points = [(float(x), -float(y)) for x, y in np.reshape(numbers, (-1, 2))]
        if code == Path.MOVETO:
            contours.append([])
        elif code == Path.CURVE3:
            (cx, cy), ends = points[0], (contours[-1][-1][-1], points[1])
            points = [*(((x + 2 * cx) / 3, (y + 2 * cy) / 3) for x, y in ends), points[1]]
        if code != Path.CLOSEPOLY:
            contours[-1].append(tuple(points))
    xs, ys = zip(*([stroke[-1] for contour in contours for stroke in contour] or [(0.0, 0.0)]))
    return Outline(tuple(map(tuple, contours)), min(xs), min(ys), max(xs), max(ys))


@lru_cache(1024)
def typeset(latex: str) -> Outline:
    try:
        return _outline(f"${latex}$", font_manager.FontProperties(math_fontfamily=MATH_FONT))
    except (ValueError, RecursionError) as error:
        cause = re.sub(r"^\w+: |\s*\(at char.*", "", str(error).strip().rpartition("\n")[2])
        raise CospanError(f"cannot typeset latex={latex!r:.80}: {cause}") from None


@cache
def _installed() -> list[str]:
    return sorted(font_manager.findSystemFonts())


@lru_cache(4096)
def family_with(character: str) -> str | None:
    """The first font that has a character: DejaVu Sans, then those that are installed."""
    default = font_manager.findfont(_DEFAULT)
    if font_manager.get_font(default).get_char_index(ord(character)):
        return _DEFAULT
    for file in _installed():
        # Fonts of bitmaps, such as those of coloured emoji, cannot be loaded.
        with suppress(RuntimeError, OSError):
            if (font := font_manager.get_font(file)).get_char_index(ord(character)):
                font_manager.fontManager.addfont(file)  # It may be newer than matplotlib's list.
                return font.family_name
    return None


def families(text: str) -> list[str]:
    return list(dict.fromkeys([_DEFAULT, *filter(None, map(family_with, text))]))


def character(text: str) -> Outline | None:
    """None if no font has it."""
    family = family_with(text)
    return None if family is None else _outline(text, font_manager.FontProperties(family=[family]))
