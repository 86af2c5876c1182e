"""Giving JAX a derivative for both modes. Its `custom_vjp` has no forward mode, so this takes a primitive."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from cospan.backends.array_api.library import Array, Body, Derivative
from cospan.support.extras import require

jax = require("jax", extra="jax")
ad, batching, mlir = (require(f"jax.interpreters.{name}", extra="jax") for name in ("ad", "batching", "mlir"))

_LINEAR = require("jax.extend.core", extra="jax").Primitive("cospan_derivative")
"""A map that is linear in its operands after the first `fixed`. `maps` has it and its transpose, and `likes`
has, for each of the two, the positions of the fixed operands whose types its results have."""
_LINEAR.multiple_results = True

Likes = tuple[tuple[int, ...], ...]


def _apply(*args: Array, maps: tuple[Body, ...], **_: Any) -> list[Array]:
    return maps[0](args)


def _types(*types: Any, likes: Likes, **_: Any) -> list[Any]:
    return [types[position].update(weak_type=False) for position in likes[0]]


def _transposed(cotangents: Any, *args: Array, maps: tuple[Body, ...], likes: Likes, fixed: int) -> list[Any]:
    given = map(ad.instantiate_zeros, cotangents)
    pulled = _LINEAR.bind(*args[:fixed], *given, maps=maps[::-1], likes=likes[::-1], fixed=fixed)
    return [None] * fixed + [d if ad.is_undefined_primal(x) else None for x, d in zip(args[fixed:], pulled)]


def _differentiated(args: Any, tangents: Any, maps: tuple[Body, ...], **_: Any) -> Any:
    varied = [position for position, d in enumerate(tangents) if type(d) is not ad.Zero]

    def of_varied(*values: Array) -> list[Array]:
        given = dict(zip(varied, values))
        return maps[0]([given.get(position, x) for position, x in enumerate(args)])

    return jax.jvp(of_varied, [args[k] for k in varied], [tangents[k] for k in varied])


def _batched(args: Any, axes: Any, maps: tuple[Body, ...], **params: Any) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(args, axes) if axis is not None)
    args = [batching.bdim_at_front(x, axis, size) for x, axis in zip(args, axes)]
    results = _LINEAR.bind(*args, maps=tuple(map(jax.vmap, maps)), **params)
    return results, [0] * len(results)


_LINEAR.def_impl(_apply)
_LINEAR.def_abstract_eval(_types)
mlir.register_lowering(_LINEAR, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_LINEAR] = _transposed
ad.primitive_jvps[_LINEAR] = _differentiated
batching.primitive_batchers[_LINEAR] = _batched


def attach(args: Sequence[Array], results: Sequence[Array], derivative: Derivative) -> list[Array]:
    """The results, which were computed from detached operands, with this derivative."""
    attached = jax.custom_jvp(lambda args, results: results)

    def rule(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        args, results = primals[0], attached(*primals)
        wanted = tuple(
            _is_float(x) and type(d) is not jax.custom_derivatives.SymbolicZero
            for x, d in zip(args, tangents[0])
        )
        count, fixed = len(args), len(args) + len(results)

        def linear(backwards: bool, values: Sequence[Array]) -> list[Array]:
            return derivative(wanted, backwards, [*values[:count], *values[fixed:]])

        likes = compress(range(count, fixed), map(_is_float, results)), compress(range(count), wanted)
        pushed = _LINEAR.bind(
            *args,
            *results,
            *compress(tangents[0], wanted),
            maps=(partial(linear, False), partial(linear, True)),
            likes=tuple(map(tuple, likes)),
            fixed=fixed,
        )
        return results, [pushed.pop(0) if _is_float(y) else np.zeros(y.shape, jax.float0) for y in results]

    attached.defjvp(rule, symbolic_zeros=True)
    return list(attached(list(args), list(results)))


def _is_float(x: Array) -> bool:
    return bool(jax.dtypes.issubdtype(x.dtype, np.inexact))
