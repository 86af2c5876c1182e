"""What `isinstance` and `np.isscalar` say of a wire: the class of the value that it stands for.

`isinstance` tries `type(x)` and then `x.__class__`, so a wire can be both a `Wire` and an `np.ndarray`.
cospan's own code must tell wires from arrays, and gets the first answer alone.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Container, Iterable, Sized
from types import FrameType

import numpy as np

from cospan.frontend import aliasing, building
from cospan.ir.type_rules import NeedsRank
from cospan.support.errors import TraceError
from cospan.types.tensors import DType, NatType, ScalarType, ShapeType, TensorType

OUR_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_PASS_ON = [os.path.join(OUR_FOLDER, "frontend", *path) for path in (["wire.py"], ["flow", "objects.py"])]

_TELL_SCALARS_FROM_ARRAYS = frozenset(
    ("ndarray", "generic", "number", "floating", "integer", "float", "Number", "Real", "Integral")
)

OF_MEMORY = ("strides", "flags", "base", "data", "ctypes")
"""Every array has these, and no wire can give them."""


def seen_class(wire: aliasing.Array, frame: FrameType) -> type:
    """The class of a wire, to the code in this frame."""
    if _package(frame) != "abc" or frame.f_back is None:
        return _class(wire, frame)
    seen, asked = _class(wire, frame.f_back), frame.f_locals.get("cls")
    # The methods of a wire make it a member of these, whatever it stands for.
    if asked in (Iterable, Sized, Collection, Container) and not issubclass(seen, asked):
        raise TraceError(f"isinstance takes any wire for {asked.__name__}: test np.ndim(x) > 0")
    return seen


def _class(wire: aliasing.Array, frame: FrameType) -> type:
    package = _package(frame)
    if package == "einops" and isinstance(wire.type, NatType):
        return type(wire)  # It leaves what is no int to the checker, and does not branch on it.
    if not is_users(frame):
        return type(wire)
    # NumPy's dispatch also asks for the class, in the frame of any call, and must not make a trace wait.
    is_asking = "isinstance" in frame.f_code.co_names
    if isinstance(wire.type, NatType | ScalarType | ShapeType):
        return {NatType: int, ScalarType: float, ShapeType: tuple}[type(wire.type)]
    if aliasing.is_either(wire) and is_asking and _TELL_SCALARS_FROM_ARRAYS & set(frame.f_code.co_names):
        raise TraceError(f"this input {aliasing.EITHER}: test np.ndim(x) == 0 in place of its class")
    if isinstance(wire.type, TensorType) and not aliasing.may_be_scalar(wire):
        if not aliasing.is_scalar(wire):
            return np.ndarray
        if isinstance(dtype := wire.type.dtype, DType):
            return np.float64 if dtype.is_fixed else dtype.numpy.type
    if is_asking and (aliasing.may_be_scalar(wire) or isinstance(wire.type, TensorType)):
        raise NeedsRank("the type of its input")
    return type(wire)


def asking(frame: FrameType) -> FrameType:
    """The code that uses an operator or an attribute, beyond ours that only passes that on."""
    while frame.f_back and frame.f_code.co_filename in _PASS_ON:
        frame = frame.f_back
    return frame


def wants_dims(frame: FrameType) -> bool:
    """Whether code gets Dims in a shape. einops keeps shapes in a cache, which no wire may outlive."""
    return _package(frame) == "einops"


def is_users(frame: FrameType) -> bool:
    """Whether this is code that is being traced, and not a tool that looks at objects."""
    return building.is_tracing() and _package(frame) != "cospan" and not is_standard(frame)


def is_for_user(frame: FrameType) -> bool:
    """Whether traced code asks, directly or through the standard library. A debugger is not such code."""
    while frame.f_back and is_standard(frame) and _package(frame) != "pdb":
        frame = frame.f_back
    return is_users(frame) or frame.f_code.co_qualname == "text"


def is_standard(frame: FrameType) -> bool:
    return _package(frame) in sys.stdlib_module_names


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
