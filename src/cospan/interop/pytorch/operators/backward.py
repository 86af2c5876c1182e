"""The operators of torch's backward graphs that it has no decomposition for: derivatives of our own boxes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cospan.api.derivatives import vjp
from cospan.api.diagram import Diagram
from cospan.frontend.tracer import inline
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.interop.pytorch.aliasing import Tensor
from cospan.interop.pytorch.operators.layers import attention, convolution
from cospan.interop.pytorch.table import named_arguments, rule
from cospan.library.basics import broadcast, cast, reshape, shape_of, total
from cospan.types.dims import product
from cospan.types.tensors import TensorType


def _pulled_back(
    function: Callable[..., Wire], cotangent: Wire, *args: Wire, fixed: Any = None
) -> list[Wire]:
    """The cotangent of each of `args`. `fixed` is a last operand that has none, if it is given."""
    given = [*args, *([] if fixed is None else [fixed])]
    forward = Diagram(trace_graph(function, [each.type for each in given], definition=True))
    return inline(vjp(forward, tuple(range(len(args)))).graph, [*given, cotangent])[1:]


def pulled_through_forward(context: Any, op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The results of a backward operator, if its arguments name those of its forward one. Else None."""
    stem, given = op._opname.removesuffix("_backward"), named_arguments(op, args, keywords)
    packet = getattr(torch.ops.aten, stem, None) or getattr(torch.ops.aten, f"{stem}_forward", None)
    if stem == op._opname or (forward := getattr(packet, "default", None)) is None:
        return None
    if "input_size" in given:  # It is linear, so any input will do.
        with context:
            given["self"] = args[0].new_zeros(given["input_size"])
    given = {"compute_mode": None} | {name.removeprefix("saved_"): value for name, value in given.items()}
    if not given.keys() >= set(names := [each.name for each in forward._schema.arguments]):
        return None
    tensors = {name: given[name] for name in names if isinstance(given[name], torch.Tensor)}

    def first_result(*fakes: torch.Tensor) -> list[torch.Tensor]:
        result = forward(*map((given | dict(zip(tensors, fakes))).__getitem__, names))
        return [result[0] if isinstance(result, tuple) else result]

    results = op(*args, **keywords)
    fakes = results if isinstance(results, tuple) else (results,)
    both = vjp(Diagram(context.traced(first_result, list(tensors.values()))), tuple(range(len(fakes))))
    for fake, wire in zip(fakes, inline(both.graph, context.operand([*tensors.values(), args[0]]))[1:]):
        context.bind(fake, Tensor(wire))
    return results


@rule("convolution_backward")
def _convolution_backward(
    grad: Wire, input: Wire, weight: Wire, bias_sizes: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int, output_mask: Any,
) -> list[Wire]:  # fmt: skip
    def forward(x: Wire, weight: Wire) -> Wire:
        return convolution(x, weight, None, stride, padding, dilation, groups, transposed, output_padding)

    return [*_pulled_back(forward, grad, input, weight), total(grad, (0, *range(2, len(shape_of(grad)))))]


def _define_pools(axes: int) -> None:
    @rule(f"_adaptive_avg_pool{axes}d_backward")
    def _adaptive_avg(grad: Wire, self: Wire) -> Wire:
        sizes = shape_of(grad)[-axes:]
        return _pulled_back(lambda x: emit(f"adaptive_avg_pool{axes}d", x, output_size=sizes), grad, self)[0]

    @rule(f"max_pool{axes}d_with_indices_backward adaptive_max_pool{axes}d_backward")
    def _max(grad: Wire, out: TensorType, indices: Wire, **_: Any) -> Wire:
        lead = out.shape[:-axes]
        grad, indices = (reshape(x, (*lead, product(shape_of(x)[-axes:]))) for x in (grad, indices))
        zeros = broadcast(cast(0, out.dtype), (*lead, product(out.shape[-axes:])))
        return reshape(emit("scatter", zeros, indices, grad, axis=len(lead), batch=len(lead)), out.shape)


for _axes in (2, 3):
    _define_pools(_axes)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Wire, out: list[TensorType], key: Wire, value: Wire, is_causal: bool, attn_mask: Any, scale: Any
) -> tuple[Wire, Wire]:
    """The second result is only for the backward pass, and ours has no use for it."""
    unused = broadcast(cast(0, out[1].dtype), out[1].shape)
    return attention(query, key, value, attn_mask, is_causal, scale), unused


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    grad: Wire, query: Wire, key: Wire, value: Wire, is_causal: bool, attn_mask: Any, scale: Any, **_: Any
) -> list[Wire]:
    def forward(query: Wire, key: Wire, value: Wire, mask: Wire | None = None) -> Wire:
        return attention(query, key, value, mask, is_causal, scale)

    return _pulled_back(forward, grad, query, key, value, fixed=attn_mask)
