"""Finding the diagram that a command line names: in a file, a pretrained model or a Python module."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cospan as cs
from cospan import CospanError
from cospan.support.errors import suggestion

_SUFFIXES = (".cospan", ".safetensors", ".onnx", ".pt2", ".gguf", ".py")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_model(target: str) -> bool:
    """Whether it is for `cs.models.load`: a folder, a GGUF file, or what can only be a name on the hub."""
    if os.path.exists(target):
        return os.path.isdir(target) or target.lower().endswith(".gguf")
    return bool(_HUB_NAME.fullmatch(target)) and not target.lower().endswith(_SUFFIXES)


def stem(target: str) -> str:
    """What to call a file that is made from it."""
    name = Path(os.path.abspath(target.rpartition(":")[2])).name
    return Path(name).stem if name.lower().endswith(_SUFFIXES) or not is_model(target) else name


def find(target: str) -> tuple[Any, dict[str, Any]]:
    """The diagram and its parameters."""
    module, _, name = target.rpartition(":")
    params: Mapping[str, Any]
    if is_model(target):
        model = cs.models.load(target)
        diagram, params = model.diagram, model.params
    elif os.path.exists(target) and target.lower().endswith(".pt2"):
        diagram, params = cs.from_torch(target)
    elif os.path.exists(target):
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
