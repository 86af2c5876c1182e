"""Takes infinities and NaN out of fixed point, which has no word for them.

A wire that may hold one becomes three: its finite values, and two flags. Flags that come from a public mask
are public, so they cost nothing on shares. A box with no rule here refuses an operand that is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cospan.dialects.fixed.rewriting import (
    FormatOf,
    PlacingBuilder,
    Rewriter,
    any_along,
    axes_of,
    both,
    box_name,
    chosen,
    either,
    is_always,
    is_shared,
    number_like,
    placed,
    refined_order,
    regrouped,
)
from cospan.ir.builder import Value
from cospan.ir.evaluate import RuleTable
from cospan.ir.op import with_trait
from cospan.ir.program import Node, Program, programs_in
from cospan.ir.traits import Trait
from cospan.ops.assertions import guard
from cospan.types.fixed import Fixed
from cospan.types.placements import Additive, Host, Mirrored, is_secret
from cospan.types.tensors import TensorType, bool_, f64, i64


class Extended(NamedTuple):
    """`up` marks +inf, `down` marks -inf, and the two together NaN. There `finite` is 0."""

    finite: Value
    up: Value
    down: Value

    @property
    def special(self) -> Value:
        return either(self.up, self.down)

    @property
    def nan(self) -> Value:
        return both(self.up, self.down)

    def __neg__(self) -> Extended:
        return Extended(-self.finite, self.down, self.up)

    def signs(self) -> tuple[Value, Value]:
        """Whether it is at least 0, and whether at most 0. NaN is both, as 0 is."""
        zero = number_like(self.finite, 0)
        at_least, at_most = (self.finite.apply(kind, zero) for kind in ("greater_equal", "less_equal"))
        return either(self.up, both(~self.down, at_least)), either(self.down, both(~self.up, at_most))

    def spread(self) -> Extended:
        return Extended(self.finite, *(flag.broadcast(self.finite.shape) for flag in self[1:]))


@dataclass
class _Use:
    """One node that computes in `format`, of whose operands some may not be finite."""

    builder: PlacingBuilder
    node: Node
    format: Fixed

    def again(self, *args: Value) -> Value:
        return self.builder.copy(self.node, args)[0]

    def on_flags(self, *args: Value) -> Value:
        return self.builder.emit(self.node.op, args, TensorType(bool_, self.node.types[0].shape))

    def any(self, flag: Value, x: Extended) -> Value:
        """Along the node's axes, which are kept."""
        if is_always(flag, False):
            return self.builder.flag(False)
        return any_along(flag.broadcast(x.finite.shape), axes_of(self.node, len(x.finite.shape)))

    def reduced(self, flag: Value) -> Value:
        return flag.reshape(self.node.types[0].shape) if flag.shape else flag

    def at_the_bottom(self, x: Extended) -> Value:
        """The finite values, with the least that there is in place of the others."""
        wide = x.finite if isinstance(x.finite.dtype, Fixed) else x.finite.cast(f64)
        return chosen(x.special, number_like(wide, -self.format.largest), wide)


def _result(finite: Value, up: Value, down: Value) -> Extended:
    return Extended(chosen(either(up, down), number_like(finite, 0), finite), up, down)


def _as_floats(x: Extended) -> Value:
    value = x.finite.cast(f64) if isinstance(x.finite.dtype, Fixed) else x.finite
    for flag, number in ((x.up, math.inf), (x.down, -math.inf), (x.nan, math.nan)):
        value = chosen(flag, value.like(number), value)
    return value.broadcast(x.finite.shape)


_RULES: RuleTable[Extended | Value] = RuleTable()
_rule = _RULES.rule


@_rule(*with_trait(Trait.LAYOUT | Trait.INDEXING))
def _layout(use: _Use, *args: Extended | Value) -> Extended:
    columns = zip(*(arg.spread() if isinstance(arg, Extended) else [arg] * 3 for arg in args))
    finite = use.again(*next(columns))
    up, down = (use.on_flags(*column) for column in columns)
    return _result(finite, up, down) if use.node.op.kind == "scatter" else Extended(finite, up, down)


