"""Random convolutional networks in native code, against NumPy's sliding windows, and their gradients."""

import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np

import cospan as cs
from cospan.backends.llvm.scheduling import bands
from tests.library.test_windows import convolved, windows
from tests.random_programs.passes import joins

_CHANNELS = (1, 3, 4, 5, 8, 16, 17, 24, 32, 33, 48, 70, 96, 133)


def _within(x):
    return tuple(range(2 - x.ndim, 0))


def _named(name, x, *args):
    return getattr(cs, f"{name}{x.ndim - 2}d")(x, *args)


OURS = SimpleNamespace(**{name: partial(_named, name) for name in ("conv", "max_pool", "avg_pool")})
NUMPY = SimpleNamespace(
    conv=convolved,
    max_pool=lambda x, *window: windows(x, *window, -np.inf).max(_within(x)),
    avg_pool=lambda x, *window: windows(x, *window, [1] * (x.ndim - 2), 0).mean(_within(x)),
)


class Network:
    """Layers are functions of the operations, the image and the weights. Each is tried on `x` as it comes."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        pick, self.layers, self.weights = self.rng.choice, [], []
        self.axes, self.dtype = pick((1, 2, 2, 2, 3)), pick(("f4", "f4", "f8"))
        lengths = [self.rng.randint(1, (150, 24, 7)[self.axes - 1]) for _ in range(self.axes)]
        self.input = self.x = self.normal(pick((1, 1, 2, 3)), pick(_CHANNELS + _CHANNELS[-6:]), *lengths)
        moves = [self.conv, *self.rng.choices([self.conv] * 2 + [self.pool, self.other], k=3)]
        if seed % 4 == 0:  # These run in bands.
            moves[1:3] = partial(self.conv, is_depthwise=True), partial(self.conv, taps=1)
        for move in moves:
            self.layers.append(move())
            self.x = self.layers[-1](NUMPY, self.x, self.weights)

    def __call__(self, operations, x, *weights):
        for layer in self.layers:
            x = layer(operations, x, weights)
        return x

    def normal(self, *shape):
        return self.numbers.standard_normal(shape).astype(self.dtype)

    def window(self, is_padding_narrow=False):
        pick, rows = self.rng.choice, []
        for length in self.x.shape[2:]:
            taps = pick((1, 2, 3, 3, 5, 7, 9)[: (7, 6, 4)[self.axes - 1]])
            stride, dilation = pick((1, 1, 2, 3)), 1 if is_padding_narrow else pick((1, 1, 1, 2, 3))
            span = (taps - 1) * dilation + 1
            padding = self.rng.randint(0, taps // 2 if is_padding_narrow else span)
            rows.append((taps, stride, padding, dilation) if length + 2 * padding >= span else (1, 1, 0, 1))
        return tuple(zip(*rows))

    def conv(self, is_depthwise=False, taps=None):
        pick, channels = self.rng.choice, self.x.shape[1]
        groups = pick([1, 1, channels, pick([g for g in range(1, 9) if channels % g == 0])])
        filters = groups * (
            pick((1, 1, 1, 4)) if groups == channels > 1 else pick(_CHANNELS[: 14 // groups + 3])
        )
        kernel, *window = self.window()
        if is_depthwise:
            groups, filters = (
                channels // pick([run for run in (1, 1, 2, 4, 8) if channels % run == 0]),
                channels,
            )
        elif taps or self.rng.random() < 0.5:  # The common ones have methods of their own.
            taps = taps or pick((1, 3, 3))
            if channels >= 32 and groups < channels:
                groups, filters = 1, pick(_CHANNELS[-6:])
            kernel, *window = ((each,) * self.axes for each in (taps, 1, taps // 2, 1))
        weight, port = self.normal(filters, channels // groups, *kernel), len(self.weights)
        self.weights += [weight / weight[0].size ** 0.5, self.normal(filters)]
        return lambda ops, x, weights: ops.conv(x, *weights[port : port + 2], *window, groups)

    def pool(self):
        window = self.window(is_padding_narrow=True)
        if self.rng.random() < 0.6:
            return lambda ops, x, _: ops.max_pool(x, *window)
        return lambda ops, x, _: ops.avg_pool(x, *window[:3])

    def other(self):
        spatial, channels = tuple(range(2, 2 + self.axes)), self.x.shape[1]
        formula = self.rng.choice(
            [
                lambda x: np.tanh(x) + x,
                lambda x: x * np.tanh(x.mean(spatial, keepdims=True)),
                lambda x: x - x.sum((0, *spatial), keepdims=True) / 1000,
                lambda x: np.concatenate([x, np.sin(x[:, channels // 2 :])], axis=1),
                lambda x: np.moveaxis(np.moveaxis(x, 1, -1) - x.mean(1)[..., None], -1, 1),
                lambda x: np.repeat(x[..., ::-1], 2, axis=-1)[..., 1:],
                lambda x: np.cumsum(x.reshape(x.shape[0], channels, -1) / 50, axis=-1).reshape(x.shape),
                lambda x: np.swapaxes(x, 2, -1),
            ]
        )
        return lambda ops, x, _: formula(x)

    def types(self):
        batch, channels, *lengths = self.input.shape
        names = [cs.Dim(name, min=size) for name, size in zip("dhw", lengths)]
        shape = self.rng.choice(
            [(batch, channels, *lengths), ("b", channels, *lengths), ("b", channels, *names)]
        )
        dtype = cs.f32 if self.dtype == "f4" else cs.f64
        return dtype[shape], *(dtype[weight.shape] for weight in self.weights)

    def assert_close(self, ours, theirs):
        error = (2e-5 if self.dtype == "f4" else 1e-12) * np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=error, strict=True)


def in_narrow_bands(seed):
    return mock.patch.multiple(bands, LARGE_IMAGE=0, BAND_BYTES=1 << seed % 15)


def check_forwards(seed):
    net = Network(seed)
    types = net.types()
    with in_narrow_bands(seed):
        fast = cs.trace(lambda x: net(OURS, x, *net.weights), types[0]).compile()
    net.assert_close(fast(net.input), net.x)
    if not isinstance(types[0].shape[0], int):
        assert fast(net.input[:0]).shape == (0, *net.x.shape[1:])


def check_gradients(seed):
    """Against the interpreter, which differentiates patches. Rounding may break ties, so maxima use f64."""
    net = Network(seed)
    net.dtype = (
        "f4"
        if net.dtype == "f4" and not any("max_pool" in each.__code__.co_names for each in net.layers)
        else "f8"
    )
    types, args = net.types(), [array.astype(net.dtype) for array in (net.input, *net.weights)]
    loss = cs.trace(lambda *args: np.sin(net(OURS, *args)).sum(), *types)
    gradient = cs.grad(loss, wrt=tuple(range(len(args))))
    with in_narrow_bands(seed):
        fast = gradient.compile(*types)
    for ours, theirs in zip(fast(*args), gradient(*args), strict=True):
        net.assert_close(ours, theirs)


@joins(every=40)
def native_convolutions(program):
    check_forwards(program.seed)


@joins(every=100)
def native_convolution_gradients(program):
    check_gradients(program.seed)
