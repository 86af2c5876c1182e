"""Write api.md from the docstrings: `python docs/reference.py`. A test fails when the page is out of date."""

import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from cospan.api.operation import Operation

PAGE = Path(__file__).with_name("api.md")
MODULES = {
    "cospan": "diagrams",
    "cospan.nn": "diagrams",
    "cospan.optim": "training",
    "cospan.datasets": "training",
    "cospan.models": "models",
    "cospan.domains": "domains",
    "cospan.mpc": "secure",
    "cospan.interop.onnx": "onnx",
    "cospan.interop.dask": "dask",
}
"""Each public module, and the page that introduces it."""

MADE_BY_COSPAN = {
    *("Compiled", "Diagram", "DType", "Encoder", "LanguageModel", "Node", "Picture", "Protocol", "Ranges"),
    *("Jitted", "Shares", "Signature", "Wire"),
}
"""Classes whose constructors are private."""

INTRODUCTION = """# API reference

These names are public, with the [operations](operations.md) such as `cs.add`. Programs that use them keep
working in later releases. Everything else in the package is private, and so is the constructor of a class
that is shown with no arguments. `help(name)` has the full text, from which `python docs/reference.py` makes
this page."""


def arguments(value) -> str:
    """The signature, without `self` and the annotations."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return re.sub(r"<[^<>]*>", "…", str(inspect.Signature(bare)))


def row(name: str, value) -> str:
    is_function = inspect.isroutine(value) or (inspect.isclass(value) and not issubclass(value, Exception))
    is_function &= name not in MADE_BY_COSPAN
    summary = " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split())
    cells = f"`{name}{arguments(value) if is_function else ''}`", summary
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def members(name: str, owner: type) -> Iterator[str]:
    """The documented methods and properties that a class itself defines."""
    for member, value in vars(owner).items():
        is_member = inspect.isroutine(value) or isinstance(value, property | functools.cached_property)
        if is_member and not member.startswith("_") and value.__doc__:
            yield row(f"{name}.{member}", getattr(owner, member))


def section(module_name: str, page: str) -> str:
    module = importlib.import_module(module_name)
    lines = [f"## {module_name}", "", f"See [the manual]({page}.md).", "", "| Name | Meaning |", "|---|---|"]
    operations, constants = [], []
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
        value = getattr(module, name)
        if isinstance(value, Operation):
            operations.append(f"`{name}`")
        elif inspect.isclass(value):
            lines += [row(name, value), *members(name, value)]
        elif inspect.isroutine(value) or "__doc__" in getattr(value, "__dict__", ()):
            lines.append(row(name, value))
        else:
            constants.append(f"`{name}`")
    if also := constants + (operations if module_name != "cospan" else []):
        lines += ["", f"Also: {', '.join(also)}."]
    return "\n".join(lines)


def text() -> str:
    return "\n\n".join([INTRODUCTION, *(section(*item) for item in MODULES.items())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
