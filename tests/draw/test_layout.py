"""Layout keeps every order that has a meaning, and lets nothing overlap, on any hypergraph."""

import random

import numpy as np
import pytest

from cospan.draw import layout
from cospan.draw.cells import Setting
from cospan.draw.layout import arrange, lay_out
from cospan.draw.sheet import Box, Sheet, Wire
from cospan.draw.svg import to_svg
from cospan.draw.view import summary
from tests.draw import geometry

TYPES = ["f32[b, t, 768]", "i64[n]", "", "bool[t, t]"]


def random_sheet(rng, inputs=None, outputs=None, function=True, level=0):
    sheet = Sheet()

    def fresh(count):
        return tuple(sheet.add_wire(Wire(rng.choice(TYPES))) for _ in range(count))

    def old(count):
        return tuple(rng.randrange(len(sheet.wires)) for _ in range(count))

    sheet.inputs = fresh(rng.randint(1, 3) if inputs is None else inputs)
    if not function:
        fresh(3)
    for number in range(rng.randint(0 if sheet.wires else 1, 9 >> level)):
        is_round = sheet.wires and rng.random() < 0.3
        taken = old(2 if is_round else rng.randint(0, 3) if sheet.wires else 0)
        count = 1 if is_round else rng.choice([1, 1, 1, 2, 3])
        is_open = not is_round and level < 2 and rng.random() < 0.15
        box = Box(
            "box" + "x" * rng.randrange(8) + str(number),
            taken,
            fresh(count) if function or rng.random() < 0.5 else old(count),
            symbol="+" if is_round else "",
            params=("weight", "12.3 k") if rng.random() < 0.2 else (),
            inner=random_sheet(rng, len(taken), count, function, level + 1) if is_open else None,
            loops=int(is_open and bool(taken)),
        )
        sheet.boxes.append(box)
    sheet.outputs = old(rng.randint(0, 3) if outputs is None else outputs)
    return sheet


def drawn(sheet, downward=False, limit=float("inf")):
    return to_svg(layout.compose([lay_out(sheet, Setting(downward), limit)], "=", (), {}, limit))


@pytest.mark.parametrize(
    ("function", "downward", "limit"),
    [(True, False, 1e9), (True, True, 1e9), (False, False, 1e9), (True, False, 500)],
)
def test_nothing_overlaps(function, downward, limit):
    for seed in range(25):
        sheet = random_sheet(random.Random(seed), function=function)
        assert geometry.overlaps(drawn(sheet, downward, limit)) == [], seed


@pytest.mark.parametrize("function", [True, False])
def test_boundaries_and_ports_keep_their_order(function):
    for seed in range(60):
        sheet = random_sheet(random.Random(seed), function=function)
        grid = arrange(sheet, None, Setting(), float("inf"), 0)
        assert [cell.wire for cell in sorted(grid[0], key=lambda cell: cell.y)] == list(sheet.inputs)
        assert [cell.wire for cell in sorted(grid[-1], key=lambda cell: cell.y)] == list(sheet.outputs)
        boxes = [cell for column in grid for cell in column if cell.box]
        assert len(boxes) == len(sheet.boxes)
        for cell in boxes:
            assert tuple(link.wire for link in sorted(cell.ins, key=lambda link: link.end)) == cell.box.inputs
            assert tuple(k.wire for k in sorted(cell.outs, key=lambda link: link.start)) == cell.box.outputs


def test_a_chain_is_one_straight_line():
    boxes = [Box("f" * (i + 1), (i,), (i + 1,)) for i in range(6)]
    lines = geometry.wires(drawn(Sheet([Wire(TYPES[i % 2]) for i in range(7)], boxes, (0,), (6,))))
    assert np.ptp(np.concatenate(lines)[:, 1]) < 0.01


def test_the_main_line_stays_level_through_residual_blocks():
    boxes = []
    for i in range(0, 60, 2):
        boxes += [Box("f", (i,), (i + 1,), params=("1 k",)), Box("add", (i, i + 1), (i + 2,), symbol="+")]
    svg = drawn(Sheet([Wire()] * 61, boxes, (0,), (60,)))
    assert len({circle.get("cy") for circle in geometry.elements(svg, "circle")}) == 1


def test_a_long_row_wraps():
    boxes = [Box(f"step{i}", (i,), (i + 1,)) for i in range(80)]
    svg = drawn(Sheet([Wire()] * 81, boxes, (0,), (80,)), limit=900)
    assert geometry.size(svg)[0] < 1100
    in_reading_order = sorted(geometry.labels(svg), key=lambda label: (label.top, label.left))
    assert [label.text for label in in_reading_order] == [box.name for box in boxes]


def test_a_summary_of_a_function_is_a_function_that_counts_every_box():
    for seed in range(100):
        sheet = random_sheet(random.Random(seed), inputs=seed % 12 + 1, outputs=seed % 11)
        short = summary(sheet)
        made = [*short.inputs, *(wire for box in short.boxes for wire in box.outputs)]
        assert sorted(made) == list(range(len(short.wires)))
        hidden = len(sheet.boxes) - len(short.boxes) + 1
        assert not hidden or f"… {hidden} more boxes" in [box.name for box in short.boxes]
