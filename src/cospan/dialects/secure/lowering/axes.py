"""The rules that move, pick and reduce the elements of shares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cospan.dialects.fixed.products import matmul
from cospan.dialects.fixed.rewriting import axes_of
from cospan.dialects.fixed.rules import LINEAR, adds, on_limbs
from cospan.dialects.fixed.words import Word
from cospan.dialects.secure.lowering.arithmetic import multiplied
from cospan.dialects.secure.lowering.context import ON_BOOLS, RuleContext, chosen, rule
from cospan.dialects.secure.lowering.values import Held, is_hidden, mapped, secret_of
from cospan.dialects.secure.protocols import bits, functions
from cospan.dialects.secure.protocols.numbers import Number
from cospan.dialects.secure.protocols.shares import Secret, Shared, combine
from cospan.ir.op import with_trait
from cospan.ir.traits import Trait
from cospan.types.dims import Size, product
from cospan.types.tensors import bool_

INDEX_PORTS = {"gather": 1, "scatter": 1, "update_slice": 2}


@rule(*LINEAR)
@ON_BOOLS.rule(*with_trait(Trait.LAYOUT))
def _linear(ctx: RuleContext, *args: Held) -> Held:
    """Each party does to its parts what the node does to values."""
    node, port = ctx.node, INDEX_PORTS.get(ctx.node.op.kind)
    if port is not None and is_hidden(args[port]):
        return _with_secret_indices(ctx, *args)
    data = [args[0]] if len(args) == 1 else [ctx.hidden(arg) for k, arg in enumerate(args) if k != port]
    secrets = [secret_of(operand) for operand in data]  # type: ignore[arg-type]

    def on_parts(*parts: Word | None) -> Word:
        operands: list[Any] = [secret.total([part]) for secret, part in zip(secrets, parts)]
        if port is not None:
            operands.insert(port, ctx.public(args[port]))
        return on_limbs(node, *operands)

    result = combine(secrets, on_parts)
    if not isinstance(data[0], Number):
        return result
    number = Number(result, data[0].fraction)
    return ctx.wrapped(number) if adds(node) else number


def _reshaped(x: Any, *shape: Size) -> Any:
    return mapped(x, lambda value: value.reshape(shape))


def _positions(x: Number, size: Size, ring: int = 64) -> Number:
    return Number(Shared.known_to_pair(Word.of(x.secret.circuit.arange(size), ring), x.secret.trio), 0)


def _with_secret_indices(ctx: RuleContext, x: Held, indices: Any, updates: Held | None = None) -> Held:
    """A product with one-hot rows, so the cost grows with the axis."""
    op = ctx.node.op
    if op.kind == "update_slice":
        raise ctx.refusal("cannot write from a secret start: write at an array of indices, or use np.where")
    table, axis, batch = ctx.number(x), op["axis"], op["batch"]
    shape = table.shape
    outer, middle, inner = map(product, (shape[:batch], shape[batch:axis], shape[axis + 1 :]))
    length = shape[axis]
    count = product(indices.shape[batch:])
    offsets = _reshaped(indices, outer, 1, count, 1) - _positions(indices, length)
    from_the_end = offsets + _positions(indices, length + 1).map(
        lambda w: w.map(lambda v: v.slice(0, length, 1))
    )
    hits = bits.is_zero(offsets.secret) + bits.is_zero(from_the_end.secret)
    one_hot = Number(bits.as_number(hits, table.secret.bits), 0).shared()
    if updates is None:
        return _reshaped(one_hot.product(_reshaped(table, outer, middle, length, inner), matmul), *ctx.shape)  # type: ignore[no-any-return]
    rows = _reshaped(ctx.number(updates), outer, middle, count, inner)
    if op["mode"] == "set":
        one_hot = _last_writers(hits, one_hot)
        written = one_hot.map(lambda word: word.sum([-2]).map(lambda v: v.reshape((outer, 1, length, 1))))
        table -= _reshaped(written * _reshaped(table, outer, middle, length, inner), *shape)
    added = mapped(one_hot, lambda value: value.transpose((0, 1, 3, 2))).product(rows, matmul)
    return ctx.wrapped(table + _reshaped(added, *shape))


def _last_writers(hits: Secret, one_hot: Number) -> Number:
    """Of the rows that point to one place, only the last."""
    later = one_hot.map(lambda word: word.sum([-2], True) - word.summed(lambda v: v.apply("cumsum", axis=2)))
    return Number(bits.as_number(hits * bits.is_zero(later.secret), one_hot.secret.bits), 0).shared()


def _along_last(ctx: RuleContext, x: Any, axes: Sequence[int]) -> Any:
    """The axes as one, which comes last."""
    others = [k for k in range(len(x.shape)) if k not in axes]
    shape = (*(x.shape[k] for k in others), ctx.count(product(x.shape[k] for k in axes)))
    return mapped(x, lambda value: value.transpose((*others, *axes)).reshape(shape))


def _tournament(entries: list[Any], play: Callable[[list[Any], list[Any]], list[Any]]) -> list[Any]:
    """Reduces the last axis by pairs of neighbours, in as many stages as its length has bits."""

    def part(start: int, size: int, step: int = 2) -> list[Any]:
        return [mapped(entry, lambda value: value.slice(-1, start, size, step)) for entry in entries]

    def followed(x: Any, y: Any) -> Any:
        secret = bits.joined(secret_of(x), secret_of(y), -1)
        return Number(secret, x.fraction) if isinstance(x, Number) else secret

    while (length := entries[0].shape[-1]) > 1:
        winners = [winner.shared() for winner in play(part(0, length // 2), part(1, length // 2))]
        entries = list(map(followed, winners, part(length - 1, 1, 1))) if length % 2 else winners
    return entries


def _best(ctx: RuleContext, entries: list[Number], greatest: bool) -> list[Number]:
    """The first entry decides, the others follow it, and the earlier of two equals wins."""

    def play(left: list[Number], right: list[Number]) -> list[Number]:
        later_wins = ctx.less(left[0], right[0]) if greatest else ctx.less(right[0], left[0])
        return [chosen(later_wins, y, x) for x, y in zip(left, right)]

    return _tournament(entries, play)


@rule("max", "min")
def _max(ctx: RuleContext, x: Number) -> Any:
    rows = _along_last(ctx, x, ctx.node.op["axis"])
    return _reshaped(_best(ctx, [rows], ctx.node.op.kind == "max")[0], *ctx.shape)


@ON_BOOLS.rule("max", "min")
def _any(ctx: RuleContext, x: Secret) -> Any:
    meet = bits.either if ctx.node.op.kind == "max" else Secret.__mul__
    rows = _along_last(ctx, x, ctx.node.op["axis"])
    return _reshaped(_tournament([rows], lambda left, right: [meet(left[0], right[0])])[0], *ctx.shape)


def any_along_last(x: Secret) -> Secret:
    (found,) = _tournament([x.shared()], lambda left, right: [bits.either(left[0], right[0])])
    return _reshaped(found, *x.shape[:-1])  # type: ignore[no-any-return]


@rule("argmax", "argmin")
def _argmax(ctx: RuleContext, x: Number) -> Any:
    rows = _along_last(ctx, x, [ctx.node.op["axis"]])
    positions = mapped(_positions(x, rows.shape[-1]), lambda value: value.broadcast(rows.shape))
    return _reshaped(_best(ctx, [rows, positions], ctx.node.op.kind == "argmax")[1], *ctx.shape)


@rule("prod")
def _prod(ctx: RuleContext, x: Number) -> Any:
    rows = _along_last(ctx, ctx.number(x), ctx.node.op["axis"])
    if not rows.shape[-1]:
        return rows.map(lambda word: word.sum([-1]).map(lambda limb: limb.reshape(ctx.shape))) + 1
    (total,) = _tournament([rows], lambda left, right: [ctx.number(multiplied(ctx, left[0], right[0]))])
    return _reshaped(total, *ctx.shape)


@rule("argsort")
def _argsort(ctx: RuleContext, x: Number) -> Any:
    """Compares every pair at once, which gives each element its rank, and then finds who has each rank."""
    axis, last = ctx.node.op["axis"], len(x.shape) - 1
    x = mapped(x, lambda value: value.move_axis(axis, last))
    *outer, length = x.shape
    beaten = ctx.less(_reshaped(x, *outer, 1, length), _reshaped(x, *outer, length, 1)).shared()
    steps = x.secret.circuit.arange(length)
    earlier = Word.of(steps < steps.reshape((length, 1)), 8)
    wins = mapped(beaten, lambda value: value.transpose([*range(last), last + 1, last]))
    ties = bits.flipped(beaten + wins).map(lambda word: word & earlier)
    ranks = Number(bits.as_number(beaten + ties, 64).map(lambda word: word.sum([-1], True)), 0)
    has_rank = bits.as_number(bits.is_zero((ranks - _positions(x, length)).secret), 64)
    order = has_rank.map(lambda word: (word * Word.of(steps.reshape((length, 1)), 64)).sum([-2]))
    return mapped(Number(order, 0), lambda value: value.move_axis(last, axis))


@rule("softmax")
def _softmax(ctx: RuleContext, x: Held, kept: Held | None = None) -> Held:
    axes = axes_of(ctx.node, len(x.shape))
    x = ctx.number(x)
    rows = _along_last(ctx, x, axes)
    if not rows.shape[-1]:
        return x
    peak = _reshaped(
        _best(ctx, [rows], True)[0], *(1 if k in axes else size for k, size in enumerate(x.shape))
    )
    mask = None if kept is None else ctx.hidden(kept, bool_)
    return functions.softmax_of_shifted(x - peak, axes, rows.shape[-1], ctx.roomy(), mask)