@_rule("move", "reveal")
def _move(use: _Use, x: Extended) -> Extended:
    """Public flags stay as they are, unless they are revealed to others."""
    kind, where = use.node.op.kind, use.node.types[0].placement
    goes: Callable[[object], bool] = is_secret if kind == "move" else bool
    flags = (placed(flag, where, kind) if goes(flag.type.placement) else flag for flag in x[1:])
    return Extended(use.again(x.finite), *flags)


@_rule("cast")
def _cast(use: _Use, x: Extended) -> Extended | Value:
    result = use.again(x.finite)
    return either(result, x.special) if result.dtype is bool_ else Extended(result, x.up, x.down)


@_rule("where")
def _where(use: _Use, flag: Value, x: Extended, y: Extended) -> Extended:
    return Extended(
        use.again(flag, x.finite, y.finite), chosen(flag, x.up, y.up), chosen(flag, x.down, y.down)
    )


@_rule("add", "subtract")
def _add(use: _Use, x: Extended, y: Extended) -> Extended:
    term = y if use.node.op.kind == "add" else -y
    return _result(use.again(x.finite, y.finite), either(x.up, term.up), either(x.down, term.down))


@_rule("multiply")
def _multiply(use: _Use, x: Extended, y: Extended) -> Extended:
    (x_plus, x_minus), (y_plus, y_minus) = x.signs(), y.signs()
    up = either(both(x.up, y_plus), both(x.down, y_minus), both(y.up, x_plus), both(y.down, x_minus))
    down = either(both(x.up, y_minus), both(x.down, y_plus), both(y.up, x_minus), both(y.down, x_plus))
    return Extended(use.again(x.finite, y.finite), up, down)


@_rule("divide")
def _divide(use: _Use, x: Extended, y: Extended) -> Extended:
    negative, nan = y.finite < number_like(y.finite, 0), either(y.nan, both(x.special, y.special))
    up, down = either(nan, chosen(negative, x.down, x.up)), either(nan, chosen(negative, x.up, x.down))
    quotient = use.again(
        x.finite, chosen(y.special, number_like(y.finite, 1), y.finite).broadcast(y.finite.shape)
    )
    return Extended(chosen(either(x.special, y.special), number_like(quotient, 0), quotient), up, down)


_LIMITS = {
    **dict.fromkeys(("floor", "ceil", "rint", "trunc"), (-math.inf, math.inf)),
    **dict.fromkeys(("log", "log1p", "sqrt"), (math.nan, math.inf)),
    **dict.fromkeys(("tanh", "erf", "sign"), (-1, 1)),
    "negative": (math.inf, -math.inf),
    "absolute": (math.inf, math.inf),
    "exp": (0, math.inf),
    "expm1": (-1, math.inf),
    "sigmoid": (0, 1),
}
"""What each function gives at -inf and at +inf."""


@_rule(*_LIMITS)
def _function(use: _Use, x: Extended) -> Extended:
    finite, up, down = use.again(x.finite), x.nan, x.nan
    for flag, limit in zip((x.down, x.up), _LIMITS[use.node.op.kind]):
        finite = chosen(flag, number_like(finite, limit if math.isfinite(limit) else 0), finite)
        up = up if limit < math.inf else either(up, flag)
        down = down if limit > -math.inf else either(down, flag)
    return _result(finite, up, down)


def _less(x: Extended, y: Extended) -> Value:
    return chosen(either(x.special, y.special), both(~x.up, ~y.down), x.finite < y.finite)


def _equal(x: Extended, y: Extended) -> Value:
    alike = both(either(both(x.up, y.up), both(x.down, y.down)), ~x.nan, ~y.nan)
    return chosen(either(x.special, y.special), alike, x.finite.apply("equal", y.finite))


_RULES.update(
    less=lambda use, x, y: _less(x, y),
    greater=lambda use, x, y: _less(y, x),
    less_equal=lambda use, x, y: both(~_less(y, x), ~x.nan, ~y.nan),
    greater_equal=lambda use, x, y: both(~_less(x, y), ~x.nan, ~y.nan),
    equal=lambda use, x, y: _equal(x, y),
    not_equal=lambda use, x, y: ~_equal(x, y),
)


def _mirrored(rule: Callable[..., Extended]) -> Callable[..., Extended]:
    """The rule for a minimum, from that for a maximum."""
    return lambda use, *args: -rule(use, *(-x for x in args))


