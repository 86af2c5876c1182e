"""The C loops of NumPy's ufuncs, read from the structures of its binary interface (ufuncobject.h)."""

import ctypes

import numpy as np

_GET_FLOAT_ERRORS = 28  # The place of PyUFunc_getfperr in the table of the C API.
_Table = ctypes.POINTER(ctypes.c_size_t)


class _Ufunc(ctypes.Structure):
    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        ("functions", _Table),
        ("data", _Table),
        ("ntypes", ctypes.c_int),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(_Table, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def loop_of(ufunc: object, dtype: str) -> tuple[int, int] | None:
    """The addresses of the loop whose first operand has this type code, and of its data, if there is one."""
    if not isinstance(ufunc, np.ufunc):
        return None
    fields, firsts = _Ufunc.from_address(id(ufunc)), [types[0] for types in ufunc.types]
    is_as_expected = (fields.nin, fields.nout, fields.ntypes) == (ufunc.nin, ufunc.nout, ufunc.ntypes)
    if not is_as_expected or dtype not in firsts or not fields.functions:
        return None
    address = fields.functions[index := firsts.index(dtype)]
    return (address, fields.data[index] if fields.data else 0) if address else None


def get_float_errors() -> int:
    """The address of a function that gives the processor's exception flags, and clears them."""
    table = _capsule_pointer(np._core._multiarray_umath._UFUNC_API, None)  # type: ignore[attr-defined]
    return int(table[_GET_FLOAT_ERRORS])
