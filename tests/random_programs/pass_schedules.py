"""Programs on one grid that meet the native schedules: seams, windows, blocks of rows, sorts and searches.

Their numbers are small and whole, so that any order of adding gives the same bits.
"""

import random
from contextlib import nullcontext

import numpy as np

import cospan as cs
from cospan.types.tensors import as_dtype
from tests.random_programs.pass_tiling import tiny_tiles
from tests.random_programs.passes import joins

_STEPS = [
    "np.roll({x}, {shift}, {axis})",
    "np.roll({x}, ({shift}, {near}), (0, 1)) + {y}",
    "np.roll({x}, {near}, {axis}) + np.roll({x}, -1, {axis}) - {x}",
    "np.roll({x}, {x}.shape[{axis}] // 2, {axis})",
    "np.roll({x}, {shift})",
    "np.pad({x}, {width}, mode='{mode}')[{window}]",
    "np.pad({x} + 1, {width}, mode='{mode}')[{window}] - np.pad({x} + 1, {width}, mode='{mode}')[{other}]",
    "np.pad({x}[1:-1, 2:] + {y}[2:, :-2], 1, constant_values=3)",
    "np.concatenate([{x}[:, :{cut}] * 2, {y}[:, {cut}:]], 1)",
    "np.concatenate([{x}[{cut}:], {y}[:1] + 1, {x}[1:{cut}]])",
    "np.concatenate([{x}, {y}], 1)[:, {parity}::2]",
    "np.concatenate([{x}, {y}.T.T])[::-2]",
    "np.roll({x}.T, {shift}, {axis}).T",
    "{x}[:, (np.arange(m) + {shift}) % m]",
    "{x}[np.clip(np.arange(n) + {near}, 0, n - 1)]",
    "{x}[:, np.arange(m) - 1]",
    "{x}[:, np.minimum(np.arange(m) + {cut}, m - 1)]",
    "{x}[:, ::-1] + {y}[::-1]",
    "np.lib.stride_tricks.sliding_window_view(np.pad({x}, ((0, 0), (2, 2))), 5, 1).max(-1)",
    "np.convolve({x}.ravel(), {y}[0, :3], '{extent}')[: n * m - 2].max() + {x}",
    "{x} - {y}.{fold}(0)",
    "{x} + {y}.{fold}(1, keepdims=True)",
    "{x} + ({x}.{fold}() - {x}.min())",
    "{x} + {x}.T @ ({x} @ {y}[0] % 3)",
    "{x} + ({x} @ {y}[1])[:, None] + {y}[:, 0] @ {x}",
    "np.cumsum({x}, {axis}, dtype={x}.dtype)",
    "np.sort({x}, {axis})",
    "np.sort({x}.ravel()).reshape(n, m)",
    "np.sort({x}, 1)[:, 1:3].max(1, keepdims=True) + {y}",
    "np.argsort({x}, {axis}, stable=True)",
    "np.argsort({x}, 1, stable=True)[:, -2:].sum(1, keepdims=True) + {y}",
    "np.searchsorted(np.sort({y}[0]), {x}, '{side}')",
    "{x}.argmax({axis}, keepdims=True) + {y}",
    "{x}.argmin() + {y}",
    "np.maximum.accumulate({x}, {axis}) - np.minimum.accumulate({y}, {axis})",
    "np.where(np.isin({x}, {y}[0] * 2), {x}, {y})",
    "np.stack([{x}, {y} + 1, {x} * 2], -1).reshape(n, -1)[:, 1 : m + 1]",
    "{x}.reshape(m, n).T + {y}",
    "np.stack([{x}, {y}], -1).transpose(2, 0, 1).reshape(n, -1)[:, m:]",
    "({x}[:, None, :3] * {y}.T[:, :3]).sum(-1)",
    "{x}[:, :12].argmin(1, keepdims=True) + {y}[:, -20:].{fold}(1, keepdims=True) + {x}",
    "{x} + {y}[{x} > {cut}].sum() + np.flatnonzero({y} % 2).sum()",
    "{x}[{y}.astype('i8') % n - 1, {x}.astype('i8') % 4] + {x}[:, {y}[0].astype('i8') % 4 - 2]",
    "np.stack([{x}.T, {y}.T], -1).transpose(1, 0, 2).copy().reshape(n, -1)[:, ::2]",
    "iterated({x}, {y})",
    "np.repeat({x}, 2, 1)[:, :m]",
    "np.stack([{x}[:, k : m - 2 + k] for k in range(3)]).max((0, 2))[:, None] + {y}",
]


def iterated(x, y):
    """Longer than one loop may be."""
    for _ in range(15):
        x, y = np.maximum(x, y) + 1, np.minimum(x + 2, 9) - np.minimum(y, 3 - x) // 2
    return x + y


def source_of(rng, dtype):
    lines, count = ["def program(v0, v1):", "n, m = v0.shape"], rng.randint(1, 5)
    for made in range(2, 2 + count):
        width = rng.randint(1, 3)
        starts = [rng.randint(0, 2 * width) for _ in range(4)]
        step = rng.choice(_STEPS).format(
            x=f"v{made - 1}",
            y=f"v{rng.randrange(made)}",
            axis=rng.randrange(2),
            shift=rng.randint(-40, 40),
            near=rng.randint(-2, 2),
            cut=rng.randint(1, 4),
            parity=rng.randrange(2),
            width=width,
            window="{0}:n + {0}, {1}:m + {1}".format(*starts),
            other="{2}:n + {2}, {3}:m + {3}".format(*starts),
            mode=rng.choice(["constant", "edge", "wrap", "reflect", "symmetric"]),
            extent=rng.choice(["full", "same", "valid"]),
            fold=rng.choice(["sum", "max", "min"]),
            side=rng.choice(["left", "right"]),
        )
        is_growing = any(word in step for word in ("sum", "@", "convolve", "arg", "search", "iterated"))
        lines.append(f"v{made} = (({step}) % 7).astype('{dtype}')" if is_growing else f"v{made} = {step}")
    return "\n    ".join([*lines, f"return v{count + 1}, v{rng.randint(2, count + 1)}"])


@joins(every=8, length=1)
def native_schedules(program):
    rng, numbers = random.Random(program.seed), np.random.default_rng(program.seed)
    dtype, names = rng.choice(["f4", "f8", "i4", "u1"]), {"np": np, "iterated": iterated}
    exec(source := source_of(rng, dtype), names)
    shape = rng.choice([4, 5, 37, 130]), rng.choice([4, 9, 33, 64, 150])
    declared = as_dtype(np.dtype(dtype))[
        tuple(rng.choice([size, cs.Dim(name, min=4)]) for name, size in zip("nm", shape))
    ]
    args = [numbers.integers(0, 7, shape).astype(dtype) for _ in range(2)]
    with rng.choice([tiny_tiles, nullcontext])():
        fast = cs.trace(names["program"], declared, declared).compile(declared, declared, threads=3)
        for got, wanted in zip(fast(*args), names["program"](*args), strict=True):
            np.testing.assert_array_equal(got, wanted, f"{declared} {shape}\n{source}", strict=True)
