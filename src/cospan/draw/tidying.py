"""Take from a sheet what a figure does not need: types, counts, seeds, and the seams between layers."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from cospan.draw import style
from cospan.draw.folding import compacted
from cospan.draw.sheet import Box, Sheet, amount
from cospan.support.errors import CospanError

Group = bool | tuple[tuple[str, ...], ...]
_LONGEST_GROUP = 4


def everywhere(change: Callable[[Sheet], Sheet], sheet: Sheet) -> Sheet:
    """The sheet with a change made to it and in every open frame."""
    boxes = [box._replace(inner=everywhere(change, box.inner)) if box.inner else box for box in sheet.boxes]
    return change(replace(sheet, boxes=boxes))


def without_types(sheet: Sheet) -> Sheet:
    """Types that clash stay."""
    return replace(sheet, wires=[wire if wire.clash else replace(wire, type="") for wire in sheet.wires])


def without_params(sheet: Sheet) -> Sheet:
    return replace(sheet, boxes=[box._replace(params=()) for box in sheet.boxes])


def with_hidden_glows(sheet: Sheet) -> Sheet:
    """A closed block glows for what is highlighted in it."""
    boxes = [b._replace(glow=style.HIGHLIGHT) if b.hides_glow and not b.inner else b for b in sheet.boxes]
    return replace(sheet, boxes=boxes)


def without_state(sheet: Sheet, inputs: Collection[int], outputs: Collection[int]) -> Sheet:
    """The sheet less the ports with these numbers, and less all that only follows from them or feeds them."""
    done: dict[tuple[int, tuple[int, ...], tuple[int, ...]], tuple[Sheet, Sheet]] = {}

    def kept(wires: Sequence[int], dropped: Collection[int]) -> tuple[int, ...]:
        return tuple(wire for port, wire in enumerate(wires) if port not in dropped)

    def opened(read: Callable[[], Sheet], ins: tuple[int, ...], outs: tuple[int, ...]) -> Sheet:
        if (key := (id(body := read()), ins, outs)) not in done:
            done[key] = body, strip(body, ins, outs)
        return done[key][1]

    def strip(sheet: Sheet, ins: Collection[int], outs: Collection[int]) -> Sheet:
        state = {sheet.inputs[port] for port in ins}
        for box in sheet.boxes:
            if box.inputs and state.issuperset(box.inputs):
                state.update(box.outputs)
        needed, shown = set(kept(sheet.outputs, outs)), []
        state.update({sheet.outputs[port] for port in outs} - needed)
        for box in reversed(sheet.boxes):
            gone = tuple(port for port, w in enumerate(box.outputs) if w in state and w not in needed)
            if gone and len(gone) == len(box.outputs) and not box.failure:
                state.update(box.inputs)
                continue
            shown.append((box, gone))
            needed.update(wire for wire in box.inputs if wire not in state or wire in needed)
        made, boxes = set(kept(sheet.inputs, ins)), []
        for box, gone in reversed(shown):
            lost = tuple(port for port, wire in enumerate(box.inputs) if wire not in made)
            if lost or gone:
                box = box._replace(
                    inputs=kept(box.inputs, lost),
                    outputs=kept(box.outputs, gone),
                    symbol="",
                    loops=box.loops - sum(port < box.loops for port in lost),
                    body=box.body and cache(partial(opened, box.body, lost, gone)),
                )
            made.update(box.outputs)
            boxes.append(box)
        return compacted(Sheet(sheet.wires, boxes, kept(sheet.inputs, ins), kept(sheet.outputs, outs)))

    return strip(sheet, inputs, outputs)


def _chains(sheet: Sheet) -> dict[int, int]:
    """For each closed box whose one result goes to one such box alone, the index of that box."""
    ends = Counter(sheet.outputs + tuple(wire for box in sheet.boxes for wire in box.inputs))
    simple = {
        index: box
        for index, box in enumerate(sheet.boxes)
        if len(box.outputs) == 1
        and box.repeats == 1
        and not (box.inner or box.failure or box.column is not None)
    }
    reader = {box.inputs[0]: index for index, box in simple.items() if len(box.inputs) == 1}
    following = {i: reader[w] for i, box in simple.items() if ends[w := box.outputs[0]] == 1 and w in reader}

    def look(box: Box) -> tuple[object, ...]:
        return box.glow, box.party, box.backward

    return {i: j for i, j in following.items() if look(simple[i]) == look(simple[j])}


def _runs(sheet: Sheet, group: Group) -> list[list[int]]:
    following, boxes = _chains(sheet), sheet.boxes
    runs, taken = [], set[int]()
    for start in following:
        chain = [start]
        longest = _LONGEST_GROUP if isinstance(group, bool) else max(map(len, group))
        while (
            len(chain) < longest and chain[-1] in following and following[chain[-1]] not in {*chain, *taken}
        ):
            chain.append(following[chain[-1]])
        if isinstance(group, bool):
            # A layer with weights, and the norms, activations and dropouts after it, which keep its type.
            first = boxes[start]
            fits = [
                (box.role == "norm" or not box.params)
                and sheet.wires[box.outputs[0]].type in ("", sheet.wires[first.outputs[0]].type)
                and not (box.colour or box.latex or box.shape)
                for box in (boxes[index] for index in chain[1:])
            ]
            length = 1 + [*fits, False].index(False) if first.params and first.role != "norm" else 0
        else:
            fitting = [
                len(names)
                for names in group
                if len(names) <= len(chain) and all(name in boxes[i].aliases for name, i in zip(names, chain))
            ]
            length = max(fitting, default=0)
        if length > 1 and start not in taken:
            runs.append(chain[:length])
            taken.update(runs[-1])
    return runs


def _words(box: Box) -> str:
    """In a group, the operation says more than the name of its layer."""
    is_told = box.caption and any(alias.endswith(box.caption.split()[0]) for alias in box.aliases)
    return box.caption if is_told else f"{box.name} {box.caption}".strip()


def grouped(sheets: Sequence[Sheet], group: Group) -> list[Sheet]:
    """One box for each run of layers: those named, or with `True` those like convolution, norm, relu."""
    found: list[list[Box]] = []

    def merge(sheet: Sheet) -> Sheet:
        boxes = dict(enumerate(sheet.boxes))
        for run in _runs(sheet, group):
            found.append(members := [boxes.pop(index) for index in run])
            total = sum(box.param_count for box in members)
            boxes[run[0]] = members[0]._replace(
                outputs=members[-1].outputs,
                followers=tuple(map(_words, members[1:])),
                params=(amount(total),) if total else members[0].params,
                param_count=total,
                symbol="",
                body=None,
            )
        if len(boxes) == len(sheet.boxes):
            return sheet
        return compacted(replace(sheet, boxes=[boxes[index] for index in sorted(boxes)]))

    merged = [everywhere(merge, sheet) for sheet in sheets]
    for names in () if isinstance(group, bool) else group:
        if not any(
            len(run) >= len(names) and all(n in b.aliases for n, b in zip(names, run)) for run in found
        ):
            raise CospanError(
                f"group= names {list(names)!r}, but no such boxes follow one another in the picture"
            )
    return merged
