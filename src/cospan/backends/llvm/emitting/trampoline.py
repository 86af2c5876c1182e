"""The ways from Python into compiled code and back, written against Python's C interface.

`trampoline(frame, arrays)` checks that the arrays have the dtypes and shapes that the frame was made for,
allocates the results, and runs the driver. It returns the tuple of results; None if the arrays do not
fit; False if the frame's memory is in use; or, after a failure, the bytes of the status and its details.

`frame[ARRAYS]` points to: the number of arguments and of results; for each argument its register, dtype,
rank and extents; for each result its register, a function that makes it, and that function's arguments.
"""

from functools import partial

from cospan.backends.llvm import frame
from cospan.backends.llvm.emitting.sizes import WORD, call_python, pointer_at, set_word, word_at
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Int, Unit
from cospan.backends.llvm.runtime.ir import I32, I64, PTR, VOID
from cospan.backends.llvm.runtime.jit import FAMILIES

TRAMPOLINE, CALL_PYTHON = "trampoline", "call_python"
# The header of a Python object ends with its type. The fields of a NumPy array follow it, in an order
# that NumPy's binary interface fixes.
_HEADER = object.__basicsize__ // WORD
_TYPE = _HEADER - 1
_DATA, _RANK, _EXTENTS, _, _, _DTYPE, _FLAGS = range(_HEADER, _HEADER + 7)
_CONTIGUOUS_AND_ALIGNED = 0x0001 | 0x0100
TRAMPOLINE_LIBRARY = f"trampoline/host/{_HEADER}"
"""The size of the header is part of the name, since Pythons of different builds may share a cache."""


def build_library(unit: Unit, _header: str) -> None:
    unit.is_optimised = False
    _Trampoline(unit.function(TRAMPOLINE, PTR, [PTR, PTR], export=True)).emit()
    _emit_call_python(unit.function(CALL_PYTHON, I64, [PTR, PTR, PTR, I64], export=True))


FAMILIES["trampoline"] = build_library


def _emit_call_python(b: Builder) -> None:
    """The function of an `Invoke` whose context is a Python callable, which gets the words as ints.

    An exception stays set in the thread, for the trampoline to return with. A ctypes callback would lose it.
    """
    registers, function, words, count = b.args
    python = partial(call_python, b, registers)
    held, raised = python("PyGILState_Ensure", I32), b.variable(1)
    arguments, done = python("PyTuple_New", PTR, count), b.new_block()

    def made(value: ir.Value) -> ir.Value:
        b.leave_unless(b.icmp("!=", value, PTR.zero), done)
        return value

    made(arguments)
    with b.loop(0, count) as position:
        number = made(python("PyLong_FromLongLong", PTR, word_at(b, words, position)))
        python("PyTuple_SetItem", I32, arguments, position, number)
    python("Py_DecRef", VOID, made(python("PyObject_Call", PTR, function, arguments, PTR.zero)))
    raised.set(0)
    b.branch(done)
    b.block = done
    python("Py_DecRef", VOID, arguments)  # It accepts NULL.
    python("PyGILState_Release", VOID, held)
    b.ret(raised.get())


