"""Secrets that cross the boundary of a run in one process: the shares of a result, and dealing a value."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from cospan.backends.numpy.interpreter import Interpreter
from cospan.dialects.fixed.encoding import encode
from cospan.dialects.fixed.words import Word, limb_dtypes
from cospan.dialects.secure.lowering.values import Slot
from cospan.dialects.secure.messages import fresh_key, key_stream
from cospan.dialects.secure.running.segments import Array
from cospan.ir.builder import Builder
from cospan.support.errors import CheckError
from cospan.types.fixed import Fixed
from cospan.types.placements import Host
from cospan.types.tensors import DType, TensorType, as_dtype, bool_


class Shares:
    """A result that stayed secret. Pass it to another placed diagram, or to `cs.mpc.reveal(host)`."""

    def __init__(
        self, type: TensorType, format: Fixed, slots: Sequence[Slot], arrays: Sequence[Array]
    ) -> None:
        self.type = type
        self.format = format
        """The fixed-point dtype that the shares add up to."""
        self._holders, self._arrays = [holders for _, holders in slots], tuple(arrays)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype.numpy

    def held_by(self, party: Host | str) -> list[Array]:
        """Copies of the arrays that one party has."""
        name = party.name if isinstance(party, Host) else party
        return [np.array(array) for array, holders in zip(self._arrays, self._holders) if name in holders]

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        remedy = "open it with cs.mpc.reveal(host)(shares), or compute on it with .on(...)"
        raise CheckError(f"a value of type {self.type} is secret: {remedy}")

    def __repr__(self) -> str:
        encoded = f", in {self.format}" if self.type.dtype.is_float else ""
        return f"<shares of {self.type}{encoded}>"


def arrays_of(shares: Shares, type: TensorType, format: Fixed, what: str) -> Sequence[Array]:
    """The arrays for an input's slots, if the shares are of the kind that it takes."""
    if (shares.type.dtype, shares.type.placement) != (type.dtype, type.placement):
        raise CheckError(f"{what} must be {type}, but is shares of {shares.type}")
    if shares.format != format:
        raise CheckError(f"{what} must be shared in {format}, but is shared in {shares.format}")
    return shares._arrays


def is_true(verdict: Array | Shares) -> bool:
    return bool(reduce(np.bitwise_xor, verdict._arrays) & 1 if isinstance(verdict, Shares) else verdict)


def deal(array: Array, type: TensorType, format: Fixed, what: str) -> Sequence[Array]:
    """Fresh shares of a value that the caller has in the clear, as the arrays for its slots."""
    builder, key, boolean = Builder(), fresh_key(), type.dtype is bool_
    value = builder.input(TensorType(as_dtype(array.dtype), array.shape))
    word = encode(value, format, what) if type.dtype.is_real else Word.of(value, 8 if boolean else 64)
    noise: list[Array] = []

    def uniform(dtype: DType) -> Any:
        noise.append(key_stream(key, len(noise), array.shape, dtype))
        return builder.input(TensorType(dtype, array.shape))

    masks = [Word(*map(uniform, limb_dtypes(word.bits))) for _ in type.placement.parties[1:]]
    rest = reduce(Word.__xor__ if boolean else Word.__sub__, masks, word)
    return [*noise, *Interpreter(builder.finish(rest.limbs))([array, *noise])]
