"""Fold equal layers in a row into one box, marked with how many there are.

A run is a unit of boxes repeated, each copy feeding the next in the same way. Wires that every copy
shares stay single, and wires of which each copy has its own become one bundle.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from cospan.draw.sheet import Box, Sheet, Wire, amount

_LONGEST_UNIT = 96
_PERIODS_TRIED = 12
_FEWEST_LAYERS = 3
_FEWEST_OTHERS = 6
"""Repeats needed to fold, for units with a layer in them and for the rest."""

_Port = tuple[int, int]
"""A box's offset in its unit, and one of its ports."""


def stem(name: str) -> str:
    """A name without its number: `h` for `h.11`."""
    return re.sub(r"(?<=[^\d._ ])[._ ]?\d+$", "", name) if not name.isdigit() else "layer"


@dataclass(frozen=True, slots=True)
class _Run:
    start: int
    period: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.count


class _Folder:
    def __init__(self, sheet: Sheet, marks: Sequence[Hashable]) -> None:
        self.sheet, self.boxes = sheet, sheet.boxes
        numbers: dict[Hashable, int] = {}
        self.keys = [
            -1 - index if box.likeness is None else numbers.setdefault((box.likeness, mark), len(numbers))
            for index, (box, mark) in enumerate(zip(self.boxes, marks))
        ]
        self.producer = {wire: end for wire, end in sheet.sources().items() if end[0] >= 0}
        self.users = sheet.users()

    def feeds(self, start: int, period: int, reach: int) -> list[_Port | None]:
        """Where each input of a unit comes from, if from no more than `reach` boxes before its start."""
        sources = (
            self.producer.get(wire) for box in self.boxes[start : start + period] for wire in box.inputs
        )
        return [(s[0] - start, s[1]) if s and -reach <= s[0] - start < period else None for s in sources]

    def repeats(self, start: int, period: int) -> int:
        unit = self.keys[start : start + period]
        if self.keys[start + period : start + 2 * period] != unit:
            return 1
        feeds = self.feeds(start + period, period, period)
        entering = [wire for box in self.boxes[start : start + period] for wire in box.inputs]
        carried = {(feed, wire) for feed, wire in zip(feeds, entering) if feed and feed[0] < 0}
        within = [feed if feed and feed[0] >= 0 else None for feed in feeds]
        if not carried or len(dict(carried)) < len(carried) or within != self.feeds(start, period, 0):
            return 1
        count = 2
        while self.keys[(at := start + count * period) : at + period] == unit:
            if self.feeds(at, period, period) != feeds:
                break
            count += 1
        return count

    def run_at(self, start: int) -> _Run | None:
        """The run from this box that covers the most."""
        window = self.keys[start + 1 : start + 1 + _LONGEST_UNIT]
        if self.keys[start] not in window:
            return None
        best = None
        for period in [i + 1 for i, key in enumerate(window) if key == self.keys[start]][:_PERIODS_TRIED]:
            if best and period % best.period == 0 and period < best.stop - start:
                continue
            run = _Run(start, period, self.repeats(start, period))
            has_layer = any(box.body for box in self.boxes[start : start + period])
            is_long_enough = run.count >= (_FEWEST_LAYERS if has_layer else _FEWEST_OTHERS)
            if is_long_enough and (best is None or run.stop > best.stop):
                best = run
        return best

    def runs(self) -> Iterator[_Run]:
        start = 0
        while start < len(self.boxes):
            run = self.run_at(start)
            if run and run.period > 1 and not self.boxes[start].params and self.boxes[start + 1].params:
                # A unit reads better from its layer than from the activation before it.
                later = self.run_at(start + 1)
                run = later if later and later.count >= run.count else run
            if run:
                yield run
            start = run.stop if run else start + 1

    def columns(self, run: _Run, side: str) -> dict[_Port, list[int]]:
        """The wires at each port of the unit, one for each copy."""
        return {
            (offset, port): list(wires)
            for offset in range(run.period)
            for port, wires in enumerate(
                zip(*(getattr(box, side) for box in self.boxes[run.start + offset : run.stop : run.period]))
            )
        }

    def escapes(self, run: _Run, wire: int) -> bool:
        return any(not run.start <= user < run.stop for user, _ in self.users[wire])

    def bundles(self, run: _Run) -> list[list[int]]:
        """The sets of wires, one to a copy, that enter or leave the run."""
        feeds = self.feeds(run.start + run.period, run.period, run.period)
        entering = zip(feeds, self.columns(run, "inputs").values())
        leaving = self.columns(run, "outputs").values()
        return [wires for feed, wires in entering if feed is None and len(set(wires)) > 1] + [
            wires for wires in leaving if any(self.escapes(run, wire) for wire in wires[:-1])
        ]

    def with_saved_inputs(self) -> Sheet:
        """The sheet where a layer hands on its input, if another run reads that of every copy.

        A backward pass does. Those wires start one copy early, so only as outputs can they be a bundle.
        """
        boxes, wires = list(self.boxes), list(self.sheet.wires)
        carried: dict[frozenset[int], tuple[range, int]] = {}
        for run in self.runs():
            feeds = self.feeds(run.start + run.period, run.period, run.period)
            for feed, ((offset, port), column) in zip(feeds, self.columns(run, "inputs").items()):
                copies = range(run.start + offset, run.stop, run.period)
                if feed and feed[0] < 0 and boxes[copies[0]].body:
                    carried[frozenset(column)] = copies, port
                elif feed is None and frozenset(column) in carried:
                    layers, taken = carried[frozenset(column)]
                    layer_of = {self.boxes[index].inputs[taken]: index for index in layers}
                    for reader, wire in zip(copies, column):
                        reads, saved = boxes[reader].inputs, len(wires)
                        wires.append(replace(wires[wire], name=""))
                        layer = layer_of[wire]
                        boxes[layer] = _handing_on(boxes[layer], taken, saved, reads[port + 1 :])
                        boxes[reader] = boxes[reader]._replace(
                            inputs=(*reads[:port], saved, *reads[port + 1 :])
                        )
        return replace(self.sheet, wires=wires, boxes=boxes)

    def foldable(self) -> list[_Run]:
        """The runs whose bundles can each be one wire, because all their wires join the same places."""
        runs = list(self.runs())
        while True:
            run_of = {index: run for run in runs for index in range(run.start, run.stop)}
            kept = [run for run in runs if all(self.is_uniform(b, run_of) for b in self.bundles(run))]
            if len(kept) == len(runs):
                return runs
            runs = kept

    def is_uniform(self, bundle: list[int], run_of: dict[int, _Run]) -> bool:
        def site(index: int, port: int) -> Hashable:
            run = run_of.get(index)
            return index if run is None else (run, (index - run.start) % run.period, port)

        def ends(wire: int) -> Hashable:
            source, port = self.producer.get(wire, (-1, 0))
            run = run_of.get(source)
            copy = range(0)
            if run:
                first = source - (source - run.start) % run.period
                copy = range(first, first + run.period)
            return site(source, port), frozenset(site(*use) for use in self.users[wire] if use[0] not in copy)

        return len(set(bundle)) == len(bundle) and len(set(map(ends, bundle))) == 1

    def box(self, run: _Run, merged: dict[int, int]) -> Box:
        """The one box that stands for a run."""
        unit = self.boxes[run.start : run.start + run.period]
        last = self.boxes[run.stop - run.period : run.stop]
        total = sum(box.param_count for box in unit)
        params = (f"{run.count} × {amount(total)}",) if total else ()
        if run.period == 1:
            first = unit[0]
            return _standing_for(self.boxes[run.start : run.stop])._replace(
                inputs=tuple(merged.get(wire, wire) for wire in first.inputs),
                outputs=tuple(merged.get(wire, wire) for wire in last[0].outputs),
                symbol="",
                params=params or first.params,
                param_count=total * run.count,
                repeats=run.count,
            )
        feeds = self.feeds(run.start + run.period, run.period, run.period)
        carried = {(feed[0] + run.period, feed[1]) for feed in feeds if feed and feed[0] < 0}
        leaving = [
            wires
            for port, wires in self.columns(run, "outputs").items()
            if port in carried or self.escapes(run, wires[-1])
        ]
        made = {wire for box in unit for wire in box.outputs}
        inputs = tuple(dict.fromkeys(wire for box in unit for wire in box.inputs if wire not in made))
        boxes = [_standing_for(self.boxes[run.start + i : run.stop : run.period]) for i in range(run.period)]
        body = compacted(Sheet(self.sheet.wires, boxes, inputs, tuple(wires[0] for wires in leaving)))
        return Box(
            "",
            tuple(merged.get(wire, wire) for wire in inputs),
            tuple(merged.get(wires[-1], wires[-1]) for wires in leaving),
            "control",
            params=params,
            param_count=total * run.count,
            repeats=run.count,
            body=body.itself,
            transparent=True,
        )


