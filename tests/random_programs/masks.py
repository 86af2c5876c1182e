"""The random functions of `flow`, with masks, distinct values and slices by tensors in them."""

from tests.random_programs import flow


class Writer(flow.Writer):
    def mask(self, indices):
        a, limit = self.pick("x", "y", "m[0]"), self.number(indices, 0)
        return self.pick(f"({a} > {limit})", f"({a} % 3 == 0)", f"((x < y) | ({a} == {limit}))", "~(x < y)")

    def selection(self, indices, depth=1):
        a, mask, bound = self.pick("x", "y"), self.mask(indices), f"{self.pick('x', 'y')}[0] % 9 - 4"
        whole = [
            f"{a}[{mask}]",
            f"(x[{mask}] * y[{mask}] - np.flatnonzero({mask}))",
            f"m[{mask}].sum(1)",
            f"m[:, {mask}][{self.mask(indices)}].ravel()",
            "m[m % 5 == 0]",
            f"np.argwhere(m > {a}).ravel()",
            f"{a}[{bound} :: {self.pick(1, 1, 2, -1, -3)}]",
            f"(x[s % 3 : {bound}] + y[s % 3 : {bound}])",
            f"np.repeat({a}, y % 3)",
        ]
        if not depth or self.random.random() < 0.5:
            return self.pick(*whole)
        v = self.selection(indices, depth - 1)
        return self.pick(
            f"{v}[{v} % 2 == 0]",
            f"np.unique({v} % 7)",
            f"np.unique_counts({v} % 3).counts",
            f"np.bincount({v} % 11)",
            f"np.concatenate([{v}, {a}[{mask}]])",
            f"np.sort({v})[1:]",
            f"np.diff({v})",
            f"({a}[{mask}] if {self.test(indices, 0)} else {self.pick(a, 'm[m > 9]')})",
        )

    def simple(self, indices):
        (a, b), mask, v = self.random.sample("xy", 2), self.mask(indices), self.selection(indices)
        return self.pick(
            super().simple(indices),
            f"s = np.cumsum({v}).sum() % 97",
            f"t += len({v})",
            f"t = {v}.max() % 89 if {v}.size else 1",
            f"{a}[{mask}] = {b}[{mask}][::-1] + 1",
            f"{a}[{mask}] += {b}[{mask}]",
            f"m[{mask}, 0] = {a}[{mask}]",
            f"m[:, {mask}] = m[{mask}].T % 71",
            f"{a}[s % 4 : t % 5] = {b}[s % 4 : t % 5] * 2",
        )

    def source(self):
        lines = ["n = len(x)", "s, t, row = 0, 1, m[0]"]
        lines += [line for _ in range(2) for line in self.statement([], 2, False)]
        return "\n    ".join(["def steps(x, y, m, k):", *lines, "return s, t, x - y"]) + (
            f"\n\ndef program(x, y, m, k):\n    n, (s, t, z) = len(x), steps(x, y, m, k)\n"
            f"    return s, t, z, {self.selection([])}\n"
        )


def program(seed):
    return flow.program(seed, writer=Writer)
