"""Derivatives and batching, from diagrams to diagrams. Each takes a plain function too, and traces it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cospan.api.closures import Closure, holds_wires
from cospan.api.diagram import Configurable, Diagram, boxed
from cospan.api.operation import Operation
from cospan.api.tracing import as_body, as_diagram, trace
from cospan.check.paths import checked_paths
from cospan.frontend.tracing import parameter_names
from cospan.frontend.wire import attribute
from cospan.ir.op import make_op
from cospan.ir.type_rules import Mismatch
from cospan.passes.batching.box import axes_problem, in_axes_problem, row_types
from cospan.passes.derivatives.checkpoint import CHECKPOINT
from cospan.passes.derivatives.custom import rule_wires
from cospan.passes.derivatives.variables import wrt_problem
from cospan.support.errors import CheckError, caller
from cospan.types.tensors import Type

Differentiable = Diagram | Callable[..., Any]
Wrt = int | str | Sequence[int | str]
Paths = str | Iterable[str]

stop_gradient: Configurable = Operation("stop_gradient")


def _targets(kind: str, inputs: int, wrt: Wrt | None) -> tuple[Any, ...]:
    targets = attribute(range(inputs) if wrt is None else wrt)
    if problem := wrt_problem(targets := targets if isinstance(targets, tuple) else (targets,), inputs):
        raise CheckError(f"{kind} {problem}")
    return tuple(targets)


def _options(kind: str, body: Diagram, wrt: Wrt | None, frozen: Paths) -> dict[str, Any]:
    """The attributes that say what a derivative is taken with respect to."""
    return {"wrt": _targets(kind, body.inputs, wrt), "frozen": checked_paths("frozen", frozen)}


def _of_closure(
    derivative: Callable[..., Diagram], f: Differentiable, wrt: Wrt | None, frozen: Paths
) -> Diagram:
    """`jvp` or `vjp`, whose arguments are those of `f` and then derivatives."""
    count = len(parameter_names(f))
    return Closure(
        f,
        lambda types: types[:count],
        lambda body, own: derivative(body, _targets(derivative.__name__, own, wrt), frozen=frozen),
        has_more_inputs=True,
    )


def _box(kind: str, body: Diagram, inputs: int, /, **attrs: Any) -> Diagram:
    return boxed(make_op(kind, inputs, **attrs), f"{kind}_{body.name}" if body.name else kind, caller())


def _gradient(kind: str, f: Differentiable, wrt: Wrt, has_aux: bool, frozen: Paths) -> Diagram:
    if holds_wires(f):
        return Closure(
            f, tuple, lambda body, own: _gradient(kind, body, _targets(kind, own, wrt), has_aux, frozen)
        )
    body = as_diagram(f, kind)
    if has_aux and body.outputs == 1 and not isinstance(f, Diagram):
        body = trace(f, outputs=2)  # It may be waiting for its types, with one output assumed.
    if not body.outputs or (body.outputs > 1 and not has_aux):
        hint = "pass has_aux=True, or use cs.vjp"
        raise CheckError(f"{kind} needs one result, but its diagram has {body.outputs}: {hint}")
    options = _options(kind, body, wrt, frozen)
    return _box(kind, body, body.inputs, body=body.graph, has_aux=bool(has_aux), **options)


def grad(f: Differentiable, wrt: Wrt = 0, *, has_aux: bool = False, frozen: Paths = ()) -> Diagram:
    """From the inputs of `f` to the gradient of its scalar result, one for each entry of `wrt`.

    `wrt` is an input position, `"params"`, or a tuple of these. The gradient by parameters is a dict by path,
    without those under `frozen`. With `has_aux`, the further results of `f` follow the gradients.

    >>> import numpy as np, cospan as cs
    >>> cs.grad(lambda x: (x * x).sum())(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    return _gradient("grad", f, wrt, has_aux, frozen)


def value_and_grad(f: Differentiable, wrt: Wrt = 0, *, has_aux: bool = False, frozen: Paths = ()) -> Diagram:
    """Like `grad`, but it gives the results of `f` and then the gradients, from one forward pass."""
    return _gradient("value_and_grad", f, wrt, has_aux, frozen)


def vjp(f: Differentiable, wrt: Wrt | None = None, *, frozen: Paths = ()) -> Diagram:
    """From the inputs of `f` and a cotangent per result, to the results and a cotangent for each of `wrt`.

    By default `wrt` is every input.
    """
    if holds_wires(f):
        return _of_closure(vjp, f, wrt, frozen)
    body = as_diagram(f, "vjp")
    options = _options("vjp", body, wrt, frozen)
    return _box("vjp", body, body.inputs + body.outputs, body=body.graph, **options)


def jvp(f: Differentiable, wrt: Wrt | None = None, *, frozen: Paths = ()) -> Diagram:
    """From the inputs of `f` and a tangent for each of `wrt`, to the results and then their tangents.

    By default `wrt` is every input.
    """
    if holds_wires(f):
        return _of_closure(jvp, f, wrt, frozen)
    body = as_diagram(f, "jvp")
    options = _options("jvp", body, wrt, frozen)
    return _box("jvp", body, body.inputs + len(options["wrt"]), body=body.graph, **options)


def vjp_halves(f: Differentiable, wrt: Wrt | None = None, *, frozen: Paths = ()) -> tuple[Diagram, Diagram]:
    """`vjp` as two diagrams, with a record of saved residuals between them.

    The first maps the inputs to the results and that record. The second maps the record and a cotangent for
    each result to a cotangent for each of `wrt`.
    """
    body = as_diagram(f, "vjp_halves")
    options = _options("vjp_halves", body, wrt, frozen)
    return (
        _box("vjp_forward", body, body.inputs, body=body.graph, **options),
        _box("vjp_backward", body, 1 + body.outputs, of=body.graph, **options),
    )


def checkpoint(f: Differentiable) -> Diagram:
    """`f`, of which a gradient keeps only the inputs. The backward pass runs `f` again for the rest.

    >>> import numpy as np, cospan as cs
    >>> cs.grad(cs.checkpoint(lambda x: (x * x).sum()))(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    if holds_wires(f):
        return Closure(f, tuple, lambda body, own: checkpoint(body))
    body = as_diagram(f, "checkpoint")
    return boxed(make_op(CHECKPOINT, body.inputs, body=body.graph), body.name, caller())


def _with_rule(kind: str, f: Differentiable, rule: Differentiable, layout: str) -> Diagram:
    body = as_diagram(f, kind)
    takes, gives = rule_wires(kind, body.inputs, body.outputs)
    derivative = trace(rule, outputs=gives) if callable(rule) else as_diagram(rule, kind)
    if (derivative.inputs, derivative.outputs) != (takes, gives):
        found = f"{derivative.inputs} -> {derivative.outputs}"
        cause = f"{kind} needs a rule with {takes} -> {gives} wires ({layout}), but this one has {found}"
        raise CheckError(cause)
    return boxed(make_op(kind, body.inputs, body=body.graph, rule=derivative.graph), body.name, caller())


def custom_vjp(f: Differentiable, rule: Differentiable) -> Diagram:
    """`f` with its own derivative: `rule(*inputs, *results, *cotangents)` gives a cotangent per input."""
    return _with_rule("custom_vjp", f, rule, "inputs, results and cotangents, to a cotangent for each input")


def custom_jvp(f: Differentiable, rule: Differentiable) -> Diagram:
    """`f` with its own derivative: `rule(*inputs, *results, *tangents)` gives a tangent for each result."""
    return _with_rule("custom_jvp", f, rule, "inputs, results and tangents, to a tangent for each result")


def _for_each(axes: Any, wires: int) -> tuple[Any, ...]:
    given = attribute(axes)
    return given if isinstance(given, tuple) else (given,) * wires


def _rows(types: Sequence[Type], in_axes: tuple[Any, ...]) -> list[Type]:
    if problem := in_axes_problem(in_axes, len(types)):
        raise CheckError(f"vmap {problem}")
    try:
        return row_types(types, in_axes)
    except Mismatch as error:
        raise CheckError(f"vmap {error.cause}") from None


def vmap(
    f: Differentiable, in_axes: int | Sequence[int | None] = 0, out_axes: int | Sequence[int] = 0
) -> Diagram:
    """`f` on each row along an axis of its inputs, with the results stacked along `out_axes`.

    Give one axis for all, or one for each wire. None shares an input among the rows, as parameters are.

    >>> import numpy as np, cospan as cs
    >>> cs.vmap(lambda x, w: x @ w, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """
    if holds_wires(f):
        return Closure(
            f,
            lambda types: _rows(types, _for_each(in_axes, len(types))),
            lambda body, own: vmap(body, (*_for_each(in_axes, own), *[None] * (body.inputs - own)), out_axes),
            is_body=True,
        )
    body = as_body(f, "vmap")
    if isinstance(out_axes, Sequence) and len(out_axes) != body.outputs and not isinstance(f, Diagram):
        body = as_body(f, "vmap", len(out_axes))  # It may be waiting for its types, with one output assumed.
    attrs = {
        "rows": body.graph,
        "in_axes": _for_each(in_axes, body.inputs),
        "out_axes": _for_each(out_axes, body.outputs),
    }
    if problem := axes_problem(attrs):
        raise CheckError(f"vmap {problem}")
    return _box("vmap", body, body.inputs, **attrs)
