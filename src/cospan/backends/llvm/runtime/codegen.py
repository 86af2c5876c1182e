"""From IR to object files. LLVM works on other threads while Python writes the next module."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections import defaultdict
from contextlib import ExitStack

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from cospan.backends.llvm.runtime.builder import Unit
from cospan.backends.llvm.runtime.target import Target
from cospan.backends.llvm.runtime.threads import roomy_stacks

# JITLink keeps code and constants together, so short offsets reach. Windows lacks it and needs long ones.
USES_JITLINK = os.name != "nt"

_idle_machines: dict[tuple[Target, bool], list[llvm.TargetMachine]] = defaultdict(list)


@functools.cache
def initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target, optimises: bool) -> llvm.TargetMachine:
    if idle := _idle_machines[target, optimises]:
        return idle.pop()
    initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2 if optimises else 0,
        reloc="pic",
        codemodel="small" if USES_JITLINK else "large",
    )


def release_memory() -> None:
    """glibc would keep what LLVM's threads have freed, in a heap for each of them that nothing else uses."""
    while _idle_machines:
        for machine in _idle_machines.popitem()[1]:
            machine.close()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))


def _passes(
    machine: llvm.TargetMachine, fully: bool, owner: ExitStack
) -> tuple[llvm.ModulePassManager, llvm.PassBuilder]:
    """A few cheap passes are enough where the loops were vectorised and unrolled as written."""
    options = owner.enter_context(llvm.create_pipeline_tuning_options(speed_level=2))
    builder = owner.enter_context(llvm.create_pass_builder(machine, options))
    passes = builder.getModulePassManager() if fully else llvm.create_new_module_pass_manager()
    owner.enter_context(passes)
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes, builder


class Translation:
    """One unit on its way to an object file. Whoever makes or awaits one holds the JIT's lock."""

    def __init__(self, unit: Unit, as_assembly: bool = False) -> None:
        self._kind = unit.target, unit.is_optimised
        self._machine = _machine(*self._kind)
        self._owner = owner = ExitStack()
        # If the build is interrupted, the cycle collector might free the context before its module.
        weakref.finalize(self, owner.close)
        context = owner.enter_context(llvm.create_context())
        module = owner.enter_context(llvm.parse_assembly(unit.text(str(self._machine.target_data)), context))
        module.verify()
        passes = _passes(self._machine, unit.has_scalar_loops, owner) if unit.is_optimised else None
        self._buffer: object = None
        self._error = owner.enter_context(ffi.OutputString())
        # llvmlite puts one lock around all of LLVM. These calls need none, with their own context.
        optimise, emit = ffi.lib.LLVMPY_RunNewModulePassManager, ffi.lib.LLVMPY_TargetMachineEmitToMemory

        def run() -> None:
            """It makes no other call, since after each it would wait for the GIL."""
            if passes:
                optimise._cfn(passes[0], module, passes[1])
            self._buffer = emit._cfn(self._machine, module, not as_assembly, self._error)

        self._thread = threading.Thread(target=run)
        with roomy_stacks():
            self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def object_file(self) -> bytes:
        """Waits for the result, and frees what LLVM holds. It is given once."""
        self.wait()
        with self._owner:
            if not self._buffer:
                raise RuntimeError(f"LLVM failed: {self._error}")
            start, size = (
                ffi.lib.LLVMPY_GetBufferStart(self._buffer),
                ffi.lib.LLVMPY_GetBufferSize(self._buffer),
            )
            data = ctypes.string_at(start, size)
            ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
        _idle_machines[self._kind].append(self._machine)
        return data
