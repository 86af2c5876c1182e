"""Run a checked graph on NumPy, and find what crossed the wires of its sheet."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry
from cospan.check.checked import Checked
from cospan.check.lower import Tensors
from cospan.dialects.ragged.boundary import Boundary, is_ragged_type, pack
from cospan.draw.explorer import Values
from cospan.draw.flattening import path_key, wire_key
from cospan.draw.sheet import Sheet
from cospan.ir.dce import live_steps
from cospan.ir.program import Program
from cospan.pipeline import opened

_MOST_WIRES = 5000
"""The page holds the values of this many wires, outermost first."""
_MOST_FIELDS = 6
_BINS = 24


def _run_dense(program: Program, args: Sequence[Any], params: Mapping[str, Any] | None) -> list[Any]:
    entry, arrays = Entry(program.signature), [None] * program.wire_count
    inputs, sizes = entry.bind(args)
    Interpreter(program, sizes, every_wire=True)(inputs, entry.bind_params(params), arrays)
    return arrays


def _run_ragged(program: Program, args: Sequence[Any], params: Mapping[str, Any] | None) -> list[Any]:
    """Packing renumbers the wires, so each is made an output. Those that no result needs have no value."""
    live = [*program.inputs, *(wire for node in live_steps(program) for wire in node.outputs)]
    packed = pack(program, live)
    arrays = _run_dense(packed.program, Boundary(packed).arguments(args)[0], params)
    found = {wire: arrays[own] for wire, own in zip(live, packed.program.outputs[len(program.outputs) :])}
    return [found.get(wire) for wire in range(program.wire_count)]


class _Run:
    def __init__(self, checked: Checked, args: Sequence[Any], params: Mapping[str, Any] | None) -> None:
        self.values: dict[str, Tensors] = {}
        self.entered: set[str] = set()
        program = opened(checked, watch=self.watch)
        run = _run_ragged if any(map(is_ragged_type, program.types)) else _run_dense
        self.arrays = run(program, args, params)

    def watch(self, where: tuple[int, ...], values: list[Tensors]) -> None:
        path = path_key(where)
        self.entered.add(path)
        self.values.update((wire_key(path, wire), value) for wire, value in enumerate(values))

    def has_nan(self, path: str, sheet: Sheet, wires: Sequence[int]) -> bool:
        found = (
            leaf for wire in wires for leaf in self.values.get(path + sheet.wires[wire].key, {}).values()
        )
        return any(np.any(self.arrays[leaf] != self.arrays[leaf]) for leaf in found)

    def first_nan(self, sheet: Sheet, path: str = "") -> str | None:
        """The innermost of the first boxes that gave a NaN without being given one."""
        for box in sheet.boxes:
            if self.has_nan(path, sheet, box.outputs) and not self.has_nan(path, sheet, box.inputs):
                inside = path + box.key
                return (box.body and inside in self.entered and self.first_nan(box.body(), inside)) or inside
        return None

    def wires(self, root: Sheet) -> Iterator[str]:
        pending = deque([("", root.itself)])
        while pending:
            path, read = pending.popleft()
            sheet = read()
            yield from (path + wire.key for wire in sheet.wires)
            pending += [
                (path + b.key, b.body) for b in sheet.boxes if b.body and path + b.key in self.entered
            ]


def observe(checked: Checked, sheet: Sheet, args: Sequence[Any], params: Mapping[str, Any] | None) -> Values:
    run = _Run(checked, args, params)

    @cache
    def summary(field: str, wire: int) -> Mapping[str, object]:
        return statistics(run.arrays[wire], field)

    def summaries(key: str) -> list[Mapping[str, object]]:
        fields = islice(run.values.get(key, {}).items(), _MOST_FIELDS)
        return [summary(field, wire) for field, wire in fields if run.arrays[wire] is not None]

    wires = {key: summaries(key) for key in islice(run.wires(sheet), _MOST_WIRES)}
    return Values(wires, run.first_nan(sheet))


def _share(count: int, size: int) -> str:
    return f"{100 * count / size:.3g}% ({count:,} of {size:,})"


def statistics(value: Any, field: str = "") -> dict[str, object]:
    """Rows of text, and counts in equal bins over the finite range. `field` names a record's entry."""
    array = np.asarray(value)
    rows = [("field", field), ("shape", str(list(array.shape)))]
    if array.size == 0:
        return {"rows": rows}
    # A signalling NaN warns when it is widened.
    with np.errstate(all="ignore"):
        is_complex = array.dtype.kind == "c"
        numbers = (abs(array) if is_complex else array).astype(np.float64).ravel()
        nans = int(np.isnan(numbers).sum())
        if array.size == 1:
            shown = (
                f"{array.item() if is_complex else numbers[0]:.6g}"
                if array.dtype.kind not in "biu"
                else str(array.ravel()[0])
            )
            return {"rows": [*rows, ("value", shown)], "nan": nans > 0}
        finite = numbers[np.isfinite(numbers)]
        infinite = array.size - finite.size - nans
        histogram = None
        rows += [("measured", "by absolute value")] * is_complex
        if finite.size:
            low, high = finite.min(), finite.max()
            rows += [("range", f"{low:.4g} to {high:.4g}"), ("mean", f"{(finite / finite.size).sum():.4g}")]
            # Halving first keeps the width of the widest range finite.
            places = (finite / 2 - low / 2) / ((high / 2 - low / 2) or 1.0)
            bins = np.minimum((places * _BINS).astype(np.int64), _BINS - 1)
            histogram = np.bincount(bins, minlength=_BINS).tolist()
    rows.append(("NaN", _share(nans, array.size) if nans else "none"))
    rows.append(("infinite", _share(infinite, array.size) if infinite else ""))
    return {"rows": rows, "nan": nans > 0, "histogram": histogram}
