"""The way from compiled code into the C loop of one of NumPy's generalised ufuncs, with no Python between.

The context holds: `call_python` and its callable; `PyUFunc_getfperr`, or 0 for a loop that cannot fail; the
number of arrays; the positions of the loop's first word and of its steps; then each loop and its data.
The loop's words are: the least of its dimensions, which loop to take, its dimensions, and its steps.
"""

from cospan.backends.llvm.emitting.sizes import WORD, pointer_at, set_word, word_at
from cospan.backends.llvm.runtime.builder import Unit
from cospan.backends.llvm.runtime.ir import I32, I64, PTR
from cospan.backends.llvm.runtime.jit import FAMILIES

CALL_ROUTINE, ROUTINE_LIBRARY = "call_routine", "routine/host"

_CALL_PYTHON, _CALLABLE, _GET_ERRORS, _ARRAYS, _FIRST, _STEPS, _LOOPS = range(7)
_MOST_ARRAYS = 4
_INVALID = 8  # NPY_FPE_INVALID, which is how a loop says that LAPACK failed.


def build_library(unit: Unit) -> None:
    """Empty arrays and failures go to Python, which gives NumPy's own result or error."""
    unit.is_optimised = False
    b = unit.function(CALL_ROUTINE, I64, [PTR, PTR, PTR, I64], export=True)
    registers, context, words, count = b.args
    first, can_fail = word_at(b, context, _FIRST), word_at(b, context, _GET_ERRORS) > 0
    with b.if_then(word_at(b, words, first) > 0), b.borrowed_stack(WORD * _MOST_ARRAYS) as arrays:
        with b.loop(0, word_at(b, context, _ARRAYS)) as position:  # The loop advances these pointers.
            set_word(b, arrays, position, word_at(b, words, position))
        with b.if_then(can_fail):
            b.call_with(pointer_at(b, context, _GET_ERRORS), result=I32)  # It clears them too.
        loop = word_at(b, words, first + 1) * 2 + _LOOPS
        dimensions, steps = (b.offset(words, at * WORD) for at in (first + 2, word_at(b, context, _STEPS)))
        b.call_with(pointer_at(b, context, loop), arrays, dimensions, steps, pointer_at(b, context, loop + 1))
        errors = b.variable(I32(0))
        with b.if_then(can_fail):
            errors.set(b.call_with(pointer_at(b, context, _GET_ERRORS), result=I32))
        with b.if_then(b.icmp("==", b.and_(errors.get(), I32(_INVALID)), I32(0)), likely=True):
            b.ret(I64(0))
    call_python, callable = (pointer_at(b, context, word) for word in (_CALL_PYTHON, _CALLABLE))
    b.ret(b.call_with(call_python, registers, callable, words, count, result=I64))


FAMILIES["routine"] = build_library
