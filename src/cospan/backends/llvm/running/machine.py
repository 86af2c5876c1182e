"""A loaded plan, run on flat lists of arrays. It makes a frame for each set of dims, and keeps it."""

import ctypes
import itertools
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from cospan.backends.llvm import frame
from cospan.backends.llvm.emitting.driver import DRIVER, emit_units, fingerprint, kernel_name
from cospan.backends.llvm.emitting.routines import CALL_ROUTINE, ROUTINE_LIBRARY
from cospan.backends.llvm.emitting.trampoline import CALL_PYTHON, TRAMPOLINE, TRAMPOLINE_LIBRARY
from cospan.backends.llvm.lowering.weights import snapshot
from cospan.backends.llvm.running import memory
from cospan.backends.llvm.running.layout import Layout, Layouts, value_of
from cospan.backends.llvm.running.memory import Arena, Array, address_of
from cospan.backends.llvm.runtime.jit import load_cached, shared_library
from cospan.backends.llvm.runtime.threads import LOCK, thread_count, usable_cpus
from cospan.backends.llvm.scheduling.plan import LAUNCH_HEADER, Exit, Plan
from cospan.backends.llvm.views import Buffer
from cospan.support.caches import BoundedCache
from cospan.support.errors import CospanError, located

Trampoline = Callable[[tuple[Any, ...]], Any]

_FRAMES_KEPT = 256
_WORK_WITH_LOCK = 200_000
"""Below this, handing the interpreter's lock over and back would cost more than the call."""
_BYTE = np.dtype(np.uint8)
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


class Registers(np.ndarray[Any, Any]):
    """A frame, which keeps alive all that it points to."""

    kept: list[object]
    exits: list[Exit]
    work: int


@dataclass
class _Lane:
    """What one call at a time may use. There are as many as there were simultaneous calls."""

    arena: Arena = field(default_factory=Arena)
    trampolines: dict[tuple[object, ...], Trampoline] = field(
        default_factory=lambda: BoundedCache(_FRAMES_KEPT)
    )


class _Calling(threading.local):
    """Whether this thread is in an external call of one program."""

    is_inside = False

    def run(self, function: Callable[..., None], *words: int) -> None:
        try:
            self.is_inside = True
            function(*words)
        finally:
            self.is_inside = False


