"""Bitonic sorting networks on a few registers.

Each lane has a label, its place in the order being built. A comparison lines up every element with its
partner, and gives the minimum the lesser label, so that no result has to be moved back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cospan.backends.llvm.elementwise.lanes import Lanes


class _Labelled(NamedTuple):
    vector: Lanes
    labels: Sequence[int]


def ordered_pair(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    if not x.is_float:
        sign = "s" if x.signed else "u"
        return x.call(f"{sign}min", y), x.call(f"{sign}max", y)
    is_less = x < y
    return is_less.choose(x, y), is_less.choose(y, x)


def _picked(held: Sequence[_Labelled], labels: Sequence[int]) -> Lanes:
    first, *others = (each for each in held if not set(labels).isdisjoint(each.labels))
    b, lanes, value, have = first.vector.b, len(labels), first.vector.value, first.labels
    for other in others or [first]:
        both = [*have, *other.labels]
        picks = [both.index(label) if label in both else lane for lane, label in enumerate(labels)]
        if picks != list(range(lanes)):
            value = b.shuffle(value, picks, other.vector.value)
        have = [both[pick] for pick in picks]
    return Lanes(b, value, first.vector.signed)


def _compared(held: list[_Labelled], mask: int, bits: Sequence[int]) -> list[_Labelled]:
    """Orders each label and its partner, `label ^ mask`.

    Where both lie in one register, two registers are done at once: those that differ in the first of `bits`.
    """
    result, waiting = [], list(held)
    while waiting:
        one = waiting.pop(0)
        is_inside = one.labels[0] ^ mask in one.labels
        wanted = [one.labels[0] ^ bit for bit in (bits if is_inside else [mask])]
        other = next(each for label in wanted for each in waiting if label in each.labels)
        waiting = [each for each in waiting if each is not other]
        labels = list(one.labels)
        if is_inside:
            theirs = iter([label for label in other.labels if label < label ^ mask])
            labels = [label if label < label ^ mask else next(theirs) for label in labels]
        partners = [label ^ mask for label in labels]
        low, high = ordered_pair(_picked([one, other], labels), _picked([one, other], partners))
        result += [
            _Labelled(low, list(map(min, labels, partners))),
            _Labelled(high, list(map(max, labels, partners))),
        ]
    return result


def sorted_vectors(vectors: Sequence[Lanes]) -> list[Lanes]:
    """The elements of 2, 4, 8 or 16 vectors, in order. None is NaN."""
    count, lanes = len(vectors), vectors[0].value.type.count
    bits = [1 << bit for bit in range((count * lanes).bit_length() - 1)]
    masks = [mask for k, top in enumerate(bits) for mask in (2 * top - 1, *reversed(bits[:k]))]
    # Near partners are the most common, so they start in different registers.
    held = [_Labelled(vector, range(at, count * lanes, count)) for at, vector in enumerate(vectors)]
    for done, mask in enumerate(masks, 1):
        # The bit that moves into the lanes is the one needed last. In the end the lanes hold the lowest.
        later = masks[done:]
        needs = {bit: later.index(bit) if bit in later else len(later) - bit for bit in bits}
        if len(later) < len(bits):
            needs |= {
                bit: len(masks) - bit for bit in bits if bit < lanes and (bit not in later or mask >= lanes)
            }
        held = _compared(held, mask, sorted(bits, key=lambda bit: -needs[bit]))
    return [_picked(held, range(at * lanes, (at + 1) * lanes)) for at in range(count)]
