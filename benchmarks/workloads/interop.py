"""Diagrams in other systems, beside what a user of each would write by hand."""

from functools import partial

import numpy as np

from benchmarks.harness import Workload, measure

WIDTH, HIDDEN = 256, 1024


def _model():
    import cospan as cs

    model = cs.nn.Linear(WIDTH, HIDDEN, name="0") >> cs.relu >> cs.nn.Linear(HIDDEN, 10, name="2")
    return model.named("mlp"), model.named("mlp").init(0)


def _by_hand(xp, x, params):
    hidden = xp.maximum(x @ params["mlp.0.weight"].T + params["mlp.0.bias"], 0)
    return hidden @ params["mlp.2.weight"].T + params["mlp.2.bias"]


def _checked(call, x, params):
    np.testing.assert_allclose(call(), _by_hand(np, x, params), atol=1e-4)
    return measure(call)


def _batch(rows):
    return np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)


def in_torch(peer):
    """A forward and a backward pass, without `torch.compile`."""
    import torch

    import cospan as cs

    (model, params), x = _model(), _batch(256)
    module = cs.to_torch(model, params=params)
    if peer == "torch":
        layers = torch.nn.Sequential(
            torch.nn.Linear(WIDTH, HIDDEN), torch.nn.ReLU(), torch.nn.Linear(HIDDEN, 10)
        )
        layers.load_state_dict(module.mlp.state_dict())
        module = layers

    def step():
        module.zero_grad()
        (y := module(torch.from_numpy(x))).sum().backward()
        return y.detach()

    return _checked(step, x, params)


def in_jax(peer):
    import jax

    import cospan as cs

    (model, params), x = _model(), _batch(256)
    function = jax.jit(cs.to_jax(model) if peer == "cospan" else partial(_by_hand, jax.numpy))
    inputs, weights = jax.device_put((x, params))
    return _checked(lambda: function(inputs, params=weights).block_until_ready(), x, params)


def standalone(peer):
    import cospan as cs

    (model, params), x, names = _model(), _batch(256), {}
    exec(cs.to_python(model, cs.f32["b", WIDTH]), names)
    return _checked(
        partial(names["mlp"] if peer == "cospan" else partial(_by_hand, np), x, params), x, params
    )


def on_dask(peer):
    """Dask's threads, with one block on each."""
    import dask.array as da

    from cospan.interop.dask import map_rows

    (model, params), x = _model(), _batch(32768)
    blocks = da.from_array(x, (2048, WIDTH), name=False)
    if peer == "cospan":
        lazy = map_rows(model, blocks, params=params)
    else:
        lazy = blocks.map_blocks(partial(_by_hand, np, params=params), chunks=(2048, 10), dtype=x.dtype)
    return _checked(lazy.compute, x, params)


WORKLOADS = {
    "to-torch": Workload(in_torch, ["torch"]),
    "to-jax": Workload(in_jax, ["jax.jit"]),
    "to-python": Workload(standalone, ["numpy"]),
    "map-rows": Workload(on_dask, ["numpy in map_blocks"]),
}
