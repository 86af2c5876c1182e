"""Importing an optional dependency, or saying how to install it."""

import importlib
import re
from types import ModuleType

from cospan.support.errors import CospanError


class MissingExtra(CospanError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, *, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(f"this needs {error.name}; install it with: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """Names the packages themselves, since cospan is on no index."""
    from importlib import metadata

    try:
        lines = metadata.requires("cospan") or []
    except metadata.PackageNotFoundError:
        return f'pip install ".[{extra}]", in the clone of cospan'
    wanted = [line.partition(";")[0].strip() for line in lines if re.search(f"extra == .{extra}.$", line)]
    return "pip install " + " ".join(f'"{package}"' for package in wanted)
