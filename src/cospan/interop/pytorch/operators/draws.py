"""The random operators that a module may use as it trains."""

from collections.abc import Callable
from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.library.basics import widened, working
from cospan.library.stateful import seed_in_training
from cospan.types.tensors import TensorType, f64

DRAWS = "draws random numbers even as it evaluates, which a diagram does only from a seed"


def _draw(kind: str, out: TensorType, **options: Any) -> Wire:
    return emit(kind, seed_in_training(), shape=out.shape, **options)


def _uniform(out: TensorType, to: float = 1.0, **given: Any) -> Wire:
    return _draw("uniform", out, low=float(given.get("from", 0)), high=float(to), dtype=out.dtype)


def _normal(out: TensorType, mean: Any = 0.0, std: Any = 1.0, **_: Any) -> Wire:
    noise: Wire = _draw("normal", out, dtype=working(out.dtype)) * std + mean
    return noise


def _bernoulli(out: TensorType, self: Wire, p: Any = None, **_: Any) -> Wire:
    return emit("less", _draw("uniform", out, dtype=f64), widened(self) if p is None else p)


def _integers(out: TensorType, high: Any, low: Any = 0, **_: Any) -> Wire:
    return _draw("integers", out, low=low, high=high)


IN_TRAINING: dict[str, Callable[..., Wire]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional"), _normal),
    **dict.fromkeys(("randint", "randint_like"), _integers),
    "bernoulli": _bernoulli,
    "randperm": lambda out, n, **_: emit("permutation", seed_in_training(), n=n),
}
"""Each takes the type of the result, and the operator's arguments by name."""
