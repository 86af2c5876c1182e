"""The update rules of the optimisers, and gradient clipping, on records of tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from cospan.check.paths import is_named_as_statistic, is_under
from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit, lift
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.library.basics import (
    absolute,
    cast,
    dtype_of,
    equals,
    greatest,
    least,
    number,
    power,
    shape_of,
    sqrt,
    total,
    where,
    working,
)
from cospan.support.errors import suggestion
from cospan.types.dims import same_shape
from cospan.types.patterns import is_generic
from cospan.types.tensors import RecordType, TensorType, f32, f64

Update = Callable[..., Sequence[Wire]]
"""From a parameter, its gradient, the rate, its decay and its slots, to the new parameter and slots."""

COPIES = "f32_params"
"""The field of an optimiser's state with master weights: f32 copies of f16 and bf16 parameters."""


def by_path(wire: Wire, prefix: str = "") -> dict[str, Wire]:
    """The tensors of a record. A lone tensor has the empty path."""
    if not isinstance(wire.type, RecordType):
        if is_generic(wire.type):
            raise NeedsRank("the types of its parameters")
        return {prefix.removesuffix("."): wire}
    return {
        path: leaf for name, part in wire.items() for path, leaf in by_path(part, f"{prefix}{name}.").items()
    }


def with_values(wire: Wire, values: Mapping[str, Wire], prefix: str = "") -> Wire:
    """The record with the tensors at some paths replaced, each in the dtype that it had."""
    if isinstance(wire.type, RecordType):
        return lift({name: with_values(part, values, f"{prefix}{name}.") for name, part in wire.items()})
    return cast(values.get(prefix.removesuffix("."), wire), dtype_of(wire))


def _mapped(wire: Wire, change: Callable[[str, Wire], Wire | None], prefix: str = "") -> Wire | None:
    """The record of what `change` gives for each path and tensor, without what it gives None for."""
    if not isinstance(wire.type, RecordType):
        return change(prefix.removesuffix("."), wire)
    parts = {name: _mapped(part, change, f"{prefix}{name}.") for name, part in wire.items()}
    kept = {name: part for name, part in parts.items() if part is not None}
    return lift(kept) if kept else None


def _is_half(x: Wire) -> bool:
    return isinstance(x.type, TensorType) and working(dtype_of(x)) != dtype_of(x)


def _copies(state: Wire) -> dict[str, Wire]:
    by_path(state)
    has_copies = isinstance(state.type, RecordType) and COPIES in state.type.fields
    return by_path(state[COPIES]) if has_copies else {}


def _widened(x: Wire, copy: Wire | None) -> Wire:
    """Where a parameter is not its copy rounded, it was set since the last step, and the copy is stale."""
    wide = cast(x, working(dtype_of(x)))
    return wide if copy is None else where(equals(cast(copy, dtype_of(x)), x), copy, wide)


def _with_copies(fields: Mapping[str, Wire], params: Wire, state: Wire, new: Mapping[str, Wire]) -> Wire:
    """The next state: these fields, and the copies of the half parameters, with those in `new` replaced."""
    copies = _copies(state) | dict(new)
    kept = _mapped(params, lambda path, x: copies.get(path) if _is_half(x) else None)
    return lift(dict(fields) if kept is None else {**fields, COPIES: kept})


@definition(outputs=3)
def widen_halves(params: Wire, state: Wire, grads: Wire) -> tuple[Wire, Wire, Wire]:
    """What a user's update rule gets: f32 in place of f16 and bf16, and a state without the copies."""
    copies, _, _ = _copies(state), by_path(params), by_path(grads)

    def widened(tensors: Wire, copies: Mapping[str, Wire]) -> Wire:
        found = _mapped(tensors, lambda path, x: _widened(x, copies.get(path)) if _is_half(x) else x)
        return tensors if found is None else found

    own = lift({name: part for name, part in state.items() if name != COPIES}) if copies else state
    return widened(params, copies), own, widened(grads, {})


@definition(outputs=2)
def round_halves(params: Wire, state: Wire, new_params: Wire, new_state: Wire) -> tuple[Wire, Wire]:
    """Undoes `widen_halves` on what the rule gives."""
    old, new, copies, _ = by_path(params), by_path(new_params), _copies(state), by_path(new_state)
    halves = {path for path in new.keys() & old.keys() if _is_half(old[path])}
    rounded = _mapped(new_params, lambda path, x: cast(x, dtype_of(old[path])) if path in halves else x)
    if rounded is None or not halves:
        return new_params, new_state
    wide = {path: cast(new[path], f32) for path in halves & copies.keys()}
    return rounded, _with_copies(dict(new_state.items()), params, state, wide)


