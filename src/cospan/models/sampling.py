"""Choosing the next token from logits."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan import CospanError


class Sampler:
    """Greedy, unless a temperature, `top_k`, `top_p` or `min_p` is given. They apply in that order."""

    def __init__(
        self,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        min_p: float | None = None,
        stream: int = 0,
    ) -> None:
        require_number("temperature", temperature, float, 0)
        require_number("top_k", top_k, int, 1)
        require_number("top_p", top_p, float, math.ulp(0), 1)
        require_number("seed", seed, int, 0)
        require_number("min_p", min_p, float, 0, 1)
        self.is_chosen = any(option is not None for option in (temperature, top_k, top_p, min_p))
        self.temperature = float(self.is_chosen) if temperature is None else temperature
        self.top_k, self.top_p, self.min_p = top_k, top_p, min_p
        self.random = np.random.default_rng(
            np.random.SeedSequence(seed, spawn_key=[stream] if stream else [])
        )

    def choices(self, logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The tokens that may be drawn, and their probabilities."""
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.argpartition(-logits, self.top_k - 1)[: self.top_k]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p is not None:
            order = np.argsort(-weights)
            totals = np.cumsum(weights[order])
            order = order[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
            tokens, weights = tokens[order], weights[order]
        if self.min_p is not None:  # The likeliest token has the weight 1.
            tokens, weights = tokens[weights >= self.min_p], weights[weights >= self.min_p]
        return tokens, weights / weights.sum()

    def __call__(self, logits: NDArray[Any]) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise CospanError("the model's logits are not finite: its weights may be damaged")
        if not self.temperature:
            return best
        tokens, probabilities = self.choices(logits)
        return int(self.random.choice(tokens, p=probabilities))


def require_number(name: str, value: Any, kind: type, least: float, most: float = math.inf) -> None:
    kinds = (int, np.integer) if kind is int else (int, float, np.integer, np.floating)
    fits = isinstance(value, kinds) and not isinstance(value, bool) and least <= value <= most
    if value is not None and not (fits and value < math.inf):
        what = "an integer" if kind is int else "a number"
        if least == math.ulp(0):
            span = "above 0" if most == math.inf else f"above 0 and at most {most}"
        else:
            span = f"from {least} up" if most == math.inf else f"from {least} to {most}"
        raise CospanError(f"{name} is {what} {span}, not {value!r:.80}")
