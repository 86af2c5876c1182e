"""Lists that loops make, and the functions that map over items, against plain Python."""

import itertools
import math
import sys

import numpy as np
import pytest

import cospan as cs
from tests.api.test_jit import assert_agrees, compilations

X = np.random.default_rng(0).random(12)


def large(x):
    return [value for value in x if value > 0.5]


def common_length(x):
    table = [[0] * 3 for _ in range(len(x) + 1)]
    for i in range(len(x)):
        for j in range(2):
            table[i + 1][j + 1] = table[i][j] + 1 if x[i] > x[j] else table[i][j + 1]
    return table[-1][-1]


def one_row(x):
    row, rows = [0.0], []
    for value in x:
        row[0] += value
        rows.append(row)
    return np.array(rows)


def previous_row(x):
    row, previous = [0.0, 0.0], [0.0, 0.0]
    for value in x:
        row[0] = value
        row[1] += previous[0]
        previous = row
    return row[1]


def swapped(x):
    first, second = [1.0], [2.0]
    for value in x:
        first[0] += value
        first, second = second, first
    return first, second


def searched(x):
    items, total = large(x), 0
    for k in range(len(x)):
        total += (k in (0, len(x) - 1)) + 2 * (x[k] not in items)
    first = [x[0], x[1], x[2]]
    return total, items.index(max(items)), first.index(min(first))


def own_lists(x):
    pair = [x[1], x[2]] if x[0] > 0.5 else [x[3], x[4]]
    pair[0] += 1
    return pair


def reordered(x):
    items = large(x)
    items.sort(key=lambda value: abs(value - 0.7), reverse=True)
    items.reverse()
    names = [name for name, _ in sorted({"b": x, "a": x}.items())]
    return (
        names,
        items[1:],
        sorted(x[:3].tolist()),
        sorted([x[0], x[2], x[1]]),
        large(x / 2) == [],
        items != [],
    )


def mapped(x):
    table = x.reshape(3, 4)
    first, second = map(np.array, (table, x))
    np.put_along_axis(first, table.argmax(1)[:, None], 0, 1)
    return (
        first,
        np.vectorize(lambda a, b: math.erf(a) if a > b else -b)(second[:, None], x[:2]),
        np.vectorize(lambda a: 0 if a > 0.5 else a, otypes=[float])(x),
        np.apply_along_axis(lambda column, k: np.outer(column, column[:2]) * k, 0, table, 2),
    )


@pytest.mark.parametrize(
    "function", [common_length, one_row, previous_row, swapped, searched, own_lists, reordered, mapped]
)
def test_it_agrees_with_python(function):
    assert_agrees(cs.jit(function), X)


def flood(x):
    grid, todo = x.reshape(-1, 4) < 0.85, [(0, 0)]
    seen = np.zeros(grid.shape, bool)
    while todo:
        i, j = todo.pop()
        if 0 <= i < len(grid) and 0 <= j < 4 and grid[i, j] and not seen[i, j]:
            seen[i, j] = True
            todo.extend([(i + 1, j), (i, j + 1), (i, j - 1)])
    return seen


def queue_and_stack(x):
    queue, peaks, total = [0.5], [], 0
    for value in x:
        while len(peaks) > 0 and peaks[-1] < value:
            queue.append(peaks.pop())
        peaks.append(value)
        queue[-1] += 1
        if len(queue) > 2:
            total += queue.pop(0)
    before = list(peaks)
    peaks[0] = -x[0]
    return queue, before, peaks, total


def permuted(x):
    order = [k for k in range(len(x))]  # noqa: C416
    for k in range(len(x)):
        other = k + int(x[k:].argmax())
        order[k], order[other] = order[other], order[k]
    return order


@pytest.mark.parametrize("function", [flood, queue_and_stack, permuted])
def test_a_list_is_a_stack_a_queue_or_a_table(function):
    fast = cs.jit(function)
    for size in 12, 400:
        assert_agrees(fast, np.random.default_rng(size).random(size))
    assert compilations(fast) == 1


def test_popping_from_an_empty_list_raises():
    def drain(x):
        items = [1, 2]
        for value in x:
            if value > 0:
                items.pop()
        return x + 1

    fast = cs.jit(drain)
    assert_agrees(fast, np.array([1, 0, 1]))
    with pytest.raises(IndexError, match="out of range"):
        fast(np.ones(3, int))


def test_a_loop_reads_earlier_arrays_of_its_list_by_unrolling():
    def two_steps(y, steps):
        ys = [y, y / 2]
        for _ in range(steps):
            ys.append(ys[-1] - ys[-2] / 2)
        return ys

    assert_agrees(cs.jit(two_steps), X, 10)


def best_so_far(x):
    sums, best = [0.0], [0.0]
    for value in x:
        sums[0] += value
        if value > 0.8:
            best = sums
    return best[0]


def one_of_two(x):
    first, second = {"sum": 1.0}, {"sum": 2.0}
    (first if x[0] > 0.5 else second)["sum"] += x[1]
    return first, second


@pytest.mark.parametrize("function", [best_so_far, one_of_two])
def test_a_change_to_a_container_that_values_choose_is_refused(function):
    with pytest.raises(cs.TraceError, match="decides which"):
        cs.jit(function)(X)


def chasing(x):
    items = large(x)
    for value in items:
        if value > 0.9:
            items.append(value / 2)
    return items


def without_first(x):
    items = large(x)
    del items[0]
    return items


def the_rest(x):
    _, *rest = large(x)
    return rest


@pytest.mark.parametrize(
    "function",
    [
        without_first,
        the_rest,
        chasing,
        lambda x: [large(x)] == [[]],
        lambda x: len({1 for _ in large(x)}),
        lambda x: len(tuple(1 for _ in large(x))),
        lambda x: len(list(itertools.chain(large(x)))),
        lambda x: large(x) == [0.0, 1.0],
    ],
)
def test_all_the_rounds_never_pass_for_one_item(function):
    with pytest.raises(cs.TraceError, match="can only be appended to"):
        cs.jit(function)(X)


def test_what_has_no_one_meaning_is_refused():
    with pytest.raises(cs.TraceError, match="dtype from the first result"):
        cs.jit(lambda x: np.vectorize(lambda value: 0 if value > 0.5 else value)(x))(X)
    with pytest.raises(ValueError, match="no order for NaN"):
        cs.jit(lambda x: sorted(x))(np.array([2, np.nan, 1]))


class Bag:
    __slots__ = ("items", "rank")

    def __init__(self, items, rank=0):
        self.items, self.rank = items, rank

    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)

    def __iter__(self):
        return iter([len(self.items)])

    def __index__(self):
        return len(self.items)

    def __lt__(self, other):
        return self.rank < other.rank


@pytest.mark.parametrize(
    "read", [lambda bag: list(bag), lambda bag: [0] * bag, lambda bag: np.ones(20)[:bag]]
)
@pytest.mark.parametrize("debugger", [None, lambda *event: None])
def test_a_method_that_python_calls_unasked_does_not_miscount_a_list(read, debugger):
    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with pytest.raises(cs.TraceError, match=r"(?s)Bag.__\w+__ is called where.*test_lists.py"):
            cs.jit(lambda x: read(Bag(large(x))))(X)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)


def test_such_a_method_may_read_other_attributes():
    assert_agrees(cs.jit(lambda x: np.array(min(Bag(large(x), 2), Bag(large(x * 2), 1)).items)), X)
