"""Data-parallel training: workers sum over their blocks of a batch, and the caller makes the update."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from cospan import optim
from cospan.analysis.independence import Allowed, Proof, Rows
from cospan.api.derivatives import Differentiable, Paths
from cospan.api.tracing import as_body
from cospan.check.arguments import Entry
from cospan.interop.dask.blocks import ROWS, Batch, block_type, once, program_on_rows
from cospan.interop.dask.kernels import Kernel
from cospan.ir.attributes import with_sizes
from cospan.ir.dce import live_steps
from cospan.ir.op import make_op
from cospan.ir.program import Node, Program
from cospan.support.errors import CheckError
from cospan.support.extras import require
from cospan.types.dims import Dim, symbols
from cospan.types.tensors import NatType, Type

_ALL_ROWS = Dim("all_rows", min=1)
_FIRST_ROW = Dim("first_row")
_FAN_IN = 4


class ParallelStep:
    """From `(params, state, *batch)` to `(params, state, loss)`, where the batch has Dask arrays."""

    def __init__(
        self, loss: Differentiable, optimizer: optim.Optimizer, frozen: Paths, seed: int, threads: int | None
    ) -> None:
        self._loss, self._threads = as_body(loss, "a training step"), threads
        self._step = optim.training_step(self._loss, optimizer, frozen=frozen, seed=seed)
        self._plans: dict[tuple[Type, ...], _Plan] = {}

    def __call__(self, params: Mapping[str, Any], state: Mapping[str, Any], *batch: Any) -> Any:
        args = (params, state, *batch)
        if (types := tuple(map(block_type, args))) not in self._plans:
            Proof(program_on_rows(self._loss, types[2:], params), ROWS, Allowed(sums=True)).run()
            self._plans[types] = _Plan(program_on_rows(self._step, types), self._threads)
        return self._plans[types](args)


def training_step(
    loss: Differentiable,
    optimizer: optim.Optimizer,
    *,
    frozen: Paths = (),
    seed: int = 0,
    threads: int | None = 1,
) -> ParallelStep:
    """`optim.training_step`, for a batch of Dask arrays. Each block of rows is one task.

    The loss may be any function of sums over the rows. One in which rows meet otherwise is a `CheckError`.
    """
    return ParallelStep(loss, optimizer, frozen, seed, threads)


class _Plan:
    """A step cut at its sums over rows: `rounds` give each block's shares, and `finish` takes their totals.

    There are two rounds when the gradient needs a sum first, as that of a mean over unmasked tokens does.
    """

    def __init__(self, program: Program, threads: int | None) -> None:
        self.program, self.entry = program, Entry(program.signature)
        proof = Proof(program, ROWS, Allowed(sums=True, feedback=True, positions=True))
        for wire, role in zip(program.outputs, proof.run()):
            if isinstance(role, Rows):
                cause = f"a result of the loss is {program.types[wire]}, with a value for each row"
                raise CheckError(f"{cause}: sum it, or compute it with map_rows")
        outputs = list(map(proof.added_up, program.outputs))
        cut = _as_one_block(Program(proof.steps, program.inputs, (), proof.types))
        known, pending = list(program.inputs), dict(proof.totals)
        self.rounds: list[tuple[Kernel, list[int]]] = []
        while pending:
            shares = _next_shares(cut, pending)
            kernel = Kernel(cut, known, shares, threads, list(map(NatType, (ROWS, _FIRST_ROW, _ALL_ROWS))))
            self.rounds.append((kernel, totals := [pending.pop(wire) for wire in shares]))
            known += totals
        self.finish = Kernel(cut, known, outputs, None, [NatType(_FIRST_ROW), NatType(_ALL_ROWS)])

    def __call__(self, args: Sequence[Any]) -> Any:
        dask, batch = require("dask", extra="dask"), Batch(self.program, args)
        read = {wire for kernel, _ in self.rounds for wire in kernel.inputs}
        parcel = once((self.rounds, {w: x for w, x in batch.shared.items() if w in read}), "params")
        columns = [x.to_delayed().ravel() for x in batch.split.values()]
        blocks = [dict(zip(batch.split, row)) for row in zip(*columns)]
        count, totals = batch.sizes[str(ROWS)], list[Any]()
        firsts = list(accumulate(map(int, next(iter(batch.split.values())).chunks[0]), initial=0))
        for _ in self.rounds:
            sums = [dask.delayed(_shares)(parcel, *pair, count, *totals) for pair in zip(blocks, firsts)]
            # A fixed tree, so that no bit of the result depends on which worker had which block.
            while len(sums) > 1:
                sums = [dask.delayed(_added)(*sums[k : k + _FAN_IN]) for k in range(0, len(sums), _FAN_IN)]
            totals += sums
        # A loop over rows may also give what is the same for all of them. Any one row serves for that.
        samples = {wire: x[:1] for wire, x in batch.split.items() if wire in self.finish.inputs}
        # The parameters go with the graph on purpose: the scheduler then outlives any worker with a copy.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            values = batch.shared | {w: x for part in dask.compute(samples, *totals) for w, x in part.items()}
        return self.entry.results(self.finish(*map(values.get, self.finish.inputs), 0, count), batch.sizes)


def _as_one_block(program: Program) -> Program:
    """As a number, the size of the batch is that of all its blocks, and positions count from its start."""
    steps, types = list[Node](), list(program.types)
    for node in program.steps:
        if node.op.kind == "size":
            node = replace(node, op=with_sizes(node.op, {str(ROWS): _ALL_ROWS}))
        elif node.op.kind == "arange" and ROWS in symbols(size := node.types[0].shape[0]):
            own, start = len(types), len(types) + 1
            types += [node.types[0], node.types[0].with_shape(())]
            first = make_op("size", value=size // ROWS * _FIRST_ROW)
            steps += [
                replace(node, outputs=(own,)),
                replace(node, op=first, outputs=(start,), types=(types[start],)),
            ]
            node = replace(node, op=make_op("add"), inputs=(own, start))
        steps.append(replace(node, bodies=tuple(map(_as_one_block, node.bodies))) if node.bodies else node)
    return replace(program, steps=steps, types=types)


def _next_shares(program: Program, pending: Mapping[int, int]) -> list[int]:
    """The shares that others wait for, and that wait for none; or, if there are none, all that are left."""

    def awaited(shares: Sequence[int]) -> list[int]:
        steps = live_steps(replace(program, outputs=tuple(shares)))
        read = {wire for node in steps for wire in node.inputs}
        return [share for share, total in pending.items() if total in read]

    shares = list(pending)
    while earlier := awaited(shares):
        shares = earlier
    return shares


def _shares(
    parcel: Any, block: Mapping[int, Any], first: int, count: int, *totals: Mapping[int, Any]
) -> dict[int, Any]:
    rounds, shared = parcel.content
    kernel, wires = rounds[len(totals)]
    values = {wire: x for part in (shared, block, *totals) for wire, x in part.items()}
    rows = len(next(iter(block.values())))
    return dict(zip(wires, kernel(*map(values.get, kernel.inputs), rows, first, count)))


def _added(first: Mapping[int, Any], *others: Mapping[int, Any]) -> dict[int, Any]:
    with np.errstate(all="ignore"):
        return {wire: np.asarray(sum((other[wire] for other in others), x)) for wire, x in first.items()}
