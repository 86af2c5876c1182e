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


def conv(inputs: int, outputs: int, stride: int = 1) -> cs.Diagram:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False) >> nn.BatchNorm2d(outputs) >> nn.relu


def unet(levels: int, width: int = 16) -> cs.Diagram:
    below = cs.Id()
    for narrow in (width << level for level in reversed(range(levels))):
        down, up = nn.MaxPool2d(2) >> conv(narrow, 2 * narrow), nn.ConvTranspose2d(2 * narrow, narrow, 2, 2)
        below = nn.skip(down >> below >> up) >> conv(2 * narrow, narrow)
    return conv(3, width) >> below >> nn.Conv2d(width, 2, 1)


def resnet_block() -> cs.Diagram:
    body = conv(64, 128, 2) >> nn.Conv2d(128, 128, 3, 1, 1, bias=False) >> nn.BatchNorm2d(128)
    shortcut = nn.Conv2d(64, 128, 1, 2, bias=False) >> nn.BatchNorm2d(128)
    return cs.Copy() >> body @ shortcut >> cs.add >> nn.relu


def autoencoder(theme: str) -> cs.Picture:
    encode = cs.Box("encode", "x", ["μ", "σ"], latex=r"q_\phi")
    sample = (
        cs.Id() @ cs.Id() @ cs.Box("noise", 0, "ε")
        >> cs.Id() @ cs.Box("scale", 2, 1)
        >> cs.Box("shift", 2, "z")
    )
    model = encode >> sample >> cs.Box("decode", "z", "x′", latex=r"p_\theta")
    style = {
        "encode": {"shape": "trapezium", "flip": True, "color": "#cfe0f7"},
        "decode": {"shape": "trapezium", "flip": True, "color": "#cfe0f7"},
        "noise": {"shape": "triangle", "latex": r"\mathcal{N}"},
        "scale": {"shape": "spider", "label": "×"},
        "shift": {"shape": "spider", "label": "+"},
    }
    return model.draw(style=style, theme=theme)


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

    yield "unet", unet(3).draw(f32["b", 3, 64, 64], group=True, show_params=False)
    yield "resnet-block", resnet_block().draw(f32["b", 64, 56, 56], group=True)
    yield "gradient", cs.value_and_grad(mlp >> cs.sum()).draw(f32["b", 64])
    yield "diff", cs.draw_diff(block, block.replace({"gelu": cs.relu >> nn.Dropout(0.1)}), show_types=False)
    for theme in ("light", "dark", "grey"):
        yield f"autoencoder-{theme}", autoencoder(theme)
    wire, split, merge = cs.Id(), cs.Spider(1, 2), cs.Spider(2, 1)
    snakes = (
        wire @ cs.Spider(0, 2) >> cs.Spider(2, 0) @ wire,
        cs.Spider(0, 2) @ wire >> wire @ cs.Spider(2, 0),
    )
    yield "snake", cs.draw_equation(snakes[0], wire, snakes[1], as_written=True)
    sides = split @ wire >> wire @ merge, merge >> split, wire @ split >> merge @ wire
    yield "frobenius", cs.draw_equation(*sides, as_written=True)
    yield "pipeline", pipeline().draw()


if __name__ == "__main__":
    for name, picture in pictures():
        picture.save(Path(__file__).with_name(f"{name}.svg"))
        print(f"drew {name}.svg")
