"""The native back end: a program as one call of machine code, which writes its state in place."""

import operator
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

import numpy as np

from cospan.backends.backend import Backend, Options, Params
from cospan.backends.executable import Compiled
from cospan.backends.llvm.lowering.rules import KEPT, lower_to_stages, supports
from cospan.backends.llvm.running.machine import Machine, Trampoline, fail, frame_of, spoiled_state
from cospan.backends.llvm.running.memory import Array, guards_pages
from cospan.backends.llvm.running.records import flattened, is_plain, outline_of, rebuilt, taking_numbers
from cospan.backends.llvm.running.variants import Variants, can_vary
from cospan.backends.llvm.runtime.pool import MAX_THREADS
from cospan.backends.llvm.runtime.threads import require_room, this_thread
from cospan.backends.llvm.scheduling.plan import make_plan
from cospan.backends.llvm.steps import Stage, leaves
from cospan.backends.state import Memory, Region
from cospan.check.arguments import in_order
from cospan.graph.collector import paused_collector
from cospan.ir.program import Program
from cospan.support.errors import CheckError
from cospan.types.tensors import DType, TensorType, Type

if TYPE_CHECKING:
    from cospan.backends.llvm.explain import Explanation

_BOXES_OF_LLVM = 2_000
"""The IR of even a small program has as many objects as a graph of this many boxes."""
_PROFILE_SECONDS = 0.2
_PROFILE_CALLS = 200


def _no_shortcut(arrays: tuple[Any, ...]) -> None:
    return None


class _Frames(Memory):
    """The memory of a machine, whose trampolines have the addresses of the state built in."""

    machine: Machine

    def __init__(self) -> None:
        self.shortcut: list[Any] = [_no_shortcut, {}]
        """The trampoline of the latest call, and its dims: the next call probably has the same shapes."""

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        return self.machine.new_state(shape, dtype.numpy)

    def owned(self, type: Type, value: Any) -> list[Array]:
        copies = []
        for array in self.tensors(type, value):
            copies.append(self.machine.new_state(array.shape, array.dtype))
            copies[-1][...] = array
        return copies

    def resized(self, old: Array | None, type: TensorType, kept: Region | None) -> Array:
        if old is None or kept or old.shape != type.shape:
            return cast(Array, super().resized(old, type, kept))
        old[...] = 0  # New pages would cost several times as much.
        return old

    def use_state(self, tensors: Sequence[Array]) -> None:
        self.shortcut[:] = _no_shortcut, {}
        self.machine.use_state(tensors)