def _handing_on(box: Box, port: int, wire: int, before: Sequence[int]) -> Box:
    """The box with a copy of one input as a new output, placed before those outputs that are in `before`."""
    place = next((i for i, output in enumerate(box.outputs) if output in before), len(box.outputs))

    def widened(read: Callable[[], Sheet]) -> Sheet:
        body = read()
        return replace(body, outputs=(*body.outputs[:place], body.inputs[port], *body.outputs[place:]))

    outputs = (*box.outputs[:place], wire, *box.outputs[place:])
    return box._replace(outputs=outputs, body=box.body and cache(partial(widened, box.body)))


def _standing_for(copies: Sequence[Box]) -> Box:
    first, last = copies[0]._replace(copies=tuple(copies)), copies[-1]
    if first.name == last.name:
        return first
    return first._replace(name=stem(first.name), caption=first.caption or f"{first.name} … {last.name}")


def compacted(sheet: Sheet, keep: Sequence[int] = ()) -> Sheet:
    """The sheet without the wires that nothing in it touches, bar those to `keep`."""
    numbers = {wire: number for number, wire in enumerate(keep)}

    def renumber(wires: Sequence[int]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(wire, len(numbers)) for wire in wires)

    inputs, outputs = renumber(sheet.inputs), renumber(sheet.outputs)
    boxes = [box._replace(inputs=renumber(box.inputs), outputs=renumber(box.outputs)) for box in sheet.boxes]
    return Sheet([sheet.wires[wire] for wire in numbers], boxes, inputs, outputs)


