"""A report of which boxes were fused into which kernels, and of where the time of a call goes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cospan.backends.llvm.scheduling.plan import Launch, Plan
from cospan.ir.program import Node
from cospan.support.errors import place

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


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain()` returns. It prints as a table."""

    kernels: tuple[KernelReport, ...]
    boxes: int
    seconds: float | None
    rules: Mapping[str, int]
    """How often each rule of the optimiser fired, before any kernel was made."""

    def __repr__(self) -> str:
        launches = sum(kernel.launches for kernel in self.kernels)
        timing = "give explain() arguments to time them" if self.seconds is None else _duration(self.seconds)
        lines = [
            f"{_counted(self.boxes, 'primitive')} in {_counted(launches, 'launch', 'launches')} of "
            f"{_counted(len(self.kernels), 'kernel')}; {timing}"
        ]
        if self.rules:
            lines.append("optimiser  " + ", ".join(f"{rule} x{count}" for rule, count in self.rules.items()))
        for number, kernel in enumerate(self.kernels, 1):
            time = ""
            if kernel.seconds is not None and self.seconds:
                time = f"{_duration(kernel.seconds):>10} {kernel.seconds / self.seconds:4.0%}"
            times = f"x{kernel.launches}" if kernel.launches > 1 else ""
            parts = (time, times, _listed(kernel.definitions, 4), kernel.line)
            lines.append(f"kernel {number:<3} " + "  ".join(filter(None, parts)))
            lines += [f"    {_listed(loop, _NAMES_SHOWN) or 'copy'}" for loop in kernel.loops]
        return "\n".join(line.rstrip() for line in lines)


def explain(
    plan: Plan, rules: Mapping[str, int], ticks: Sequence[float] | None = None, seconds: float | None = None
) -> Explanation:
    """`ticks` gives each launch's share of the `seconds` that one call takes."""
    places: dict[int, list[int]] = {}
    for number, launch in enumerate(plan.launches):
        places.setdefault(launch.kernel, []).append(number)
    reports = []
    for numbers in places.values():
        share = None
        if ticks is not None and seconds is not None:
            share = seconds * sum(ticks[number] for number in numbers) / max(sum(ticks), 1)
        reports.append(_report(plan.launches[numbers[0]], plan.lowered.boxes, len(numbers), share))
    computed = {box for launch in plan.launches for stage in launch.stages for box in stage}
    return Explanation(tuple(reports), len(computed), seconds, rules)


def _report(launch: Launch, boxes: Sequence[Node], launches: int, seconds: float | None) -> KernelReport:
    loops = [[boxes[number] for number in sorted(stage)] for stage in launch.stages]
    nodes = list(itertools.chain.from_iterable(loops))
    definitions = dict.fromkeys(" / ".join(node.path) for node in nodes if node.path)
    line = next((place(node.origin) for node in nodes if node.origin), "")
    names = tuple(tuple(node.op.kind for node in loop) for loop in loops)
    return KernelReport(names, tuple(definitions), line, launches, seconds)


def _listed(names: Sequence[str], limit: int) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}"
