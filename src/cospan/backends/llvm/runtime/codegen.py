"""From IR to object files. LLVM works on other threads while Python writes the next module."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections import defaultdict

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from cospan.backends.llvm.runtime.builder import Unit
from cospan.backends.llvm.runtime.target import Target
from cospan.backends.llvm.runtime.threads import roomy_stacks

# JITLink keeps code and constants together, so short offsets reach. Windows lacks it and needs long ones.
USES_JITLINK = os.name != "nt"

_idle_machines: dict[Target, list[llvm.TargetMachine]] = defaultdict(list)


@functools.cache
def initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    if _idle_machines[target]:
        return _idle_machines[target].pop()
    initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2,
        reloc="pic",
        codemodel="small" if USES_JITLINK else "large",
    )


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine, fully: bool) -> None:
    """A few cheap passes are enough where the loops were vectorised and unrolled as written."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=2) as options,
        llvm.create_pass_builder(machine, options) as builder,
        builder.getModulePassManager() if fully else llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


class Translation:
    """One unit on its way to an object file. Whoever makes or awaits one holds the JIT's lock."""

    def __init__(self, unit: Unit, as_assembly: bool = False) -> None:
        self._as_assembly = as_assembly
        self._target, self._machine = unit.target, _machine(unit.target)
        self._context = llvm.create_context()
        self._module = llvm.parse_assembly(unit.text(str(self._machine.target_data)), self._context)
        self._module.verify()
        _optimise(self._module, self._machine, unit.has_scalar_loops)
        self._buffer: object = None
        self._error = ffi.OutputString()
        self._thread = threading.Thread(target=self._emit)
        with roomy_stacks():
            self._thread.start()

    def _emit(self) -> None:
        # llvmlite puts one lock around all of LLVM. This call needs none, with its own context.
        emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        self._buffer = emit(self._machine, self._module, not self._as_assembly, self._error)

    def wait(self) -> None:
        self._thread.join()

    def object_file(self) -> bytes:
        """Waits for the result, and frees what LLVM holds. It is given once."""
        self.wait()
        with self._context, self._module, self._error:
            if not self._buffer:
                raise RuntimeError(f"LLVM failed: {self._error}")
            start, size = (
                ffi.lib.LLVMPY_GetBufferStart(self._buffer),
                ffi.lib.LLVMPY_GetBufferSize(self._buffer),
            )
            data = ctypes.string_at(start, size)
            ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
        _idle_machines[self._target].append(self._machine)
        return data
