"""The functions that neural networks are made of, with PyTorch's conventions."""

import math
from collections.abc import Callable
from typing import Any

from cospan.frontend.definitions import definition, require
from cospan.frontend.wire import Wire, emit
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    Axes,
    absolute,
    agree,
    cast,
    choice,
    column,
    count,
    dtype_of,
    equals,
    erf,
    exact_axes,
    exp,
    expm1,
    float_dtype,
    greatest,
    in_floats,
    last_axes,
    least,
    log,
    log1p,
    mean_dtype,
    moved,
    number,
    peak,
    positions,
    ranked,
    real_only,
    reshape,
    result_dtype,
    rounded_once,
    scalar,
    shape_of,
    sqrt,
    total,
    where,
    working,
)
from cospan.library.reductions import average_of
from cospan.library.signatures import box, defined, offered
from cospan.ops.rules import has_infinities
from cospan.types.claims import Condition
from cospan.types.dims import product, same
from cospan.types.tensors import DtypeVar, bool_, f64, float_limits

SATURATED = 1000
"""From here on the exponential of minus this is 0, even in f64."""
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@defined("x")
def relu(x: Wire) -> Wire:
    return where(x <= 0, 0, x)  # Unlike a maximum, this has the slope 0 at 0. NaN stays NaN.


@defined("x; negative_slope")
def leaky_relu(x: Wire, *, negative_slope: float = 0.01) -> Wire:
    return where(x > 0, x, x * scalar("negative_slope", negative_slope))


@defined("x; alpha")
def elu(x: Wire, *, alpha: float = 1.0) -> Wire:
    return in_floats(lambda x: where(x > 0, x, scalar("alpha", alpha) * expm1(x)), x)


@defined("x")
def softplus(x: Wire) -> Wire:
    return in_floats(lambda x: greatest(x, 0) + log1p(exp(-absolute(x))), x)


def _unbounded(formula: Callable[[Wire], Wire], x: Wire) -> Wire:
    """For a formula whose exponential may pass any fixed-point limit, though its result does not."""
    dtype = float_dtype(x)
    return cast(formula(cast(x, f64)), dtype) if dtype.is_fixed else in_floats(formula, x)


@defined("x", "expit")
def sigmoid(x: Wire) -> Wire:
    return _unbounded(lambda x: 1 / (1 + exp(-x)), x)


def _gated(x: Wire) -> Wire:
    """What a gate multiplies. Every gate is 0 long before this bound, and 0 times -inf would be NaN."""
    return greatest(x, -SATURATED) if has_infinities(x) else x


@defined("x")
def silu(x: Wire) -> Wire:
    return _unbounded(lambda x: _gated(x) / (1 + exp(-x)), x)


@defined("x; approximate")
def gelu(x: Wire, *, approximate: str = "none") -> Wire:
    choice("approximate", approximate, ("none", "tanh"))
    if approximate == "none":
        return in_floats(lambda x: 0.5 * _gated(x) * (1 + erf(x * math.sqrt(0.5))), x)
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel where u is negative.
    return in_floats(lambda x: _gated(x) * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * (x * x))), x)


@defined("x; axis")
def softmax(x: Wire, *, axis: Axes = -1) -> Wire:
    def formula(x: Wire) -> Wire:
        weights = exp(x - peak(x, axis, keepdims=True))
        return weights / total(weights, axis, keepdims=True)

    return in_floats(formula, x)


@defined("x; axis")
def log_softmax(x: Wire, *, axis: Axes = -1) -> Wire:
    def formula(x: Wire) -> Wire:
        shifted = x - peak(x, axis, keepdims=True)
        return shifted - log(total(exp(shifted), axis, keepdims=True))

    return in_floats(formula, x)


def _finite_peak(x: Wire, axis: Axes) -> Wire:
    """What to subtract before `exp`. An infinite maximum would turn its whole row into NaN."""
    top = peak(x, axis, keepdims=True)
    return where(absolute(top) < math.inf, top, 0)


