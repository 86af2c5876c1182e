"""The rotary frequencies that a config asks for, with their scaling.

They are in f32, step by step as the models were trained, since positions multiply any difference.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import FormatError, Wire
from cospan.models.config import Config

Frequencies = NDArray[np.float32]

IS_LONG = "is_long"
"""The layer that tells whether a text is turned at the long frequencies."""


@dataclass(frozen=True, eq=False)
class Rotary:
    """Turns the first `2 * len(frequencies)` features of each head, and multiplies them by `gain`.

    A text of more than `short` tokens is turned at the `long` frequencies, from its first token on.
    """

    frequencies: Frequencies
    context: int
    gain: float = 1.0
    short: int | None = None
    long: Frequencies | None = None

    def __call__(self, q: Wire, k: Wire) -> tuple[Wire, Wire]:
        places = cs.positions(q, axis=-2, limit=self.context)
        frequencies: Wire | Frequencies = self.frequencies
        if self.short is not None and self.long is not None:
            is_long = cs.trace(lambda places: (places >= self.short).any()).named(IS_LONG)
            frequencies = cs.where(is_long(places), self.long, self.frequencies)
        angles = cs.cast(places, dtype=cs.f32)[:, None] * frequencies
        return self._turned(q, angles), self._turned(k, angles)

    def _turned(self, x: Wire, angles: Wire) -> Wire:
        turned: Wire = cs.rotary(x, angles)
        if self.gain == 1:
            return turned
        is_turned = cs.positions(x) < 2 * len(self.frequencies)
        gained: Wire = turned * cs.where(is_turned, np.float32(self.gain), np.float32(1))
        return gained


def _linear(plain: Rotary, rope: Config, theta: float, trained: int) -> Rotary:
    return replace(plain, frequencies=plain.frequencies / rope.get("factor", float))


def _dynamic(plain: Rotary, rope: Config, theta: float, trained: int) -> Rotary:
    rope.get("factor", float)  # It acts only past the context.
    return plain


def _blended(plain: Rotary, kept: NDArray[np.floating], factor: float) -> Frequencies:
    return np.asarray(plain.frequencies * kept + plain.frequencies * (1 - kept) / factor, np.float32)


def _llama3(plain: Rotary, rope: Config, theta: float, trained: int) -> Rotary:
    factor, low, high = (rope.get(name, float) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = trained * plain.frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else np.where(turns > high, 1.0, 0.0)
    return replace(plain, frequencies=_blended(plain, kept, factor))


def _yarn(plain: Rotary, rope: Config, theta: float, trained: int) -> Rotary:
    factor, half = rope.get("factor", float, plain.context / trained), len(plain.frequencies)
    if theta == 1:
        raise FormatError(f"yarn in {rope.source} needs a rope_theta other than 1")
    low, high = (
        half * math.log(trained / (2 * math.pi * rope.get(name, float, turns))) / math.log(theta)
        for name, turns in (("beta_fast", 32.0), ("beta_slow", 1.0))
    )
    if rope.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * half - 1)
    kept = 1 - np.clip((np.arange(half, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    growth = 0.1 * math.log(max(factor, 1))
    over, under = rope.get("mscale", float, None), rope.get("mscale_all_dim", float, None)
    gain = (1 + growth * over) / (1 + growth * under) if over and under else 1 + growth
    context = max(plain.context, int(factor * trained))
    return Rotary(_blended(plain, kept, factor), context, rope.get("attention_factor", float, gain))


def _longrope(plain: Rotary, rope: Config, theta: float, trained: int) -> Rotary:
    def slowed(name: str) -> Frequencies:
        factors = np.array(rope.each(name, len(plain.frequencies), float), np.float32)
        return np.asarray(plain.frequencies / factors, np.float32)

    short, long = slowed("short_factor"), slowed("long_factor")
    factor = rope.get("factor", float, plain.context / trained)
    gain = rope.get("attention_factor", float, math.sqrt(1 + math.log(max(factor, 1), max(trained, 2))))
    if trained >= plain.context:
        return Rotary(short, plain.context, gain)
    return Rotary(short, plain.context, gain, trained, long)


_SCALINGS: dict[str, Callable[[Rotary, Config, float, int], Rotary]] = {
    "default": lambda plain, *_: plain,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def read_rotary(config: Config, options: dict[str, object] | None = None, *, partial: bool = False) -> Rotary:
    """`options` stand for the config's `rope_parameters`. A `partial` family may turn a part of each head."""
    if options is None:
        options = config.get("rope_parameters", dict, {})
        options = config.get("rope_scaling", dict, {}) or options
    rope = Config(options, f"the rope options in {config.source}")
    context, size = config.get("max_position_embeddings", int), head_size(config)
    if partial:
        part = rope.get("partial_rotary_factor", float, config.get("partial_rotary_factor", float, 1.0))
        size = int(size * min(part, 1))
    else:
        config.choose("partial_rotary_factor", 1)
        rope.choose("partial_rotary_factor", 1)
    if size % 2 or not 0 < size <= 1 << 16:
        raise FormatError(f"{config.source} turns {size} features of each head, which do not fit in pairs")
    theta = rope.get("rope_theta", float, config.get("rope_theta", float, 10000.0))
    frequencies = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    kind = rope.choose("rope_type" if options.get("rope_type") else "type", *_SCALINGS)
    trained = rope.get("original_max_position_embeddings", int, context)
    trained = config.get("original_max_position_embeddings", int, trained)
    rotary = _SCALINGS[kind](Rotary(frequencies.astype(np.float32), context), rope, theta, trained)
    rope.refuse_the_rest("type")
    return rotary


def head_size(config: Config) -> int:
    size: int = config.get("hidden_size", int) // config.get("num_attention_heads", int)
    return int(config.get("head_dim", int, size))
