"""What a decoder's diagram takes and gives: the types of its tokens, its context, and its logits."""

import bisect
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from cospan import CheckError, Diagram, Dim, RecordType, Signature, TensorType, Wire, i64
from cospan.api.keywords import input_names
from cospan.frontend.tracing import trace_graph
from cospan.library.basics import broadcast, cast, shape_of
from cospan.types.dims import same, substitute
from cospan.types.patterns import is_generic
from cospan.types.tensors import has_rank

_ENDLESS = 1 << 40
_MASKS = {"attention_mask": "input_ids", "decoder_attention_mask": "decoder_input_ids"}


class Boundary(NamedTuple):
    signature: Signature
    types: list[TensorType]
    """Of one text, whose dim is bounded by the context, after that of an encoder-decoder's source."""
    logits: Diagram
    """The diagram with no other results."""
    vocabulary: int


def without_masks(diagram: Diagram) -> Diagram:
    """A model of transformers may also take masks for padding. A text has none, so they are all ones."""
    names = input_names(diagram.graph)
    masks = {mask: ids for mask, ids in _MASKS.items() if mask in names and ids in names}
    if not masks:
        return diagram
    types = dict(zip(names, diagram.check().inputs))
    kept = [name for name in names if name not in masks]

    def unpadded(*wires: Wire) -> list[Wire]:
        given = dict(zip(kept, wires))
        for mask, ids in masks.items():
            given[mask] = broadcast(cast(1, getattr(types[mask], "dtype", i64)), shape_of(given[ids]))
        return [given[name] for name in names]

    declared = [types[name] for name in kept]
    return (Diagram(trace_graph(unpadded, declared, definition=True)) >> diagram).typed(*declared)


def boundary_of(diagram: Diagram, params: Mapping[str, object], context: int | None) -> Boundary:
    general = None
    with suppress(CheckError):  # It may wait for its types. Any other error comes again below.
        general = diagram.check(params=params)
    declared = general.inputs if general else [None] * diagram.inputs
    own = [size.max for size in getattr(declared[-1], "shape", ())[-1:] if isinstance(size, Dim)]
    context = min(filter(None, [context, *own]), default=None)

    def tokens(limit: int | None) -> list[TensorType]:
        dims = Dim("s", min=1), Dim("t", min=1, max=limit)
        return [_tokens(type, dim) for type, dim in zip(declared, dims[-diagram.inputs :])]

    signature = diagram.check(*tokens(context), params=params)
    types = tokens(_longest(signature) or context)
    logits, (result, *others) = diagram, signature.outputs or [None]
    is_record = isinstance(result, RecordType) and "logits" in result.fields
    if is_record or others:
        result = signature.outputs[0].fields["logits"] if is_record else result

        def pick(first: Wire, *others: Wire) -> Wire:
            return first["logits"] if is_record else first

        logits = diagram >> Diagram(trace_graph(pick, signature.outputs, definition=True))
    shape = result.shape if isinstance(result, TensorType) and result.dtype.is_float else ()
    size = shape[-1] if shape else None
    if not isinstance(size, int) or not same(shape[:-1], tokens(context)[-1].shape):
        raise CheckError(f"a language model gives logits for each token, but this is {signature}")
    is_typed = general is not None and not any(map(is_generic, general.inputs))
    return Boundary(general if general and is_typed else signature, types, logits, size)


def _tokens(declared: object, dim: Dim) -> TensorType:
    if not isinstance(declared, TensorType):
        return i64[1, dim]
    is_vector = has_rank(declared.shape) and len(declared.shape) == 1
    return TensorType(declared.dtype if declared.dtype.is_integer else i64, (dim,) if is_vector else (1, dim))


def _longest(signature: Signature) -> int | None:
    """The longest text that the signature's upper bounds allow, if it has any."""

    def holds(left: object, right: object) -> bool:
        return not (isinstance(left, int) and isinstance(right, int)) or left <= right

    def fails(length: int) -> bool:
        return not all(holds(*(substitute(side, {"t": length}) for side in sides)) for sides in bounds)

    sides = [(each.left, each.right) for each in signature.conditions if each.kind == "at_most"]
    bounds = [pair for pair in sides if not holds(*(substitute(side, {"t": _ENDLESS}) for side in pair))]
    return bisect.bisect_left(range(1, _ENDLESS), True, key=fails) if bounds else None
