"""Trying a diagram beside its module at the sizes that `torch.export` says nothing of.

It takes every size for 2 or more, and its operators rule out other small sizes only to work out strides.
Either may hide a branch of the module, so such an assumption is dropped only if both agree where it fails.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from cospan.api.diagram import Diagram
from cospan.check.arguments import as_array
from cospan.interop.pytorch.exporting import Call, torch_dtype
from cospan.interop.pytorch.program import mapped, ports
from cospan.support.errors import CheckError
from cospan.types.claims import Condition
from cospan.types.dims import substitute
from cospan.types.patterns import symbols_of

_LARGE = 1 << 20


def holds(condition: Condition, sizes: Mapping[str, int]) -> bool:
    return bool(substitute(condition.excess, sizes) <= 0)


def is_about_small_sizes(condition: Condition) -> bool:
    names = list(map(str, condition.symbols))
    return condition.kind == "at_most" and all(
        holds(condition, {name: _LARGE + step * k for k, name in enumerate(names)}) for step in (0, 1, -1)
    )


@dataclass
class Probe:
    call: Call
    example: Mapping[str, int]
    diagram: Diagram
    params: Any
    certain: Sequence[Condition]
    _verdicts: dict[tuple[int, ...], bool] = field(default_factory=dict)

    def shows_need_of(self, doubt: Condition) -> bool:
        """Whether the diagram gives what the module does not, at the least or the greatest size ruled out."""
        dims, names = symbols_of(self.call.types), list(map(str, doubt.symbols))

        def at(size: int) -> dict[str, int]:
            return {**self.example, **{name: max(size, dims[name].min or 0) for name in names}}

        tried = map(at, range(1, max((self.example[name] for name in names), default=0)))
        failing = [
            each for each in tried if not holds(doubt, each) and all(holds(c, each) for c in self.certain)
        ]
        return not all(map(self._agrees, failing[:1] + failing[-1:]))

    def _agrees(self, sizes: dict[str, int]) -> bool:
        if (key := tuple(sizes.values())) not in self._verdicts:
            self._verdicts[key] = _agree(self.call, sizes, self.diagram, self.params)
        return self._verdicts[key]


def _agree(call: Call, sizes: Mapping[str, int], diagram: Diagram, params: Any) -> bool:
    random = np.random.default_rng(0)
    for low, high in ((1, 4), (1, 2), (0, 1)):  # These suit ids and masks, unless a table is very short.
        arrays = [
            random.standard_normal(shape) if type.dtype.is_float else random.integers(low, high, shape)
            for type, shape in zip(call.types, call.shapes(sizes))
        ]
        tensors = [torch.tensor(x).to(call.device, torch_dtype(t.dtype)) for x, t in zip(arrays, call.types)]
        args = [as_array(tensor).copy() for tensor in tensors]
        try:
            with torch.no_grad():
                theirs = [as_array(tensor) for tensor in call(*tensors)]
        except Exception:  # The user's code, at a size that it may not be meant for.
            continue
        given = [port for name, tree in call.inputs.items() for _, port in ports(name, tree)]
        try:
            ours = diagram(*(mapped(port, args.__getitem__) for port in given), params=params)
        except (CheckError, IndexError):
            return False
        wanted = [mapped(port, theirs.__getitem__) for _, port in ports("", call.outputs)]
        return _close(dict(enumerate(ours if isinstance(ours, tuple) else [ours])), dict(enumerate(wanted)))
    return False


def _close(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) or isinstance(theirs, dict):
        is_alike = type(ours) is type(theirs) and ours.keys() == theirs.keys()
        return is_alike and all(_close(ours[name], theirs[name]) for name in ours)
    tolerance = 1e-3 if theirs.dtype.itemsize > 2 else 5e-2
    a, b = np.asarray(ours).astype(complex), theirs.astype(complex)
    scale = np.abs(b[np.isfinite(b)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)
