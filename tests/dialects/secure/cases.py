"""Three parties, and small programs that between them use every protocol."""

from functools import partial

import numpy as np

import cospan as cs
from cospan import nn

ALICE, BOB, CAROL = map(cs.Host, ("alice", "bob", "carol"))
TRIO, PUBLIC = cs.Replicated(ALICE, BOB, CAROL), cs.Mirrored(ALICE, BOB, CAROL)
NARROW, WIDE = cs.fixed64(24, 16), cs.fixed128(24, 40)

_random = np.random.default_rng(0)
X, Y = (np.round(_random.standard_normal((4, 6)) * 3 * 256) / 256 for _ in range(2))
POSITIVE, WHOLE = np.abs(X) + 0.125, _random.integers(-6, 6, (4, 6))
LABELS, IMAGES = np.array([0, 5, 2, 2]), _random.integers(-8, 8, (2, 2, 4, 4)) / 4


def protected(function, output=CAROL, dtype=NARROW, **options):
    """Inputs come from alice and bob in turn."""
    diagram = cs.trace(function)
    inputs = [(ALICE, BOB)[k % 2] for k in range(diagram.inputs)]
    return cs.mpc.protect(diagram, inputs=inputs, output=output, on=TRIO, dtype=dtype, **options)


unchecked = partial(protected, check=False)


def _counting(x):
    return cs.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * c[1] * 0.125), (0, x))[1]


def _branching(x):
    flag = np.sum(cs.arange(x.shape[0])) > 2
    return cs.cond(flag, lambda v: v * v, lambda v: cs.relu(v), x)


CASES = {
    "share and reveal": (lambda x: x, X),
    "arithmetic": (lambda x, y: x + y - x * y * 0.3 + 1 - x / 7, X, Y),
    "broadcast": (lambda x, y: (x * x)[:1] * y + (y * y)[:, :1], X, Y),
    "matmul": (lambda x, y: (x @ y.T, x[0] @ y[1], np.ones((2, 4)) @ x), X, Y),
    "long matmul": (lambda x, y: x @ y, *(_random.integers(-9, 9, s) / 8 for s in ((4, 600), (600, 4)))),
    "convolution": (lambda x, w: cs.conv2d(x, w, padding=1), IMAGES, IMAGES[:, :, :3, :3]),
    "comparisons": (lambda x, y: (x < y, x >= 1, x == y, x != x, x > 0, x <= x), X, Y),
    "bools": (lambda x, y: ((x < y) & (x > 0) | ~(y > 1), (x > 0).any(0), (x > 0).sum()), X, Y),
    "select": (lambda x, y: (np.where(x > y, x, y * 2), np.where(WHOLE > 0, x, y), cs.relu(x)), X, Y),
    "extremes": (lambda x: (x.max(1), x.argmax(1), x.argmin(0), np.minimum(x, 1), abs(x), np.sign(x)), X),
    "rounding": (lambda x: (np.floor(x), np.ceil(x), np.rint(np.floor(x) + 0.5), x.astype("int32")), X),
    "statistics": (lambda x: (x.mean(), x.var(0), x.cumsum(1), x[0, :3].prod()), X),
    "sorting": (lambda x: (np.sort(x), np.argsort(np.floor(x), axis=0)), X),
    "secret indices": (lambda x, k: np.take(x, k, axis=1), X, WHOLE[0]),
    "secret writes": (
        lambda x, k: cs.scatter(x, k, x[::-1] + 1, axis=1, mode="set"),
        X,
        np.array([2, -4, 0, 5, 2, 0]),
    ),
    "joins": (lambda x, y: np.concatenate([x, y * y, np.ones((1, 6))])[::-2], X, Y),
    "integers": (lambda i, k: (i * k + 3, i < k, (i * 50).astype("int8"), i**2), WHOLE, WHOLE[::-1]),
    "bytes": (lambda i, k: (i * k, i - k, i < k, ~i), WHOLE.astype("uint8"), WHOLE[::-1].astype("uint8")),
    "u64": (lambda i, k: (i * k, i < k), WHOLE.astype("uint64"), WHOLE[::-1].astype("uint64")),
    "division": (lambda x, y: x / y, X, POSITIVE * np.sign(Y)),
    "powers": (lambda x, y: (x**3, x**-0.5, (-x) ** y), POSITIVE, WHOLE % 4 - 1.0),
    "softmax": (cs.softmax, X * 5),
    "gelu": (cs.gelu, X),
    "gradient": (cs.grad(nn.cross_entropy), X, LABELS),
    "empty": (lambda x: cs.relu(x * x) + x.sum(), X[:0]),
    "scalars": (lambda x, y: cs.relu(x * y), X[0, 0], Y[0, 0]),
    "scan": (lambda x, y: cs.scan(lambda c, row: (cs.relu(c * row * 0.25) + 1, c), np.ones(6), x + y), X, Y),
    "while": (_counting, X),
    "cond": (_branching, X),
}