class _Trampoline:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.owner, self.arrays = b.args
        self.registers = pointer_at(b, self.owner, _DATA)
        self.busy = pointer_at(b, self.registers, frame.BUSY)
        self.cursor = b.variable(pointer_at(b, self.registers, frame.ARRAYS))

    def python(self, name: str, result: ir.Type, *args: int | ir.Value) -> ir.Value:
        return call_python(self.b, self.registers, name, result, *args)

    def next_place(self) -> ir.Value:
        current: ir.Value = self.cursor.get()
        self.cursor.set(self.b.offset(current, WORD))
        return current

    def next_word(self) -> Int:
        return word_at(self.b, self.next_place(), 0)

    def object(self, name: str) -> ir.Value:
        table = pointer_at(self.b, self.registers, frame.PYTHON)
        return pointer_at(self.b, table, len(frame.PYTHON_FUNCTIONS) + list(frame.PYTHON_OBJECTS).index(name))

    def leave(self, result: ir.Value) -> None:
        self.b.atomic_rmw("xchg", self.busy, I64(0), "release")
        self.b.ret(result)

    def emit(self) -> None:
        b = self.b
        with b.if_then(b.icmp("!=", b.atomic_rmw("xchg", self.busy, I64(1), "acquire"), I64(0))):
            self.python("Py_IncRef", VOID, self.object("False"))
            b.ret(self.object("False"))
        arguments, results = self.next_word(), self.next_word()
        self._take_arguments(arguments)
        made = self._make_results(results)
        status = self._run()
        with b.if_then(b.equal(status, 0), likely=True):
            self.leave(made)
        self.python("Py_DecRef", VOID, made)
        # A negative status says that a signal handler or an external call has raised.
        set_word(b, self.registers, frame.STATUS, b.most(status, -status))
        with b.if_then(status < 0):
            self.leave(PTR.zero)
        report = b.offset(self.registers, frame.STATUS * WORD)
        self.leave(self.python("PyBytes_FromStringAndSize", PTR, report, (1 + frame.MAX_DETAILS) * WORD))

    def _take_arguments(self, count: Int) -> None:
        b = self.b
        accepted, refusal = b.block, b.new_block()
        b.block = refusal
        self.python("Py_IncRef", VOID, self.object("None"))
        self.leave(self.object("None"))
        b.block = accepted

        def expect(actual: ir.Value, wanted: int | ir.Value) -> None:
            b.leave_unless(b.icmp("==", b.i64(actual), b.i64(wanted)), refusal)

        def small_field(array: ir.Value, field: int) -> ir.Value:
            return b.zext(b.load(b.offset(array, field * WORD), I32), I64)

        expect(self.python("PyTuple_Size", I64, self.arrays), count)
        with b.loop(0, count) as position:
            array = self.python("PyTuple_GetItem", PTR, self.arrays, position)
            register, dtype, rank = self.next_word(), self.next_word(), self.next_word()
            expect(pointer_at(b, array, _TYPE), self.object("ndarray"))
            expect(word_at(b, array, _DTYPE), dtype)
            expect(small_field(array, _RANK), rank)
            expect(b.and_(small_field(array, _FLAGS), I64(_CONTIGUOUS_AND_ALIGNED)), _CONTIGUOUS_AND_ALIGNED)
            with b.loop(0, rank) as axis:
                expect(word_at(b, pointer_at(b, array, _EXTENTS), axis), self.next_word())
            set_word(b, self.registers, register, word_at(b, array, _DATA))

    def _make_results(self, count: Int) -> ir.Value:
        b = self.b
        made = self.python("PyTuple_New", PTR, count)
        with b.if_then(b.icmp("==", made, PTR.zero), likely=False):
            self.leave(made)
        with b.loop(0, count) as position:
            register = self.next_word()
            make, arguments = (pointer_at(b, self.next_place(), 0) for _ in range(2))
            array = self.python("PyObject_Call", PTR, make, arguments, PTR.zero)
            with b.if_then(b.icmp("==", array, PTR.zero), likely=False):
                self.python("Py_DecRef", VOID, made)
                self.leave(array)
            set_word(b, self.registers, register, word_at(b, array, _DATA))
            self.python("PyTuple_SetItem", I32, made, position, array)
        return made

    def _run(self) -> Int:
        b = self.b
        releases, thread = word_at(b, self.registers, frame.RELEASES_LOCK) > 0, b.variable(PTR.zero)
        with b.if_then(releases):
            thread.set(self.python("PyEval_SaveThread", PTR))
        status = Int(b, b.call_with(pointer_at(b, self.registers, frame.DRIVER), self.registers, result=I64))
        with b.if_then(releases):
            self.python("PyEval_RestoreThread", VOID, thread.get())
        return status