def bundle_of(wires: Sequence[Wire]) -> Wire:
    first = wires[0]
    is_uniform = all(wire.type == first.type for wire in wires)
    label = f"{len(wires)} × {first.type}" if is_uniform and first.type else f"{len(wires):,} wires"
    return Wire(label, first.sort if is_uniform else "record", "bundle", first.party)


def merge_ports(wires: Sequence[int], merged: dict[int, int]) -> tuple[int, ...]:
    """The ports with each bundle at the place of its first wire."""
    seen: set[int] = set()
    ports = []
    for wire in wires:
        if wire not in merged:
            ports.append(wire)
        elif merged[wire] not in seen:
            seen.add(merged[wire])
            ports.append(merged[wire])
    return tuple(ports)


def with_bundles(box: Box, merged: dict[int, int]) -> Box:
    """The box with its ports merged. It can no longer open if they changed, as its body has the old ones."""
    if not any(wire in merged for wire in box.inputs + box.outputs):
        return box
    inputs, outputs = merge_ports(box.inputs, merged), merge_ports(box.outputs, merged)
    return box._replace(inputs=inputs, outputs=outputs, body=None, symbol="")


def folded(sheet: Sheet, marks: Sequence[Hashable], is_framed: bool) -> Sheet:
    """The sheet with its runs folded. Boxes fold together only if their marks are equal too.

    The boundary of a sheet in a frame has to match the frame's ports, so it takes no bundles.
    """
    if all(box.likeness is None for box in sheet.boxes):
        return sheet
    folder = _Folder(sheet, marks)
    saving = folder.with_saved_inputs()
    if len(saving.wires) > len(sheet.wires):
        folder = _Folder(saving, marks)
    boundary = set(sheet.inputs + sheet.outputs) if is_framed else set()
    runs = folder.foldable()
    if any(wire in boundary for run in runs for bundle in folder.bundles(run) for wire in bundle) or not runs:
        return sheet
    sheet = folder.sheet
    result = Sheet(list(sheet.wires))
    merged: dict[int, int] = {}
    for run in runs:
        for bundle in folder.bundles(run):
            if bundle[0] not in merged:
                merged |= dict.fromkeys(bundle, result.add_wire(bundle_of([sheet.wires[w] for w in bundle])))
    done = 0
    for run in runs:
        result.boxes += [with_bundles(box, merged) for box in sheet.boxes[done : run.start]]
        result.boxes.append(folder.box(run, merged))
        done = run.stop
    result.boxes += [with_bundles(box, merged) for box in sheet.boxes[done:]]
    result.inputs, result.outputs = merge_ports(sheet.inputs, merged), merge_ports(sheet.outputs, merged)
    return compacted(result)
