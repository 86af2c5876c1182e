"""What a user might write. `make lint` checks it with `mypy --strict`, and the tests run it.

Each `type: ignore` marks a mistake that mypy must find, since it reports an ignore that is not needed.
"""

from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import nn, optim


def attend(x: cs.Wire, w: cs.Wire) -> cs.Wire:
    scores = cs.softmax((x @ w) @ x.T / x.shape[-1], axis=-1)
    assert_type(scores, cs.Wire)
    assert_type(cs.maximum(0.0, x), cs.Wire)
    assert_type(cs.concatenate([x, x], axis=0), cs.Wire)
    assert_type(x[:, 0].astype(cs.f64).sum(axis=0, keepdims=True) > 0, cs.Wire)
    assert_type((cs.relu >> cs.tanh)(x), cs.Wire)
    return cs.zeros(x.shape, dtype=x.dtype) + scores @ x - x.mean(axis=0)


@cs.trace
def scaled(x: cs.Wire, factor: float = 2.0) -> cs.Wire:
    return x * factor


def train(x: NDArray[np.float32], labels: NDArray[np.int64]) -> float:
    model = nn.Linear(3, 4, name="fc") >> cs.gelu(approximate="tanh") >> nn.Linear(4, 2)
    loss = model @ cs.Id() >> nn.cross_entropy(label_smoothing=0.1)
    params = model.init(seed=0)

    logits = model(x, params=params)
    assert logits.shape == (len(x), 2) and np.argmax(logits, axis=-1).shape == labels.shape
    value, grads = cs.value_and_grad(loss, "params")(x, labels, params=params)
    assert np.isclose(float(value), float(nn.cross_entropy(logits, labels, label_smoothing=0.1)))
    assert grads["fc.weight"].shape == (4, 3)

    optimizer = optim.AdamW(lr=0.01)
    state = optimizer.init(params)
    gradient = cs.grad(loss, "params")(x, labels, params=params)
    assert gradient["fc.bias"].ndim == 1 and all(path in params for path, _ in gradient.items())
    params, state = optimizer.update(params, state, gradient)

    compiled = loss.compile(cs.f32["b", 3], cs.i64["b"], params=params)
    assert model.summary(cs.f32["b", 3], depth=1).parameters == 26
    assert "<svg" in model.draw(depth=1, direction="down").svg
    return float(compiled(x, labels))


def main() -> None:
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    assert train(x, np.array([0, 1, 1, 0])) > 0
    assert cs.trace(attend)(x, np.eye(3, dtype=np.float32)).shape == scaled(x, factor=3.0).shape

    total: NDArray[np.float32] = cs.sum(x, axis=0, keepdims=True)
    values, indices = cs.top_k(total, k=2)
    assert values.shape == indices.shape == (1, 2)
    assert_type(cs.conv2d(stride=2, padding=1), cs.Diagram)
    assert cs.conv2d(x[None, None], x[None, None], stride=2).shape == (1, 1, 1, 1)

    last, running = cs.scan(lambda carry, row: (carry + row, carry), np.zeros(3, np.float32), x)
    assert last.shape == running.shape[1:]
    best, report = cs.optimize(cs.negative >> cs.negative, cs.f32["n"], report=True)
    assert best.rewrite(cs.laws(), max_steps=10).inputs == 1 and report.rules


def mistakes(model: cs.Diagram, x: NDArray[np.float32], wire: cs.Wire) -> None:
    cs.sum(x, axes=0)  # type: ignore[call-overload]
    cs.softmax(axis="last")  # type: ignore[arg-type]
    cs.conv2d(wire, wire, strides=2)  # type: ignore[call-overload]
    nn.cross_entropy(label_smothing=0.1)  # type: ignore[call-overload]
    wire.sum(keepdim=True)  # type: ignore[call-arg]
    cs.trace(attend, output=2)  # type: ignore[call-overload]
    model(x, param={})  # type: ignore[call-overload]
    model.draw(dept=1)  # type: ignore[call-arg]
    model.summary().parameter  # type: ignore[attr-defined]  # noqa: B018
    model(x).shap  # type: ignore[attr-defined]  # noqa: B018
    model.compile()(x).shap  # type: ignore[attr-defined]  # noqa: B018
    cs.sum(x).shap  # type: ignore[attr-defined]  # noqa: B018
    cs.models.load("gpt2").generate("Once", temprature=0.5)  # type: ignore[call-overload]
