"""The colours and sizes of pictures."""

import colorsys
from collections.abc import Callable

from cospan.draw.sheet import Role, Wire

PAPER = "#ffffff"
INK = "#1b2133"
OUTLINE = "#39415a"
MUTED = "#5d6680"
HANGER = "#8b93a7"
FRAME_FILLS = ("#f7f8fb", "#ffffff")
FRAME_LINE = "#c5cbd8"
RED = "#d0222e"
RED_FILL = "#fde9e9"
HIGHLIGHT = "#ffe58a"
REMOVED, ADDED, CHANGED = "#ffb9b4", "#a9e5b4", HIGHLIGHT
HALVES = {"forward": "#f1f6fd", "backward": "#fdf0e4"}

NAME_SIZE = 13.0
SMALL_SIZE = 10.5

FILLS: dict[Role, str] = {
    "layer": "#e5edfb",
    "lookup": "#fdf1dc",
    "norm": "#e6f4ea",
    "function": "#f1eafa",
    "primitive": "#ffffff",
    "shape": "#f1f2f5",
    "value": "#f1f2f5",
    "free": "#fdf8e7",
    "control": "#e3f4f4",
    "gap": "#ffffff",
}

REGIONS = ("#d9ecff", "#ffe6cc", "#dcf3d9", "#ecdffb", "#fbf3bf", "#d3f1ef", "#fbdff0", "#e6e3d8")
"""One for each party, in the order of their names."""

_SORTS = {
    "f32": "#2b6cb0",
    "f64": "#27408b",
    "f16": "#0e8298",
    "bf16": "#0f7f74",
    "bool": "#2f855a",
    "nat": "#7c4dbd",
    "shape": "#a1459c",
    "dtype": "#6b7280",
    "scalar": "#4f7fb5",
    "record": "#55617d",
}
_FAMILIES = {"i": "#a86a12", "u": "#9c5221", "f": "#5a4fcf"}


def wire_colour(wire: Wire) -> str:
    if wire.clash:
        return RED
    return _SORTS.get(wire.sort) or _FAMILIES.get(wire.sort[:1], OUTLINE)


class Chosen(str):
    """A colour that a user chose, or one to be read against it. The dark theme leaves it as it is."""


def _channels(colour: str) -> list[float]:
    return [channel / 255 for channel in bytes.fromhex(colour[1:])]


def _code(*channels: float) -> str:
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _luma(colour: str) -> float:
    return sum(weight * channel for weight, channel in zip((0.299, 0.587, 0.114), _channels(colour)))


def ink_on(fill: str | None, ink: str) -> str:
    """The colour of text on a box."""
    return Chosen(INK if _luma(fill) > 0.55 else PAPER) if isinstance(fill, Chosen) else ink


def _dark(colour: str) -> str:
    if isinstance(colour, Chosen):
        return colour
    if colour == PAPER:
        return "#0d1117"
    hue, lightness, saturation = colorsys.rgb_to_hls(*_channels(colour))
    if lightness < 0.7:
        return _code(*colorsys.hls_to_rgb(hue, 0.98 - 0.65 * lightness, saturation))
    return _code(*colorsys.hls_to_rgb(hue, 0.08 + 1.1 * (1 - lightness), 0.55 * saturation))


def _grey(colour: str) -> str:
    luma = {HIGHLIGHT: 0.74, REMOVED: 0.6, ADDED: 0.6, RED: 0.0}.get(colour, _luma(colour))
    if colour == HALVES["backward"]:
        luma = 0.88
    # Wires and small text print better dark.
    return _code(*[luma if luma > 0.5 or isinstance(colour, Chosen) else 0.6 * luma] * 3)


THEMES: dict[str, Callable[[str], str]] = {"light": str, "dark": _dark, "grey": _grey, "gray": _grey}
"""What each makes of a colour."""
