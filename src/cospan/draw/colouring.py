"""Check the explorer's own options, and find the boxes that a user's numbers are for."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cospan.draw.explorer import Notes
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.passes.editing.selection import paths
from cospan.support.errors import CospanError, suggestion

_MEASURES = ("cost", "flops", "bytes", "parameters", "time")


def _numbers(graph: Graph[Op], given: Mapping[Any, Any]) -> dict[str, float]:
    """A later pattern overrides an earlier one. A block with no number has the largest of those in it."""
    numbers: dict[str, float] = {}
    for pattern, value in given.items():
        array = np.asarray(value)
        if array.size != 1 or not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise CospanError(f"color= takes one number for each path, but {pattern!r} has {value!r:.80}")
        if not math.isfinite(number := float(array.item())):
            raise CospanError(f"color= takes finite numbers, but {pattern!r} has {number}")
        numbers |= dict.fromkeys(paths(graph, pattern), number)
    around: dict[str, float] = {}
    for path, number in numbers.items():
        for block in (path[:end] for end, sign in enumerate(path) if sign == "."):
            around[block] = max(around.get(block, number), number, key=abs)
    return around | numbers


def notes_of(graph: Graph[Op], title: object, color: object, theme: object, runs: bool) -> Notes:
    if title is not None and not isinstance(title, str):
        raise CospanError(f"title= takes a text, not {title!r:.80}")
    if theme is not None and not (isinstance(theme, str) and theme in ("light", "dark")):
        raise CospanError(f'theme= takes "light" or "dark", not {theme!r:.80}')
    if isinstance(color, Mapping):
        return Notes(title, theme, "numbers", _numbers(graph, color))
    if color is not None and not (isinstance(color, str) and color in _MEASURES):
        hint = suggestion(color, _MEASURES) if isinstance(color, str) else ""
        known = ", ".join(map(repr, _MEASURES))
        raise CospanError(f"color= takes {known} or a dict of numbers by path, not {color!r:.80}{hint}")
    if color == "time" and not runs:
        raise CospanError('color="time" measures a run, so it needs arrays as inputs, not types')
    return Notes(title, theme, "flops" if color == "cost" else color)
