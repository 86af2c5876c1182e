"""Find what the explorer tells of a box: its place in paths, its attributes, parameters and cost."""

from collections.abc import Mapping, Sequence

from cospan.analysis.cost import Cost
from cospan.draw import wording
from cospan.draw.flattening import Item, only_operation
from cospan.draw.sheet import Facts
from cospan.ir.op import Macro
from cospan.ir.structure import is_scope
from cospan.ir.traits import Trait
from cospan.passes.editing.marks import offered
from cospan.passes.editing.selection import Site
from cospan.support.errors import Origin
from cospan.types.tensors import Type

_UNLISTED = ("load", "call", "box", "deferred")


def facts_of(
    item: Item,
    operands: Sequence[str | None],
    params: Mapping[str, Type | None],
    cost: Cost | None,
    origin: Origin | None,
) -> Facts:
    op, site = item.op, Site(item.op, item.op, (), {})
    path = "" if is_scope(op) else site.path("")
    only = only_operation(item.typing.inner[0]) if op.kind == "call" and item.typing.inner else None
    is_opened = only is not None and isinstance(only.operation, Macro)
    marks = [*offered(item.checked.graph).get(item.position, ())]
    attributes = [] if op.has(Trait.LITERAL) or op.kind in _UNLISTED else wording.attributes(op, operands)
    if only is not None and is_opened:
        marks.append(f"{path}.{only.name}")
        attributes = wording.attributes(only, [None] * only.inputs)
    inside = site.inside("") if op.graphs else path
    prefix, is_library = site.prefix(item.prefix), is_opened or not op.graphs
    return Facts(path, inside, prefix, op.kind == "call", is_library, marks, attributes, params, cost, origin)
