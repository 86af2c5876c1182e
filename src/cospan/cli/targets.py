"""Finding the diagram that a command line names: in a file, or in a Python module."""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cospan as cs
from cospan import CospanError
from cospan.support.errors import suggestion


def find(target: str) -> tuple[Any, dict[str, Any]]:
    """The diagram and its parameters."""
    module, _, name = target.rpartition(":")
    params: Mapping[str, Any]
    if os.path.exists(target):
        diagram, params = (cs.from_onnx if target.lower().endswith(".onnx") else cs.load)(target)
    elif module and name.isidentifier():
        diagram, params = _member(imported(module), name)
    else:
        raise CospanError(f"there is no file {target}; a diagram in Python is named as module:name")
    if isinstance(diagram, cs.Diagram):
        return diagram, dict(params)
    return cs.trace(diagram), dict(params)


def imported(name: str) -> ModuleType:
    """A module by its name, looked for in this folder first, or by the path of its file."""
    folder, module = (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
    if not module or module.startswith(".") or (module != name and not os.path.isfile(name)):
        raise CospanError(f"there is no module {name}")
    sys.path.insert(0, str(folder.resolve()))
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise CospanError(f"there is no module {name}") from None
    if module != name and Path(found.__file__ or "").resolve() != Path(name).resolve():
        raise CospanError(f"{name} has the name of another module, {module}: rename the file")
    return found


def _member(module: ModuleType, name: str) -> tuple[Any, Mapping[str, Any]]:
    if not hasattr(module, name):
        raise CospanError(f"{module.__name__} has no {name!r}{suggestion(name, vars(module))}")
    match value := getattr(module, name):
        case (cs.Diagram() as diagram, Mapping() as params):
            return diagram, params
        case object(diagram=cs.Diagram() as diagram, params=Mapping() as params):
            return diagram, params
    if not callable(value):
        kinds = "a diagram, a function, a model or a pair (diagram, params)"
        raise CospanError(f"{module.__name__}:{name} is of type {type(value).__name__}, not {kinds}")
    return value, {}
