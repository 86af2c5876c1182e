"""The library's table of NumPy expressions, and further ones, as f64 diagrams with arguments to try."""

import numpy as np

import cospan as cs
from cospan import nn
from cospan.frontend.control import flat
from cospan.types.tensors import as_dtype
from tests.library.cases import CASES as NUMPY_CASES

_OURS = """
ab        | cs.relu(x), cs.leaky_relu(x), cs.elu(x), cs.softplus(x), cs.sigmoid(x), cs.silu(x), cs.erf(x)
ab        | cs.gelu(x), cs.gelu(x, approximate="tanh"), cs.rsqrt(abs(x)), 2.0**x, x**2, x**1, x**0, x / 3
abc       | cs.softmax(x), cs.softmax(x, axis=(0, 2)), cs.log_softmax(x, axis=1)
abc       | cs.logsumexp(x), cs.logsumexp(x, axis=1), cs.logsumexp(x, axis=(0, -1), keepdims=True)
_         | cs.softmax(x, axis=None), cs.logsumexp(x), cs.relu(x), cs.norm(x[None])
abc c c   | cs.layer_norm(x, y, z), cs.layer_norm(x), cs.layer_norm(x, None, z), cs.rms_norm(x, y)
abc bc bc | cs.layer_norm(x, y, z), cs.rms_norm(x, y), cs.rms_norm(x)
abc dc d  | cs.linear(x, y, z), cs.linear(x, y)
dab dcb dce | cs.attention(x, y, z), cs.attention(x, y, z, causal=True)
ab cb ac  | cs.attention(x, y, y, z), cs.attention(x, y, y, z > 0)
a4 a2     | cs.rotary(x, y), cs.merge_heads(cs.split_heads(x, heads=2))
a255 3232 3 | cs.conv2d(x, y, z, padding=1), cs.conv2d(x, y, stride=2), cs.conv2d(x, y, dilation=2)
a4c 222   | cs.conv1d(x, y, groups=2, padding=1), cs.conv1d(x, y, groups=2, stride=2)
a2bc      | cs.max_pool2d(x, 2), cs.avg_pool2d(x, 2, 1), cs.max_pool1d(x, 2, 1, 1)
ab k:c cb | cs.scatter(x, y, z), cs.scatter(x, y, z, mode="set")
ab k:ac ac | cs.scatter(x, y, z, axis=1, batch=1, mode="set"), cs.gather(x, y, axis=1, batch=1)
a5 a2 k:_ | cs.update_slice(x, y, z + 2, axis=1), cs.update_slice(x, y, 1, axis=1)
a5 k:_    | cs.dynamic_slice(x, y + 2, size=2, axis=1), *cs.top_k(x, 2)
a9        | x[:, 1::3], x[:, 2::3], x[:, 4::3], x[:, 3:6:2], x[:, ::99], x[:, 7::-4]
4b        | x[0] * x[-1], x[0], x[2], x[1:3], x[np.array(-2)], x[:, 1]
a277      | cs.max_pool2d(x, 2), cs.avg_pool2d(x, 3, 2, 1)
a5        | x[:, ::2], x[:, 4:0:-2], x[:, :2] + x[:, 1:3], x[:, ::-1]
ab k:_    | cs.dropout(x, y), x * cs.normal(y, shape=x.shape, dtype=x.dtype)
ab3 k:ab  | nn.cross_entropy(x, y + 2 - (y > 0))
a4 k:a    | nn.cross_entropy(x, y + 2, ignore_index=1, label_smoothing=0.2, reduction="sum")
ab ab     | nn.cross_entropy(x, cs.softmax(y)), nn.binary_cross_entropy_with_logits(x, cs.sigmoid(y))
ab ab     | nn.mse_loss(x, y), nn.l1_loss(x, y), nn.huber_loss(x, y, delta=0.5, reduction="none")
ab b      | cs.cond(y.sum() > 0, lambda v: np.sin(v) * y, lambda v: v * v, x)
ab bb     | cs.cond(x.sum() > 0, lambda v: (np.tanh(v @ y), y), lambda v: (-v, y * y), x)
ab b b    | *cs.scan(lambda c, v: (np.tanh(c * z + v), c * v), y, x),
ab b      | *cs.scan(lambda c, v: (c * np.cos(v), None), y, x, reverse=True)[:1],
ab b      | cs.scan(lambda c, v: ((c[1] * v, np.sin(c[0]), c[2] + 1), c[1] * c[2]), (y, 1.0, 0), x)[1]
abc c     | cs.scan(lambda c, m: cs.scan(lambda d, v: (np.sin(d + v), d), c, m), y, x)[1]
ab _      | cs.scan(lambda c, v: (cs.cond(v[0] > 0, lambda: c * v[0], lambda: np.cos(c)), c), y, x)[1]
a b       | cs.scan(lambda c, _: (np.sin(c), None), x, cs.arange(y.shape[0]))[0]
"""

OURS = [
    (shapes.split(), source)
    for shapes, _, source in (line.partition("| ") for line in _OURS.strip().splitlines())
]
CASES = NUMPY_CASES + OURS

_SIZES = {"a": 3, "b": 4, "c": 5, "d": 2, "e": 6}


def arguments(rng, specs):
    """Floats lie away from 0 and 1, where many functions have kinks or poles."""
    arrays = []
    for spec in specs:
        family, _, letters = spec.rpartition(":")
        shape = [_SIZES[letter.lower()] if letter.isalpha() else int(letter) for letter in letters.strip("_")]
        if family in ("i", "k", "b"):
            arrays.append(np.asarray(rng.integers(-2, 2, shape), bool if family == "b" else int))
        else:
            arrays.append(np.asarray(rng.uniform(0.1, 0.9, shape) * rng.choice([-1, 1], shape)))
    return arrays


def prepared(specs, source):
    """The diagram with symbolic dims, and arguments at which it is finite; or None."""
    formula = eval(f"lambda {', '.join('xyz'[: len(specs)])}: ({source})", {"np": np, "cs": cs, "nn": nn})

    def function(*args):
        return tuple(flat(formula(*args)))

    drawn = arguments(np.random.default_rng(1), specs)
    types = [
        as_dtype(x.dtype)[[d if d.islower() else n for d, n in zip(spec.rpartition(":")[2], x.shape)]]
        for spec, x in zip(specs, drawn)
    ]
    try:
        diagram = cs.trace(function, *types)
        for change in (lambda x: x, abs, lambda x: abs(x) + 1):
            args = [change(x) if x.dtype.kind == "f" else x for x in drawn]
            if all(np.isfinite(y).all() for y in flat(diagram(*args))):
                return diagram, args
    except (cs.CospanError, IndexError):
        pass  # The table also has expressions that must be refused.
    return None
