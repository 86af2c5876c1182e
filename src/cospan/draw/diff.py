"""Match the boxes of two sheets, and mark those that were removed, added, changed or rewired."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from cospan.draw import style
from cospan.draw.sheet import Box, End, Sheet
from cospan.draw.view import DEEPEST

KEY = {"removed": style.REMOVED, "added": style.ADDED, "changed or rewired": style.CHANGED}


def _told(box: Box, other: Box) -> Box:
    """With the digits that set it apart, if the two would read the same."""
    own = [number for number in box.numbers if number not in other.numbers]
    is_alike = (box.name, box.caption) == (other.name, other.caption)
    return box._replace(caption=", ".join(own)) if own and is_alike else box


class Differ:
    """`used` collects the colours of the changes that were found."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self._numbers: dict[Hashable, int] = {}
        self._contents: dict[int, tuple[Sheet, int]] = {}
        self._marked: dict[tuple[int, int], tuple[Sheet, Sheet]] = {}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _inside(self, box: Box, level: int) -> int | None:
        if box.body is None or box.role == "function" or level > DEEPEST:
            return None
        if id(sheet := box.body()) not in self._contents:
            # Whatever the order of the boxes.
            cones, sources = self._cones(sheet, level + 1), sheet.sources()
            ends = tuple((cones.get(i), port) for i, port in (sources.get(w, (-2, 0)) for w in sheet.outputs))
            self._contents[id(sheet)] = sheet, self._number((tuple(sorted(cones.values())), ends))
        return self._contents[id(sheet)][1]

    def _content(self, box: Box, level: int) -> int:
        words = box.name, box.caption, box.params, box.numbers
        return self._number((words, box.meaning, self._inside(box, level)))

    def _cones(self, sheet: Sheet, level: int) -> dict[int, int]:
        """Equal for boxes that compute the same from the same."""
        cones, sources = {-1: -1}, sheet.sources()
        for index, box in enumerate(sheet.boxes):
            reads = tuple((cones.get(i), port) for i, port in (sources.get(w, (-2, 0)) for w in box.inputs))
            cones[index] = self._number((self._content(box, level), reads))
        return cones

    def _pairs(self, sheets: Sequence[Sheet], level: int) -> dict[int, int]:
        """The surest likenesses first: equal histories, then equal neighbours, then equal names."""
        pairs = {-1: -1}
        cones = [self._cones(sheet, level) for sheet in sheets]
        sources, users = list(map(Sheet.sources, sheets)), list(map(Sheet.users, sheets))

        def pair_by(key: Callable[[int, int, Box], Hashable]) -> bool:
            count, taken = len(pairs), set(pairs.values())
            waiting: dict[Hashable, deque[int]] = defaultdict(deque)
            for index, box in enumerate(sheets[1].boxes):
                if index not in taken:
                    waiting[key(1, index, box)].append(index)
            keys = [(i, key(0, i, box)) for i, box in enumerate(sheets[0].boxes) if i not in pairs]
            pairs.update((i, waiting[k].popleft()) for i, k in keys if k is not None and waiting[k])
            return len(pairs) > count

        def beside(side: int, box: Box, ends: Sequence[End]) -> Hashable:
            known = {(i if side else pairs[i], port) for i, port in ends if i in (paired if side else pairs)}
            return (box.name, frozenset(known)) if known else None

        pair_by(lambda side, index, box: cones[side][index])
        for _ in range(50):
            paired = set(pairs.values())
            if not (
                pair_by(
                    lambda side, _, box: beside(side, box, [e for w in box.outputs for e in users[side][w]])
                )
                or pair_by(
                    lambda side, _, box: beside(
                        side, box, [sources[side].get(w, (-2, 0)) for w in box.inputs]
                    )
                )
            ):
                break
        pair_by(lambda side, index, box: self._content(box, level))
        pair_by(lambda side, index, box: box.name)
        return pairs

    def marked(self, before: Sheet, after: Sheet, level: int = 0) -> tuple[Sheet, Sheet]:
        """A block that changed is opened, to show where."""
        if (key := (id(before), id(after))) in self._marked:
            return self._marked[key]
        pairs = self._pairs((before, after), level)
        old_sources, new_sources = before.sources(), after.sources()
        kept = set(pairs.values())
        old = [
            self._glowing(box, None if i in pairs else style.REMOVED) for i, box in enumerate(before.boxes)
        ]
        new = [self._glowing(box, None if i in kept else style.ADDED) for i, box in enumerate(after.boxes)]
        wires = list(before.wires), list(after.wires)
        for i, j in pairs.items():
            reads = zip(before.outputs, after.outputs) if i < 0 else zip(old[i].inputs, new[j].inputs)
            for ends in reads:
                (was, port), now = old_sources.get(ends[0], (-2, 0)), new_sources.get(ends[1], (-2, 0))
                if was in pairs and now[0] in kept and (pairs[was], port) != now:
                    self.used.add(style.CHANGED)
                    for side, wire in zip(wires, ends):
                        side[wire] = replace(side[wire], highlighted=True)
            if i < 0 or self._content(a := before.boxes[i], level) == self._content(
                b := after.boxes[j], level
            ):
                continue
            if (
                a.body
                and b.body
                and not (a.basic or b.basic)
                and self._inside(a, level) != self._inside(b, level)
            ):
                old[i], new[j] = (
                    box._replace(
                        body=body.itself,
                        transparent=True,
                        likeness=box.likeness and (box.likeness, id(body)),
                    )
                    for box, body in zip((a, b), self.marked(a.body(), b.body(), level + 1))
                )
            else:
                old[i], new[j] = (self._glowing(_told(*pair), style.CHANGED) for pair in ((a, b), (b, a)))
        self._marked[key] = (
            replace(before, wires=wires[0], boxes=old),
            replace(after, wires=wires[1], boxes=new),
        )
        return self._marked[key]

    def _glowing(self, box: Box, glow: str | None) -> Box:
        if glow is None:
            return box
        self.used.add(glow)
        return box._replace(glow=glow, likeness=box.likeness and (box.likeness, glow))
