"""Importing this declares every operation, since a file or a pickle may name any of them."""

from collections.abc import Callable
from typing import TypeVar

from cospan import library  # noqa: F401
from cospan.dialects.secure import messages, placing  # noqa: F401
from cospan.library import networks  # noqa: F401
from cospan.passes import batching, derivatives, parameters, training  # noqa: F401

T = TypeVar("T")


def unpickled(make: Callable[..., T], *args: object) -> T:
    """Pickle imports a function's module before it reads the arguments, which here hold operations."""
    return make(*args)
