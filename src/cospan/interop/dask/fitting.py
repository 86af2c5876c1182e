"""Training on Dask arrays, whose blocks are shuffled."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from cospan import optim
from cospan.api.derivatives import Differentiable, Paths
from cospan.api.tracing import as_body
from cospan.interop.dask.blocks import block_type, is_split
from cospan.interop.dask.training import ParallelStep, training_step
from cospan.optim.batches import Batch, Feed, checksum_of, run_length
from cospan.optim.loop import train
from cospan.optim.runs import FilePath, Run
from cospan.optim.watching import Callback, Metrics, Watcher
from cospan.support.errors import CheckError
from cospan.support.extras import require
from cospan.support.settings import whole

_SAMPLE_ROWS = 32
_CHECKED_AT_ONCE = 1 << 24
"""Bytes. Checkpoints hold checksums that depend on both numbers."""


def fit(
    loss: Differentiable,
    data: Sequence[Any],
    optimizer: optim.Optimizer,
    *,
    params: Mapping[str, Any] | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    pass_seed: bool = False,
    frozen: Paths = (),
    trainable: Paths | None = None,
    threads: int | None = 1,
    validation: object = None,
    validate_every: int | None = None,
    metrics: Metrics = (),
    callback: Callback | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int = 100,
    strict: bool = True,
    progress: bool = True,
) -> Run:
    """Trains on a tuple of Dask arrays, from `params` or `loss.init(seed)`.

    Each epoch shuffles the blocks of rows, and cuts them into batches of `batch_size` rows, or one of all.
    If the file `checkpoint` exists, the run goes on from there, exactly as if it had never stopped.
    One of another loss or other data is refused, unless `strict` is False. The other options are
    those of `optim.fit`. Validation and callbacks run on this machine.
    """
    loss, data = as_body(loss, "fit"), tuple(data) if isinstance(data, tuple | list) else (data,)
    if not data or not all(map(is_split, data)):
        raise CheckError("the data are a tuple of Dask arrays; for NumPy arrays, use optim.fit")
    step = training_step(loss, optimizer, frozen=frozen, seed=seed, threads=threads)
    extra = (np.int64(0),) * bool(pass_seed)
    types = list(map(block_type, (*data, *extra)))
    if len(types) != loss.inputs:
        raise CheckError(
            f"the loss takes {loss.inputs - len(extra)} inputs from the data, which give {len(data)}"
        )
    watcher = Watcher(loss, validation, metrics, callback, validate_every, batch_size, extra)
    count, *others = {len(x) for x in data}
    if others or not count:
        raise CheckError(f"the data need the same number of rows, but have {[len(x) for x in data]}")
    size = count if batch_size is None else whole("batch_size", batch_size)
    seed = whole("seed", seed, 0)
    (steps, epochs), epoch = run_length(steps, epochs), math.ceil(count / size)
    total = epoch * (1 if epochs is None else epochs) if steps is None else steps
    lengths = tuple(length for length in data[0].chunks[0] if length)
    shuffle = bool(shuffle) and size < count
    settings = {"examples": count, "batch_size": size, "shuffle": shuffle}
    if shuffle:
        settings["checksum of chunks"] = zlib.crc32(repr(tuple(map(int, lengths))).encode())

    aligned, dask = [x.rechunk({0: lengths}) for x in data], require("dask", extra="dask")
    whole_data = cache(lambda: _checksum(data))

    def feed_from(start: int) -> Feed:
        source = Feed(
            _batches(aligned, size, range(start, total), seed if shuffle else None),
            total,
            settings,
            lambda: dask.compute(*(x[: min(size, _SAMPLE_ROWS)] for x in data)),
            lambda _: whole_data(),
            epoch,
        )
        return source.with_seeds(seed, start) if pass_seed else source

    def trainer_from(start: Run) -> _Trainer:
        if trainable is None:
            return _Trainer(step, start)
        return _Trainer(
            training_step(loss, optimizer, frozen=start.frozen, seed=seed, threads=threads), start
        )

    return train(
        loss,
        optimizer,
        feed_from,
        trainer_from,
        watcher,
        params=params,
        types=types,
        seed=seed,
        frozen=frozen,
        trainable=trainable,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        strict=strict,
        progress=progress,
    )


class _Trainer:
    def __init__(self, step: ParallelStep, start: Run) -> None:
        self.step, self.params, self.state = step, start.params, start.state

    def __call__(self, batch: Batch) -> float:
        self.params, self.state, value = self.step(self.params, self.state, *batch)
        return float(value)

    def values(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.params, self.state


def _checksum(data: Sequence[Any]) -> int:
    """The workers read the data once, in blocks that do not depend on how it is chunked."""
    dask, sums = require("dask", extra="dask"), list[object]()
    for x in data:
        rows = max(_CHECKED_AT_ONCE // max(x[:1].nbytes, 1), 1)
        blocks = x.rechunk((rows, *[-1] * (x.ndim - 1))).to_delayed().ravel()
        sums += map(dask.delayed(checksum_of), blocks)
    return checksum_of(np.array(dask.compute(*sums), np.int64))


def _batches(data: Sequence[Any], size: int, steps: range, seed: int | None) -> Iterator[Batch]:
    """Whole blocks are shuffled, so that a batch reads only the few that it lies in."""
    arrays = data
    for step in steps:
        epoch, place = divmod(step, math.ceil(len(data[0]) / size))
        if seed is not None and (place == 0 or step == steps.start):
            order = np.random.default_rng([seed, epoch]).permutation(data[0].numblocks[0]).tolist()
            arrays = [x.blocks[order] for x in data]
        yield tuple(x[place * size : (place + 1) * size] for x in arrays)