class Native(Compiled):
    def __init__(self, program: Program, options: Options) -> None:
        super().__init__(program.signature, options.state, memory := _Frames(), program)
        threads, gives = _checked_threads(options.threads), self._entry.signature.outputs
        dims, fed, fast_math = sorted(self._entry.dims), self._state.fed, options.fast_math

        def build(program: Program, weights: Mapping[str, Array]) -> Machine:
            with paused_collector(len(program.steps) + _BOXES_OF_LLVM):
                lowered = lower_to_stages(program, weights, fed, fast_math)
                return Machine(make_plan(lowered, dims, share_memory=not guards_pages()), threads)

        self._machine = memory.machine = build(program, self._entry.bind_params(options.params))
        plan, self._variants = self._machine.plan, None
        if dims and not fed and can_vary(program):
            self._variants = Variants(program, self._machine, dims, partial(build, weights={}))
        self._shortcut, self._rules = memory.shortcut, options.fired
        self._is_pure = not self._state.feedback
        stages = (leaf for leaf in leaves(plan.lowered.steps) if isinstance(leaf, Stage))
        self._has_products = any(stage.product or stage.code[-1].kind == "attend" for stage in stages)
        self._arguments, self._outputs = outline_of(enumerate(self._takes)), outline_of(enumerate(gives))
        self._has_numbers = self._is_pure and self._arguments is None and all(map(is_plain, self._takes))
        # Records, and tensors that may come as NumPy scalars, are made into arrays before the shortcut.
        is_flat = all(type(declared) is TensorType and declared.shape for declared in self._takes)
        self._flattens = None if is_flat else self._arguments
        self._gives_one_tensor = [type(declared) for declared in gives] == [TensorType]
        if program.signature.fresh:
            self._outputs, self._gives_one_tensor = None, False
        self._is_simple = self._is_pure and is_flat and self._gives_one_tensor and not self._has_products

    def apply(self, args: Sequence[Any], params: Params = None) -> Any:
        return self(*args)

    def __call__(self, /, *args: Any, **named: object) -> Any:
        if self._is_simple and not named:  # The tests below are a tenth of a small call.
            trampoline = self._shortcut[0]
            outcome = trampoline(args)
            return (
                outcome[0] if type(outcome) is tuple else self._finish_call(args, trampoline, outcome)[0][0]
            )
        if named:
            args = in_order(self.names, args, named)
        if self._has_products and not this_thread.has_room:
            require_room()
        arrays = args if self._flattens is None else flattened(self._flattens, args)
        if self._is_pure:
            trampoline, sizes = self._shortcut
            outcome = trampoline(arrays)
            if type(outcome) is not tuple:
                outcome, sizes = self._finish_call(args, trampoline, outcome)
        else:
            with self._state.lock:
                trampoline, sizes = self._shortcut
                try:
                    outcome = trampoline(arrays)
                    if type(outcome) is not tuple:
                        outcome, sizes = self._finish_call(args, trampoline, outcome)
                except BaseException:
                    self._note_failure(trampoline)
                    raise
        if self._gives_one_tensor:
            return outcome[0]
        if self._outputs is None:
            return self._entry.results(outcome, sizes)
        values = tuple(rebuilt(self._outputs, iter(outcome)).values())
        return values[0] if len(values) == 1 else values

    def _finish_call(
        self, args: Sequence[Any], shortcut: Trampoline, outcome: object
    ) -> tuple[tuple[Array, ...], Mapping[str, int]]:
        """The long way, for arguments that the shortcut did not take, and for failures."""
        if isinstance(outcome, bytes):
            fail(shortcut, outcome)
        arrays, sizes = self._prepared(args)
        for trampoline in self._machine_for(sizes).trampolines(arrays, sizes):
            try:
                outcome = trampoline(arrays)
            except BaseException:
                self._note_failure(trampoline)
                raise
            if outcome is not False:
                break
        if isinstance(outcome, bytes):
            self._note_failure(trampoline)
            fail(trampoline, outcome)
        if not isinstance(outcome, tuple):
            raise CheckError("another thread reshaped an argument during the call")
        is_counted = self._variants is not None and self._variants.count(sizes, frame_of(trampoline).work)
        if self._arguments is not None and not self._machine.guards and not is_counted:
            self._shortcut[:] = trampoline, sizes
        elif self._has_numbers and not self._machine.guards and not is_counted:
            self._shortcut[:] = taking_numbers(trampoline, self._takes, args), sizes
        return outcome, sizes

    def _machine_for(self, sizes: Mapping[str, int]) -> Machine:
        return self._variants.machine_for(sizes) if self._variants else self._machine

    def _note_failure(self, trampoline: Trampoline) -> None:
        if not self._is_pure and trampoline is not _no_shortcut and spoiled_state(trampoline):
            self._state.is_spoiled = True
            self._shortcut[:] = _no_shortcut, {}

    def _prepared(self, args: Sequence[Any]) -> tuple[tuple[Array, ...], Mapping[str, int]]:
        tensors, sizes = self._bind(args)
        return self._machine.prepared(tensors), sizes

    def explain(self, *args: Any) -> "Explanation":
        from cospan.backends.llvm.explain import explain

        if not args and (self._takes or not self._state.is_ready):
            return explain(self._machine.plan, self._rules)
        if self._has_products:
            require_room()
        with self._state.lock, self._state.borrowed() as restore:
            arrays, sizes = self._prepared(args)
            machine = self._machine_for(sizes)
            trampoline, ticks = machine.profiler(arrays, sizes)
            seconds: list[float] = []
            samples = []
            while len(seconds) < 3 or (sum(seconds) < _PROFILE_SECONDS and len(seconds) < _PROFILE_CALLS):
                ticks[:] = 0
                restore()
                start = time.perf_counter()
                outcome = trampoline(arrays)
                seconds.append(time.perf_counter() - start)
                samples.append(ticks.copy())
                if isinstance(outcome, bytes):
                    fail(trampoline, outcome)
                del outcome  # The next call then reuses its memory, as it would in a loop.
        return explain(
            machine.plan, self._rules, np.median(samples, axis=0).tolist(), float(np.median(seconds))
        )


def _checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if (
        isinstance(threads, bool)
        or not isinstance(threads, SupportsIndex)
        or not 1 <= int(threads) <= MAX_THREADS
    ):
        raise CheckError(f"threads is a count from 1 to {MAX_THREADS}, not {threads!r:.80}")
    return operator.index(threads)


NATIVE = Backend(
    "LLVM",
    Native,
    supports=supports,
    keeps=lambda op: op.kind in KEPT,
    binds_sizes=True,
)
