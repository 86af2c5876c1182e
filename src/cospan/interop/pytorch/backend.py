"""The back end of `torch.compile(module, backend="cospan")`.

torch splits the model into a forward and a backward graph, and each becomes one native program. That reads
and returns memory in the order in which torch has it, so no tensor is copied on its way in or out.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily

from cospan.api.diagram import Diagram
from cospan.check.arguments import Array
from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Wire
from cospan.interop.importing.facts import Refusal
from cospan.interop.pytorch.aliasing import Tensor
from cospan.interop.pytorch.sizes import Sizes, expression
from cospan.interop.pytorch.translation import Translation
from cospan.library.basics import cast, moved, permuted
from cospan.support.errors import CheckError, FormatError
from cospan.types.dims import Dim, Size, substitute
from cospan.types.tensors import NatType, TensorType, as_dtype, bf16

aten = torch.ops.aten

Values = Mapping[str, int]

_MOST_SIZES = 64

_DRAWS = frozenset((
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "uniform",
    "exponential", "normal_functional", "bernoulli.p",
))  # fmt: skip
"""These look at no tensor's values, so torch can draw them before the program runs."""


def backend(module: torch.fx.GraphModule, examples: Sequence[Any], **unknown: object) -> Callable[..., Any]:
    for name in unknown:
        raise CheckError(f"the cospan back end of torch.compile takes no {name}=")
    compiled: Callable[..., Any] = aot_autograd(fw_compiler=_compiled)(module, examples)
    return compiled