def _updated(
    update: Update, slots: Sequence[str], wires: Sequence[Wire], decay: float, no_decay: Sequence[str]
) -> tuple[Wire, Wire]:
    """Parameters that have no gradient stay as they are."""
    params, state, grads, rate = wires
    values, copies = by_path(params), _copies(state)
    if shape_of(rate):
        raise Mismatch(f"needs one number as its learning rate, but gets {rate.type}", 3)
    for pattern in no_decay:
        if not any(is_under(path, pattern) for path in values):
            raise Mismatch(f"finds no parameter {pattern!r} for no_decay{suggestion(pattern, values)}", None)
    tables = [values, *(by_path(state[slot]) for slot in slots)]
    results: list[dict[str, Wire]] = [{} for _ in tables]
    for path, gradient in by_path(grads).items():
        for name, table in zip(("parameter", *slots), tables):
            if path not in table or not same_shape(shape_of(table[path]), shape_of(gradient)):
                raise Mismatch(f"has a gradient {gradient.type} for {path!r}, but no {name} of that shape", 2)
        dtype = working(dtype_of(values[path]))
        if not dtype.is_float:
            raise Mismatch(f"can only update floats, but {path!r} is {values[path].type}")
        value = _widened(values[path], copies.get(path))
        kept = [cast(table[path], dtype) for table in tables[1:]]
        is_spared = is_named_as_statistic(path) or any(is_under(path, each) for each in no_decay)
        own_decay = 0 if is_spared else decay
        for result, new in zip(
            results, update(value, cast(gradient, dtype), cast(rate, dtype), own_decay, *kept)
        ):
            result[path] = new
    following = {slot: with_values(state[slot], result) for slot, result in zip(slots, results[1:])}
    following["step"] = state["step"] + 1
    return with_values(params, results[0]), _with_copies(following, params, state, results[0])


@definition(outputs=2)
def sgd(
    params: Wire,
    state: Wire,
    grads: Wire,
    rate: Wire,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    no_decay: tuple[str, ...] = (),
) -> tuple[Wire, Wire]:
    def update(value: Wire, gradient: Wire, rate: Wire, decay: float, velocity: Any = None) -> list[Wire]:
        gradient = gradient + decay * value if decay else gradient
        if velocity is None:
            return [value - rate * gradient]
        velocity = momentum * velocity + gradient
        return [value - rate * (gradient + momentum * velocity if nesterov else velocity), velocity]

    slots = ["velocity"] if number("momentum", momentum) else []
    return _updated(update, slots, (params, state, grads, rate), weight_decay, no_decay)


def _is_shared(x: Wire) -> bool:
    placement = getattr(x.type, "placement", None)
    return placement is not None and bool(placement.is_shared)


def _quotient(x: Wire, y: Wire) -> Wire:
    """For a y that may have been rounded down to 0, in which case x is next to nothing too."""
    return x / where(y > 0, y, 1)


def _hypot(x: Wire, y: Wire) -> Wire:
    """Of numbers from 0 up, with the square of neither."""
    larger = greatest(x, y)
    ratio = _quotient(x + y - larger, larger)
    return larger * sqrt(1 + ratio * ratio)


@definition(outputs=2)
def adamw(
    params: Wire,
    state: Wire,
    grads: Wire,
    rate: Wire,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    no_decay: tuple[str, ...] = (),
) -> tuple[Wire, Wire]:
    by_path(state)
    steps = cast(state["step"] + 1, f64)
    # The averages start from zero, which these factors make up for.
    mean_gain = 1 / (1 - power(number("beta1", beta1), steps))
    root_gain = 1 / sqrt(1 - power(number("beta2", beta2), steps))

    def update(value: Wire, gradient: Wire, rate: Wire, decay: float, mean: Wire, square: Wire) -> list[Wire]:
        mean = beta1 * mean + (1 - beta1) * gradient
        value = value * (1 - rate * decay) if decay else value
        first_gain, second_gain = cast(mean_gain, dtype_of(value)), cast(root_gain, dtype_of(value))
        # In fixed point the square of a gradient vanishes or overflows, where the gradient itself fits.
        # So on shares the slot holds the root of the average, with a minus sign that says so.
        if _is_shared(gradient) or _is_shared(square):
            root = sqrt(greatest(square, 0)) - least(square, 0)
            root = _hypot(math.sqrt(beta2) * root, math.sqrt(1 - beta2) * absolute(gradient))
            ratio = _quotient(mean * first_gain, root * second_gain + number("eps", eps))
            return [value - rate * ratio, mean, -root]
        square = beta2 * where(square < 0, square * square, square) + (1 - beta2) * (gradient * gradient)
        spread = sqrt(square) * second_gain + number("eps", eps)
        return [value - (rate * first_gain) * mean / spread, mean, square]

    return _updated(update, ["mean", "square"], (params, state, grads, rate), weight_decay, no_decay)


@definition
def clip_by_norm(grads: Wire, *, limit: float) -> Wire:
    tensors = {path: cast(x, working(dtype_of(x))) for path, x in by_path(grads).items()}
    limit, parts = number("limit", limit), list(tensors.values())
    unit = None
    if any(map(_is_shared, parts)):  # Fixed point has no room for the squares of large gradients.
        unit = reduce(greatest, (cast(emit("max", absolute(x)), f64) for x in parts), cast(limit, f64))
        parts = [x * cast(1 / unit, dtype_of(x)) for x in parts]
    norm = sqrt(sum((total(cast(x, f64) ** 2, None) for x in parts), cast(0, f64)))
    scale = limit / greatest(norm if unit is None else norm * unit, limit)
    return with_values(grads, {path: x * cast(scale, dtype_of(x)) for path, x in tensors.items()})


@definition
def clip_by_value(grads: Wire, *, limit: float) -> Wire:
    limit = number("limit", limit)
    return with_values(grads, {path: least(greatest(x, -limit), limit) for path, x in by_path(grads).items()})
