"""Optimisers as diagrams, and the training step that joins one to a loss."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import CheckError, Copy, Diagram, Id, Swap, Wire, f32, trace
from cospan.api.derivatives import Differentiable, Paths
from cospan.api.diagram import boxed
from cospan.api.tracing import as_body, as_diagram
from cospan.check.arguments import as_array
from cospan.check.paths import checked_paths, is_under
from cospan.frontend.tracer import inline
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import emit
from cospan.ir.op import make_op
from cospan.library.basics import working
from cospan.library.updates import COPIES
from cospan.passes.training import may_train
from cospan.support.errors import caller
from cospan.support.reprs import KeepsArguments, call_text, shown
from cospan.support.settings import amount, whole
from cospan.types.tensors import UNKNOWN, as_dtype

Rate = float | Diagram | Callable[[Any], Any]


def _box(kind: str, inputs: int | None = None, **attrs: Any) -> Diagram:
    return boxed(make_op(kind, inputs, **attrs), kind, caller())


def clip_by_norm(limit: float) -> Diagram:
    """Scales a dict of gradients down, if need be, so that their joint Euclidean norm is at most `limit`."""
    return _box("clip_by_norm", limit=amount("a norm to clip to", limit, zero=False))


def clip_by_value(limit: float) -> Diagram:
    """Clips each entry of a dict of gradients to lie between `-limit` and `limit`."""
    return _box("clip_by_value", limit=amount("a value to clip to", limit, zero=False))


class Optimizer(KeepsArguments):
    """An update rule with its learning rate, which is a number or a schedule.

    `rule` maps the parameters, the state, the gradients and the rate to the new parameters and state. The
    state is a dict: "step" counts from 0, and each of `slots` has an array for each parameter. The rule
    sees f16 and bf16 parameters as their f32 copies, which are kept in the state for it.
    """

    def __init__(
        self,
        rule: Differentiable,
        lr: Rate,
        slots: Sequence[str] = (),
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        rule = trace(rule, outputs=2) if callable(rule) else as_diagram(rule, "an optimiser")
        if (rule.inputs, rule.outputs) != (4, 2):
            raise CheckError("an update rule maps (params, state, grads, rate) to (params, state)")
        if not _is_built_in(rule):
            widened = _box("widen_halves") @ Id() >> rule
            rule = Copy(2) @ Id(2) >> Id(2) @ widened >> _box("round_halves")
        clip = Id() if clip_value is None else clip_by_value(clip_value)
        clip = clip if clip_norm is None else clip >> clip_by_norm(clip_norm)
        self.slots = tuple(slots)
        self.update: Diagram = Id() @ _with_rate(lr) @ clip >> Id(2) @ Swap() >> rule
        """The diagram from the parameters, the state and the gradients to the new parameters and state."""

    def __repr__(self) -> str:
        parameters = list(inspect.signature(type(self).__init__).parameters.values())[1:]
        known = (p for p in parameters if p.name in self._arguments or p.default not in (p.empty, None, ()))
        return call_text(type(self).__name__, {p.name: shown(p.default) for p in known} | self._arguments)

    def init(self, params: Any, frozen: Paths = ()) -> dict[str, Any]:
        """The state before the first step. It keeps nothing for `frozen` parameters, nor for integers."""
        patterns = checked_paths("frozen", frozen)
        slots = {slot: _for_trained(_zeros, params, patterns) for slot in self.slots}
        return {"step": np.zeros((), np.int64), **slots, **f32_copies(params, patterns)}


def _is_built_in(rule: Diagram) -> bool:
    return [op.kind for op in rule.graph.labels] in (["sgd"], ["adamw"])


def f32_copies(params: Any, frozen: Sequence[str] = ()) -> dict[str, Any]:
    """The part of the state that f16 and bf16 parameters need, since most steps are below their rounding."""

    def copy(array: NDArray[Any]) -> NDArray[np.float32] | None:
        dtype = as_dtype(array.dtype)
        return None if working(dtype) == dtype else array.astype(f32.numpy)

    copies = _for_trained(copy, params, frozen)
    return {} if copies is None or (isinstance(copies, dict) and not copies) else {COPIES: copies}


def _with_rate(lr: Rate) -> Diagram:
    """From the state, to the state and the learning rate."""
    if not callable(lr):
        return Id() @ _box("scalar", value=amount("lr", lr))
    schedule = as_diagram(lr)
    if (schedule.inputs, schedule.outputs) != (1, 1):
        raise CheckError("a schedule maps the number of the step to one learning rate")
    return Copy() >> Id() @ (cs.field(name="step") >> schedule)


def _zeros(array: NDArray[Any]) -> NDArray[Any]:
    return np.zeros(array.shape, working(as_dtype(array.dtype)).numpy)


def _for_trained(
    make: Callable[[NDArray[Any]], NDArray[Any] | None], params: Any, frozen: Sequence[str], path: str = ""
) -> Any:
    """What `make` gives for each float parameter that is not frozen, nested as they are."""
    if isinstance(params, Mapping):
        parts = {name: _for_trained(make, part, frozen, f"{path}{name}.") for name, part in params.items()}
        kept = {name: part for name, part in parts.items() if part is not None}
        return None if path and not kept else kept
    array = as_array(params)
    is_frozen = any(is_under(path.removesuffix("."), pattern) for pattern in frozen)
    return None if is_frozen or not as_dtype(array.dtype).is_float else make(array)


def _decay(weight_decay: float, no_decay: Paths) -> dict[str, Any]:
    return {
        "weight_decay": amount("weight_decay", weight_decay),
        "no_decay": checked_paths("no_decay", no_decay),
    }


class SGD(Optimizer):
    """Gradient descent with momentum, as in PyTorch. Parameters under `no_decay` get no weight decay."""

    def __init__(
        self,
        lr: Rate,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        no_decay: Paths = (),
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        momentum = amount("momentum", momentum, below=1)
        rule = _box("sgd", momentum=momentum, nesterov=bool(nesterov), **_decay(weight_decay, no_decay))
        super().__init__(
            rule, lr, ["velocity"] if momentum else [], clip_norm=clip_norm, clip_value=clip_value
        )


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as in PyTorch. Parameters under `no_decay` get none."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        no_decay: Paths = (),
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise CheckError(f"betas is a pair of numbers, not {betas!r:.80}")
        beta1, beta2 = (amount("each of betas", beta, below=1) for beta in betas)
        eps = amount("eps", eps, zero=False)
        rule = _box("adamw", beta1=beta1, beta2=beta2, eps=eps, **_decay(weight_decay, no_decay))
        super().__init__(rule, lr, ["mean", "square"], clip_norm=clip_norm, clip_value=clip_value)


def training_step(
    loss: Differentiable, optimizer: Optimizer, *, frozen: Paths = (), seed: int = 0
) -> Diagram:
    """The diagram from `(params, state, *batch)` to `(params, state, loss)`.

    `loss` maps a batch to a scalar. Any further results of it follow the loss. It runs as `loss.training()`,
    with a seed that comes from `seed` and the number of the step, and the statistics among the parameters.
    """
    loss = as_body(loss, "a training step")
    if not isinstance(optimizer, Optimizer):
        raise CheckError(f"training needs an optimiser such as optim.AdamW(), not {optimizer!r:.80}")
    if not loss.outputs:
        raise CheckError("training needs a loss, but this diagram has no result")
    frozen, seed = checked_paths("frozen", frozen), whole("seed", seed, 0)
    trains = may_train(loss.graph)
    body = loss.training(frozen=frozen) if trains else loss
    # What the loss does not depend on has no gradient, so weight decay leaves it alone too.
    options = {"has_aux": body.outputs > 1, "frozen": frozen, "skip_unused": True}
    gradient = _box("value_and_grad", 1 + body.inputs, body=body.open_params().graph, **options)

    def step(params: Wire, state: Wire, *batch: Wire) -> list[Wire]:
        more = [emit("fold_seed", seed, emit("field", state, name="step")), params] if trains else []
        *results, grads = inline(gradient.graph, [params, *batch, *more])
        params, state = inline(optimizer.update.graph, [params, state, grads])
        return [emit("with_statistics", params, results.pop()) if trains else params, state, *results]

    graph = trace_graph(step, [UNKNOWN] * (2 + loss.inputs), definition=True)
    graph.wire_names.update(zip(graph.inputs, ("params", "state")))
    return Diagram(graph, "training_step")
