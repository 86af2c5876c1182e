"""Draw the gallery: `python diagrams/gallery.py`. A test fails when a stored picture is out of date."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import cospan as cs
from cospan import f32, i64, nn
from cospan.models.gpt2 import gpt2


@cs.trace(f32["n", "d"])
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@cs.trace(f32["s", 64], f32["t", 64], f32["t", "d"])
def attention(q, k, v):
    return cs.softmax(q @ k.T / 8) @ v


@cs.trace(f32["b", 32], f32["t", "b", 16])
def rnn(state, xs):
    def step(h, x):
        h = np.tanh(nn.Linear(32, 32, name="recur")(h) + nn.Linear(16, 32, name="read")(x))
        return h, h

    return cs.scan(step, state, xs)


def pipeline() -> cs.Diagram:
    """The compiler itself. Its target has a say in three stages."""
    box, target = cs.Box, cs.Id()
    return (
        box("check", ["Graph", "types"], "Checked") @ cs.Copy()
        >> box("lower", ["Checked", "Backend"], "Program") @ cs.Copy()
        >> box("decompose", ["Program", "Backend"], "Program") @ target
        >> box("dialects", "Program", "Program") @ target
        >> box("simplify", "Program", "Program") @ target
        >> box("verify", "Program", "Program") @ target
        >> box("compile", ["Program", "Backend"], "Executable")
    )


def pictures() -> Iterator[tuple[str, cs.Picture]]:
    mlp = nn.Linear(64, 128, name="fc1") >> cs.relu >> nn.Linear(128, 10, name="fc2")
    yield "mlp", mlp.draw(f32["b", 64])
    yield "softmax", softmax.draw()
    yield "attention", attention.draw()

    think = nn.Linear(256, 1024, name="up") >> cs.gelu >> nn.Linear(1024, 256, name="down")
    block = cs.Copy() >> cs.Id() @ (nn.LayerNorm(256, name="norm") >> think) >> cs.add
    yield "residual", block.draw(f32["b", "t", 256])

    for depth in range(3):
        yield f"gpt2-depth-{depth}", gpt2().draw(i64["b", "t"], depth=depth)
    yield "scan", rnn.draw()

    wrong = nn.Linear(64, 128, name="fc1") >> cs.relu >> nn.Linear(100, 10, name="fc2")
    yield "type-error", wrong.draw(f32["b", 64])

    factored = cs.trace(lambda x, y, z: x * (y + z))
    expanded = cs.trace(lambda x, y, z: x * y + x * z)
    yield "equation", cs.draw_equation(factored, expanded, reasons=["distributivity"])
    yield "pipeline", pipeline().draw()


if __name__ == "__main__":
    for name, picture in pictures():
        picture.save(Path(__file__).with_name(f"{name}.svg"))
        print(f"drew {name}.svg")
