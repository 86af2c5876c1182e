"""The heavy kernels of language models, which short random programs seldom reach: each seed draws its own."""

import os
import random
from unittest import mock

import numpy as np

import cospan as cs
from cospan import f32, u8
from cospan.types.blocks import FORMATS
from cospan.types.tensors import as_dtype
from tests.api.test_quantizing import normal, random_blocks, unpacked
from tests.random_programs.passes import joins

_LENGTHS = (0, 1, 2, 3, 7, 9, 16, 17, 33, 50, 97, 130, 290)


def _guarded(draw):
    return mock.patch.dict(
        os.environ, COSPAN_GUARD_PAGES=draw.choice(["after", "before"]) * (os.name == "posix")
    )


@joins(every=40)
def native_attention(program):
    draw, numbers = random.Random(program.seed), np.random.default_rng(program.seed)
    size, value_size, dtype = draw.choice([(5, 19, "f4")] * 6 + [(32, 16, "f4"), (6, 4, "f8"), (8, 8, "f2")])
    options = {
        "causal": draw.random() < 0.5,
        "window": draw.choice([None, None, 1, 40]),
        "softcap": draw.choice([None, None, 2.0]),
    }
    heads, groups = draw.choice([((), ()), ((2,), (2,)), ((3,), ()), ((2, 3), (2, 1)), ((2, 3), (1, 3))])
    mask = draw.choice([None, ("?", "s"), ("?", "ts"), ("?", "t1"), (dtype, "ts")])
    is_symbolic, swaps = draw.random() < 0.5, draw.random() < 0.3

    def attend(q, k, v, *mask):
        mixed = cs.attention(q, k.swapaxes(-1, -2) if swaps else k, v, *mask, **options)
        return np.moveaxis(mixed, -2, 0).reshape(q.shape[-2], int(np.prod(heads)) * value_size)

    shapes = [
        (*heads, "t", size),
        (*groups, *(("s", size)[:: -1 if swaps else 1])),
        (*groups, "s", value_size),
    ]
    shapes += [tuple(1 if axis == "1" else axis for axis in mask[1])] if mask else []
    dtypes, compiled = [dtype] * 3 + [mask and mask[0]], None
    diagram = cs.trace((lambda q, k, v, mask: attend(q, k, v, mask)) if mask else attend)
    with _guarded(draw), np.errstate(all="ignore"):
        for _ in range(4 if is_symbolic else 1):
            sizes = {"t": draw.choice(_LENGTHS), "s": draw.choice(_LENGTHS)}
            args = [numbers.normal(size=[sizes.get(axis, axis) for axis in shape]) for shape in shapes]
            for port, arg in enumerate(args):
                if arg.size and draw.random() < 0.15:  # A product of -inf would pass for a mask.
                    strange = [np.nan, np.inf, -np.inf] if port > 1 else [np.nan]
                    arg.flat[draw.randrange(arg.size)] = draw.choice(strange)
            args = [arg > -0.3 if own == "?" else arg.astype(own) for arg, own in zip(args, dtypes)]
            types = [as_dtype(a.dtype)[s] for a, s in zip(args, shapes)]
            compiled = compiled or diagram.compile(*(types if is_symbolic else args), threads=3)
            np.testing.assert_allclose(compiled(*args), diagram(*args), atol=4e-3 if dtype == "f2" else 1e-5)


@joins(every=40)
def native_quantised_product(program):
    draw = random.Random(program.seed)
    format, is_bound = draw.choice(["q4_0"] * 6 + [*FORMATS]), draw.random() < 0.7
    count, columns = draw.choice([1, 2, 3, 9]), draw.choice(_LENGTHS[2:])
    packed, depth = random_blocks(format, columns, count=count), count * FORMATS[format].size
    use = draw.choice(
        [
            lambda x, w: x @ w.T,
            lambda x, w: (w @ x.T).T * 2 + 1,
            lambda x, w: np.maximum(x[:, ::-1] @ w[1:].T, 0),
            lambda x, w: np.stack([x, -x]) @ w[::2].T,
            lambda x, w: x[:, -FORMATS[format].size :] @ w[:, -FORMATS[format].size :].T,
        ]
    )
    diagram = cs.trace(lambda x, w: use(x, cs.dequantize(w, format=format)))
    diagram = cs.Id() @ cs.Load("w", u8[packed.shape]) >> diagram if is_bound else diagram
    given, params = ([], {"w": packed}) if is_bound else ([packed], None)
    with _guarded(draw):
        compiled = diagram.compile(f32["m", depth], *given, params=params, threads=3)
        for rows in draw.sample(_LENGTHS, 4):
            x = normal(rows, depth)
            wanted = use(x.astype("f8"), unpacked(packed, format))
            np.testing.assert_allclose(compiled(x, *given), wanted, atol=1e-5 * abs(wanted).max(initial=1))
