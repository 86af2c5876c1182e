"""The batches of a run, from arrays, an iterable or a function, starting at any step."""

import copy
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan import CheckError, Ragged
from cospan.check.arguments import as_array
from cospan.support.settings import whole

Batch = tuple[Any, ...]

_USUAL_BATCH_SIZE = 32
_BYTES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Feed:
    """`batches` starts at the step that was asked for. `steps` is the length of the whole run, if known."""

    batches: Iterator[Batch]
    steps: int | None
    settings: dict[str, Any]
    sample: Callable[[], Batch | None]
    """One batch, which is the same whatever step the run starts at."""
    checksum: Callable[[int], int]
    """Of the data, for a run that has taken so many steps."""
    epoch: int | None = None
    """The steps that go once through the data, if known."""

    def with_seeds(self, seed: int, start: int) -> "Feed":
        """Each batch with a seed of its own as its last input."""

        def seeded(step: int, batch: Batch) -> Batch:
            state = np.random.SeedSequence(seed, spawn_key=(step,)).generate_state(1, np.uint64)
            return (*batch, state.view(np.int64)[0])

        return replace(
            self,
            batches=(seeded(*pair) for pair in enumerate(self.batches, start)),
            sample=lambda: seeded(0, self.sample() or ()),
        )


def run_length(steps: int | None, epochs: int | None) -> tuple[int | None, int | None]:
    if steps is not None and epochs is not None:
        raise CheckError("fit takes steps= or epochs=, not both")
    return (
        None if steps is None else whole("steps", steps, 0),
        None if epochs is None else whole("epochs", epochs, 0),
    )


def arrays_of(value: object) -> list[NDArray[np.generic]]:
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value)]
    elif isinstance(value, Ragged):
        value = [value.values, *value.row_shape]
    return (
        [x for part in value for x in arrays_of(part)]
        if isinstance(value, tuple | list)
        else [as_array(value)]
    )


def checksum_of(value: object, total: int = 0) -> int:
    for array in arrays_of(value):
        total = zlib.crc32(f"{array.dtype.name}{array.shape}".encode(), total)
        rows = np.atleast_1d(array)
        count = max(_BYTES_AT_ONCE // max(rows[:1].nbytes, 1), 1)
        for start in range(0, len(rows), count):  # A strided array is never copied whole.
            total = zlib.crc32(rows[start : start + count].ravel().view(np.uint8).data, total)
    return total


class _Tally:
    """Notes the first batch that passes, and the checksum of all so far. A run reads one batch ahead."""

    def __init__(self) -> None:
        self.first: Batch | None = None
        self.totals = {0: 0}

    def __call__(self, batch: Batch) -> Batch:
        count = max(self.totals)
        if not count:
            self.first = copy.deepcopy(batch)  # A loader may fill the same arrays again.
        self.totals = {count: self.totals[count], count + 1: checksum_of(batch, self.totals[count])}
        return batch


def _as_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_value(part) for name, part in value.items()}
    return value if isinstance(value, Ragged) else as_array(value)


def _is_array(value: Any) -> bool:
    return isinstance(value, Ragged) or hasattr(value, "__array__")


def feed(
    data: Any,
    inputs: int,
    start: int,
    steps: int | None,
    epochs: int | None,
    batch_size: int | None,
    seed: int,
    is_saved: bool,
) -> Feed:
    steps, epochs = run_length(steps, epochs)
    if (arrays := _examples(data, inputs)) is not None:
        return _shuffled(arrays, start, steps, epochs, batch_size, seed)
    if batch_size is not None:
        raise CheckError("batch_size= is for a tuple of arrays: these data come in batches already")
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        if isinstance(data, Iterator) and epochs not in (None, 1):
            raise CheckError("an iterator can be read only once: for epochs=, give a list of batches")
        rounds = 1 if epochs is None and (steps is None or isinstance(data, Iterator)) else epochs
        tally, every = _Tally(), (_batch(batch, inputs) for batch in _repeated(data, rounds))
        batches = _between(map(tally, every) if is_saved else every, start, steps)
        epoch = _length(data)
        if steps is None and epoch is not None:
            steps = epoch * (rounds or 0)
        return Feed(batches, steps, {}, lambda: tally.first, lambda done: tally.totals[done], epoch)
    if callable(data):
        if steps is None:
            raise CheckError("fit needs steps= when a function gives the batches")
        first = cache(lambda: copy.deepcopy(_batch(data(0), inputs)))
        batches = (_batch(data(step), inputs) if step else first() for step in range(start, steps))
        return Feed(batches, steps, {}, first, lambda _: checksum_of(first()))
    kinds = "a tuple of arrays, an iterable of batches, or a function from the step to its batch"
    raise CheckError(f"the data are {kinds}, not {data!r:.80}")


