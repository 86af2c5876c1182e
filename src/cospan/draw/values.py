"""Run a checked graph on NumPy: the values on its wires, the source of a NaN, and the time of each box."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry
from cospan.check.checked import Checked
from cospan.check.lower import Tensors
from cospan.dialects.ragged.boundary import Boundary, pack
from cospan.draw.explorer import Values
from cospan.draw.flattening import path_key, wire_key
from cospan.draw.sheet import Sheet
from cospan.draw.tensors import described
from cospan.ir.dce import live_steps
from cospan.ir.program import Node, Program
from cospan.pipeline import opened
from cospan.support.progress import progress_bar
from cospan.types.patterns import is_ragged_type

_MOST_WIRES = 10_000
"""The page holds the values of this many wires, outermost first."""
_MOST_FIELDS = 500
_TIMED_RUNS = 3


class _Stopwatch(Interpreter):
    """Keeps the shortest time that each node has taken."""

    def __init__(self, program: Program, sizes: Mapping[str, int]) -> None:
        self.seconds: dict[Node, float] = {}
        super().__init__(program, sizes, every_wire=True)

    def apply(self, call: Any, args: Sequence[Any]) -> Sequence[Any]:
        start = perf_counter()
        results = super().apply(call, args)
        taken = perf_counter() - start
        self.seconds[call.node] = min(taken, self.seconds.get(call.node, taken))
        return results


def _makers(program: Program) -> dict[int, Node]:
    return {wire: node for node in program.steps for wire in node.outputs}


class _Run:
    def __init__(
        self, checked: Checked, args: Sequence[Any], params: Mapping[str, Any] | None, times: int
    ) -> None:
        self.values: dict[str, Tensors] = {}
        self.entered: set[str] = set()
        self.program = self.ran = program = opened(checked, watch=self.watch)
        self.renumbered = {wire: wire for wire in range(program.wire_count)}
        if any(map(is_ragged_type, program.types)):
            # Packing renumbers the wires, so each is made an output. One that no result needs has no value.
            live = [*program.inputs, *(wire for node in live_steps(program) for wire in node.outputs)]
            packed = pack(program, live)
            self.ran, args = packed.program, Boundary(packed).arguments(args)[0]
            self.renumbered = dict(zip(live, self.ran.outputs[len(program.outputs) :]))
        entry = Entry(self.ran.signature)
        inputs, sizes = entry.bind(args)
        interpreter, bound = _Stopwatch(self.ran, sizes), entry.bind_params(params)
        for _ in range(times):
            arrays: list[Any] = [None] * self.ran.wire_count
            interpreter(inputs, bound, arrays)
        self.seconds = interpreter.seconds
        self.arrays = {wire: arrays[own] for wire, own in self.renumbered.items() if arrays[own] is not None}
        loads = (node for node in program.steps if node.op.kind == "load" and node.outputs[0] in self.arrays)
        self.params: dict[str, int] = {node.op["path"].removeprefix("/"): node.outputs[0] for node in loads}
        self._nans: dict[int, bool] = {}

    def watch(self, where: tuple[int, ...], values: list[Tensors]) -> None:
        path = path_key(where)
        self.entered.add(path)
        self.values.update((wire_key(path, wire), value) for wire, value in enumerate(values))

    def has_nan(self, wire: int) -> bool:
        if wire not in self._nans:
            self._nans[wire] = wire in self.arrays and bool(np.any(self.arrays[wire] != self.arrays[wire]))
        return self._nans[wire]

    def leaves(self, path: str, sheet: Sheet, wires: Sequence[int]) -> list[int]:
        return [leaf for wire in wires for leaf in self.values.get(path + sheet.wires[wire].key, {}).values()]

    def results(self, sheet: Sheet, path: str = "") -> Iterator[tuple[str, list[int]]]:
        """Each box with the tensors that it gives, in the order of the run and after the boxes in it."""
        for box in sheet.boxes:
            if box.body and box.key and path + box.key in self.entered:
                yield from self.results(box.body(), path + box.key)
            yield path + box.key, self.leaves(path, sheet, box.outputs)

    def owners(self, root: Sheet, program: Program) -> dict[Node, str]:
        """The innermost box of each node: the first whose results need it."""
        makers, owners = _makers(program), dict[Node, str]()
        for key, pending in self.results(root):
            if program is not self.program:
                pending = [self.renumbered[wire] for wire in pending if wire in self.renumbered]
            while pending:
                if (node := makers.get(pending.pop())) and node not in owners:
                    owners[node] = key
                    pending += node.inputs
        return owners

    def box_seconds(self, root: Sheet) -> dict[str, float]:
        totals: dict[str, float] = {}
        for node, key in self.owners(root, self.ran).items():
            for around in (key[: end + 1] for end, sign in enumerate(key) if sign == "/"):
                totals[around] = totals.get(around, 0.0) + self.seconds.get(node, 0.0)
        return totals

    def nan_source(self, root: Sheet) -> dict[str, str] | None:
        """Follows a NaN back to where it began. One that reaches a result goes before one that does not."""
        suspects = [
            *self.program.outputs,
            *(leaf for box in root.boxes for leaf in self.leaves("", root, box.outputs)),
            *self.program.inputs,
            *self.params.values(),
        ]
        wire, makers = next(filter(self.has_nan, suspects), None), _makers(self.program)
        if wire is None:
            return None
        while wire in makers and (earlier := list(filter(self.has_nan, makers[wire].inputs))):
            wire = min(earlier)
        for position, port in enumerate(root.wires[each] for each in root.inputs):
            for field, leaf in self.values.get(port.key, {}).items():
                if leaf == wire:
                    name = f"input {port.name or position}" + f", field {field}" * bool(field)
                    return {"wire": port.key, "source": name}
        node = makers[wire]
        found = {"box": self.owners(root, self.program).get(node, "")}
        if node.op.kind == "load":
            found["source"] = f"parameter {node.op['path'].removeprefix('/')}"
        return found

    def wires(self, root: Sheet) -> Iterator[str]:
        pending = deque([("", root.itself)])
        while pending:
            path, read = pending.popleft()
            sheet = read()
            yield from (path + wire.key for wire in sheet.wires)
            pending += [
                (path + b.key, b.body) for b in sheet.boxes if b.body and path + b.key in self.entered
            ]

    def fields(self, key: str) -> list[tuple[str, int]]:
        """Of a very large record, the first, and those with a NaN."""
        found = [(field, wire) for field, wire in self.values.get(key, {}).items() if wire in self.arrays]
        return [pair for index, pair in enumerate(found) if index < _MOST_FIELDS or self.has_nan(pair[1])]


def observe(
    checked: Checked, sheet: Sheet, args: Sequence[Any], params: Mapping[str, Any] | None, timed: bool
) -> Values:
    """Times are given only if asked for, so that other pages are the same on every run."""
    run = _Run(checked, args, params, _TIMED_RUNS if timed else 1)
    places: dict[int, int] = {}

    def place(wire: int) -> int:
        return places.setdefault(wire, len(places))

    keys = islice(run.wires(sheet), _MOST_WIRES)
    wires = {key: [(field, place(wire)) for field, wire in run.fields(key)] for key in keys}
    paths = {path: place(wire) for path, wire in run.params.items()}
    tensors = []
    with progress_bar("Reading values", len(places)) as bar:
        for tensor in described([run.arrays[wire] for wire in places]):
            tensors.append(tensor)
            bar.advance()
    return Values(tensors, wires, paths, run.nan_source(sheet), run.box_seconds(sheet) if timed else {})