@defined("x|a; axis keepdims")
def logsumexp(x: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    def formula(x: Wire) -> Wire:
        shift = _finite_peak(x, axis)
        sums = total(exp(x - shift), axis, keepdims)
        return log(sums) + reshape(shift, shape_of(sums))

    return in_floats(formula, x)


@definition
def norm_scale(x: Wire, *, axis: Axes, has_eps: bool = True) -> Wire:
    """A factor for each row that keeps its squares in range, and does not change what a norm layer gives.

    It is exactly 1 but for huge rows, which stay so large that `eps` is nothing beside them, and for tiny
    ones if there is no `eps`.
    """
    sizes, reach = absolute(emit("stop_gradient", x)), 2.0 ** (float_limits(dtype_of(x)).maxexp * 3 // 8)
    factor = 1 / greatest(total(sizes * (1 / reach), axis, keepdims=True), 1)
    return factor if has_eps else factor / least(total(sizes, axis, keepdims=True) * math.sqrt(reach), 1)


def rescaled(x: Wire, axes: Axes, eps: float | Wire) -> tuple[Wire, Wire | float]:
    """The rows times their `norm_scale`, and that."""
    if not has_infinities(x) or isinstance(dtype_of(x), DtypeVar):  # An open dtype is only ever checked.
        return x, 1.0
    factor = norm_scale(x, axis=axes, has_eps=isinstance(eps, Wire) or eps != 0)
    return x * factor, factor


def _normalised(x: Wire, weight: Wire | None, bias: Wire | None, eps: float, centre: bool) -> Wire:
    """Normalises over as many last axes as the weight or the bias has, or over the last one."""
    real_only(x)
    features = max([1, *(len(ranked(parameter)) for parameter in (weight, bias) if parameter is not None)])
    sizes, axes = last_axes(x, features), tuple(range(-features, 0))
    for port, parameter in enumerate((weight, bias), 1):
        for got, wanted in zip(sizes[::-1], () if parameter is None else ranked(parameter)[::-1]):
            agree(got, wanted, "a last axis of" if port == 1 else "an axis as long as its bias,")
    dtype = mean_dtype(x)
    y, _ = rescaled(cast(x, working(dtype)), axes, scalar("eps", eps))
    y = y - average_of(y, axes, keepdims=True) if centre else y
    y = y * (1 / sqrt(average_of(y * y, axes, keepdims=True) + eps))
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    given = [x, *(parameter for parameter in (weight, bias) if parameter is not None)]
    return y if working(dtype) == dtype else cast(y, result_dtype(*given))


@definition(name="layer_norm")
def _layer_norm(x: Wire, weight: Wire | None = None, bias: Wire | None = None, *, eps: float = 1e-5) -> Wire:
    return _normalised(x, weight, bias, eps, centre=True)


@offered("x weight? bias?; eps")
def layer_norm(x: Any, *affine: Any, eps: float = 1e-5) -> Wire:
    return box("layer_norm", x, *(1 if each is None else each for each in affine), eps=eps)


@defined("x weight?; eps")
def rms_norm(x: Wire, weight: Wire | None = None, *, eps: float = 1e-6) -> Wire:
    return _normalised(x, weight, None, eps, centre=False)


def _by_channel(x: Wire, *vectors: Wire) -> list[Wire]:
    """Vectors of one value a channel, shaped to broadcast with `[batch, channels, ...]`."""
    if len(ranked(x)) < 2:
        raise Mismatch(f"needs [batch, channels, ...], but gets {x.type}")
    for port, vector in enumerate(vectors, 1):
        agree(ranked(x)[1], exact_axes(vector, 1, "one value for each channel", port)[0], "a channel axis of")
    return [reshape(vector, (*ranked(vector), *[1] * (len(ranked(x)) - 2))) for vector in vectors]


@defined("x weight bias; groups eps")
def group_norm(x: Wire, weight: Wire, bias: Wire, *, groups: int, eps: float = 1e-5) -> Wire:
    weight, bias = _by_channel(x, weight, bias)
    batch, channels, *rest = ranked(x)
    cause = f"cannot split {channels} channels into {groups} groups"
    require(Condition.divides(count("groups", groups, 1), channels), cause)
    grouped = reshape(x, (batch, groups, channels // groups * product(rest)))

    def formula(rows: Wire, weight: Wire, bias: Wire) -> Wire:
        return reshape(layer_norm(rows, eps=eps), ranked(x)) * weight + bias

    return rounded_once(formula, grouped, weight, bias)


@defined("x mean variance weight bias; eps")
def batch_norm(x: Wire, mean: Wire, variance: Wire, weight: Wire, bias: Wire, *, eps: float = 1e-5) -> Wire:
    def formula(x: Wire, mean: Wire, variance: Wire, weight: Wire, bias: Wire) -> Wire:
        return (x - mean) * (weight / sqrt(variance + scalar("eps", eps))) + bias

    return rounded_once(formula, x, *_by_channel(x, mean, variance, weight, bias))


@defined("x weight bias?", traits=Trait.CONTRACTS)
def linear(x: Wire, weight: Wire, bias: Wire | None = None) -> Wire:
    if len(ranked(weight)) != 2:
        raise Mismatch(f"needs a weight of [out, in], but gets {weight.type}", 1)
    columns = emit("transpose", weight, axes=(1, 0))
    return x @ columns if bias is None else rounded_once(lambda x, w, b: x @ w + b, x, columns, bias)


@defined("q k v mask?; causal scale window softcap dropout")
def attention(
    q: Wire,
    k: Wire,
    v: Wire,
    mask: Wire | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Wire:
    """`dropout` thins the weights, but only in `Diagram.training()`."""
    if not 0 <= number("dropout", dropout) <= 1:
        raise Mismatch(f"needs a dropout from 0 to 1, not {dropout}", None)
    queries, keys = last_axes(q, 2)[0], last_axes(k, 2, port=1)[0]
    agree(last_axes(v, 2, port=2)[0], keys, "as many values as keys,", 2)
    dtype = float_dtype(q, k, v)
    q, k, v = (cast(x, working(dtype)) for x in (q, k, v))
    scores = masked_scores(q, k, mask, causal, scale, window, softcap)
    sees_a_key = mask is None and (not (causal or window is not None) or same(queries, keys))
    return cast((softmax(scores) if sees_a_key else masked_softmax(scores)) @ v, dtype)


def masked_scores(
    q: Wire,
    k: Wire,
    mask: Wire | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Wire:
    (queries, width), (keys, key_width) = last_axes(q, 2), last_axes(k, 2, port=1)
    agree(key_width, width, "keys as wide as its queries,", 1)
    if scale is not None:
        factor: Any = scalar("scale", scale)
    elif isinstance(width, int):
        factor = 1 / math.sqrt(max(width, 1))
    else:
        factor = cast(1 / sqrt(cast(greatest(width, 1), f64)), dtype_of(q))
    scores: Wire = (q @ moved(k, [-1], [-2])) * factor
    if softcap is not None:
        if not 0 < number("softcap", softcap) < math.inf:
            raise Mismatch(f"needs a softcap above 0 and finite, not {softcap!r}", None)
        scores = softcap * emit("tanh", scores / softcap)
    if mask is not None and dtype_of(mask) is bool_:
        scores = where(mask, scores, -math.inf)
    elif mask is not None and dtype_of(mask).is_integer:
        raise Mismatch(
            "needs a mask of bools (True attends) or of floats (added to the scores): write mask != 0", 3
        )
    elif mask is not None:
        scores = scores + cast(mask, dtype_of(scores))
    if (
        causal or window is not None
    ):  # The queries are the last positions, as when earlier keys come from a cache.
        own = column(queries) if same(queries, keys) else column(queries) - queries + keys
        if causal:
            scores = where(positions(keys) <= own, scores, -math.inf)
        if window is not None:
            scores = where(absolute(own - positions(keys)) < count("window", window, 1), scores, -math.inf)
    return scores


def masked_softmax(scores: Wire) -> Wire:
    """A row that is masked throughout gives zeros."""
    weights = exp(scores - _finite_peak(scores, -1))
    sums = total(weights, -1, keepdims=True)
    shares: Wire = weights / where(equals(sums, 0), 1, sums)
    return shares