def _length(batches: object) -> int | None:
    """A loader may have a `__len__` that refuses."""
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:
        return None


def _examples(data: Any, inputs: int) -> Batch | None:
    """The arrays, if the data are not in batches."""
    if _is_array(data) or isinstance(data, Mapping):
        return _batch((data,), inputs)
    if isinstance(data, tuple) and not all(isinstance(batch, tuple) for batch in data):
        return _batch(data, inputs)
    is_list = isinstance(data, list) and inputs > 1 and data and _is_array(data[0])
    return _batch(data, inputs) if is_list else None


def in_order(data: Any, inputs: int, batch_size: int | None) -> list[Batch]:
    """The batches of validation data, which are read once."""
    if (arrays := _examples(data, inputs)) is not None:
        size = _USUAL_BATCH_SIZE if batch_size is None else whole("batch_size", batch_size)
        parts = (slice(start, start + size) for start in range(0, _count(arrays), size))
        return [tuple(_rows(value, part) for value in arrays) for part in parts]
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise CheckError(f"validation is a tuple of arrays or an iterable of batches, not {data!r:.80}")
    return [copy.deepcopy(_batch(batch, inputs)) for batch in _repeated(data, 1)]


def examples_in(batch: Batch) -> int:
    return next((int(leaf.shape[0]) for value in batch for leaf in _leaves(value) if leaf.shape), 1)


def _count(arrays: Sequence[Any]) -> int:
    leaves = [leaf for value in arrays for leaf in _leaves(value)]
    lengths = [leaf.shape[:1] for leaf in leaves]
    if len(set(lengths)) != 1 or lengths[0] in ((), (0,)):
        shapes = ", ".join(str(leaf.shape) for leaf in leaves)
        raise CheckError(f"the data need the same number of examples, at least 1, but are {shapes}")
    return len(leaves[0])


def _batch(given: Any, inputs: int) -> Batch:
    parts = given if isinstance(given, tuple | list) else (given,)
    if len(parts) != inputs:
        raise CheckError(f"the loss takes {inputs} inputs from the data, which give {len(parts)}")
    return tuple(map(_as_value, parts))


def _repeated(data: Iterable[Any], rounds: int | None) -> Iterator[Any]:
    for _ in itertools.count() if rounds is None else range(rounds):
        is_empty = True
        for batch in data:
            is_empty = False
            yield batch
        if is_empty:
            raise CheckError("the data give no batches: an iterator may have been used up")


def _between(batches: Iterator[Any], start: int, stop: int | None) -> Iterator[Any]:
    if (skipped := sum(1 for _ in itertools.islice(batches, start))) < start:
        cause = f"the checkpoint is at step {start}, but the data end after {skipped} batches"
        raise CheckError(f"{cause}: give them from the start of the run")
    yield from itertools.islice(batches, None if stop is None else max(stop - start, 0))


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value.values() for leaf in _leaves(part)] if isinstance(value, dict) else [value]


def _rows(value: Any, chosen: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rows(part, chosen) for name, part in value.items()}
    return value[chosen]


def _shuffled(
    arrays: Sequence[Any],
    start: int,
    steps: int | None,
    epochs: int | None,
    batch_size: int | None,
    seed: int,
) -> Feed:
    examples = _count(arrays)
    size = _USUAL_BATCH_SIZE if batch_size is None else whole("batch_size", batch_size)
    per_epoch = math.ceil(examples / size)
    total = per_epoch * (1 if epochs is None else epochs) if steps is None else steps

    def batches() -> Iterator[Batch]:
        for step in range(start, total):
            epoch, place = divmod(step, per_epoch)
            if place == 0 or step == start:
                order = np.random.default_rng([seed, epoch]).permutation(examples)
            chosen = order[place * size : (place + 1) * size]
            yield tuple(_rows(value, chosen) for value in arrays)

    def sample() -> Batch:
        return tuple(_rows(value, np.arange(min(size, examples))) for value in arrays)

    whole_data = cache(lambda: checksum_of(arrays))
    settings = {"examples": examples, "batch_size": size}
    return Feed(batches(), total, settings, sample, lambda _: whole_data(), per_epoch)
