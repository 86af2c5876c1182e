"""The boxes that do one thing when a model evaluates, and another in `Diagram.training()`."""

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.op import Op
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import back_axis, cast, dtype_of, insist, number, ranked, reshape, widened
from cospan.library.neural import norm_scale
from cospan.library.reductions import average_of
from cospan.library.updates import by_path, with_values
from cospan.ops.rules import has_infinities
from cospan.types.dims import product


def is_modal(op: Op) -> bool:
    """Whether it is one of these boxes, or an attention with dropout."""
    if op.kind in ("dropout_in_training", "attention"):
        return bool(op.attrs.get("rate") or op.attrs.get("dropout"))
    return op.kind in ("running_batch_norm", "in_training", "seed_in_training", "only_evaluates")


@definition
def dropout_in_training(x: Wire, *, rate: float = 0.5) -> Wire:
    if not 0 <= number("rate", rate) <= 1:
        raise Mismatch(f"needs a rate from 0 to 1, not {rate}", None)
    return x


@definition
def in_training(x: Wire, otherwise: Wire) -> Wire:
    """`x` in training, and else `otherwise`."""
    return otherwise


@definition
def seed_in_training() -> Wire:
    """In training, each of these is a seed of its own."""
    return cast(0, "uint64")


@definition
def only_evaluates(x: Wire, *, cause: str) -> Wire:
    """It marks a model whose training is not all there."""
    return x


@definition(outputs=lambda attrs: attrs["results"])
def no_derivative(*operands: Wire, results: int, cause: str) -> Wire:
    """The rule of a `custom_vjp` that has none."""
    raise Mismatch(f"stands for {cause}", None)


@definition
def with_rank(x: Wire, *, ranks: tuple[int, ...]) -> Wire:
    """Without its batch axis, an image might pass for a batch of rows."""
    if len(ranked(x)) not in ranks:
        raise Mismatch(f"needs {' or '.join(map(str, ranks))} axes, the batch's first, but gets {x.type}")
    return x


@definition
def running_batch_norm(
    x: Wire,
    mean: Wire,
    variance: Wire,
    weight: Wire,
    bias: Wire,
    batches: Wire | None = None,
    *,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
) -> Wire:
    """The mean, the variance and the count of batches are parameters, which training updates."""
    return emit("batch_norm", x, mean, variance, weight, bias, eps=eps)


@definition(outputs=3)
def batch_moments(x: Wire) -> tuple[Wire, Wire, Wire]:
    """By channel of `[batch, channels, ...]`: the mean, the variance once scaled, and the `norm_scale`."""
    if len(ranked(x)) < 2:
        raise Mismatch(f"needs [batch, channels, ...], but gets {x.type}")
    batch, channels, *rest = ranked(x)
    insist(2, batch * product(rest), f"needs more than one value for each channel, but gets {x.type}")
    axes, x = (0, *range(2, len(rest) + 2)), widened(x)
    mean = average_of(x, axes, keepdims=True)
    factor = norm_scale(x, axis=axes) if has_infinities(x) else emit("ones_like", mean)
    centred = (x - mean) * factor
    variance = average_of(centred * centred, axes, keepdims=False)
    return reshape(mean, (channels,)), variance, reshape(factor, (channels,))


@definition
def own_batch_norm(x: Wire, weight: Wire, bias: Wire, *, eps: float = 1e-5) -> Wire:
    """`x` normalised by its own moments."""
    mean, variance, factor = batch_moments(x)
    return emit("batch_norm", x, mean, variance, weight * factor, bias, eps=eps)


@definition(outputs=3)
def training_batch_norm(
    x: Wire,
    mean: Wire,
    variance: Wire,
    weight: Wire,
    bias: Wire,
    batches: Wire | None = None,
    *,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
) -> tuple[Wire, Wire, Wire]:
    """`x` normalised by its own moments, and the next statistics. `batches` counts this one too."""
    own_mean, own_variance, factor = batch_moments(x)
    if momentum is not None:
        share: float | Wire = number("momentum", momentum)
    elif batches is not None:
        share = 1 / cast(batches, dtype_of(own_mean))
    else:
        raise Mismatch("needs a momentum, or a count of batches to average over", None)

    def averaged(old: Wire, new: Wire) -> Wire:
        return cast((1 - share) * widened(old) + share * emit("stop_gradient", new), dtype_of(old))

    values = cast(product((ranked(x)[0], *ranked(x)[2:])), dtype_of(own_variance))
    y = own_batch_norm(x, weight, bias, eps=eps)
    dtype = dtype_of(emit("batch_norm", x, mean, variance, weight, bias, eps=eps))
    return (
        cast(y, dtype),
        averaged(mean, own_mean),
        averaged(variance, own_variance / factor / factor * (values / (values - 1))),
    )


@definition
def seeds_for_rows(seed: Wire, rows: Wire, *, axis: int = 0) -> Wire:
    first = next(iter(by_path(rows).values()))
    return emit("random_bits", seed, shape=(ranked(first)[back_axis(first, axis, 1)],))


@definition
def with_statistics(params: Wire, statistics: Wire) -> Wire:
    new = by_path(statistics)
    return with_values(params, new) if new else params
