"""The NumPy functions that wires understand, by name, and as the Array API's namespace."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from cospan.support.caches import LazyTable
from cospan.support.errors import TraceError


class NumpyFunction(Protocol):
    """A function of the library. Calling it only computes."""

    operands: list[str]
    variadic: bool

    def __call__(self, *args: Any, **options: Any) -> Any: ...

    def named(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by the names of their parameters."""

    def as_numpy(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Computes, and also writes and aliases as NumPy's function of this name does."""


FUNCTIONS: LazyTable[str, NumpyFunction] = LazyTable()
"""The library fills this table."""


_OBSTACLES = {
    "trim_zeros": "write at = np.flatnonzero(x), and x[at[0] : at[-1] + 1]",
    "apply_over_axes": "it loops in Python; use cs.vmap, or functions that take axis=",
    "piecewise choose": "use np.select or np.where",
    "insert": "use slices and np.concatenate",
    "array2string array_str array_repr save savez savetxt": "a wire has no value yet; return it as a result",
}
_INSTEAD = {name: advice for names, advice in _OBSTACLES.items() for name in names.split()}


SCIPY: dict[str, dict[str, Callable[..., object]]] = {}
"""By module and name, what a diagram has in place of a function of SciPy's."""


def in_place_of_scipy(function: object) -> Callable[..., object] | None:
    FUNCTIONS.complete()
    pairs = ((sys.modules.get(module), *pair) for module, own in SCIPY.items() for pair in own.items())
    return next((ours for module, name, ours in pairs if getattr(module, name, None) is function), None)


def untraceable(name: str) -> TraceError:
    advice = _INSTEAD.get(name, "write it with other NumPy functions, or declare it with cs.primitive")
    shown = f"np.{name}" if hasattr(np, name.partition(".")[0]) else name
    return TraceError(f"{shown} cannot be traced: {advice}")


def _function(name: str) -> NumpyFunction:
    if name not in FUNCTIONS:
        raise untraceable(name)
    return FUNCTIONS[name]


def forward(name: str, /, *args: Any, **options: Any) -> Any:
    """The value of a NumPy function, as an array of its own."""
    return _function(name)(*args, **options)


def call(name: str, /, *args: Any, **options: Any) -> Any:
    """A user's call of a NumPy function on wires."""
    return _function(name).as_numpy(name, args, options)


_FROM_NUMPY = frozenset(
    ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32",
     "float64", "complex64", "complex128", "e", "inf", "nan", "newaxis", "pi", "isdtype", "broadcast_shapes",
     "__array_api_version__", "__array_namespace_info__")
)  # fmt: skip
_ABOUT_DTYPES = ("finfo", "iinfo", "can_cast")


class _Namespace:
    """The functions that wires understand, with NumPy's dtypes and constants, for the Array API."""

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
        if name in ("linalg", "fft", "special") and not self._prefix:
            return _Namespace(f"{name}.")
        if name == "LinAlgError":
            return np.linalg.LinAlgError
        if name.startswith("_") or self._prefix + name not in FUNCTIONS:
            raise AttributeError(f"the namespace of wires has no {name!r}: see the reference of operations")
        return partial(call, self._prefix + name)


NAMESPACE = _Namespace("")
