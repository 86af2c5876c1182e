import tracemalloc

import numpy as np
import pytest

import cospan as cs
from cospan import f64, nn, optim

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    "transform",
    [cs.grad, lambda f: cs.grad(cs.vmap(f) >> cs.sum), lambda f: cs.grad(cs.grad(f) >> cs.square >> cs.sum)],
)
def test_derivatives_are_those_of_the_function(transform):
    def f(x):
        return np.where(x > 0, np.sqrt(x), np.sin(x[np.array([1, 1, 0])])).sum()

    x = rng.normal(size=(3, 3))
    wanted, diagram = transform(f)(x), transform(cs.checkpoint(f))
    np.testing.assert_allclose(diagram(x), wanted, equal_nan=False)
    np.testing.assert_allclose(cs.from_text(diagram.to_text())(x), wanted)


def test_it_may_use_the_wires_around_it():
    assert cs.grad(lambda x, w: cs.checkpoint(lambda y: y * w * w)(x), 1)(2.0, 3.0) == 12


def test_a_training_step_is_the_same():
    block = nn.Linear(3, 4, dtype=f64) >> nn.BatchNorm1d(4, dtype=f64) >> nn.Dropout(0.5)
    params, x, optimizer = block.init(), rng.normal(size=(5, 3)), optim.SGD(0.1)
    steps = (optim.training_step(f >> cs.exp >> cs.sum, optimizer) for f in (block, cs.checkpoint(block)))
    wanted, got = (step(params, optimizer.init(params), x)[0] for step in steps)
    for path in params:
        np.testing.assert_allclose(got[path], wanted[path], atol=1e-12)


def test_the_residuals_are_not_kept():
    x, peaks = np.ones((256, 4), "f4"), []
    for wrap in cs.trace, cs.checkpoint:
        model = nn.stack(wrap(nn.Linear(4, 256) >> cs.tanh >> nn.Linear(256, 4)) for _ in range(12))
        gradient, params = cs.grad((model >> cs.sum).open_params()), model.init()
        gradient = cs.optimize(gradient, params, x)
        gradient(params, x)
        tracemalloc.start()
        gradient(params, x)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] / 2


def test_the_layers_in_it_can_be_tapped():
    _, seen = cs.checkpoint(cs.negative.named("inner") >> cs.exp).tap("inner")(np.float64(2))
    assert seen == {"inner": -2}
