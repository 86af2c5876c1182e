"""A complex tensor in memory, which is floats with a last axis of 2, and primitives on such tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.ir.op import Primitive
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Use
from cospan.types.tensors import TensorType, c64


def as_pairs(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind != "c":
        return array
    return np.ascontiguousarray(array).view(array.real.dtype).reshape(*array.shape, 2)


def paired(type: TensorType) -> TensorType:
    return TensorType(type.dtype.part, (*type.shape, 2)) if type.dtype.is_complex else type


@dataclass(frozen=True, eq=False, kw_only=True)
class OnPairs(Primitive):
    """Another primitive, on the memory of complex tensors."""

    inner: Primitive
    takes: tuple[bool, ...]
    """Which operands are such."""


@cache
def on_pairs(primitive: Primitive, takes: tuple[bool, ...]) -> Primitive:
    def infer(use: Use, *types: TensorType) -> tuple[TensorType, ...]:
        operands = [
            TensorType(c64.promote_with(type.dtype), type.shape[:-1]) if flag else type
            for type, flag in zip(types, takes)
        ]
        results = primitive.infer(use, *operands)
        use.operands = ()
        return tuple(map(paired, results if isinstance(results, tuple) else (results,)))

    def impl(**attrs: Any) -> Callable[..., Any]:
        assert primitive.impl
        function = primitive.impl(**attrs)

        def run(*arrays: NDArray[Any]) -> Any:
            operands = (
                x.view(np.result_type(x, c64))[..., 0] if flag else x for x, flag in zip(arrays, takes)
            )
            results = function(*operands)
            is_several = isinstance(results, tuple | list)
            return [as_pairs(np.asarray(y)) for y in results] if is_several else as_pairs(np.asarray(results))

        return run

    name, traits = f"{primitive.name} (complex)", primitive.traits & Trait.MAY_RAISE
    return OnPairs(
        name,
        primitive.inputs,
        primitive.outputs,
        primitive.defaults,
        traits,
        infer=infer,
        impl=impl,
        inner=primitive,
        takes=takes,
    )
