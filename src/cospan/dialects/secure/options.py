"""A definition whose numeric options come on wires, so that they can be secret."""

from collections.abc import Callable, Sequence

from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit, emit_many
from cospan.graph.hypergraph import Graph
from cospan.ir.op import REQUIRED, Macro, Op, Operand, declare, flat, registry
from cospan.ir.structure import call_op
from cospan.ir.type_rules import Mismatch, as_tensor
from cospan.support.errors import CheckError, Origin
from cospan.types.tensors import UNKNOWN, Type

_PLACE = "?"


def _mapped(value: object, change: Callable[[object], object]) -> object:
    return tuple(_mapped(part, change) for part in value) if isinstance(value, tuple) else change(value)


def _refusal(kind: str, names: Sequence[str]) -> str:
    cause = f"cannot hide the {' and '.join(names)} of {kind}, which is a NumPy number and so a secret"
    return f"{cause}: if it may be public, convert it with float()"


def with_secret_options(
    op: Op, is_secret: Callable[[object], bool], load: Callable[[float], Wire], origin: Origin | None
) -> Op:
    """A box with the same wires and meaning, in which `load` gives the secret numbers."""
    parts = list(flat(tuple(op.attrs.values())))
    if not getattr(op.operation, "function", None) or any(isinstance(part, Operand) for part in parts):
        names = [name for name, value in op.attrs.items() if any(map(is_secret, flat(value)))]
        raise CheckError(f"protect {_refusal(op.name, names)}", origin)
    options = _mapped(tuple(op.attrs.items()), lambda part: _PLACE if is_secret(part) else part)

    def opened(*wires: Wire) -> list[Wire]:
        secrets = map(load, filter(is_secret, parts))
        return emit_many(_SECRET_OPTIONS, *wires, *secrets, name=op.kind, options=options, count=op.outputs)

    return call_op(trace_graph(opened, [UNKNOWN] * op.inputs, definition=True))


def _expand(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    definition, options = registry.get(op["name"]), list(flat((op["options"],)))
    start = len(types) - options.count(_PLACE)
    if not isinstance(definition, Macro) or not (function := definition.function) or start < 1:
        raise Mismatch(f"needs a definition and its operands, not {op['name']!r:.80}", None)
    pairs = op["options"] if isinstance(op["options"], tuple) else [None]
    if [pair[:-1] for pair in pairs if isinstance(pair, tuple)] != [(name,) for name in definition.defaults]:
        raise Mismatch(f"needs a name and a value for each option of {op['name']}", None)

    def opened(*wires: Wire) -> object:
        dtype = as_tensor(wires[0].type).dtype
        secrets = (emit("cast", x, dtype=dtype) if dtype.is_real else x for x in wires[start:])
        filled = {
            name: _mapped(value, lambda x: next(secrets) if x == _PLACE else x)
            for name, value in op["options"]
        }
        try:
            return function(*wires[:start], **filled)
        except Mismatch as error:
            if "needs a number" not in str(error) and "no value may decide" not in str(error):
                raise
            names = [name for name, value in op["options"] if _PLACE in flat(value)]
            raise Mismatch(_refusal(op["name"], names), None) from None

    return trace_graph(opened, types, definition=True)


_SECRET_OPTIONS = declare(
    Macro(
        "secret_options",
        None,
        lambda attrs: attrs["count"],
        {"name": REQUIRED, "options": REQUIRED, "count": 1},
        expand=_expand,
    )
)
"""The definition `name`. Each `_PLACE` in its options stands for one more input, after its operands."""
