"""What each primitive does to fixed-point numbers in the clear, as arithmetic on their words."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cospan.dialects.fixed.encoding import decode, encode, recode, scaled
from cospan.dialects.fixed.guards import guard
from cospan.dialects.fixed.products import matmul
from cospan.dialects.fixed.words import Word, choose
from cospan.ir.builder import Value, op_of
from cospan.ir.program import Node
from cospan.ops.elementwise import BITWISE, FLOATING
from cospan.types.dtypes import DType, f64, i64, u64
from cospan.types.fixed import Fixed
from cospan.types.tensors import TensorType

Rule = Callable[..., Word | Value]
"""Takes the node, the fixed-point dtype of its operands (or else of its result), and the operands."""

RULES: dict[str, Rule] = {}

LAYOUT = ("reshape", "transpose", "broadcast_to", "slice", "concatenate", "gather", "update_slice")
IN_FLOATS = (
    *(kind for kind in FLOATING if kind != "rint"),
    "divide",
    "floor_divide",
    "remainder",
    "power",
    "prod",
    "cumprod",
)
NEVER_FIXED = (*BITWISE, "multiply_high", "size", "arange", "constant")
"""The type rules keep fixed point away from these."""


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def on_limbs(node: Node, *args: Word | Value, adds: bool = False) -> Word:
    """A node that moves or `adds` elements, done to words. Operands that are not words are indices."""
    words = [arg for arg in args if isinstance(arg, Word)]

    def limb(*limbs: Value) -> Value:
        parts = iter(limbs)
        operands = [next(parts) if isinstance(arg, Word) else arg for arg in args]
        return limbs[0].builder.emit(node.op, operands, TensorType(limbs[0].dtype, node.types[0].shape))

    return words[0].summed(limb, *words[1:]) if adds else words[0].map(limb, *words[1:])


@rule(*LAYOUT, "scatter", "sum", "cumsum")
def _linear(node: Node, dtype: Fixed, *args: Word | Value) -> Word:
    return on_limbs(node, *args, adds=node.op.kind in ("sum", "cumsum") or node.op.attrs.get("mode") == "add")


@rule(*IN_FLOATS)
def _in_floats(node: Node, dtype: Fixed, *args: Word) -> Word:
    floats = [decode(arg, dtype.fractional) for arg in args]
    result = floats[0].builder.emit(node.op, floats, TensorType(f64, node.types[0].shape))
    # What does not fit is refused by the node's test, unless nothing takes it.
    result = (result.apply("absolute") < dtype.limit).where(result, 0)
    return scaled(result, dtype.fractional, dtype.bits, dtype.magnitude_bits)


@rule("guard")
def _guard(node: Node, dtype: Fixed, x: Word, fits: Value) -> Word:
    return x.map(lambda limb: guard(limb, fits, node.op["message"]))


@rule("cast")
def _cast(node: Node, dtype: Fixed, x: Word | Value) -> Word | Value:
    target: DType = node.op["dtype"]
    if isinstance(x, Value):
        return encode(x, dtype)
    return recode(x, dtype, target) if isinstance(target, Fixed) else decode(x, dtype.fractional, target)


@rule("bitcast")
def _bitcast(node: Node, dtype: Fixed, x: Word | Value) -> Word | Value:
    word = x if isinstance(x, Word) else Word(x.bitcast(u64))
    return word if isinstance(node.op["dtype"], Fixed) else word.low.bitcast(node.op["dtype"])


def _one(dtype: Fixed) -> int:
    return 1 << dtype.fractional


def _floor(dtype: Fixed, x: Word) -> Word:
    return x & -_one(dtype)


_ELEMENTWISE: dict[str, Callable[..., Word | Value]] = {
    "add": lambda dtype, x, y: x + y,
    "subtract": lambda dtype, x, y: x - y,
    "negative": lambda dtype, x: -x,
    "multiply": lambda dtype, x, y: (x * y).rounded(dtype.fractional),
    "matmul": lambda dtype, x, y: matmul(x, y).rounded(dtype.fractional),
    "maximum": lambda dtype, x, y: choose(x.less(y), y, x),
    "minimum": lambda dtype, x, y: choose(y.less(x), y, x),
    "absolute": lambda dtype, x: choose(x.is_negative(), -x, x),
    "sign": lambda dtype, x: choose(
        x.is_negative(), x.like(-_one(dtype)), choose(x.equal(0), x, _one(dtype))
    ),
    "floor": _floor,
    "ceil": lambda dtype, x: -_floor(dtype, -x),
    "trunc": lambda dtype, x: choose(x.is_negative(), -_floor(dtype, -x), _floor(dtype, x)),
    "rint": lambda dtype, x: x.rounded(dtype.fractional) << dtype.fractional,
    "equal": lambda dtype, x, y: x.equal(y),
    "not_equal": lambda dtype, x, y: ~x.equal(y),
    "less": lambda dtype, x, y: x.less(y),
    "less_equal": lambda dtype, x, y: ~y.less(x),
    "greater": lambda dtype, x, y: y.less(x),
    "greater_equal": lambda dtype, x, y: ~x.less(y),
    "where": lambda dtype, condition, x, y: choose(condition, x, y),
}


def _elementwise(function: Callable[..., Word | Value], node: Node, *args: Any) -> Word | Value:
    return function(*args)


RULES.update({kind: partial(_elementwise, function) for kind, function in _ELEMENTWISE.items()})


def _extreme(kind: str, x: Word, axes: tuple[int, ...]) -> Word:
    """The greatest or least along axes, which are kept."""
    high = x.high.bitcast(i64).reduce(kind, axes, keepdims=True).bitcast(u64)
    if x.bits < 128:
        return Word(high)
    rivals = x.high.apply("equal", high).where(x.low, 0 if kind == "max" else -1)
    return Word(rivals.reduce(kind, axes, keepdims=True), high)


@rule("max", "min")
def _max(node: Node, dtype: Fixed, x: Word) -> Word:
    return _extreme(node.op.kind, x, node.op["axis"]).map(lambda limb: limb.reshape(node.types[0].shape))


@rule("argmax", "argmin")
def _argmax(node: Node, dtype: Fixed, x: Word) -> Value:
    wins = x.equal(_extreme(node.op.kind[3:], x, (node.op["axis"],)))
    return wins.builder.emit(
        op_of("argmax", 1, **node.op.attrs), [wins], TensorType(i64, node.types[0].shape)
    )


@rule("argsort")
def _argsort(node: Node, dtype: Fixed, x: Word) -> Value:
    """Stable sorts, by the low limb and then by the high one."""
    axis, last = node.op["axis"], len(x.shape) - 1
    swap = [{axis: last, last: axis}.get(k, k) for k in range(last + 1)]
    x = x.map(lambda limb: limb.transpose(swap))

    def order_of(keys: Value) -> Value:
        return keys.builder.emit(op_of("argsort", 1, axis=last), [keys], TensorType(i64, keys.shape))

    def arranged(values: Value, order: Value) -> Value:
        return values.shaped("gather", values.shape, order, axis=last, batch=last)

    if x.bits < 128:
        return order_of(x.low.bitcast(i64)).transpose(swap)
    by_low = order_of(x.low)
    return arranged(by_low, order_of(arranged(x.high.bitcast(i64), by_low))).transpose(swap)
