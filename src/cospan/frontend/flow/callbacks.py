"""Under `cs.jit`, a function of NumPy's or SciPy's that cannot be traced is called as the program runs.

A trial on made-up arrays gives the types of its results, and each call is tested against those.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cospan.frontend import dispatch
from cospan.frontend.aliasing import OuterWrite, PlainWrite
from cospan.frontend.flow.effects import Function, Label, Later
from cospan.frontend.flow.session import this_session
from cospan.frontend.flow.sparse import is_sparse
from cospan.frontend.flow.values import is_leaf, rebuilt
from cospan.frontend.wire import Wire, emit, emit_many, is_number
from cospan.ir.op import REQUIRED, USER, Primitive
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Use
from cospan.support.errors import CospanError, TraceError
from cospan.types.tensors import DType, TensorType, Type, as_dtype

_IMPURE = ("numpy.random", "numpy.lib.format", "numpy.lib._format", "numpy.ctypeslib")
_ORDERS: tuple[Literal["F"], Literal["C"]] = "F", "C"
_PURE = (
    "linalg",
    "special",
    "signal",
    "fft",
    "ndimage",
    "integrate",
    "interpolate",
    "spatial",
    "stats",
    "sparse.linalg",
)
PURE_SCIPY = tuple(f"scipy.{name}" for name in _PURE)


def traced_or_called(traced: Function, function: Function, *args: Any, **options: Any) -> Any:
    try:
        return traced(*args, **options)
    except (OuterWrite, PlainWrite):
        raise
    except (CospanError, TypeError, ValueError):
        is_plain = all(
            is_leaf(x) or is_sparse(x) or isinstance(x, str | np.dtype | type | None)
            for x in _leaves([*args, *options.values()])
        )
        if this_session().can_call_back and is_plain and "out" not in options:
            with suppress(Exception):
                if (result := _called(function, Later(function, args, options))) is not None:
                    return result
        raise


def with_known_options(ours: Function, name: str, *args: object, **options: object) -> object:
    try:
        inspect.signature(ours).bind(*args, **options)
    except TypeError as error:
        raise TraceError(f"SciPy's {name} cannot be traced with these arguments: {error}") from None
    return ours(*args, **options)


def explained(function: Function, call: Function) -> Function:
    """A refusal from inside SciPy names the function, since advice about its source is of no use."""

    def named(*args: object, **options: object) -> object:
        try:
            return call(*args, **options)
        except TraceError as error:
            if not error.cause.startswith("a wire has no value"):
                raise
            name = getattr(function, "__name__", type(function).__name__)
            advice = "call it outside, and pass its results in. A function that it takes can be under cs.jit"
            raise TraceError(f"SciPy's {name} needs values, which wires do not have: {advice}") from error

    return named if str(getattr(function, "__module__", "")).startswith("scipy.") else call


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _made_up(wire: Wire, shape: tuple[int, ...], order: Literal["C", "F"]) -> NDArray[Any]:
    """Its floats rise between 0 and 1, and a square matrix is positive definite."""
    array = np.linspace(0.25, 0.75, np.prod(shape, dtype=int)).reshape(shape)
    if len(shape) > 1 and shape[-1] == shape[-2]:
        array = array + array.mT + 2 * shape[-1] * np.eye(shape[-1])
    array = np.array(array if wire.dtype.kind in "fc" else np.ones(shape), wire.dtype, order=order)
    array.flags.writeable = False
    return array


def has_effects(module: str, name: str) -> bool:
    """Even a trial of such a function would write a file, or change NumPy's state."""
    return name.startswith(("save", "set_", "seterr", "rvs")) or module.startswith(_IMPURE)


def _called(function: Function, call: Later) -> Any:
    """None if the trial cannot tell the types, or shows that the function does more than compute."""
    is_elementwise = isinstance(function, np.ufunc) and function.signature is None
    shapes = [(1,) * x.ndim if is_elementwise else x.shape for x in call.wires]
    may_be_size = not is_elementwise and any(is_number(x) and x.dtype.kind == "i" for x in call.wires)
    if may_be_size or any(type(size) is not int for shape in shapes for size in shape):
        return None
    for order in _ORDERS:  # It may give a view for only one of them.
        arrays = [_made_up(wire, shape, order) for wire, shape in zip(call.wires, shapes)]
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            leaves = list(_leaves(trial := call.make(iter(arrays))))
        for leaf in leaves:
            is_plain = is_leaf(leaf) and (type(leaf) is np.ndarray or not isinstance(leaf, np.ndarray))
            if not is_plain or any(np.may_share_memory(leaf, array) for array in arrays):
                return None
    shapes = list(map(np.shape, leaves))
    if is_elementwise:
        shapes = [dispatch.forward("broadcast_arrays", leaves[0], *call.wires)[0].shape] * len(leaves)
    dtypes = tuple(as_dtype(np.asarray(leaf).dtype) for leaf in leaves)
    label = Label(call.key, call.make)
    name = getattr(function, "__name__", type(function).__name__)
    is_numpys = isinstance(getattr(function, "__self__", function), np.ufunc) or (
        getattr(np, name, None) is function
    )
    primitive = _BORROWING if is_numpys else _CALLED  # SciPy may overwrite even what is read-only.
    results = emit_many(primitive, *call.wires, call=label, name=name, dtypes=dtypes, shapes=shapes)
    for result, leaf in zip(results, leaves):
        result.zero_d = "array" if type(leaf) is np.ndarray else "scalar"
    numbers = (bool, int, float, complex)
    return rebuilt(
        trial, (emit("as_number", x) if type(y) in numbers else x for x, y in zip(results, leaves))
    )


def _types(use: Use, *types: Type) -> tuple[TensorType, ...]:
    shapes = (tuple(use.size("size", size) for size in shape) for shape in use["shapes"])
    return tuple(map(TensorType, use["dtypes"], shapes))


def _calling(
    call: Label, name: str, dtypes: tuple[DType, ...], shapes: tuple[tuple[int, ...], ...]
) -> Function:
    def perform(*arrays: Any) -> Any:
        results = tuple(map(np.asarray, _leaves(call.make(iter(arrays)))))
        if [(x.dtype, x.shape) for x in results] != [(x.numpy, y) for x, y in zip(dtypes, shapes)]:
            cause = f"{name} cannot be traced, and values decide the shape or the dtype of its result"
            raise CospanError(f"{cause}: call it outside cs.jit")
        return results if len(results) > 1 else results[0]

    return perform


_CALLED = Primitive(
    f"{USER}called", None, lambda attrs: len(attrs["dtypes"]),
    dict.fromkeys(("call", "name", "dtypes", "shapes"), REQUIRED), Trait.MAY_RAISE,
    infer=_types, impl=_calling,
)  # fmt: skip
_BORROWING = replace(_CALLED, traits=_CALLED.traits | Trait.BORROWS)
