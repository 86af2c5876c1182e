"""Machine code for a plan, from the disk cache or from LLVM, and the trampoline as a Python function."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from cospan.backends.llvm.emitting.driver import emit_units, fingerprint
from cospan.backends.llvm.emitting.trampoline import TRAMPOLINE, TRAMPOLINE_LIBRARY
from cospan.backends.llvm.runtime.jit import Library, load_cached, shared_library
from cospan.backends.llvm.runtime.threads import LOCK
from cospan.backends.llvm.scheduling.plan import Plan

Trampoline = Callable[[tuple[Any, ...]], Any]

_ONE_ARGUMENT = 0x0008  # METH_O


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def load_plan(plan: Plan) -> Library:
    return load_cached(fingerprint(plan), lambda: emit_units(plan))


@cache
def _trampoline_method() -> _MethodDef:
    library = shared_library(TRAMPOLINE_LIBRARY)
    method = _MethodDef(b"compiled", library.address(TRAMPOLINE), _ONE_ARGUMENT, None)
    # Functions point at the method, and may be freed after this module is: it must never go.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, method)))
    return method


def trampoline_for(registers: object) -> Trampoline:
    """The trampoline as a built-in function that owns a frame."""
    with LOCK:
        method = _trampoline_method()
    function: Trampoline = _new_function(ctypes.addressof(method), registers, None)
    return function
