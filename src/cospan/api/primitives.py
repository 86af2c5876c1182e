"""Users' own primitives, each declared in one place with its type rule and its NumPy meaning."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cospan.api.diagram import Configurable, boxed
from cospan.frontend.wire import attribute, emit_many, has_wires
from cospan.graph import terms
from cospan.ir.op import REQUIRED, USER, Op, Primitive, declare, make_op
from cospan.ir.rules import CostRule, Label, Work
from cospan.ir.structure import one_box
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, Use, as_tensor, matched
from cospan.ops.rules import BROADCAST, elements
from cospan.support.errors import CheckError
from cospan.support.settings import whole
from cospan.types.dims import Dim, Size, broadcast_shape
from cospan.types.patterns import is_generic, share_bounds, symbols_of
from cospan.types.tensors import ShapeVar, TensorType, Type, as_type

Function = Callable[..., Any]


def primitive(
    *types: Any,
    results: Any = None,
    outputs: int = 1,
    name: str | None = None,
    decompose: Function | None = None,
    cost: Size | Callable[..., Size] | None = None,
    elementwise: bool = False,
) -> Callable[[Function], Configurable]:
    """Makes a pure function on NumPy arrays a box that is never traced into.

    Its type is either the input `types` with `results`, or one function from the input types and the
    attributes to the result types, of which there are `outputs`. Keyword-only parameters are attributes.
    `decompose` is the same function in NumPy that can be traced: it compiles, exports, differentiates and
    batches in the primitive's place. `cost` is its FLOPs, or a function that gives them from the input types
    and the attributes. With `elementwise`, inputs broadcast, and its type and cost are those of one element.

    >>> import numpy as np, cospan as cs
    >>> @cs.primitive(cs.f64["n", "n"], cs.f64["n"], results=cs.f64["n"])
    ... def solve(a, b):
    ...     return np.linalg.solve(a, b)
    >>> (solve >> cs.tanh).check(cs.f64["k", "k"], cs.f64["k"])
    f64[k, k], f64[k] -> f64[k]
    """
    if results is not None:
        gives = list(map(as_type, results if isinstance(results, tuple | list) else [results]))
        both = share_bounds([*map(as_type, types), *gives])
        if elementwise:
            both = tuple(map(_of_one_element, both))
        rule, outputs = functools.partial(_by_signature, both[: len(types)], both[len(types) :]), len(gives)
    elif len(types) == 1 and callable(types[0]):
        rule = functools.partial(_by_function, types[0])
    else:
        raise _needs_a_type()
    if decompose is not None and not callable(decompose):
        raise CheckError(f"decompose is a function to trace, not {decompose!r:.80}")

    def decorate(function: Function) -> Configurable:
        if not callable(function) or not hasattr(function, "__name__"):
            raise _needs_a_type()
        kind = function.__name__ if name is None else name
        if not isinstance(kind, str) or not kind.isidentifier():
            raise CheckError(f"a primitive's name is an identifier, not {kind!r:.80}: pass name=")
        inputs, defaults = _parameters(function)
        if results is not None and inputs != len(types):
            raise CheckError(f"{kind} takes {inputs} inputs, but is given {len(types)} types")
        run, parts = function, decompose
        if elementwise:
            run, parts = _broadcasting(function), parts and _broadcasting(parts)
        operation = Primitive(
            USER + kind,
            inputs,
            whole("outputs", outputs),
            defaults,
            Trait.MAY_RAISE,
            infer=functools.partial(_by_element, rule) if elementwise else rule,
            impl=lambda **attrs: functools.partial(run, **attrs),
            axes=BROADCAST if elementwise else None,
            cost=None if cost is None and decompose else _cost_rule(kind, cost, elementwise),
            decompose=parts,
        )
        declare(operation)
        return _UserPrimitive(operation, function.__doc__)

    return decorate


def _needs_a_type() -> CheckError:
    usage = "@cs.primitive(f32['n'], results=f32['n']), or with a type rule @cs.primitive(lambda x: x)"
    return CheckError(f"a primitive needs its type: write {usage}")


def _parameters(function: Function) -> tuple[int, dict[str, Any]]:
    """The number of inputs, and the attributes with their defaults."""
    if (count := getattr(function, "nin", None)) is not None:
        return count, {}
    inputs, defaults = 0, {}
    for parameter in inspect.signature(function).parameters.values():
        has_default = parameter.default is not parameter.empty
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise CheckError(
                f"a primitive names each of its inputs and attributes, so it cannot take {parameter}"
            )
        if has_default or parameter.kind is parameter.KEYWORD_ONLY:
            defaults[parameter.name] = attribute(parameter.default) if has_default else REQUIRED
        else:
            inputs += 1
    return inputs, defaults


def _of_one_element(type: Type) -> TensorType:
    if not isinstance(type, TensorType) or any(not isinstance(axis, ShapeVar) for axis in type.shape):
        raise CheckError(f"an elementwise primitive takes any shape: write a dtype such as f32, not {type}")
    return type.with_shape(())


def _broadcasting(function: Function) -> Function:
    def run(*args: Any, **attrs: Any) -> Any:
        shape: Any = broadcast_shape(*(arg.shape for arg in args))
        return function(*(np.broadcast_to(arg, shape) for arg in args), **attrs)

    return run


def _cost_rule(name: str, cost: Size | Callable[..., Size] | None, elementwise: bool) -> CostRule:
    """A cost that is not given is a symbol, which shows in every total that it is part of."""
    if cost is None:
        cost = 1 if elementwise else Dim(f"unknown_{name}")

    def rule(op: Label, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Work:
        types = [type.with_shape(()) for type in inputs] if elementwise else inputs
        flops = cost(*types, **op.attrs) if callable(cost) else cost
        if not isinstance(flops, Dim):
            flops = whole(f"the cost of {name}", flops, 0)
        return Work(flops * elements(outputs[0]) if elementwise else flops)

    return rule


def _by_element(rule: Callable[..., tuple[TensorType, ...]], use: Use, *types: Type) -> tuple[Type, ...]:
    shapes = [as_tensor(type, port).shape for port, type in enumerate(types)]
    results = rule(use, *(type.with_shape(()) if isinstance(type, TensorType) else type for type in types))
    shape = use.broadcast(shapes or [()])
    return tuple(_of_one_element(result).with_shape(shape) for result in results)


def _by_signature(
    takes: Sequence[Type], gives: Sequence[Type], use: Use, *types: Type
) -> tuple[TensorType, ...]:
    bound = matched(takes, types)
    for name in symbols_of(gives).keys() - bound.sizes.keys():
        if name not in use.attrs:
            raise Mismatch(f"cannot tell the dim {name} of its result from its inputs or attributes", None)
        bound.sizes[name] = use.size(name, use[name])
    use.conditions += bound.conditions
    wanted = [as_tensor(bound.apply(type), port) for port, type in enumerate(takes)]
    use.operands = [None if type.is_generic else type.dtype for type in wanted]
    return _tensors([bound.apply(type) for type in gives], use)


def _by_function(rule: Function, use: Use, *types: Type) -> tuple[TensorType, ...]:
    tensors = [as_tensor(type, port) for port, type in enumerate(types)]
    if any(map(is_generic, tensors)):
        raise NeedsRank("the ranks and dtypes of its inputs")
    try:
        results = rule(*tensors, **use.attrs)
    except (ValueError, AssertionError) as error:
        raise Mismatch(f"refuses its inputs{f': {error}' if str(error) else ''}") from None
    return _tensors(results if isinstance(results, tuple | list) else [results], use)


def _tensors(results: Sequence[Any], use: Use) -> tuple[TensorType, ...]:
    if len(results) != use.op.outputs:
        raise Mismatch(f"has a type rule that gives {len(results)} types: say outputs={len(results)}", None)
    for result in results:
        if not isinstance(result, TensorType):
            raise Mismatch(f"has a type rule that gives {result!r:.80}, not a type such as f32['n']", None)
    return tuple(results)


class _UserPrimitive(Configurable):
    """Like `cs.add`: it composes, runs on arrays, is traced on wires, and takes attributes by keyword."""

    def __init__(self, operation: Primitive, doc: str | None) -> None:
        self._name, self._operation, self.__doc__ = operation.title, operation, doc

    @functools.cached_property
    def _term(self) -> terms.Term[Op]:  # type: ignore[override]
        return terms.leaf(one_box(make_op(self._operation)))

    def __repr__(self) -> str:
        return f"<primitive {self._name}>"

    def __call__(self, *args: Any, params: Any = None, **attrs: Any) -> Any:
        if has_wires(args) or has_wires(attrs):
            results = emit_many(self._operation, *args, **attrs)
            return results[0] if len(results) == 1 else tuple(results)
        if not attrs:
            return super().__call__(*args)
        given = {name: attribute(value) for name, value in attrs.items()}
        diagram = boxed(make_op(self._operation, **given), self._name)
        return diagram(*args) if args else diagram
