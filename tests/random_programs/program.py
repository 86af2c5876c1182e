"""A random program: Python source that runs on arrays and traces on wires, with arguments to try."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import cospan as cs
from cospan.frontend.wire import emit
from cospan.ir.op import Constant
from cospan.types.tensors import as_dtype
from tests.random_programs.reference import DTYPES, NAMES, Reference


@dataclass(frozen=True)
class Statement:
    targets: tuple[str, ...]
    lines: tuple[str, ...]


@dataclass(frozen=True)
class RandomProgram:
    """`types` may have dims, and each of `calls` is a tuple of arguments at other sizes."""

    seed: int
    types: tuple
    calls: tuple
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    arrays: dict

    @cached_property
    def source(self):
        header = f"def program({', '.join(f'x{k}' for k in range(len(self.types)))}):"
        body = [line for statement in self.statements for line in statement.lines]
        return "\n    ".join([header, *body, f"return {', '.join(self.outputs)}"])

    @cached_property
    def params(self):
        return {path: self.arrays[path] for path in re.findall(r"load\('(\w+)'\)", self.source)}

    @cached_property
    def diagram(self):
        def load(path):
            array = self.arrays[path]
            return cs.Load(path, as_dtype(array.dtype)[array.shape])()

        names = {
            **DTYPES,
            **{"np": np, "cs": cs, "emit": emit, "load": load, "inf": math.inf, "nan": math.nan},
            "named": lambda function: cs.trace(function).named(function.__name__),
            "constant": lambda name: emit("constant", value=Constant(self.arrays[name])),
        }
        return cs.trace(self._function(names), *self.types)

    def expected(self, args, random=None, inexact=()):
        """NumPy's results as a tuple; with a random generator, results that are as legal as those."""
        return self.run(Reference(self.arrays, random, inexact).names, args)

    def run(self, names, args):
        native = [np.array(arg, arg.dtype.newbyteorder("="), order="C") for arg in args]
        with np.errstate(all="ignore"):
            results = self._function(names)(*native)
        return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))

    def giving(self, *outputs):
        """The part of the program that computes these variables."""
        needed, kept = set(outputs), []
        for statement in reversed(self.statements):
            if needed.intersection(statement.targets):
                needed.update(re.findall(r"\w+", " ".join(statement.lines)))
                kept.append(statement)
        return replace(self, statements=tuple(reversed(kept)), outputs=outputs)

    @cached_property
    def _code(self):
        return compile(self.source, f"<random program {self.seed}>", "exec")

    def _function(self, names):
        exec(self._code, names)
        return names["program"]

    def __str__(self):
        used = {name: array for name, array in self.arrays.items() if f"'{name}'" in self.source}
        lines = [f"# seed {self.seed}: {', '.join(map(str, self.types))}", self.source]
        return "\n".join(lines + [f"# {name} = {shown(array)}" for name, array in used.items()])


def shown(array):
    values = array.ravel()[:24].tolist()
    return f"{NAMES[array.dtype.newbyteorder('=')]}{list(array.shape)} {values}{' ...' * (array.size > 24)}"
