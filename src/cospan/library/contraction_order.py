"""The order in which to contract a tensor network, from opt_einsum, and what it costs."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cospan.ir.type_rules import Mismatch

Indices = frozenset[int]
Path = Sequence[Sequence[int]]
"""As in NumPy: each step takes tensors out of a list by position, and appends their product."""

_MOST_TRIALS = 32
_WORK_PER_TRIAL = 100_000
"""About the multiply-adds that take as long as one greedy search spends on a tensor."""


class Pair(NamedTuple):
    """One product. Tensors are numbered in SSA order: the given ones, and then each product."""

    first: int
    second: int
    joint: Indices
    kept: Indices


class Network(NamedTuple):
    inputs: Sequence[Indices]
    output: Indices
    sizes: Mapping[int, int]

    def elements(self, indices: Indices) -> int:
        return math.prod(self.sizes[index] for index in indices)

    def pairs(self, path: Path) -> Iterator[Pair]:
        tensors, left = list(self.inputs), list(range(len(self.inputs)))
        uses = Counter(index for tensor in (*tensors, self.output) for index in tensor)
        for step in path:
            if not step or len(set(step)) < len(step) or not all(0 <= at < len(left) for at in step):
                raise Mismatch(f"has the step {step} in its order, where {len(left)} tensors are left", None)
            first, *others = [left.pop(at) for at in sorted(step, reverse=True)]
            for second in others:
                uses.subtract([*tensors[first], *tensors[second]])
                joint = tensors[first] | tensors[second]
                tensors.append(frozenset(index for index in joint if uses[index]))
                uses.update(tensors[-1])
                yield Pair(first, second, joint, tensors[-1])
                first = len(tensors) - 1
            left.append(first)
        if len(left) > 1:
            raise Mismatch(f"has an order that leaves {len(left)} tensors, not one", None)

    def work(self, path: Path, limit: float = math.inf) -> int:
        """The multiply-adds and the elements written, counted no further than `limit`."""
        total = 0
        for pair in self.pairs(path):
            total += self.elements(pair.joint) + 8 * self.elements(pair.kept)
            if total > limit:
                break
        return total


def find_path(network: Network, strategy: str | None) -> Path:
    """By the strategy of opt_einsum that has this name. Without one, a dearer network is searched longer."""
    from opt_einsum import paths

    count = len(network.inputs)
    if count < 3:
        return [(0, 1)] * (count - 1)
    try:
        search = paths.get_path_fn(strategy or "auto")
    except KeyError:
        raise Mismatch(f"has the order {strategy!r:.80}, which opt_einsum does not know", None) from None
    state = random.getstate()
    best: Path = search(*network, None)
    random.setstate(state)  # Some strategies seed Python's own generator.
    work, rng = network.work(best), random.Random(0)

    def jittered(size: int, first: int, second: int, *_: object) -> int:
        return (8 * size - weight * (first + second)) * rng.randint(16, 24)

    for trial in range(0 if strategy else _MOST_TRIALS):
        if work <= trial * count * _WORK_PER_TRIAL:
            break
        weight = rng.choice((0, 4, 8, 16, 32))
        # Circuits and lattices are often written in a good order.
        as_written = [(0, 1), *((0, last) for last in range(count - 2, 0, -1))]
        path = paths.greedy(*network, cost_fn=jittered) if trial else as_written
        if (other := network.work(path, work)) < work:
            best, work = path, other
    return best
