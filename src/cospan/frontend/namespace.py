"""What `wire.__array_namespace__()` gives, so that code written for the Array API traces."""

from functools import partial
from typing import Any

import numpy as np

from cospan.frontend import numpy_calls
from cospan.frontend.dispatch import FUNCTIONS

_FROM_NUMPY = frozenset(
    ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32",
     "float64", "e", "inf", "nan", "newaxis", "pi", "isdtype", "broadcast_shapes", "__array_api_version__",
     "__array_namespace_info__")
)  # fmt: skip
_ABOUT_DTYPES = ("finfo", "iinfo", "can_cast")


class _Namespace:
    """The functions that wires understand, with NumPy's dtypes and constants."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.__name__ = f"cospan.{prefix}".rstrip(".")

    def __getattr__(self, name: str) -> Any:
        if name in _FROM_NUMPY:
            return getattr(np, name)
        if name in _ABOUT_DTYPES:
            return lambda *args: getattr(np, name)(
                *(x if isinstance(x, type) else getattr(x, "dtype", x) for x in args)
            )
        if name == "linalg":
            return _Namespace("linalg.")
        if name.startswith("_") or self._prefix + name not in FUNCTIONS:
            raise AttributeError(f"the namespace of wires has no {name!r}: see the reference of operations")
        return partial(numpy_calls.call, self._prefix + name)


NAMESPACE = _Namespace("")
