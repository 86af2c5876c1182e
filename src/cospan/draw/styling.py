"""A user's `style=`, `latex=` and `highlight=`: check them, and put them on the boxes that they name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypedDict, get_args

from cospan.check.paths import Match, nearest
from cospan.draw import style
from cospan.draw.fonts import checked_latex, legible
from cospan.draw.sheet import Box, Shape, Sheet
from cospan.draw.view import DEEPEST
from cospan.support.errors import CospanError, suggestion


class BoxStyle(TypedDict, total=False):
    """How to draw the boxes of one name or path."""

    shape: Shape
    color: str
    label: str
    latex: str
    flip: bool


class Rule(NamedTuple):
    """Fields of `Box` to set wherever a pattern matches, and the option that asked for them."""

    option: str
    pattern: str
    changes: Mapping[str, Any]


def _colour(given: object) -> style.Chosen:
    if isinstance(given, str) and re.fullmatch("#[0-9a-fA-F]{6}", given):
        return style.Chosen(given.lower())
    from matplotlib import colors

    if not isinstance(given, str | tuple) or not colors.is_color_like(given) or given == "none":
        hint = suggestion(str(given), colors.CSS4_COLORS)
        raise CospanError(
            f'a color is a name such as "teal" or a code such as "#1f77b4", not {given!r:.80}{hint}'
        )
    return style.Chosen(colors.to_hex(given))


def _changes(pattern: str, look: object) -> dict[str, Any]:
    keys = BoxStyle.__annotations__
    if not isinstance(look, Mapping):
        raise CospanError(f"the style of {pattern!r} is a dict of {', '.join(keys)}, not {look!r:.80}")
    changes: dict[str, Any] = {}
    for key in look.keys() - keys.keys():
        raise CospanError(f"a style has {', '.join(keys)}, but no {key!r}{suggestion(str(key), keys)}")
    if "shape" in look:
        if (shape := look["shape"]) not in (shapes := get_args(Shape)):
            hint = suggestion(str(shape), shapes)
            raise CospanError(f"a shape is one of {', '.join(shapes)}, not {shape!r:.80}{hint}")
        changes["shape"] = shape
    if "color" in look:
        changes["colour"] = _colour(look["color"])
    if "label" in look:
        if not isinstance(look["label"], str):
            raise CospanError(f"a label is a text, not {look['label']!r:.80}")
        changes |= {"name": legible(look["label"]), "latex": ""}
    if "latex" in look:
        changes["latex"] = checked_latex(look["latex"])
    if "flip" in look:
        changes["flipped"] = bool(look["flip"])
    return changes | ({"symbol": ""} if look.keys() - {"color"} else {})


def rules_of(looks: Mapping[str, object], latex: Mapping[str, str], highlight: Sequence[str]) -> list[Rule]:
    return [
        *(Rule("style", pattern, _changes(pattern, look)) for pattern, look in looks.items()),
        *(Rule("latex", pattern, _changes(pattern, {"latex": text})) for pattern, text in latex.items()),
        *(Rule("highlight", pattern, {"glow": style.HIGHLIGHT}) for pattern in highlight),
    ]


class _Styler:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules, self.starts = rules, tuple(Match.start(rule.pattern) for rule in rules)
        self.names: dict[str, None] = {}
        self._sheets: dict[tuple[int, tuple[Match, ...]], tuple[Sheet, Sheet]] = {}
        self._found: dict[tuple[int, Match, bool], tuple[Sheet, bool]] = {}

    def step(self, box: Box, match: Match) -> tuple[bool, Match]:
        """Whether the pattern names the box, and how far it has matched inside."""
        if match.inside(box.aliases).is_whole:
            # `h.*` names the blocks of `h`, and not all that is in them.
            return True, match._replace(positions=frozenset([0] * match.pattern.startswith("*")))
        return False, match if box.transparent else match.inside(box.aliases or [None])

    def holds(self, sheet: Sheet, match: Match, in_basics: bool, level: int = 0) -> bool:
        def names(box: Box) -> bool:
            self.names.update(dict.fromkeys(box.aliases))
            is_named, inside = self.step(box, match)
            if is_named or box.body is None or level > DEEPEST or (box.basic and not in_basics):
                return is_named
            return self.holds(box.body(), inside, in_basics, level + 1)

        if (key := (id(sheet), match, in_basics)) not in self._found:
            self._found[key] = sheet, any(map(names, sheet.boxes))
        return self._found[key][1]

    def box(self, box: Box, matches: tuple[Match, ...]) -> Box:
        named, inside = zip(*(self.step(box, match) for match in matches))
        changes = {
            k: v for rule, is_named in zip(self.rules, named) if is_named for k, v in rule.changes.items()
        }
        within = [match if box.body and self.holds(box.body(), match, True) else None for match in inside]
        if box.body and any(within):
            changes["body"] = cache(partial(self.opened, box, inside))
            changes["hides_glow"] = not box.basic and any(
                match and rule.option == "highlight" and self.holds(box.body(), match, "." in rule.pattern)
                for rule, match in zip(self.rules, within)
            )
        if box.likeness is not None:
            changes["likeness"] = box.likeness, named, tuple(within)
        return box._replace(**changes)

    def opened(self, box: Box, matches: tuple[Match, ...]) -> Sheet:
        assert box.body is not None
        return self.sheet(box.body(), matches)

    def sheet(self, sheet: Sheet, matches: tuple[Match, ...]) -> Sheet:
        if (key := (id(sheet), matches)) not in self._sheets:
            self._sheets[key] = sheet, replace(sheet, boxes=[self.box(box, matches) for box in sheet.boxes])
        return self._sheets[key][1]


def styled(sheets: Sequence[Sheet], rules: Sequence[Rule]) -> Sequence[Sheet]:
    """Later rules win. Layers that are styled differently do not fold together."""
    if not rules:
        return sheets
    styler = _Styler(rules)
    for rule, start in zip(rules, styler.starts):
        if not any(styler.holds(sheet, start, True) for sheet in sheets):
            hint = nearest(rule.pattern, styler.names)
            raise CospanError(
                f"{rule.option}= names {rule.pattern!r}, but no box has that name or path{hint}"
            )
    return [styler.sheet(sheet, styler.starts) for sheet in sheets]