def _compiled(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
    """One program for all sizes. Where that cannot be proved well typed, one for each size that comes."""
    sources = _sources([node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")])

    @lru_cache(_MOST_SIZES)
    def native(*sizes: Size) -> _Native:
        try:
            return _Native(module.graph, dict(zip(sources, sizes)))
        except Refusal as error:
            raise FormatError(f"the model {error.cause}") from None

    try:
        general = native(*(Dim(str(symbol), min=1) for symbol in sources))
    except CheckError:
        if not sources:
            raise
        general = None

    def run(args: list[Any]) -> list[Any]:
        sizes = [args[place] if axis is None else args[place].shape[axis] for place, axis in sources.values()]
        return (general or native(*sizes))(args, dict(zip(map(str, sources), sizes)))

    run._boxed_call = True  # type: ignore[attr-defined]  # Tells torch to pass the arguments as one list.
    return run


def _at(size: Size, values: Values) -> int:
    return size if isinstance(size, int) else int(substitute(size, values))


@dataclass(frozen=True)
class _Layout:
    """Where a tensor's elements lie in memory."""

    shape: Sequence[Size]
    strides: Sequence[Size]
    offset: Size = 0

    def at(self, values: Values) -> tuple[list[int], list[int]]:
        return [_at(size, values) for size in self.shape], [_at(size, values) for size in self.strides]

    def view(self, base: torch.Tensor, values: Values) -> torch.Tensor:
        return base.as_strided(*self.at(values), base.storage_offset() + _at(self.offset, values))

    def empty(self, dtype: torch.dtype, values: Values) -> torch.Tensor:
        return torch.empty_strided(*self.at(values), dtype=dtype)


class _Drawing(Translation):
    """Random numbers are further inputs, which torch draws from its own generator, as it would eagerly."""

    def __init__(self, root: Tracer, sizes: Sizes) -> None:
        super().__init__(root, sizes, prefix="L['self'].")
        self.draws: list[Callable[[Values], torch.Tensor]] = []

    def layout(self, fake: torch.Tensor, offset: Any = 0) -> _Layout:
        size = self.sizes.size
        return _Layout(list(map(size, fake.shape)), list(map(size, fake.stride())), size(offset))

    def call(self, op: Any, args: Sequence[Any], keywords: dict[str, Any], known: Any = None) -> Any:
        if op is aten.native_dropout.default and args[2] is not False and args[1] < 1:
            with self:
                kept = torch.empty_like(args[0]).bernoulli_(1 - args[1])
                return args[0] * (kept / (1 - args[1])), kept != 0
        if op is aten.bernoulli.default:
            with self:
                return (torch.rand_like(args[0]) < args[0]).to(args[0].dtype)
        return super().call(op, args, keywords, known)

    def draw(self, op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if op._opname not in _DRAWS and op.__name__ not in _DRAWS:
            raise Refusal("is a random operator that cospan does not have")
        fake, given = op(*args, **keywords), list(map(self._deferred, args))
        self.draws.append(lambda values: op(*(each(values) for each in given), **keywords))
        self.root.inputs.append(wire := self.root.wire(self.sizes.type(fake)))
        self.bind(fake, Tensor(wire))
        return fake

    def _deferred(self, value: Any) -> Callable[[Values], Any]:
        if isinstance(value, torch.Tensor):
            return partial(self.layout(value).empty, value.dtype)
        if isinstance(value, list | tuple):
            parts = list(map(self._deferred, value))
            return lambda values: [part(values) for part in parts]
        return partial(_at, self.sizes.size(value)) if isinstance(value, torch.SymInt) else lambda _: value


class _Native:
    """A graph as machine code. An output that is a view is made by torch, of an input or of a result."""

    def __init__(self, graph: torch.fx.Graph, dims: Mapping[Any, Size]) -> None:
        fakes = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
        mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes]) or FakeTensorMode()
        sizes = Sizes(mode.shape_env, dims)
        self.orders = {
            place: sizes.memory_order(fake) or list(range(fake.ndim))
            for place, fake in enumerate(fakes)
            if isinstance(fake, torch.Tensor)
        }
        for place in self.orders:
            if fakes[place].device.type != "cpu":
                raise Refusal(f"has a tensor on {fakes[place].device}, and native code runs on the CPU")
        types = [_in_order(sizes.type(fakes[place]), order) for place, order in self.orders.items()]
        with Tracer([*types, *map(NatType, dims.values())], definition=True).open() as root:
            translation = _Drawing(root, sizes)
            for (place, order), wire in zip(self.orders.items(), root.inputs):
                translation.bind(fakes[place], Tensor(moved(wire, range(len(order)), order)))
            bases = {id(translation.tensor(fakes[place])): (place, fakes[place]) for place in self.orders}
            with translation.running(mode):
                results = translation.graph(graph, fakes)
            wires: list[Wire] = []
            self.outputs = [self._output(translation, each, bases, len(fakes), wires) for each in results]
            diagram = Diagram(root.finish(wires))
        self.draws, self.count = translation.draws, len(wires)
        with unset_fake_temporarily():
            self.run = diagram.compile(*(wire.type for wire in root.inputs)) if wires else None

    @staticmethod
    def _output(
        translation: _Drawing, fake: Any, bases: dict[int, tuple[int, Any]], first: int, wires: list[Wire]
    ) -> Callable[[list[Any], Values], Any]:
        """How to make an output from the arguments and the results, which are numbered from `first`."""
        sizes = translation.sizes
        if not isinstance(fake, torch.Tensor):
            number = translation._deferred(fake)
            return lambda _, values: number(values)
        tensor = translation.tensor(fake)
        if id(tensor.base) not in bases:
            base = translation.fake(tensor.base)
            if (
                base is not None
                and base.dtype == fake.dtype
                and (order := sizes.memory_order(base)) is not None
            ):
                bases[id(tensor.base)] = first + len(wires), base
                wires.append(permuted(tensor.base.get(), order))
        place, base = bases.get(id(tensor.base), (None, None))
        if place is None or base is None or base.dtype != fake.dtype:
            own = first + len(wires)
            wires.append(cast(tensor.get(), as_dtype(fake.dtype)))
            return lambda tensors, _: tensors[own]
        layout = translation.layout(fake, fake.storage_offset() - base.storage_offset())
        return lambda tensors, values: layout.view(tensors[place], values)

    def __call__(self, args: list[Any], values: Values) -> list[Any]:
        args = [torch.empty(0) if arg is None else arg for arg in args]  # The token that orders effects.
        arrays = [_array(args[place].permute(order)) for place, order in self.orders.items()]
        draws = [_array(draw(values)) for draw in self.draws]
        results: Any = self.run(*arrays, *values.values(), *draws) if self.run else ()
        tensors = [*args, *map(_tensor, [results] if self.count == 1 else results)]
        return [output(tensors, values) for output in self.outputs]


def _sources(fakes: Sequence[Any]) -> dict[Any, tuple[int, int | None]]:
    """For each symbol, an argument that is it, or an argument and an axis of it."""
    found: dict[Any, tuple[int, int | None]] = {}
    for place, fake in enumerate(fakes):
        sizes = enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and expression(size).is_Symbol:
                found.setdefault(expression(size), (place, axis))
    return found


def _in_order(type: TensorType, order: Sequence[int]) -> TensorType:
    return type.with_shape([type.shape[axis] for axis in order])


def _array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().resolve_conj()
    array: Array = (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return array.view(bf16.numpy) if tensor.dtype is torch.bfloat16 else array


def _tensor(result: Any) -> torch.Tensor:
    array = np.require(result, requirements=("C", "W"))
    if array.dtype != bf16.numpy:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
