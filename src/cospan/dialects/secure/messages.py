"""The boxes of one party's diagram that are not arithmetic: messages, and randomness shared by a key."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.ir.op import REQUIRED
from cospan.ir.type_rules import Mismatch, Use, primitive
from cospan.support.extras import require
from cospan.types.tensors import DType, TensorType, Type, as_dtype, u8

TOKEN = TensorType(u8, (0,))
"""A wire with no content. Sends and receives pass it on, which orders them and keeps them alive."""

KEY = TensorType(u8, (16,))

_ZEROS = memoryview(bytes(1 << 16))


def fresh_key() -> NDArray[np.uint8]:
    return np.frombuffer(os.urandom(16), np.uint8)


def key_stream(key: NDArray[np.uint8], stream: int, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    """AES-128 in counter mode. The top half of each counter block is the stream's number."""
    ciphers = require("cryptography.hazmat.primitives.ciphers", extra="mpc")
    mode = ciphers.modes.CTR(stream.to_bytes(8, "big") + bytes(8))
    encrypt = ciphers.Cipher(ciphers.algorithms.AES(key.tobytes()), mode).encryptor().update_into
    array = np.empty(shape, dtype.numpy.newbyteorder("<"))
    target = array.reshape(-1).view(np.uint8).data
    for start in range(0, array.nbytes, len(_ZEROS)):
        encrypt(_ZEROS[: array.nbytes - start], target[start:])
    return array.astype(dtype.numpy, copy=False)


def _drawing(stream: int, shape: tuple[int, ...], dtype: DType) -> Callable[..., Any]:
    return lambda key: key_stream(key, stream, shape, dtype)


def _require(type: Type, wanted: TensorType, what: str) -> None:
    if type != wanted:
        raise Mismatch(f"needs {what} as its first input, but gets {type}", 0, wanted)


@primitive("key_stream", 1, _drawing, stream=REQUIRED, shape=REQUIRED, dtype=REQUIRED)
def _key_stream(use: Use, key: Type) -> Type:
    _require(key, KEY, "a key")
    use.attrs["dtype"] = dtype = as_dtype(use["dtype"])
    if not dtype.is_unsigned or type(use["stream"]) is not int or not 0 <= use["stream"] < 2**64:
        raise Mismatch("needs an unsigned dtype, and a stream number of 64 bits", None)
    return TensorType(dtype, [use.size("shape", size) for size in use["shape"]])


@primitive("send", None, to=REQUIRED)
def _send(use: Use, token: Type, *values: Type) -> Type:
    _require(token, TOKEN, "the token")
    return TOKEN


@primitive("receive", 1, None, lambda attrs: 1 + len(attrs["dtypes"]), sender=REQUIRED, dtypes=(), shapes=())
def _receive(use: Use, token: Type) -> tuple[Type, ...]:
    _require(token, TOKEN, "the token")
    if len(use["dtypes"]) != len(use["shapes"]):
        raise Mismatch("needs a shape for each dtype", None)
    shapes = [[use.size("shapes", size) for size in shape] for shape in use["shapes"]]
    return TOKEN, *map(TensorType, map(as_dtype, use["dtypes"]), shapes)
