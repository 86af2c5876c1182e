"""Products with a side too short for a tile. Their numbers are small and whole, so sums are exact."""

import random

import numpy as np

import cospan as cs
from cospan.types.tensors import as_dtype
from tests.random_programs.passes import joins


def check_product(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype, long = rng.choice(["f4", "f8"]), rng.choice([0, 1, 65, 200, 512, 4097, 5120])
    few, short = rng.choice([1, 1, 2, 3, 4, 5]), rng.choice([4, 5, 8, 12, 16, 23, 32, 64, 70])
    source, *shapes = rng.choice(
        [
            ("x @ y", ("n", short), (short, few)),
            ("np.maximum(x @ y.T + y[:, 0], 0)", ("n", short), (few, short)),
            ("x[::-1, 1:] @ y[1:] + x[:, 0]", ("n", short), (short,)),
            ("x @ y", (2, "n", short), (2, short, few)),
            ("(x @ y).mT", (3, "n", short), (short, few)),
            ("x.T @ y", ("n", short), ("n", few)),
            ("x.T @ (x - y)", ("n", short), (short,)),
            ("x @ y.T", (few, "n"), (short, "n")),
            ("x @ y[::-1]", (short, "n"), ("n", few)),
        ]
    )
    function, declared = eval(f"lambda x, y: {source}"), rng.choice(["n", long])

    def sized(n, side=short):
        return [tuple({"n": n, short: side}.get(size, size) for size in shape) for shape in shapes]

    args = [numbers.integers(-3, 4, shape).astype(dtype) for shape in sized(long)]
    declared = sized(declared, rng.choice([short, short, cs.Dim("d", min=1)]))
    fast = cs.trace(function, *(as_dtype(np.dtype(dtype))[shape] for shape in declared)).compile()
    np.testing.assert_array_equal(fast(*args), function(*args), f"{source} at {sized(long)}", strict=True)


@joins(every=20)
def native_thin_products(program):
    check_product(program.seed)
