"""What each primitive does to fixed-point numbers in the clear, as arithmetic on their words."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cospan.dialects.fixed.encoding import decode, encode, recode, scaled
from cospan.dialects.fixed.products import matmul
from cospan.dialects.fixed.rewriting import refined_order
from cospan.dialects.fixed.words import Word, choose
from cospan.ir.builder import Value
from cospan.ir.evaluate import RuleTable
from cospan.ir.op import with_trait
from cospan.ir.program import Node
from cospan.ir.traits import Trait
from cospan.ops.assertions import guard
from cospan.types.fixed import Fixed
from cospan.types.tensors import DType, TensorType, f64, i64, u64

RULES: RuleTable[Word | Value] = RuleTable()
"""Each takes the node, the fixed-point dtype of its operands (or else of its result), and the operands."""

rule = RULES.rule

LINEAR = (*with_trait(Trait.LAYOUT | Trait.INDEXING), "sum", "cumsum")
"""They copy or add elements, and so work alike on numbers, on the limbs of words, and on shares."""


def adds(node: Node) -> bool:
    """Whether a linear node does more than copy."""
    return node.op.has(Trait.ACCUMULATES) or node.op.attrs.get("mode") == "add"


def on_limbs(node: Node, *args: Word | Value) -> Word:
    """A node that is linear, done to words. Operands that are not words are indices."""
    words = [arg for arg in args if isinstance(arg, Word)]

    def limb(*limbs: Value) -> Value:
        parts = iter(limbs)
        operands = [next(parts) if isinstance(arg, Word) else arg for arg in args]
        return limbs[0].builder.emit(node.op, operands, TensorType(limbs[0].dtype, node.types[0].shape))

    return words[0].summed(limb, *words[1:]) if adds(node) else words[0].map(limb, *words[1:])


RULES.update(dict.fromkeys(LINEAR, lambda node, dtype, *args: on_limbs(node, *args)))


@rule(*with_trait(Trait.FLOATING), "divide", "floor_divide", "remainder", "power", "prod", "cumprod")
def _in_floats(node: Node, dtype: Fixed, *args: Word) -> Word:
    """For those with no exact rule below."""
    floats = [decode(arg, dtype.fractional) for arg in args]
    result = floats[0].builder.emit(node.op, floats, TensorType(f64, node.types[0].shape))
    # What does not fit is refused by the node's test, unless nothing takes it.
    result = (result.apply("absolute") < dtype.limit).where(result, 0)
    return scaled(result, dtype.fractional, dtype.bits, dtype.magnitude_bits)


@rule("guard")
def _guard(node: Node, dtype: Fixed, x: Word, fits: Value) -> Word:
    return x.map(lambda limb: guard(limb, fits, **node.op.attrs))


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
    return wins.apply("argmax", **node.op.attrs)


@rule("argsort")
def _argsort(node: Node, dtype: Fixed, x: Word) -> Value:
    """Stable sorts, by the low limb and then by the high one."""
    axis, high = node.op["axis"], x.high.bitcast(i64)
    if x.bits < 128:
        return high.apply("argsort", axis=axis)
    return refined_order(x.low.apply("argsort", axis=axis), high, axis)
