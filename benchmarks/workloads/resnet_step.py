"""One step of SGD with momentum on ResNet-18, for 16 images of 224 x 224, with its batch norms training."""

from functools import cache, partial

import numpy as np

from benchmarks.harness import OURS, Workload, measure

BATCH, CLASSES, RATE, MOMENTUM = 16, 1000, 0.01, 0.9
LOSSES = 7.21535, 5.89285
"""Of the first two steps."""


def resnet(unit, pool, relu, x):
    """`unit(name, x, in, out, size, stride)` is a convolution and its batch norm."""
    x, width = pool(relu(unit("stem", x, 3, 64, 7, 2))), 64
    for block, out in enumerate((64, 64, 128, 128, 256, 256, 512, 512)):
        y = relu(unit(f"first{block}", x, width, out, 3, out // width))
        y = unit(f"second{block}", y, out, out, 3, 1)
        x, width = relu(y + (x if out == width else unit(f"short{block}", x, width, out, 1, 2))), out
    return x


def _data():
    """The trained parameters, the running statistics, the images and their labels."""
    rng, params, statistics = np.random.default_rng(0), {}, {}

    def normal(*shape):
        return rng.standard_normal(shape, "float32") / np.float32(np.prod(shape[1:]) ** 0.5)

    def unit(name, x, width, out, size, stride):
        params[f"{name}.weight"] = normal(out, width, size, size)
        for to, kinds in (params, ("weight", "bias")), (statistics, ("running_var", "running_mean")):
            to.update({f"{name}_norm.{kind}": np.full(out, 1 - k, "float32") for k, kind in enumerate(kinds)})
        return 0

    resnet(unit, abs, abs, 0)
    params |= {"head.weight": normal(CLASSES, 512), "head.bias": np.zeros(CLASSES, "float32")}
    images = rng.standard_normal((BATCH, 3, 224, 224), "float32")
    return params, statistics, images, rng.integers(CLASSES, size=BATCH)


def _torch(params, statistics, images, labels, compiles, channels_last):
    import torch
    from torch.nn import functional as F

    def tensor(array):
        layout = torch.channels_last if channels_last and array.ndim == 4 else torch.contiguous_format
        return torch.tensor(array).contiguous(memory_format=layout)

    p = {path: tensor(array).requires_grad_(path in params) for path, array in (params | statistics).items()}

    def unit(name, x, width, out, size, stride):
        norm = (p[f"{name}_norm.{kind}"] for kind in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, p[f"{name}.weight"], None, stride, size // 2), *norm, training=True)

    def loss(x, y):
        features = resnet(unit, lambda x: F.max_pool2d(x, 3, 2, 1), F.relu, x).mean((2, 3))
        return F.cross_entropy(F.linear(features, p["head.weight"], p["head.bias"]), y)

    loss, batch = torch.compile(loss) if compiles else loss, (tensor(images), tensor(labels))
    optimizer = torch.optim.SGD([p[path] for path in params], RATE, MOMENTUM)

    def step():
        optimizer.zero_grad()
        (value := loss(*batch)).backward()
        optimizer.step()
        return value.item()

    return step


def _jax(params, statistics, images, labels):
    """With the channels last, which XLA prefers."""
    import jax
    from jax import lax

    def loss(p, old, x, y):
        new = {}

        def unit(name, x, width, out, size, stride):
            window, layouts = ((stride,) * 2, [(size // 2,) * 2] * 2), ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(x, p[f"{name}.weight"], *window, dimension_numbers=layouts)
            mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
            for path, value in (f"{name}_norm.running_mean", mean), (f"{name}_norm.running_var", variance):
                new[path] = 0.9 * old[path] + 0.1 * value
            scale = p[f"{name}_norm.weight"] * lax.rsqrt(variance + 1e-5)
            return (x - mean) * scale + p[f"{name}_norm.bias"]

        def pool(x):
            padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
            return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

        logits = resnet(unit, pool, jax.nn.relu, x).mean((1, 2)) @ p["head.weight"].T + p["head.bias"]
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean(), new

    @partial(jax.jit, donate_argnums=(0, 1, 2))
    def update(p, velocity, old, x, y):
        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(p, old, x, y)
        velocity = {path: MOMENTUM * velocity[path] + grads[path] for path in p}
        return {path: p[path] - RATE * velocity[path] for path in p}, velocity, new, value

    params = {path: a.transpose(2, 3, 1, 0) if a.ndim == 4 else a for path, a in params.items()}
    state = jax.device_put([params, {path: 0 * a for path, a in params.items()}, statistics])
    batch = jax.device_put((images.transpose(0, 2, 3, 1), labels))

    def step():
        *state[:], value = jax.block_until_ready(update(*state, *batch))
        return float(value)

    return step


def compiled(params, statistics, images, labels):
    import cospan as cs
    from cospan import nn, optim

    def unit(name, x, width, out, size, stride):
        x = nn.Conv2d(width, out, size, stride, size // 2, bias=False, name=name)(x)
        return nn.BatchNorm2d(out, name=f"{name}_norm")(x)

    def loss(x, y):
        features = resnet(unit, nn.MaxPool2d(3, 2, 1), cs.relu, x).mean((2, 3))
        return nn.cross_entropy(nn.Linear(512, CLASSES, name="head")(features), y)

    types, optimizer = (cs.f32[images.shape], cs.i64[labels.shape]), optim.SGD(RATE, MOMENTUM)
    model = cs.trace(loss, *types)
    params = model.init(seed=0) | params | statistics
    state = optimizer.init(params)
    fast = optim.training_step(model, optimizer).compile(params, state, *types, state={0: 0, 1: 1})
    fast.set_state({0: params, 1: state})
    return fast


_STEPS = {
    OURS: lambda *data: partial(compiled(*data), *data[2:]),
    "torch": partial(_torch, compiles=False, channels_last=False),
    "torch, channels last": partial(_torch, compiles=False, channels_last=True),
    "torch.compile": partial(_torch, compiles=True, channels_last=True),
    "jax.jit": _jax,
}


def resnet_step(peer):
    step, losses = cache(partial(_STEPS[peer], *_data())), []
    figures = measure(lambda: losses.append(float(step()())))
    np.testing.assert_allclose(losses[:2], LOSSES, rtol=1e-4)
    return figures


WORKLOADS = {"resnet18_step": Workload(resnet_step, [peer for peer in _STEPS if peer != OURS])}
