"""Random loops whose rounds often keep to a column each, and so run in lanes. Python is their oracle."""

import sys

import numpy as np

import cospan as cs
from tests.random_programs import flow


class Writer(flow.Writer):
    def number(self, indices, depth=2):
        i = self.pick("0", "k", *indices)
        if depth:
            a, b = (self.number(indices, self.random.randrange(depth)) for _ in range(2))
            return self.pick(
                f"({a} {self.pick('+', '-', '*')} {b}) % 97", f"max({a}, {b})", f"{a} // ({b} | 1)"
            )
        rare = self.pick("x[j - 1]", "m[j, 0]", "y[0]", "m[0, n - 1 - j]", "x[s % n]", "m[:j, j].sum()")
        usual = "s", "t", "j", "k", i, "x[j]", "y[j]", f"x[{i}]", f"m[{i}, j]", "(m[:, j] @ x) % 89"
        return rare if self.random.random() < 0.02 else self.pick(*usual)

    def statement(self, indices, depth, in_loop):
        def block(inner=indices, loops=in_loop):
            count = self.random.randint(1, 2)
            return [f"    {line}" for _ in range(count) for line in self.statement(inner, depth - 1, loops)]

        self.count += 1
        name, kind, value = f"i{self.count}", self.random.randrange(8) if depth else 7, self.number(indices)
        if kind < 2:
            return [f"for {name} in range({self.pick('n', 'k', '1, n')}):", *block([*indices, name], True)]
        if kind == 2:
            return [f"{name} = {value} % 5", f"while {name} < 4:", f"    {name} += 1", *block(loops=True)]
        if kind < 5:
            return [f"if {self.test(indices, 0)}:", *block(), *(["else:", *block()] if kind == 4 else [])]
        if kind == 5 and in_loop:
            return [f"if {self.test(indices, 0)}:", f"    {self.pick('break', 'continue')}"]
        scalars = f"s = {value}", f"t += {value}", f"s, t = t, {value}", f"assert {value} != 1000"
        if depth < 2 and self.random.random() < 0.8:
            return [self.pick(*scalars)]
        row = self.pick("0", *indices)
        return [
            self.pick(*scalars, f"y[j] = {value}", f"m[{row}, j] += {value}", "m[1:, j] -= x[1:] * s % 7")
        ]

    def source(self):
        body = ["s, t = y[j], 1", *(line for _ in range(3) for line in self.statement([], 3, False))]
        lines = [f"    {line}" for line in (*body, "y[j] = s - t")]
        head = [
            "def program(x, y, m, k):",
            "n = len(x)",
            f"for j in range({self.pick('n', '1, n', 'k, n - 1')}):",
        ]
        return "\n    ".join([*head, *lines]) + "\n"


def compare(seed):
    """Whether the loop ran in lanes."""
    function, source = flow.program(seed, writer=Writer)
    fast = cs.jit(function)
    for size in 5, 18, 35:
        ours, theirs = flow.arguments(seed, size), flow.arguments(seed, size)
        np.testing.assert_equal((fast(*ours), ours), (function(*theirs), theirs), err_msg=source)
    return runs_in_lanes(fast)


def runs_in_lanes(fast):
    (family,) = fast._families.values()
    return "lanes" in repr(family.variants[0].compiled._machine.plan.actions)


if __name__ == "__main__":
    for each in range(*map(int, sys.argv[1:])):
        print("seed", each, compare(each), flush=True)