class Machine:
    def __init__(self, plan: Plan, threads: int | None) -> None:
        self.plan = plan
        self._threads = threads
        self._cpus = usable_cpus()
        self.guards = memory.guards_pages()
        self._library = load_cached(fingerprint(plan), lambda: emit_units(plan))
        self._layouts = Layouts(plan)
        self._lanes: list[_Lane] = []
        self._symbols = [name for name in plan.registers if isinstance(name, str)]
        self._arguments = [buffer for buffer in plan.lowered.inputs if buffer.role == "input"]
        self._constants: list[Array] = []
        self._state: list[Array] = []
        self._launches = self._table_of_launches()
        self._blank = np.zeros(plan.register_count, np.int64)
        self._blank[frame.DRIVER] = self._library.address(DRIVER)
        self._blank[frame.LAUNCHES] = address_of(self._launches)
        self._blank[frame.PYTHON] = address_of(frame.PYTHON_TABLE)
        for buffer, register in plan.registers.items():
            if isinstance(buffer, Buffer) and buffer.array is not None:
                self._constants.append(self._snapshot(buffer))
                self._blank[register] = address_of(self._constants[-1])
        self._calling = _Calling()
        self._callbacks = [partial(self._calling.run, call.function) for call in plan.calls.values()]
        for register, callback in zip(plan.calls, self._callbacks):
            address = shared_library(TRAMPOLINE_LIBRARY).address(CALL_PYTHON)
            self._blank[register : register + 2] = address, id(callback)
            if routine := plan.calls[register].routine:
                self._constants.append(context := np.array([address, id(callback), *routine], np.int64))
                address = shared_library(ROUTINE_LIBRARY).address(CALL_ROUTINE)
                self._blank[register : register + 2] = address, address_of(context)

    def _snapshot(self, buffer: Buffer) -> Array:
        """A constant that nobody can change behind our back, as they cannot change the packed weights."""
        assert buffer.array is not None
        buffer.array = (memory.guarded_copy if self.guards else snapshot)(buffer.array)
        return buffer.array

    def _table_of_launches(self) -> Array:
        words = []
        for number, launch in enumerate(self.plan.launches):
            words += [
                self._library.address(kernel_name(launch.kernel)),
                LAUNCH_HEADER + 2 * len(launch.operands),
                number,
            ]
            for buffer, offset in launch.operands:
                words += [self.plan.registers[buffer], offset]
        return np.array(words, np.int64)

    def new_state(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        return memory.guarded(shape, dtype) if self.guards else memory.aligned(shape, dtype, zeros=True)

    def use_state(self, arrays: Sequence[Array]) -> None:
        """From now on calls update these arrays, which `new_state` made. With none, no call may be made."""
        buffers = [buffer for buffer in self.plan.lowered.inputs if buffer.role == "state"]
        for buffer, array in zip(buffers, arrays):
            self._blank[self.plan.registers[buffer]] = address_of(array)
        self._state = list(arrays)
        for lane in self._lanes:
            lane.trampolines.clear()

    def prepared(self, leaves: Sequence[Array]) -> tuple[Array, ...]:
        """The arguments as the trampoline needs them: plain, contiguous and aligned."""
        arrays = []
        for leaf, buffer in zip(leaves, self._arguments, strict=True):
            dtype, flags = buffer.seen.dtype.numpy, leaf.flags
            if not (
                type(leaf) is np.ndarray and leaf.dtype is dtype and flags.c_contiguous and flags.aligned
            ):
                leaf = np.require(leaf, dtype, ["C", "A", "E"]).view(dtype)
            arrays.append(memory.guarded_copy(leaf) if self.guards else leaf)
        return tuple(arrays)

    def trampolines(self, arrays: tuple[Array, ...], sizes: Mapping[str, int]) -> Iterator[Trampoline]:
        """Trampolines for these arguments, each with its own memory. The caller takes the first free one."""
        if self._state and self._calling.is_inside:
            raise CospanError("a program with state cannot be called by one of its own primitives")
        key = (*(sizes.get(name) for name in self._symbols), *(array.shape for array in arrays))
        for position in itertools.count():
            if position == len(self._lanes):
                self._lanes.append(_Lane())
            lane = self._lanes[position]
            trampoline = lane.trampolines.get(key)
            if trampoline is None:
                trampoline = lane.trampolines[key] = trampoline_for(self._registers(lane, arrays, sizes))
            yield trampoline

    def profiler(self, arrays: tuple[Array, ...], sizes: Mapping[str, int]) -> tuple[Trampoline, Array]:
        """A trampoline that adds the clock ticks of each launch to the array."""
        ticks = np.zeros(len(self.plan.launches) + len(self.plan.calls), np.int64)
        registers = self._registers(_Lane(), arrays, sizes)
        registers[frame.PROFILE] = address_of(ticks)
        registers.kept.append(ticks)
        return trampoline_for(registers), ticks

    def _registers(self, lane: _Lane, arrays: Sequence[Array], sizes: Mapping[str, int]) -> Registers:
        # The pool caps the workers, so planning for every core lets its size change later.
        layout = self._layouts.at(sizes, self._threads or max(thread_count(), self._cpus))
        registers = self._blank.copy().view(Registers)
        registers.kept = [self._library, self._launches, self._constants, self._state, self._callbacks]
        registers.exits, registers.work = self.plan.exits, layout.work
        for name in self._symbols:
            registers[self.plan.registers[name]] = sizes.get(name, 0)
        registers[frame.RELEASES_LOCK] = self.plan.has_loops or layout.work > _WORK_WITH_LOCK
        arena = self._place_memory(registers, lane, layout)
        self._describe_arrays(registers, arena, arrays, sizes)
        return registers

    def _place_memory(self, registers: Registers, lane: _Lane, layout: Layout) -> Arena:
        plan, rounded = self.plan, int if self.guards else memory.rounded
        # Kernels run one at a time, so their scratch memory can overlap.
        scratch = max(
            (tiling.workers * sum(map(rounded, tiling.scratch)) for tiling in layout.tilings), default=0
        )
        arena = lane.arena.fitted(0 if self.guards else scratch + sum(map(rounded, layout.slots)))
        if arena is not lane.arena:
            lane.arena = arena
            lane.trampolines.clear()
        registers.kept.append(arena)
        registers[frame.BUSY] = arena.flag

        def place(nbytes: int, offset: int) -> int:
            if not self.guards:
                return arena.start + offset
            registers.kept.append(block := memory.guarded((nbytes,), _BYTE))
            return address_of(block)

        offset = scratch
        for slot, nbytes in zip(plan.slots, layout.slots, strict=True):
            registers[plan.registers[slot.buffers[0]]] = place(nbytes, offset)
            offset += rounded(nbytes)
        for first, tiling in zip(plan.tilings, layout.tilings, strict=True):
            words, offset, distance = [tiling.workers, *tiling.tiles], 0, sum(map(rounded, tiling.scratch))
            for nbytes in tiling.scratch:
                words += [place(nbytes * tiling.workers, offset), nbytes if self.guards else distance]
                offset += rounded(nbytes)
            registers[first : first + len(words)] = words
        return arena

    def _describe_arrays(
        self, registers: Registers, arena: Arena, arrays: Sequence[Array], sizes: Mapping[str, int]
    ) -> None:
        outputs = self.plan.lowered.outputs
        words = [len(arrays), len(outputs)]
        for buffer, array in zip(self._arguments, arrays, strict=True):
            words += [self.plan.registers[buffer], id(buffer.seen.dtype.numpy), array.ndim, *array.shape]
        for buffer in outputs:
            shape = tuple(value_of(size, sizes) for size in buffer.seen.shape)
            nbytes = memory.checked_bytes(value_of(buffer.bytes, sizes))
            make: object = memory.guarded if self.guards else np.empty
            arguments: tuple[object, ...] = shape, buffer.seen.dtype.numpy
            if nbytes >= memory.RECYCLED_BYTES and not self.guards:
                make, arguments = arena.recyclers[buffer.position], (*arguments, nbytes)
            registers.kept += [make, arguments]
            words += [self.plan.registers[buffer], id(make), id(arguments)]
        registers.kept.append(description := np.array(words, np.int64))
        registers[frame.ARRAYS] = address_of(description)


def frame_of(trampoline: Trampoline) -> Registers:
    registers: Registers = trampoline.__self__  # type: ignore[attr-defined]
    return registers


def spoiled_state(trampoline: Trampoline) -> bool:
    """Whether the trampoline's call stopped after it had begun to write state. It tells that once."""
    registers = frame_of(trampoline)
    status, registers[frame.STATUS] = int(registers[frame.STATUS]), 0
    return status > 0 and registers.exits[status - 1].spoils_state


def fail(trampoline: Trampoline, report: bytes) -> NoReturn:
    failure = frame_of(trampoline).exits[struct.unpack_from("=q", report)[0] - 1].failure
    assert failure is not None
    details = struct.unpack_from(f"={frame.MAX_DETAILS}q", report, 8)
    raise failure.error(located(failure.message.format(*details), failure.origin))
