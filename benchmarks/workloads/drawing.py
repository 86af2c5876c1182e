"""From a diagram to SVG text: GPT-2 with its blocks folded, and a thousand open boxes.

The peer is Graphviz's `dot`, in process, on the DOT that cospan writes for the same picture. It only lays
out and paints, while cospan's time also includes building, checking and reading the diagram.
"""

import importlib
import random
from functools import partial

from benchmarks.harness import Workload, measure


def gpt2_picture():
    import cospan as cs
    from cospan.models.gpt2 import gpt2

    return gpt2().draw(cs.i64["b", "t"], depth=1)


def open_boxes_picture(count=1000):
    """A random program in which each box reads from the last few, so wires fork, cross and skip."""
    import cospan as cs

    def program(x):
        choices, values = random.Random(0), [x]
        for _ in range(count):
            if choices.random() < 0.5:
                values.append(choices.choice([cs.tanh, cs.exp, cs.sin])(choices.choice(values[-2:])))
            else:
                values.append(cs.maximum(choices.choice(values[-6:]), values[-1]))
        return values[-1]

    return cs.trace(program, cs.f32["n"]).draw(fold=False)


def run(picture, is_complete, peer):
    drawn = []
    if peer == "cospan":
        for module in ("draw.drawing", "models.gpt2"):  # Neither side's imports are timed.
            importlib.import_module(f"cospan.{module}")
        figures = measure(lambda: drawn.append(picture().svg))
    else:
        import pygraphviz

        text = picture().render("dot").decode()
        figures = measure(
            lambda: drawn.append(pygraphviz.AGraph(string=text).draw(format="svg", prog="dot").decode()),
            least=1,
        )
    assert is_complete(drawn[-1])
    return figures


def shows_every_box(svg):
    return sum(svg.count(f">{name}<") for name in ("tanh", "exp", "sin", "maximum")) == 1000


WORKLOADS = {
    "draw-gpt2": Workload(partial(run, gpt2_picture, lambda svg: "×12" in svg), ("graphviz",)),
    "draw-1000": Workload(partial(run, open_boxes_picture, shows_every_box), ("graphviz",)),
}
