"""Random functions with loops, branches, exits and writes in place, as source. Python is their oracle."""

import itertools
import linecache
import random
import sys
import time

import numpy as np

import cospan as cs


class Writer:
    """Its functions take two vectors and a square matrix of one size, and an int. All values are integers."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count, self.rebinds = 0, seed % 3 == 0

    def pick(self, *options):
        choice = self.random.choice(options)
        return choice() if callable(choice) else choice

    def index(self, indices):
        i = self.pick(*indices) if indices else "0"
        return self.pick(i, i, i, f"{i} - 1", f"n - 1 - {i}", f"({i} + k) % n", "-1", "s % n", f"x[{i}] % n")

    def number(self, indices, depth=2):
        def at():
            return self.index(indices)

        def part():
            return self.number(indices, depth - 1)

        i = self.pick(*indices) if indices else "1"
        if not depth:
            return self.pick(
                "s",
                "t",
                "k",
                "3",
                i,
                lambda: f"x[{at()}]",
                lambda: f"y[{at()}]",
                lambda: f"m[{at()}, {at()}]",
            )
        return self.pick(
            part,
            lambda: f"({part()} {self.pick('+', '-', '*')} {part()}) % 97",
            lambda: f"{self.pick('min', 'max')}({part()}, {part()})",
            lambda: f"({part()} if {self.test(indices, depth - 1)} else {part()})",
            lambda: f"(m[{i} - 1, :{i}] @ x[:{i}]) % 89",
            lambda: f"y[{i}:].sum() % 83",
            lambda: f"clipped({part()}, y)",
        )

    def test(self, indices, depth=1):
        def compared():
            return f"{self.number(indices, 0)} {self.pick('<', '>=', '==', '!=')} {self.number(indices, 0)}"

        if not depth:
            return compared()
        return self.pick(
            compared,
            lambda: f"{self.number(indices, 0)} % 2",
            lambda: f"({compared()} {self.pick('and', 'or')} not {compared()})",
            lambda: f"5 < {self.number(indices, 0)} <= 60",
        )

    def simple(self, indices):
        value, at, i = self.number(indices), self.index(indices), self.pick(*indices) if indices else "0"
        a, b = self.random.sample("xy", 2)
        return self.pick(
            f"s = {value}",
            f"t += {value}",
            f"s, t = t, {value}",
            f"{a}[{at}] = {value}",
            f"{a}[{at}] += {value}",
            f"m[{at}, {self.index(indices)}] = {value}",
            f"m[{at}][{i}] -= {value}",
            f"{a}[{i}], {a}[{at}] = {a}[{at}], {a}[{i}]",
            f"{a}[:{i}] = {b}[:{i}] + {value}",
            f"{a}[1:] += {a}[:-1] % 7",
            f"m[:, {i}] = {a}",
            f"m[{i}:, {i}:] += {value}",
            f"row[{at}] = {value}",
            f"{a}[{a} > 40] -= 30",
            f"{a} %= 61",
            *[f"{a} = ({a} + {b}) % 53", "x, y = y, x"] * self.rebinds,
        )

    def statement(self, indices, depth, in_loop):
        def block(inner=indices, loops=in_loop):
            lines = (
                line
                for _ in range(self.random.randint(1, 3))
                for line in self.statement(inner, depth - 1, loops)
            )
            return [f"    {line}" for line in lines]

        self.count += 1
        name, kind = f"i{self.count}", self.random.randrange(10) if depth else 9
        if kind < 3:
            outer = self.pick(*indices) if indices else "1"
            ends = self.pick("n", "n", "1, n", "n - 1, -1, -1", outer, f"{outer}, n", "0, n, 2", "s % n")
            otherwise = ["else:", "    t += 1"] if self.random.random() < 0.15 else []
            return [f"for {name} in range({ends}):", *block([*indices, name], True), *otherwise]
        if kind == 3:
            return [f"{name} = 0", f"while {name} < k and s != 5:", f"    {name} += 1", *block(loops=True)]
        if kind < 6:
            return [f"if {self.test(indices)}:", *block(), *(["else:", *block()] if kind == 5 else [])]
        if kind == 6:
            leave = self.pick("break", "break", "continue") if in_loop else None
            return [
                f"if {self.test(indices)}:",
                f"    {self.pick(leave, leave, None) or 'return t, s, x + 1'}",
            ]
        return [self.simple(indices)]

    def source(self):
        lines = ["n = len(x)", "s, t, row = 0, 1, m[0]"]
        lines += [line for _ in range(3) for line in self.statement([], 3, False)]
        return "\n    ".join(["def program(x, y, m, k):", *lines, "return s, t, x - y"]) + "\n"


def clipped(value, others):
    for other in others:
        if other > value:
            return other
    return value


def program(seed, has_source=True, writer=Writer):
    """The function and its source, which Python may be left without, as it is at the prompt."""
    source, scope = writer(seed).source(), {"clipped": clipped, "np": np, "__name__": "random_flow"}
    filename = f"<{writer.__module__} {seed}>" if has_source else "<stdin>"
    if has_source:
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), scope)
    return scope["program"], source


def arguments(seed, size):
    rng = np.random.default_rng([seed, size])
    return [rng.integers(0, 80, shape) for shape in (size, size, (size, size))] + [int(rng.integers(0, 5))]


def compare(seed):
    """Runs one program under `cs.jit`. It may be refused only if its arrays change names."""
    function, source = program(seed, has_source=seed % 2 == 0 or sys.version_info >= (3, 13))
    fast = cs.jit(function)
    for size in 4, 7:
        ours, theirs = arguments(seed, size), arguments(seed, size)
        try:
            got = fast(*ours)
        except cs.TraceError as error:
            assert Writer(seed).rebinds and ".copy()" in str(error), f"{error}\n{source}"
            return
        np.testing.assert_equal((got, ours), (function(*theirs), theirs), err_msg=source)


if __name__ == "__main__":
    deadline = time.monotonic() + float(sys.argv[1])
    for each in itertools.count(int(sys.argv[2]) if sys.argv[2:] else random.randrange(10**9)):
        print("seed", each, flush=True)
        compare(each)
        if time.monotonic() > deadline:
            break