def _maximum(use: _Use, x: Extended, y: Extended) -> Extended:
    finite = chosen(x.down, y.finite, chosen(y.down, x.finite, x.finite.apply("maximum", y.finite)))
    return _result(finite, either(x.up, y.up), either(both(x.down, y.down), x.nan, y.nan))


def _max(use: _Use, x: Extended) -> Extended:
    up, down = use.any(x.up, x), either(~use.any(~x.down, x), use.any(x.nan, x))
    best = use.at_the_bottom(x).broadcast(x.finite.shape).reduce("max", use.node.op["axis"], True)
    return _result(use.reduced(best).cast(x.finite.dtype), use.reduced(up), use.reduced(down))


def _argmax(use: _Use, x: Extended) -> Value:
    values = use.at_the_bottom(x).broadcast(x.finite.shape)
    best = both(~x.special, values.apply("equal", values.reduce("max", [use.node.op["axis"]], True)))
    wins = chosen(use.any(x.nan, x), x.nan, chosen(use.any(x.up, x), x.up, best)).broadcast(values.shape)
    return wins.apply("argmax", **use.node.op.attrs)


_RULES.update(maximum=_maximum, minimum=_mirrored(_maximum), max=_max, min=_mirrored(_max))
_RULES.update(argmax=_argmax, argmin=lambda use, x: _argmax(use, -x))


@_rule("argsort")
def _argsort(use: _Use, x: Extended) -> Value:
    """Stable sorts, by the finite values and then by kind."""
    kinds = x.up.cast(i64) - x.down.cast(i64) + x.nan.cast(i64) * 2
    return refined_order(use.again(x.finite), kinds.broadcast(x.finite.shape), use.node.op["axis"])


@_rule("sum")
def _sum(use: _Use, x: Extended) -> Extended:
    return _result(use.again(x.finite), *(use.reduced(use.any(flag, x)) for flag in x[1:]))


@_rule("cumsum")
def _cumsum(use: _Use, x: Extended) -> Extended:
    counts = (flag.cast(i64).shaped("cumsum", flag.shape, **use.node.op.attrs) for flag in x.spread()[1:])
    return _result(use.again(x.finite), *(count.cast(bool_) for count in counts))


@_rule("softmax")
def _softmax(use: _Use, x: Extended) -> Extended:
    """On shares its protocol takes a second operand, which says what is not masked."""
    node, nan = use.node, either(use.any(x.up, x), ~use.any(~x.down, x))
    operands = [use.at_the_bottom(x).broadcast(x.finite.shape), ~x.special]
    return _result(use.builder.append(node.op, operands, node.types)[0], nan, nan)


_SCALING = ("multiply", "divide", "matmul", "power")
"""A public factor that is not a constant must be finite: flags would cost the sign of every secret."""

_PARTIAL = ("log", "log1p", "sqrt", "divide", "power")

_State = tuple[bool, bool]
"""Of a wire that enters a body: whether it has flags, and whether it is floats that may not be finite."""

_Wire = Value | Extended


def _still_read(x: _Wire, y: _Wire) -> list[_Wire]:
    """An infinity would decide the result alone, and `log(x) + mask` would then skip the test of x."""
    pair = [x, y]
    for at, (own, other) in enumerate(((x, y), (y, x))):
        if isinstance(own, Extended) and isinstance(other, Extended) and not is_always(own.special, False):
            true = other.finite.apply("less_equal", other.finite)
            pair[at] = Extended(own.finite, both(own.up, true), both(own.down, true))
    return pair


def _is_nonzero(x: Value) -> bool:
    while x.kind and x.op.has(Trait.LAYOUT | Trait.CONVERSION | Trait.TRANSFER):
        x = x.operands[0]
    return x.known is not None and bool(x.known.all())


def _is_special(node: Node) -> bool:
    is_float = node.op.kind == "constant" and node.types[0].dtype.is_float
    return is_float and not np.isfinite(node.op["value"].array).all()


def _may_be_a_mask(type: TensorType) -> bool:
    return type.dtype.is_float and isinstance(type.placement, Mirrored)


