"""A report of which boxes were fused into which kernels, and of where the time of a call goes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cospan.backends.llvm.scheduling.plan import Plan
from cospan.ir.op import Op
from cospan.ir.program import Node
from cospan.support.errors import counted, place

Stages = tuple[frozenset[int], ...]
"""The numbers of the boxes in each loop."""

_NAMES_SHOWN = 14


@dataclass(frozen=True)
class KernelReport:
    """One piece of machine code. Equal layers share it, so it may be launched from several places."""

    loops: tuple[tuple[str, ...], ...]
    """The primitives fused into each of its loops. The loops take turns on a tile that stays in cache."""
    definitions: tuple[str, ...]
    """The layers and library definitions that those came from."""
    line: str
    launches: int
    seconds: float | None
    is_external: bool = False
    """Whether it is no machine code, but a call back into Python."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain()` returns. It prints as a table."""

    kernels: tuple[KernelReport, ...]
    boxes: int
    seconds: float | None
    rules: Mapping[str, int]
    """How often each rule of the optimiser fired, before any kernel was made."""
    inlined: int = 0
    """How many primitives are written out in the loops around them, and are in no kernel."""

    def __repr__(self) -> str:
        launches = [kernel.launches for kernel in self.kernels if not kernel.is_external]
        calls = sum(kernel.launches for kernel in self.kernels if kernel.is_external)
        callbacks = f" and {counted(calls, 'call')} back into Python" if calls else ""
        timing = "give explain() arguments to time them" if self.seconds is None else _duration(self.seconds)
        lines = [
            f"{counted(self.boxes, 'primitive')} in {sum(launches)} launch{'es' * (sum(launches) != 1)} of "
            f"{counted(len(launches), 'kernel')}{callbacks}; {timing}"
        ]
        if self.inlined:
            lines.append(f"loops      {counted(self.inlined, 'primitive')} inlined, with no launch")
        if self.rules:
            lines.append("optimiser  " + ", ".join(f"{rule} x{count}" for rule, count in self.rules.items()))
        for number, kernel in enumerate(self.kernels, 1):
            time = ""
            if kernel.seconds is not None and self.seconds:
                time = f"{_duration(kernel.seconds):>10} {kernel.seconds / self.seconds:4.0%}"
            times = f"x{kernel.launches}" if kernel.launches > 1 else ""
            where = "python" if kernel.is_external else "kernel"
            parts = (time, times, _listed(kernel.definitions, 4), kernel.line)
            lines.append(f"{where} {number:<3} " + "  ".join(filter(None, parts)))
            lines += [f"    {_listed(loop, _NAMES_SHOWN) or 'copy'}" for loop in kernel.loops]
        return "\n".join(line.rstrip() for line in lines)


def explain(
    plan: Plan, rules: Mapping[str, int], ticks: Sequence[float] | None = None, seconds: float | None = None
) -> Explanation:
    """`ticks` gives the share that each launch, and then each external call, has of a call's `seconds`."""
    boxes = plan.lowered.boxes
    work: list[tuple[int | Op, Stages]] = [(launch.kernel, launch.stages) for launch in plan.launches]
    work += [(boxes[min(call.boxes)].op, (call.boxes,)) for call in plan.calls.values()]
    places: dict[int | Op, list[int]] = {}
    for number, (code, _) in enumerate(work):
        places.setdefault(code, []).append(number)
    reports = []
    for code, numbers in places.items():
        share = None
        if ticks is not None and seconds is not None:
            share = seconds * sum(ticks[number] for number in numbers) / max(sum(ticks), 1)
        reports.append(_report(work[numbers[0]][1], boxes, len(numbers), share, isinstance(code, Op)))
    computed = {box for _, stages in work for stage in stages for box in stage}
    inlined = {box for stages in plan.inlined for stage in stages for box in stage}
    return Explanation(tuple(reports), len(computed | inlined), seconds, rules, len(inlined))


def _report(
    stages: Stages, boxes: Sequence[Node], launches: int, seconds: float | None, is_external: bool
) -> KernelReport:
    loops = [[boxes[number] for number in sorted(stage)] for stage in stages]
    nodes = list(itertools.chain.from_iterable(loops))
    definitions = dict.fromkeys(" / ".join(node.path) for node in nodes if node.path)
    line = next((place(node.origin) for node in nodes if node.origin), "")
    names = tuple(tuple(node.op.name for node in loop) for loop in loops)
    return KernelReport(names, tuple(definitions), line, launches, seconds, is_external)


def _listed(names: Sequence[str], limit: int) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}"
