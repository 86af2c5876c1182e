"""Decide what a picture shows of a sheet: which boxes are open, what folds, and what is summarised."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cospan.check.paths import Match
from cospan.draw.folding import bundle_of, compacted, folded, stem, with_bundles
from cospan.draw.grid import Network
from cospan.draw.sheet import Box, Sheet, Wire
from cospan.support.errors import CospanError, suggestion

DEEPEST = 24
"""Frames nest no deeper than this."""
_FEWEST_BUNDLED = 5
_BOXES_KEPT = 8
_PORTS_KEPT = 8

_Wanted = tuple[Match, ...]
"""How far each path to open has matched, at the sheet at hand."""


@dataclass(slots=True)
class Budget:
    """How much more a picture may hold."""

    boxes: int
    cells: int

    def _spend(self, sheet: Sheet) -> bool:
        """Pay for a sheet, if there is enough left."""
        if len(sheet.boxes) > self.boxes or len(sheet.wires) > self.cells:
            return False
        size = Network(sheet).size
        if size > self.cells:
            return False
        self.boxes -= len(sheet.boxes)
        self.cells -= size
        return True

    def fit(self, sheet: Sheet, around: Box | None) -> Sheet | None:
        """The sheet, or its summary if it costs too much. None if the box around it should stay closed."""
        if self._spend(sheet):
            return sheet
        # A summary must have the ports of its frame.
        if around and (max(len(around.inputs), len(around.outputs)) > _PORTS_KEPT or len(sheet.boxes) < 100):
            return None
        self.boxes -= max(20, len(sheet.boxes) // 10)  # It shows few boxes, but all of them were read.
        return summary(sheet)


class Depth(NamedTuple):
    """How many more levels to open, of blocks and of basic boxes."""

    blocks: int
    basics: int

    def opens(self, box: Box) -> bool:
        return box.transparent or (self.basics if box.basic else self.blocks) > 0

    def inside(self, box: Box) -> "Depth":
        if box.transparent:
            return self
        return Depth(self.blocks - (not box.basic), self.basics - box.basic)


def shared_out(depth: int, sheet: Sheet) -> Depth:
    """Basic boxes get the depth that is left once all blocks are open, so a model shows at one scale."""
    levels, sheets = 0, [sheet]
    while levels < min(depth, DEEPEST):
        inner: dict[int, Sheet] = {}
        for outer in sheets:  # This grows, as frames that use up no depth are found.
            for box in outer.boxes:
                if box.body and not box.basic:
                    body = box.body()
                    if not box.transparent:
                        inner[id(body)] = body
                    elif all(body is not other for other in sheets):
                        sheets.append(body)
        if not inner:
            break
        levels, sheets = levels + 1, list(inner.values())
    return Depth(depth, depth - levels)


class Opener:
    """Applies `depth=` and `expand=`. A name opens every box of that name, and the boxes around them."""

    def __init__(self, expand: Sequence[str]) -> None:
        self.expand, self.asked = expand, tuple(map(Match.start, expand))
        self.names: set[str] = set()
        self._found: dict[tuple[int, _Wanted], tuple[Sheet, bool]] = {}

    def inside(self, box: Box, wanted: _Wanted) -> _Wanted:
        return wanted if box.transparent else tuple(match.inside(box.aliases or [None]) for match in wanted)

    def is_wanted(self, box: Box, wanted: _Wanted, level: int = 0) -> bool:
        if not wanted or box.body is None or level > DEEPEST:
            return False
        self.names.update(box.aliases)
        is_named = any(match.inside(box.aliases).is_whole for match in wanted)
        return is_named or self.holds(box.body(), self.inside(box, wanted), level + 1)

    def holds(self, sheet: Sheet, wanted: _Wanted, level: int = 0) -> bool:
        if (id(sheet), wanted) not in self._found:
            self._found[id(sheet), wanted] = sheet, any(self.is_wanted(b, wanted, level) for b in sheet.boxes)
        return self._found[id(sheet), wanted][1]

    def opens(self, box: Box, depth: Depth, wanted: _Wanted) -> bool:
        return box.body is not None and (depth.opens(box) or self.is_wanted(box, wanted))

    def marks(self, sheet: Sheet, wanted: _Wanted) -> list[_Wanted | None]:
        """Layers that open differently must not fold together."""
        return [self.inside(box, wanted) if self.is_wanted(box, wanted) else None for box in sheet.boxes]

    def refuse_unknown(self, sheet: Sheet) -> None:
        for name in sorted(self.expand):
            alone = Opener([name])
            if not alone.holds(sheet, alone.asked):
                hint = suggestion(name, alone.names) or suggestion(stem(name).split(".")[-1], alone.names)
                raise CospanError(f"expand= names {name!r}, but no box that opens has that name{hint}")


def default_depth(sheet: Sheet) -> int:
    """Definitions stay closed, unless the picture would be just one closed box."""
    return int(len(sheet.boxes) == 1 and not sheet.boxes[0].transparent and sheet.boxes[0].role != "function")


def view(sheet: Sheet, depth: int, expand: Sequence[str], fold: bool, budget: Budget) -> Sheet:
    """The sheet as it is to be drawn, with `inner` set on the boxes that are open."""
    opener = Opener(expand)
    opener.refuse_unknown(sheet)

    def show(sheet: Sheet, around: Box | None, depth: Depth, wanted: _Wanted, level: int) -> Sheet | None:
        if fold:
            sheet = folded(sheet, opener.marks(sheet, wanted), around is not None)
        if (fitted := budget.fit(sheet, around)) is None:
            return None
        boxes = []
        for box in fitted.boxes:
            if box.body and level < DEEPEST and budget.boxes > 0 and opener.opens(box, depth, wanted):
                deeper = depth.inside(box)
                box = box._replace(inner=show(box.body(), box, deeper, opener.inside(box, wanted), level + 1))
            boxes.append(box)
        return bundled(replace(fitted, boxes=boxes))

    return show(sheet, None, shared_out(depth, sheet), opener.asked, 0) or sheet


def bundled(sheet: Sheet) -> Sheet:
    """The sheet with one bundle wherever many wires run side by side from one closed box to another."""
    wide = [box for box in sheet.boxes if len(box.outputs) >= _FEWEST_BUNDLED and box.inner is None]
    if not wide:
        return sheet
    ends = Counter(sheet.inputs + sheet.outputs)
    for box in sheet.boxes:
        ends.update(box.inputs + box.outputs)
    user = {wire: i for i, box in enumerate(sheet.boxes) if box.inner is None for wire in box.inputs}
    result = Sheet(list(sheet.wires), [], sheet.inputs, sheet.outputs)
    merged: dict[int, int] = {}
    for box in wide:
        by_user: dict[int, list[int]] = {}
        for wire in box.outputs:
            if wire in user and ends[wire] == 2 and not sheet.wires[wire].clash:
                by_user.setdefault(user[wire], []).append(wire)
        for wires in by_user.values():
            # A bundle would hide a permutation of the ports, though the fields of a record have no order.
            reader = sheet.boxes[user[wires[0]]]
            is_record = (reader.role, reader.name) == ("shape", "record")
            is_parallel = is_record or [w for w in reader.inputs if w in set(wires)] == wires
            if len(wires) >= _FEWEST_BUNDLED and is_parallel:
                merged |= dict.fromkeys(wires, result.add_wire(bundle_of([sheet.wires[w] for w in wires])))
    if not merged:
        return sheet
    result.boxes = [with_bundles(box, merged) for box in sheet.boxes]
    return compacted(result)


def summary(sheet: Sheet) -> Sheet:
    """The first and last few boxes and boundary wires, with one dashed box for all the rest."""
    wires = list(sheet.wires)
    inputs, outputs = sheet.inputs[:_PORTS_KEPT], sheet.outputs[:_PORTS_KEPT]

    def is_small(box: Box) -> bool:
        return len(box.inputs) + len(box.outputs) <= _PORTS_KEPT

    half = min(_BOXES_KEPT, len(sheet.boxes) // 2)
    made = dict.fromkeys(inputs)
    head: dict[int, Box] = {}
    for index, box in enumerate(sheet.boxes[:half]):
        if is_small(box) and all(wire in made for wire in box.inputs):
            head[index] = box
            made.update(dict.fromkeys(box.outputs))
    uses = Counter(wire for box in sheet.boxes for wire in box.inputs)
    uses.update(sheet.outputs[_PORTS_KEPT:])
    for box in head.values():
        uses.subtract(box.inputs)
    tail: dict[int, Box] = {}
    for index in range(len(sheet.boxes) - 1, len(sheet.boxes) - 1 - half, -1):
        box = sheet.boxes[index]
        if is_small(box) and not any(uses[wire] for wire in box.outputs):
            tail[index] = box
            uses.subtract(box.inputs)
    shown_last = [tail[index] for index in sorted(tail)]
    taken = [wire for wire in made if uses[wire]]
    made.update(dict.fromkeys(wire for box in shown_last for wire in box.outputs))
    needed = dict.fromkeys([*(wire for box in shown_last for wire in box.inputs), *outputs])
    given = [wire for wire in needed if wire not in made]

    def rest(count: int) -> tuple[int, ...]:
        if count <= _PORTS_KEPT:
            return ()
        wires.append(Wire(f"{count - _PORTS_KEPT:,} more wires", "record", "bundle"))
        return (len(wires) - 1,)

    more_inputs, more_outputs = rest(len(sheet.inputs)), rest(len(sheet.outputs))
    hidden = [box for index, box in enumerate(sheet.boxes) if index not in head and index not in tail]
    names = Counter(box.name for box in hidden).most_common(3)
    gap = Box(
        f"… {sum(box.repeats for box in hidden):,} more boxes" if hidden else "…",
        (*taken, *more_inputs),
        (*given, *more_outputs),
        "gap",
        caption=", ".join(f"{count:,} {name}" for name, count in names if name and count > 1),
        failure=next((box.failure for box in hidden if box.failure), ()),
    )
    boxes = [*head.values(), gap, *shown_last]
    return compacted(Sheet(wires, boxes, inputs + more_inputs, outputs + more_outputs))
