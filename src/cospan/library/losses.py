"""Losses, with PyTorch's conventions, except that classes lie along the last axis."""

import math

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit, is_number
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.library.basics import (
    absolute,
    agree,
    cast,
    choice,
    count,
    differs,
    dtype_of,
    equals,
    exp,
    float_dtype,
    in_floats,
    is_integer,
    last_axes,
    log,
    number,
    peak,
    ranked,
    real_only,
    reshape,
    shape_of,
    tensor,
    total,
    where,
    working,
)
from cospan.library.reductions import average_of
from cospan.library.signatures import defined
from cospan.ops.rules import has_infinities
from cospan.types.dims import Size
from cospan.types.tensors import has_rank, i64


def refusing_negatives(labels: Wire, classes: Size) -> Wire:
    """Labels as indices. A negative one is moved out of range, where a gather would count it from the end."""
    if dtype_of(labels).is_unsigned:
        return labels
    labels = cast(labels, i64)
    return where(labels < 0, labels - classes, labels)


def by_label(x: Wire, labels: Wire, batch: int = 0) -> Wire:
    """The entries of the last axis at the labels. One that is no class raises, and is named as given."""
    indices = refusing_negatives(labels, shape_of(x)[-1])
    return emit("gather", x, indices, axis=len(ranked(x)) - 1, batch=batch, lowered=True)


@definition
def softmax_cross_entropy(logits: Wire, labels: Wire) -> Wire:
    """For each row, minus the log of the probability of its label."""

    def formula(x: Wire) -> Wire:
        top, picked = peak(x, -1, keepdims=True), by_label(x, labels, len(ranked(x)) - 1)
        return log(total(exp(x - top), -1)) + (reshape(top, shape_of(labels)) - picked)

    return in_floats(formula, logits)


def _reduced(losses: Wire, reduction: str) -> Wire:
    choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return losses
    return total(losses, None) if reduction == "sum" else average_of(losses, None)


def _weighted(probability: Wire, surprise: Wire) -> Wire:
    """An impossible outcome costs nothing when its probability is 0."""
    if has_infinities(surprise):
        surprise = where(equals(probability, 0) & equals(surprise, math.inf), 0, surprise)
    return probability * surprise


def _require_shape(targets: Wire, shape: tuple[Size, ...], what: str) -> None:
    """Targets never broadcast: `[b, 1]` against `[b]` would compare every pair, and train badly."""
    if not has_rank(shape_of(targets)):
        raise NeedsRank(pair=(shape_of(targets), shape))
    if len(shape_of(targets)) != len(shape):
        wanted = dtype_of(targets)[shape]
        raise Mismatch(f"needs {what}, but gets {targets.type}", 1, wanted)
    for got, wanted_size in zip(shape_of(targets), shape):
        agree(got, wanted_size, f"{what}, with an axis of", 1)


@defined("logits labels; reduction ignore_index label_smoothing")
def cross_entropy(
    logits: Wire,
    labels: Wire,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Wire:
    last_axes(logits, 1)
    shape, smoothing = ranked(logits), number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise Mismatch(f"needs a label_smoothing from 0 to 1, not {smoothing}", None)
    if dtype_of(labels).is_unknown:
        raise NeedsRank(pair=(dtype_of(labels), i64))
    dtype = float_dtype(logits)
    logits, labels, counted = cast(logits, working(dtype)), tensor(labels), None
    if is_integer(labels):
        _require_shape(labels, shape[:-1], "one label for each row of logits")
        if ignore_index is not None:
            counted = differs(labels, count("ignore_index", ignore_index, None))
            labels = where(counted, labels, 0)
        losses = softmax_cross_entropy(logits, labels)
    elif ignore_index is not None:
        raise Mismatch(f"needs integer labels with an ignore_index, but gets {labels.type}", 1)
    else:
        _require_shape(labels, shape, "integer labels, or a probability for each logit")
        losses = total(_weighted(cast(labels, working(dtype)), -emit("log_softmax", logits)), -1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * average_of(emit("log_softmax", logits), -1)
    if counted is None:
        return cast(_reduced(losses, reduction), dtype)
    losses = where(counted, losses, 0)
    if reduction == "mean":
        return cast(total(losses, None) / total(cast(counted, working(dtype)), None), dtype)
    return cast(_reduced(losses, reduction), dtype)


def _paired(predictions: Wire, targets: Wire) -> tuple[Wire, Wire]:
    if not is_number(targets):
        _require_shape(targets, ranked(predictions), "one target for each prediction")
    return predictions, targets


@defined("logits targets; reduction")
def binary_cross_entropy_with_logits(logits: Wire, targets: Wire, *, reduction: str = "mean") -> Wire:
    def formula(x: Wire, y: Wire) -> Wire:
        return _reduced(_weighted(y, emit("softplus", -x)) + _weighted(1 - y, emit("softplus", x)), reduction)

    logits, targets = _paired(logits, targets)
    return in_floats(formula, logits, cast(targets, float_dtype(logits)) if is_integer(targets) else targets)


@defined("predictions targets; reduction")
def mse_loss(predictions: Wire, targets: Wire, *, reduction: str = "mean") -> Wire:
    real_only(predictions, targets)
    return in_floats(lambda x, y: _reduced(emit("square", x - y), reduction), *_paired(predictions, targets))


@defined("predictions targets; reduction")
def l1_loss(predictions: Wire, targets: Wire, *, reduction: str = "mean") -> Wire:
    real_only(predictions, targets)
    return in_floats(lambda x, y: _reduced(absolute(x - y), reduction), *_paired(predictions, targets))


@defined("predictions targets; reduction delta")
def huber_loss(predictions: Wire, targets: Wire, *, reduction: str = "mean", delta: float = 1.0) -> Wire:
    if not number("delta", delta) > 0:
        raise Mismatch(f"needs a delta above 0, not {delta}", None)

    def formula(x: Wire, y: Wire) -> Wire:
        error = x - y
        size = absolute(error)
        return _reduced(where(size <= delta, 0.5 * error * error, delta * (size - 0.5 * delta)), reduction)

    return in_floats(formula, *_paired(predictions, targets))
