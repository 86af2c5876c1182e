"""The methods that Python calls unasked are traced like any other function of the user's."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pytest

import cospan as cs
from tests.api.test_jit import assert_agrees

X = np.array([0.5, -1.0, 2.0, -0.25, 1.5])


class Log:
    def __init__(self, values):
        self.items = []
        for value in values:
            if value > 0:
                self.items.append(value)

    def __len__(self):
        return len(self.items)

    def __contains__(self, value):
        return value in self.items

    def __getitem__(self, at):
        return self.items[at]

    def __eq__(self, other):
        return len(self.items) == len(other.items)

    __hash__ = None

    def __iter__(self):
        return iter([len(self.items)])

    def __enter__(self):
        return len(self.items)

    def __exit__(self, *_):
        pass

    def __getattr__(self, name):
        return len(self.items) if name == "size" else object.__getattribute__(self, name)

    @cached_property
    def kept(self):
        return len(self.items)

    @property
    def count(self):
        return len(self.items)


@dataclass
class Angle:
    value: float

    def __post_init__(self):
        if self.value < 0:
            self.value += 2 * math.pi

    def __add__(self, other):
        return Angle(math.fmod(self.value + other, 3))

    def __rmul__(self, factor):
        return Angle(math.fmod(factor * self.value, 3))

    def __abs__(self):
        return min(self.value, 2 * math.pi - self.value)

    @property
    def degrees(self):
        return math.degrees(self.value)

    @degrees.setter
    def degrees(self, new):
        self.value = math.radians(new)


def turned(x):
    angle = x[2] * Angle(x[1]) + x[0]
    angle += 1
    angle.degrees += 10
    return abs(angle)


def entered(x):
    with Log(x) as count:
        (again,) = Log(x)
        return count, again


def best_angle(x):
    best = angle = Angle(0.0)
    for value in x:
        angle = angle + value
        if abs(angle) > abs(best):
            best = angle
    return best.value, angle.value


def in_a_generator(x):
    def facts(items):
        yield len(items)
        yield math.sin(x[0])

    return list(facts(Log(x).items))


def of_a_local_class(x):
    class Ramp:
        def __init__(self):
            self.value = x[0] if x[0] > 0 else x[1]

    return Ramp().value if x[1] < 0 else x[2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (len(Log(x)), Log(x).count, getattr(Log(x), "count", 0), Log(abs(x))[1]),
        lambda x: (1 if Log(-abs(x)) else 2, bool(Log(x)), x[1] in Log(x)),
        lambda x: (Log(x) == Log(abs(x)), Log(x) != Log(abs(x))),
        lambda x: (Log(x).size, Log(x).kept, [n + 1 for n in Log(x)], partial(len, Log(x).items)()),
        entered,
        best_angle,
        turned,
        in_a_generator,
        of_a_local_class,
    ],
)
def test_they_do_what_python_does(function):
    fast = cs.jit(function)
    assert_agrees(fast, X)
    assert_agrees(fast, -X)


def test_code_that_is_not_rewritten_gets_no_list_of_unknown_length():
    with pytest.raises(cs.TraceError, match="changes in length"):
        cs.jit(lambda x: operator.length_hint(Log(x).items))(X)


@pytest.mark.parametrize("kind", [Angle, lambda x: [x], lambda x: (x,)])
def test_a_copy_where_ways_meet_does_not_pass_for_another_object(kind):
    def is_first(x):
        first, second = kind(x[0]), kind(x[1])
        return (first if x[0] > 0 else second) is first

    with pytest.raises(cs.TraceError, match="in place of `is`"):
        cs.jit(is_first)(X)


def test_a_change_that_would_miss_such_a_copy_is_refused():
    def changes(x):
        first, second = Angle(x[0]), Angle(x[1])
        (first if x[0] > 0 else second).value = 1.0
        return first.value

    with pytest.raises(cs.TraceError, match="which dict or dataclass"):
        cs.jit(changes)(X)
