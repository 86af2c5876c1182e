"""The labels of boxes: which attributes are written, and which are accepted on reading."""

from collections.abc import Callable
from typing import Any

from cospan.frontend.text.versions import VERSION, kind_of, name_of
from cospan.graph.hypergraph import Graph
from cospan.ir.data import as_data, restored, stored
from cospan.ir.op import REQUIRED, Op, Operation, Primitive, make_op, registry
from cospan.support.errors import FormatError, suggestion
from cospan.types.tensors import TensorType, Type

_GRAPHS = ("body", "if_true", "if_false", "test", "rule", "of", "opened", "rows")
"""The attributes that hold a definition, in any box that is not a primitive."""


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip("/"))


def _is_init(value: object) -> bool:
    match value:
        case tuple(("uniform" | "normal" | "constant", number)):
            return type(number) in (float, int)
    return False


def _is_spare(value: object) -> bool:
    def is_entry(entry: object) -> bool:
        match entry:
            case tuple((str(), str() | TensorType())):
                return True
        return False

    return isinstance(value, tuple) and all(map(is_entry, value))


_Form = tuple[Callable[[object], bool], str]
_NAME: _Form = (_is_name, "text that is not empty")
_FLAG: _Form = (lambda value: isinstance(value, bool), "True or False")
_TYPES: _Form = (
    lambda value: isinstance(value, tuple) and all(isinstance(part, Type) for part in value),
    "a tuple of types",
)
_FORMS: dict[str, dict[str, _Form]] = {
    "call": {
        "name": _NAME,
        "prefix": _NAME,
        "declared": _TYPES,
        "results": _TYPES,
        "spare": (_is_spare, "pairs of a path, and another path or a tensor type"),
        "layer": (lambda value: False, "never written"),
    },
    "load": {
        "path": _NAME,
        "type": (lambda value: isinstance(value, TensorType), "a tensor type"),
        "init": (_is_init, 'a pair such as ("normal", 0.02)'),
        "any_float": _FLAG,
        "optional": _FLAG,
        "buffer": _FLAG,
    },
    "box": {
        "name": _NAME,
        "takes": _TYPES,
        "gives": _TYPES,
        "deterministic": _FLAG,
        "adjoint": _FLAG,
        "latex": _NAME,
    },
    "scan": {"reverse": _FLAG},
}
"""What is used before any type rule sees it. Other attributes are judged when the diagram is checked."""


def written_attrs(op: Op) -> dict[str, Any]:
    """The attributes that differ from their defaults, in the order of their declaration."""
    return {
        name: stored(op[name]) if (op.kind, name) == ("box", "data") else op[name]
        for name, default in op.operation.defaults.items()
        if name in op.attrs and (default is REQUIRED or op.replace(**{name: default}) != op)
    }


def require_readable(op: Op) -> None:
    if op.kind == "deferred":
        raise FormatError(
            "it is Python code that waits for its argument types; declare them first, with .typed(...)"
        )
    if op.kind not in registry:
        raise FormatError("no operation is declared under that name")


def read_kind(name: str, version: int, definitions: list[str]) -> str:
    """The kind of the operation that a text of this version calls by this name."""
    kind = kind_of(name, version)
    if kind != "deferred" and kind in registry:
        return kind
    advice = "A user's own primitive has to be declared before the program is read"
    if kind != name and name in registry:
        ours = f"For cospan's {name}, start the text with 'cospan {VERSION}'"
        raise FormatError(f"in version {version} of the format, {name!r} is a user's. {advice}. {ours}")
    known = [name_of(other, version) for other in registry if other != "deferred"]
    hint = suggestion(name[:80], [*definitions, *known])
    raise FormatError(f"there is no operation or definition {name[:80]!r}{hint or '.'} {advice}")


def read_label(kind: str, inputs: int, outputs: int, attrs: dict[str, Any]) -> Op:
    """The label of a box with so many wires. Raises a CospanError for one that cannot be made."""
    operation = registry[kind]
    _require_forms(operation, attrs)
    if kind == "box" and attrs.get("data") is not None:
        attrs = attrs | {"data": as_data(restored(attrs["data"]))}
    op = make_op(operation, inputs, outputs, **attrs)
    gives = _results(op)
    if gives != outputs:
        raise FormatError(f"{op.name} gives {gives} result{'s' * (gives != 1)}, but is used for {outputs}")
    if kind == "call" and (takes := len(op["body"].inputs)) != inputs:
        raise FormatError(f"{op.name} takes {takes} input{'s' * (takes != 1)}, but gets {inputs}")
    for name, count in (("declared", inputs), ("takes", inputs), ("results", outputs), ("gives", outputs)):
        if name in _FORMS.get(kind, ()) and op[name] is not None and len(op[name]) != count:
            raise FormatError(f"{op.name} has {len(op[name])} types in {name}, for {count} wires")
    return op


def _require_forms(operation: Operation, attrs: dict[str, Any]) -> None:
    forms = _FORMS.get(operation.name, {})
    for name, value in attrs.items():
        if name in _GRAPHS and not isinstance(operation, Primitive) and not isinstance(value, Graph):
            raise FormatError(f"the attribute {name} of {operation.name} is the name of a definition")
        if name in forms and not forms[name][0](value) and value is not operation.defaults[name]:
            raise FormatError(f"the attribute {name} of {operation.name} is {forms[name][1]}")


def _results(op: Op) -> int:
    count = op.operation.outputs
    if isinstance(count, int):
        # A free box has any number, and the checker counts those of a box around a definition.
        is_free = op.kind == "box" or (op.graphs and not isinstance(op.operation, Primitive))
        return op.outputs if is_free else count
    try:
        return count(op.attrs)
    except (TypeError, ValueError, AttributeError):
        raise FormatError(f"the attributes of {op.kind} do not say how many results it has") from None
