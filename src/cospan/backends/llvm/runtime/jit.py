"""From IR to object code, and from object code to addresses in this process.

Code that many programs need, the thread pool and the product kernels, lives in shared libraries. One is
named `family/target/argument/...`, and is built, or read from the cache, when a program first needs it.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import llvmlite.binding as llvm

from cospan.backends.llvm.runtime import pool, threads
from cospan.backends.llvm.runtime.builder import POOL, Unit
from cospan.backends.llvm.runtime.cache import ObjectCode, cache_key, read_entry, write_entry
from cospan.backends.llvm.runtime.codegen import USES_JITLINK, Translation, initialise, release_memory
from cospan.backends.llvm.runtime.target import named_target
from cospan.backends.llvm.runtime.threads import LOCK

FAMILIES: dict[str, Callable[..., None]] = {"pool": pool.build_library}
"""For each family of shared libraries, what writes one: `build(unit, *arguments)`."""

# Python's own locks are the portable way to put a thread to sleep, and they work without the GIL.
_FROM_PYTHON = ("PyThread_acquire_lock", "PyThread_release_lock")
# Units in translation for each thread. More than one keeps a short unit from waiting on a long one.
_AHEAD = 3
# After this many units, giving their memory back is a small part of the time.
_MANY_UNITS = 8

_serial_numbers = itertools.count()
_shared: dict[str, Library] = {}
_dropped: list[llvm.ResourceTracker] = []


class Library:
    """Loaded code. Its addresses are valid for as long as it is referenced."""

    def __init__(self, tracker: llvm.ResourceTracker, exports: tuple[str, ...]) -> None:
        self.addresses: dict[str, int] = {name: tracker[name] for name in exports}
        # Daemon threads may still be running this code while the interpreter exits.
        weakref.finalize(self, _unload, tracker).atexit = False

    def address(self, name: str) -> int:
        return self.addresses[name]


def _unload(tracker: llvm.ResourceTracker) -> None:
    """The collector may call this on a thread that the lock's holder waits for, so it never blocks."""
    _dropped.append(tracker)
    if LOCK.acquire(blocking=False):
        try:
            while _dropped:
                _dropped.pop().close()
        finally:
            LOCK.release()


@functools.cache
def _engine() -> llvm.LLJIT:
    initialise()
    engine = llvm.create_lljit_compiler(use_jit_link=USES_JITLINK)
    engine._owned = True  # Never disposed of: the pool's threads run its code until the process ends.
    return engine


def compile_unit(unit: Unit) -> ObjectCode:
    with LOCK:
        return ObjectCode(
            (Translation(unit).object_file(),), tuple(unit.exports), tuple(sorted(unit.imports))
        )


def load_code(code: ObjectCode) -> Library:
    with LOCK:
        linker = llvm.JITLibraryBuilder().add_current_process()
        for data in code.objects:
            linker.add_object_img(data)
        for name in _FROM_PYTHON:
            linker.import_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
        for library in code.imports:
            for name, address in shared_library(library).addresses.items():
                linker.import_symbol(name, address)
        for name in code.exports:
            linker.export_symbol(name)
        return Library(linker.link(_engine(), f"cospan{next(_serial_numbers)}"), code.exports)


def library_unit(name: str) -> Unit:
    """The IR of a shared library."""
    family, target, *arguments = name.split("/")
    unit = Unit(named_target(target))
    FAMILIES[family](unit, *arguments)
    return unit


class _Pending(NamedTuple):
    key: str
    translations: list[Translation]
    exports: list[str]
    imports: set[str]


class _Build:
    """Some code and the libraries that it needs. Those that the cache lacks are compiled side by side."""

    def __init__(self) -> None:
        self._libraries: dict[str, ObjectCode | _Pending] = {}
        self._running: list[Translation] = []
        self.translated = 0

    def start(self, description: str, units: Callable[[], Iterable[Unit]]) -> ObjectCode | _Pending:
        key = cache_key(description)
        if code := read_entry(key):
            self.need(code.imports)
            return code
        pending = _Pending(key, [], [], set())
        for unit in units():
            if len(self._running) >= _AHEAD * threads.thread_count():
                self._running.pop(0).wait()
            self._running.append(Translation(unit))
            self.translated += 1
            pending.translations.append(self._running[-1])
            pending.exports.extend(unit.exports)
            pending.imports.update(unit.imports)
            self.need(sorted(unit.imports))
        return pending

    def need(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in _shared and name not in self._libraries:
                self._libraries[name] = self.start(name, functools.partial(map, library_unit, [name]))

    def load_libraries(self) -> None:
        """Each one was noted after those that it needs."""
        for name, code in self._libraries.items():
            library = load_code(_finished(code))
            if name == POOL:
                threads.start_pool(library.addresses)
            _shared[name] = library


def _finished(code: ObjectCode | _Pending) -> ObjectCode:
    if isinstance(code, ObjectCode):
        return code
    objects = tuple(translation.object_file() for translation in code.translations)
    finished = ObjectCode(objects, tuple(code.exports), tuple(sorted(code.imports)))
    write_entry(code.key, finished)
    return finished


def load_cached(description: str, units: Callable[[], Iterable[Unit]]) -> Library:
    """The code of the units, from the disk cache if it has any for this description of them."""
    with LOCK:
        build = _Build()
        code = build.start(description, units)
        build.load_libraries()
        library = load_code(_finished(code))
        if build.translated >= _MANY_UNITS:
            release_memory()
        return library


def shared_library(name: str) -> Library:
    """A shared library, loaded once and kept until the process ends."""
    with LOCK:
        build = _Build()
        build.need([name])
        build.load_libraries()
        return _shared[name]
