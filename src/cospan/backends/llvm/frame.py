"""The frame: an array of 64-bit registers, through which Python and the machine code share one call.

These come first. After them a plan puts its sizes, the addresses of its buffers, and its tilings.
"""

import ctypes

import numpy as np

(
    DRIVER,  # the address of the program's function
    LAUNCHES,  # the address of the table of launches
    BUSY,  # the address of the flag that claims the frame's memory for one call
    ARRAYS,  # the address of the description of the arguments and results
    PYTHON,  # the address of `PYTHON_TABLE`
    RELEASES_LOCK,  # whether the call is long enough to let other Python threads run
    PROFILE,  # the address of a tick count for each launch and external call, or 0
    STATUS,  # 0, or the number of the failure, counted from 1
    DETAILS,  # and the next two: the numbers in the failure's message
) = range(9)
MAX_DETAILS = 3
FIRST_FREE = DETAILS + MAX_DETAILS

PYTHON_FUNCTIONS = (
    "PyBytes_FromStringAndSize",
    "PyErr_CheckSignals",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyLong_FromLongLong",
    "PyObject_Call",
    "PyTuple_GetItem",
    "PyTuple_New",
    "PyTuple_SetItem",
    "PyTuple_Size",
    "Py_DecRef",
    "Py_IncRef",
)
PYTHON_OBJECTS = {"None": None, "False": False, "ndarray": np.ndarray}
PYTHON_TABLE = np.array(
    [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in PYTHON_FUNCTIONS]
    + [id(value) for value in PYTHON_OBJECTS.values()],
    np.uint64,
)
