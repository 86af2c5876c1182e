"""`cospan demo`: compose, check, draw, train and compile a classifier of handwritten digits."""

import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cospan import datasets, nn, optim
from cospan.api.wiring import Id
from cospan.types.tensors import f32, i64

_HELD_OUT = 360
_STEPS = 1000


def _microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=10, repeat=10)) / 10 * 1e6


def run(folder: str | Path) -> float:
    """Prints each stage, writes the pictures into `folder`, and returns the held-out accuracy."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    pixels, label = f32["b", 64], i64["b"]

    model = nn.Linear(64, 128, name="fc1") >> nn.relu >> nn.Linear(128, 10, name="fc2")
    print("Model     fc1 >> relu >> fc2")
    print(f"Type      {model.check(pixels)}, proved for every b")

    images, labels = datasets.digits()
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = images[order].reshape(-1, 64), labels[order]
    print(f"Data      {len(labels):,} handwritten digits (Alpaydin and Kaynak, UCI), {_HELD_OUT} held out")

    loss = model @ Id() >> nn.cross_entropy
    optimizer = optim.AdamW(optim.cosine_decay(0.01, _STEPS, warmup=50))
    print("Training  model, loss, gradient and AdamW as one native call for each batch", flush=True)
    trained = optim.fit(
        loss, (images[_HELD_OUT:], labels[_HELD_OUT:]), optimizer, steps=_STEPS, batch_size=64
    )

    unseen, params = images[:_HELD_OUT], trained.params
    fast = model.compile(pixels, params=params)
    interpreted, compiled = model(unseen, params=params), fast(unseen)
    accuracy = float(np.mean(compiled.argmax(axis=-1) == labels[:_HELD_OUT]))
    print(f"Accuracy  {accuracy:.1%} on the held-out digits")
    print(f"Running   interpreted  {_microseconds(lambda: model(unseen, params=params)):6.1f} us")
    print(f"          compiled     {_microseconds(lambda: fast(unseen)):6.1f} us")
    print(f"          their logits agree to within {np.abs(interpreted - compiled).max():.1e}")

    pictures = [folder / f"{name}.svg" for name in ("model", "training-step", "loss")]
    model.draw(pictures[0], pixels)
    optim.training_step(loss, optimizer).draw(pictures[1], params, trained.state, pixels, label, width=None)
    trained.plot(pictures[2])
    print(f"Pictures  {', '.join(map(str, pictures))}")
    return accuracy