def without_infinities(program: Program, format_of: FormatOf, finite_parts: bool = False) -> Program:
    """The same program, in which every fixed-point number is finite. Results may still be infinite,
    unless only their `finite_parts` are wanted.
    """
    parts = list(programs_in(program))
    has_masks = any(_may_be_a_mask(type) for part in parts for type in part.types)
    if not has_masks and not any(_is_special(node) for part in parts for node in part.steps):
        return program
    rewriter = _Rewriter(format_of)
    inputs = rewriter.builder.inputs_of(program)
    rewriter.doubtful.update(x for x in inputs if _may_be_a_mask(x.type))

    def result(x: _Wire) -> Value:
        if isinstance(x, Value) or is_shared(x.finite.type):
            return rewriter.finite(x, "a result that stays in shares")
        return x.finite if finite_parts else placed(_as_floats(x), x.finite.type.placement)

    outputs = list(map(result, rewriter.run(program, inputs)))
    return rewriter.builder.finish(outputs, program.signature)


class _Rewriter(Rewriter[_Wire]):
    builder: PlacingBuilder

    def __init__(self, format_of: FormatOf) -> None:
        self.builder, self.format_of = PlacingBuilder(), format_of
        self.doubtful: set[Value] = set()
        """Ordinary floats that may not be finite."""
        self._partial: set[Value] = set()
        """What follows, element by element, from a function that has no result for some arguments."""
        self._decided: dict[_Wire, bool] = {}
        """Comparisons with an infinity that are the same for every finite number."""

    def extended(self, x: _Wire) -> Extended:
        if isinstance(x, Extended):
            return x
        if x not in self.doubtful:
            return Extended(x, self.builder.flag(False), self.builder.flag(False))
        up, down = ~(x < math.inf), ~x.apply("greater", -math.inf)
        return Extended((up | down).where(x.like(0), x), either(up), either(down))

    def finite(self, x: _Wire, what: str) -> Value:
        if isinstance(x, Value):
            return x
        return guard(x.finite, ~x.special, f"{what} is infinite or NaN, which no fixed-point dtype holds")

    def apply(self, program: Program, node: Node, args: list[_Wire]) -> Sequence[_Wire]:
        kind, builder = node.op.kind, self.builder
        if node.op.has(Trait.CONTROL):
            return self._control(node, args)
        if kind == "where" and args[0] in self._decided:
            taken = args[1 if self._decided[args[0]] else 2]
            if taken not in self.doubtful:
                return [self._fitted(taken, node.types[0])]
        plain = [x.finite if isinstance(x, Extended) else x for x in args]
        format = next(filter(None, map(self.format_of, (*node.types, *(x.type for x in plain)))), None)
        is_doubted = any(x in self.doubtful and (kind not in _SCALING or x.known is not None) for x in plain)
        is_flagged = any(isinstance(x, Extended) for x in args)
        if node.bodies and is_flagged and node.types[0].dtype.is_fixed and not is_shared(node.types[0]):
            return self.run(node.bodies[0], args)
        stays_public = node.op.has(Trait.TRANSFER) and not any(
            isinstance(x.type.placement, Host) for x in plain
        )
        if format is None or not (is_flagged or (is_doubted and not stays_public)):
            results = builder.copy(node, plain)
            is_passed = node.op.has(Trait.ELEMENTWISE | Trait.LAYOUT) and not self._partial.isdisjoint(plain)
            is_total = kind not in _PARTIAL or (kind == "divide" and _is_nonzero(plain[1]))
            if format and (is_passed or not is_total):
                self._partial.update(x for x in results if x.dtype.is_real)
            doubted = _is_special(node) or any(x in self.doubtful for x in plain)
            is_ordinary = format is None or stays_public or _is_special(node)
            for x in results if is_ordinary else ():
                if x.dtype.is_float and (doubted or (kind == "load" and _may_be_a_mask(x.type))):
                    self.doubtful.add(x)
            return results
        where = node.types[0].placement
        operands = [self._operand(x, node) for x in args]
        to_integers = kind == "cast" and node.types[0].dtype.is_integer
        if kind not in _RULES or to_integers or isinstance(where, Additive):
            what = f"an operand of {box_name(node, builder)}"
            return builder.copy(node, [self.finite(x, what) for x in operands])
        if node.op.has(Trait.ELEMENTWISE) and len(operands) == 2 and not self._partial.isdisjoint(plain):
            operands = _still_read(*operands)
        return [self._fitted(_RULES[kind](_Use(builder, node, format), *operands), node.types[0])]

    def _operand(self, x: _Wire, node: Node) -> _Wire:
        """Numbers get their flags. What a host has goes into shares first, if the node runs there."""
        where = node.types[0].placement

        def met(part: Value) -> Value:
            is_private = isinstance(part.type.placement, Host) and not node.op.has(Trait.TRANSFER)
            return placed(part, where) if is_private else part

        if isinstance(x, Value) and not x.dtype.is_real:
            return met(x)
        if isinstance(x, Value) and x.known is None and node.op.kind in _SCALING:
            return Extended(met(x), self.builder.flag(False), self.builder.flag(False))
        return Extended(*map(met, self.extended(x)))

    def _fitted(self, x: _Wire, type: TensorType) -> _Wire:
        """With the shape and the place that the node gave. Ordinary floats take their infinities back."""
        if isinstance(x, Value):
            fitted = placed(x.broadcast(type.shape), type.placement)
            if x.dtype is bool_ and x.known is not None and x.known.size == 1:
                self._decided[fitted] = bool(x.known.all())
            return fitted
        x = x._replace(finite=placed(x.finite.broadcast(type.shape), type.placement))
        if is_always(x.special, False):
            return x.finite
        if self.format_of(type):
            return x
        self.doubtful.add(floats := placed(_as_floats(x), type.placement))
        return floats

    def _state(self, x: _Wire, type: TensorType) -> _State:
        doubted = isinstance(x, Value) and x in self.doubtful
        flagged = self.format_of(type) is not None and (doubted or isinstance(x, Extended))
        return flagged, doubted and not flagged

    def _spread(self, values: Sequence[_Wire], states: Sequence[_State]) -> list[Value]:
        return [
            part
            for x, (flagged, _) in zip(values, states, strict=True)
            for part in (self.extended(x).spread() if flagged else [self.finite(x, "a value in a loop")])
        ]

    def _gathered(self, values: Iterator[Value], states: Sequence[_State]) -> list[_Wire]:
        wires: list[_Wire] = []
        for flagged, doubted in states:
            x = next(values)
            self.doubtful.update([x] * doubted)
            wires.append(Extended(x, next(values), next(values)) if flagged else x)
        return wires

    def _inside(self, body: Program, states: Sequence[_State]) -> tuple[_Rewriter, list[_Wire]]:
        inner = _Rewriter(self.format_of)
        types = _spread_types([body.types[wire] for wire in body.inputs], states)
        return inner, inner.run(body, inner._gathered(map(inner.builder.input, types), states))

    def _control(self, node: Node, args: list[_Wire]) -> list[_Wire]:
        """Flags go through for the wires that may need them. For carries that is a fixed point."""
        kind, start, first = node.op.kind, int(node.op.kind == "cond"), node.bodies[0]
        states = [self._state(x, first.types[wire]) for x, wire in zip(args[start:], first.inputs)]
        carries, tests = node.op.attrs.get("carries", 0), int(kind == "while_loop")
        while True:
            runs = [self._inside(body, states) for body in node.bodies]
            found = [list(map(inner._state, results, node.types)) for inner, results in runs[tests:]]
            gives = [_joined(*column) for column in zip(*found)]
            gives[:carries] = map(_joined, gives[:carries], states)
            if gives[:carries] == states[:carries]:
                break
            states[:carries] = gives[:carries]
        wanted = [[(False, False)]] * tests + [gives] * len(found)
        bodies = [
            inner.builder.finish(inner._spread(results, sides))
            for (inner, results), sides in zip(runs, wanted)
        ]
        op = regrouped(node.op, [1 + 2 * flagged for flagged, _ in states])
        inputs = self._spread(args, [(False, False)] * start + states)
        types = _spread_types(node.types, gives)
        return self._gathered(iter(self.builder.append(op, inputs, types, tuple(bodies))), gives)


def _joined(*states: _State) -> _State:
    return any(state[0] for state in states), any(state[1] for state in states)


def _spread_types(types: Sequence[TensorType], states: Sequence[_State]) -> list[TensorType]:
    return [
        part
        for type, (flagged, _) in zip(types, states)
        for part in [type, *[type.with_dtype(bool_)] * 2 * flagged]
    ]
