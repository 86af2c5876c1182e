"""Telling whether a checkpoint is of the run that is asked for."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan import CheckError, CospanError, Diagram
from cospan.check.arguments import type_of
from cospan.check.parameters import flatten
from cospan.library.updates import COPIES
from cospan.optim.batches import arrays_of, checksum_of
from cospan.optim.runs import FROZEN, FilePath, Run
from cospan.passes.training import may_train
from cospan.types.tensors import as_dtype

DATA, LOSS = "checksum of data", "probes of loss"
"""The settings that stand for the data and the loss. The first release's checkpoints have neither."""

_ROUNDING = 3e-5


def probes(
    loss: Diagram, batch: Sequence[object], params: Mapping[str, NDArray[np.generic]], frozen: Collection[str]
) -> list[float]:
    """The loss of one batch at two made-up sets of parameters, and then the relative error to allow.

    Unlike a digest of the diagram, these stay the same when another release traces the loss to other boxes.
    """
    found: list[Any] = []
    for sign in (1, -1):
        values = {p: x if p in frozen else _made_up(p, x, sign) for p, x in params.items()}
        try:
            with np.errstate(all="ignore"):
                if sign < 0 and may_train(loss.graph):  # Only then does a rate of dropout show.
                    found.append(loss.training()(*batch, 0, values, params=values)[0])
                else:
                    found.append(loss(*batch, params=values))
        except (CospanError, IndexError):
            found.append(np.nan)  # If the made-up values are not the cause, the first step says what is.
    dtypes = {x.dtype for x in (*params.values(), *arrays_of(batch), np.asarray(found[0]))}
    errors = [4 * float(np.spacing(np.ones((), dtype))) for dtype in dtypes if as_dtype(dtype).is_float]
    return [*map(float, found), max(_ROUNDING, *errors)]


def _made_up(path: str, like: NDArray[np.generic], sign: int) -> NDArray[np.generic]:
    """At a sign of 1 vectors are positive, as variances must be. `RandomState` never changes its stream."""
    if not as_dtype(like.dtype).is_float:
        return like
    draws = np.random.RandomState(zlib.crc32(path.encode())).random_sample(like.shape)
    if like.ndim < 2:
        return np.asarray(sign * (0.25 + draws), like.dtype)
    return np.asarray((draws - 0.5) * (3 * sign / max(like[:1].size, 1) ** 0.5), like.dtype)


def resumed(saved: Run, fresh: Run, steps: int | None, is_given: bool, strict: bool, path: FilePath) -> Run:
    """The run to go on from. A checkpoint that is not an earlier point of `fresh` is refused.

    Frozen parameters come from `fresh`. The first release saved them, and those serve unless `is_given`.
    """
    sums = dict(saved.settings.get(FROZEN, {}))
    sums |= {name: checksum_of(x) for name, x in saved.params.items() if is_given and name in fresh.frozen}
    saved = replace(
        saved, params={name: x for name, x in fresh.params.items() if name in sums} | saved.params
    )
    there, here = _facts(saved), _facts(fresh)
    another = f"the checkpoint {path} is of another run"
    for name in here | there:
        if there.get(name) != here.get(name):
            values = f"{there.get(name, 'absent')} there, and {here.get(name, 'absent')} here"
            raise CheckError(f"{another}: its {name} is {values}")
    if steps is not None and saved.steps > steps:
        cause = f"the checkpoint {path} is at step {saved.steps}, past the {steps} of this run"
        raise CheckError(f"{cause}: ask for more, or name another file")
    old, new = saved.settings, fresh.settings
    if strict and saved.steps:
        hint = "name another file, or pass strict=False to go on from it all the same"
        for name, total in sums.items():
            if name not in fresh.params or checksum_of(fresh.params[name]) != total:
                hint = hint if is_given else "pass the params= that it started from"
                raise CheckError(f"{another}: its frozen {name!r} is not the one given; {hint}")
        if DATA in old and DATA in new and old[DATA] != new[DATA]:
            raise CheckError(f"{another}: it was trained on other data; {hint}")
        if LOSS in old and LOSS in new and not _agree(old[LOSS], new[LOSS]):
            raise CheckError(f"{another}: it was trained on another loss; {hint}")
    state = {name: part for name, part in saved.state.items() if name != COPIES}
    if COPIES in fresh.state:
        copies = saved.state.get(COPIES, {})
        state[COPIES] = {name: copies.get(name, x) for name, x in fresh.state[COPIES].items()}
    return replace(saved, state=fresh.state | state, settings=new, frozen=fresh.frozen)


def _facts(run: Run) -> dict[str, object]:
    slots = {name: part for name, part in run.state.items() if name != COPIES}
    tensors = flatten({"parameter": run.params, "optimiser's": slots})
    settings = {name: value for name, value in run.settings.items() if name not in (DATA, LOSS, FROZEN)}
    return settings | {name.replace(".", " ", 1): type_of(x) for name, x in tensors.items()}


def _agree(old: Sequence[float], new: Sequence[float]) -> bool:
    *values, error = new
    scale = max((abs(value) for value in values if np.isfinite(value)), default=0)
    return len(old) == len(new) and np.allclose(old[:-1], values, 0, error * scale, equal_nan=True)
