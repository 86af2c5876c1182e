"""The boxes that editing puts into a model: patches, attention in stages, and low-rank adapters."""

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.library.basics import (
    agree,
    broadcast,
    cast,
    choice,
    count,
    dtype_of,
    float_dtype,
    last_axes,
    number,
    ranked,
    reshape,
    shape_of,
    working,
)
from cospan.library.neural import masked_scores, masked_softmax
from cospan.support.errors import suggestion
from cospan.types.dims import product as size_of
from cospan.types.dims import same
from cospan.types.tensors import RecordType, TensorType


@definition
def patch(old: Wire, values: Wire, *, path: str) -> Wire:
    """The value at `path`, as if it had been assigned to all of `old`."""
    if isinstance(values.type, TensorType) and values.type.is_generic:
        raise NeedsRank("its patches", (values.type, RecordType({path: old.type})))
    if not isinstance(values.type, RecordType):
        raise Mismatch(f"needs a dict by path, as in {{{path!r}: value}}, but gets {values.type}", 1)
    fields = values.type.fields
    if path not in fields:
        wider = RecordType(fields | {path: old.type})
        raise Mismatch(f"finds no value for {path!r}{suggestion(path, fields)}", 1, pair=(values.type, wider))
    new = values[path]
    if new.type == old.type:
        return new
    cause = f"needs {old.type} for {path!r}, but gets {new.type}"
    if isinstance(new.type, RecordType) or not isinstance(old.type, TensorType):
        raise Mismatch(cause, 1)
    if len(ranked(new)) > len(ranked(old)):
        raise Mismatch(cause, 1)
    for size, wanted in zip(ranked(new)[::-1], ranked(old)[::-1]):
        try:
            agree(wanted if same(size, 1) else size, wanted, "a size of", 1)
        except Mismatch as error:
            error.cause = cause
            raise
    return broadcast(emit("cast_same_kind", new, dtype=dtype_of(old)), shape_of(old))


def _is_grouped(keys: Wire) -> bool:
    """Keys of `[batch, groups, 1, t, width]` serve several heads of queries each."""
    return len(ranked(keys)) >= 5 and same(ranked(keys)[-3], 1)


def _ungrouped(x: Wire, keys: Wire) -> Wire:
    if not _is_grouped(keys) or len(ranked(x)) < 5:
        return x
    *batch, groups, each, rows, columns = ranked(x)
    return reshape(x, (*batch, groups * each, rows, columns))


@definition
def merge_groups(x: Wire, keys: Wire) -> Wire:
    """An operand or a result of attention, with all its heads on one axis."""
    return _ungrouped(x, keys)


@definition
def split_groups(x: Wire, like: Wire, keys: Wire) -> Wire:
    """Undoes `merge_groups` of `like`."""
    if not _is_grouped(keys) or len(ranked(like)) < 5:
        return x
    return reshape(x, (*ranked(x)[:-3], *ranked(like)[-4:-2], *last_axes(x, 2)))


@definition
def attention_scores(
    q: Wire,
    k: Wire,
    mask: Wire | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Wire:
    dtype = working(float_dtype(q, k))
    return _ungrouped(masked_scores(cast(q, dtype), cast(k, dtype), mask, causal, scale, window, softcap), k)


@definition
def attention_pattern(scores: Wire) -> Wire:
    return masked_softmax(scores)


@definition
def attention_heads(pattern: Wire, q: Wire, k: Wire, v: Wire) -> Wire:
    """The queries and the keys give only the result's dtype, and the grouping of its heads."""
    agree(last_axes(v, 2, port=3)[0], last_axes(pattern, 2)[1], "as many values as keys,", 3)
    if _is_grouped(k):
        *batch, heads, rows, columns = ranked(pattern)
        each = ranked(q)[-3] if len(ranked(q)) > 2 else 1
        pattern = reshape(pattern, (*batch, heads // each, each, rows, columns))
    dtype = float_dtype(q, k, v)
    return cast(cast(pattern, working(dtype)) @ cast(v, working(dtype)), dtype)


def _scale(down: Wire, alpha: float, stacked: int = 0) -> float:
    rank = ranked(down)[stacked] if len(ranked(down)) > stacked else None
    if not isinstance(rank, int) or not rank:
        raise Mismatch(f"needs an adapter of a known rank, but gets {down.type}", None)
    return float(number("alpha", alpha)) / rank


@definition
def lora(
    x: Wire, weight: Wire, down: Wire, up: Wire, bias: Wire | None = None, *, product: str, alpha: float
) -> Wire:
    """A product with a weight, and beside it one through `down` of `[rank, in]` and `up` of `[out, rank]`."""
    choice("product", product, ("linear", "matmul", "dot", "gather"))
    if product == "gather":  # `x` picks rows, as a one-hot product would.
        y, narrow = emit("gather", weight, x), emit("gather", emit("transpose", down), x)
    else:
        y, narrow = emit(product, x, weight, *([] if bias is None else [bias])), emit("linear", x, down)
    return cast(y + emit("linear", narrow * _scale(down, alpha), up), dtype_of(y))


@definition
def lora_weight(weight: Wire, down: Wire, up: Wire, *, alpha: float, stacked: int = 0) -> Wire:
    """A weight of `[out, ...]`, or a stack of such, with its adapter added."""
    scale, lead = _scale(down, alpha, count("stacked", stacked)), ranked(down)[: stacked + 1]
    rows = reshape(down * scale, (*lead, size_of(ranked(weight)[stacked + 1 :])))
    change = reshape(up, (*ranked(weight)[: stacked + 1], lead[-1])) @ rows
    return cast(weight + reshape(change, ranked(weight)), dtype_of(weight))
