"""Random programs on `[b, j, d]` that are plain NumPy, so a loop over rows can say what they mean."""

from typing import NamedTuple

import numpy as np

WIDTH, LONGEST = 4, 64


class Context(NamedTuple):
    other: object
    """An earlier value of the program, or the input itself when the lengths have changed since."""
    each: object
    """[b, WIDTH]: one vector a row."""
    weights: object
    """[WIDTH, WIDTH]"""
    table: object
    """[LONGEST, WIDTH]"""


def positions(x):
    return np.arange(x.shape[1], like=x)


def softmax(x, axis):
    e = np.exp(np.tanh(x))
    return e / e.sum(axis=axis, keepdims=True)


def heads(x):
    b, t, d = x.shape
    return x.reshape(b, t, 2, d // 2).transpose(0, 2, 1, 3)


def attention(x, c, causal=False):
    scores = heads(x @ c.weights) @ heads(c.other).transpose(0, 1, 3, 2)
    if causal:
        scores = np.where(positions(x)[:, None] >= positions(x)[None, :], scores, -3.0)
    return (softmax(scores, -1) @ heads(x)).transpose(0, 2, 1, 3).reshape(x.shape)


def flattened(x, c):
    b, t, d = x.shape
    return np.tanh(x.reshape(b * t, d) @ c.weights).reshape(b, t, d)


def batch_second(x, c):
    both = np.stack([x, np.sin(c.other)])
    return both[0] * both[1]


KEEPING_LENGTHS = {
    "elementwise": lambda x, c: np.tanh(x) * c.other + 1,
    "where": lambda x, c: np.where(x > 0.1, x, np.cos(c.other)),
    "per row": lambda x, c: x * c.each[:, None, :],
    "per feature": lambda x, c: x - c.weights[0],
    "linear": lambda x, c: x @ c.weights,
    "norm": lambda x, c: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.5),
    "row sum": lambda x, c: x * np.tanh(x.sum(1, keepdims=True)),
    "by length": lambda x, c: x / (x.shape[1] + 1) + x.sum(1, keepdims=True) / (x.shape[1] + 2),
    "softmax": lambda x, c: softmax(x, 1),
    "position": lambda x, c: x + np.sin(positions(x))[:, None],
    "position table": lambda x, c: x + np.tanh(np.take(c.table, positions(x), axis=0) @ c.weights),
    "table slice": lambda x, c: x * c.table[: x.shape[1]],
    "lookup": lambda x, c: x + np.take(c.table, np.argmax(x + np.arange(WIDTH) / 97, axis=-1), axis=0),
    "cumsum": lambda x, c: np.cumsum(x, axis=1) + np.cumsum(x, axis=2),
    "reverse": lambda x, c: x[:, ::-1] + x[:, :, ::-1],
    "sort": lambda x, c: np.sort(x + c.each[:, None, :] * positions(x)[:, None], axis=1),
    "features": lambda x, c: np.concatenate([x[:, :, 1:], c.other[:, :, :1]], axis=-1),
    "gram": lambda x, c: x @ np.tanh(x.transpose(0, 2, 1) @ c.other),
    "feature major": lambda x, c: (c.weights @ x.transpose(0, 2, 1)).transpose(0, 2, 1),
    "attention": attention,
    "causal attention": lambda x, c: attention(x, c, causal=True),
    "flattened": flattened,
    "batch second": batch_second,
    "ones": lambda x, c: x + np.ones_like(x).sum(1, keepdims=True),
}
CHANGING_LENGTHS = {
    "twice": lambda x, c: np.concatenate([x, np.sin(c.other)], axis=1),
    "prefix": lambda x, c: np.concatenate([c.each[:, None, :], x], axis=1),
    "truncate": lambda x, c: x[:, :3],
    "tail": lambda x, c: x[:, 1:],
    "unfold": lambda x, c: np.concatenate([x, c.other], axis=-1).reshape(x.shape[0], 2 * x.shape[1], WIDTH),
}
STEPS = KEEPING_LENGTHS | CHANGING_LENGTHS


def random_names(rng, count):
    names = list(rng.choice(list(KEEPING_LENGTHS), count))
    for _ in range(rng.integers(3)):
        names.insert(rng.integers(len(names) + 1), rng.choice(list(CHANGING_LENGTHS)))
    return [str(name) for name in names]


def program_of(names):
    def program(x, each, weights, table):
        other = x
        for name in names:
            x, other = STEPS[name](x, Context(other, each, weights, table)), x
            if name in CHANGING_LENGTHS:
                other = x
        return x

    return program


def random_arguments(rng, lengths):
    rows = [rng.normal(size=(length, WIDTH)) for length in lengths]
    return rows, *(rng.normal(size=(count, WIDTH)) for count in (len(lengths), WIDTH, LONGEST))


def by_rows(program, rows, each, weights, table):
    return [program(row[None], each[r : r + 1], weights, table)[0] for r, row in enumerate(rows)]
