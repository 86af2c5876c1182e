"""Makes well-typed random programs, without asking cospan what is well-typed.

Each statement is proposed as Python source and kept if NumPy can run it. A program with dims is run at
three choices of sizes at once, so two axes are only ever matched when they are equal at all three.
"""

import math
import random as plain
import warnings
from dataclasses import dataclass

import numpy as np

from cospan.types.dims import Dim
from cospan.types.tensors import as_dtype
from tests.random_programs import moves
from tests.random_programs.program import RandomProgram, Statement
from tests.random_programs.reference import DTYPES, Reference, Unspecified, is_float
from tests.random_programs.values import laid_out, random_array

MAX_RANK = 4
_SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 17, 33, 0]
_LARGE_SIZES = [1, 3, 16, 31, 64, 65, 96, 130, 257, 520]
_REFUSALS = (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError, Unspecified)


def random_program(
    seed, *, smooth=False, symbolic=None, control=True, params=True, dtypes=None, length=None, large=False
):
    """The program of this seed.

    A `smooth` one has f64 inputs and outputs, moderate values, no kinks and no `while_loop`, for finite
    differences. `symbolic` says whether its types have dims, `control` allows `cond`, `scan` and
    `while_loop`, `params` allows loads, and `dtypes` lists the names of the dtypes to start from.
    A `large` one has arrays that fill tiles and are shared among threads.
    """
    generator = Generator(seed, smooth, control, params, ["f64"] if smooth else dtypes, large)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return generator.program(symbolic, length)


@dataclass(eq=False)
class Var:
    """A variable, with its value at each choice of sizes."""

    name: str
    values: list

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def ndim(self):
        return self.values[0].ndim

    @property
    def sizes(self):
        """For each axis, its size at each choice."""
        return tuple(zip(*(value.shape for value in self.values)))

    def size(self, axis):
        """The source text of the size of an axis."""
        sizes = self.sizes[axis]
        return str(sizes[0]) if len(set(sizes)) == 1 else f"{self.name}.shape[{axis}]"

    def __str__(self):
        return self.name


class Generator:
    def __init__(self, seed, smooth, control, params, dtypes, large):
        self.seed, self.smooth, self.control, self.params = seed, smooth, control, params
        self.random, self.numbers = plain.Random(seed), np.random.default_rng(seed)
        self.allowed = list(dtypes or DTYPES)
        self.palette = self.random.choices(
            self.allowed + [d for d in self.allowed if d in ("f32", "f64")], k=2
        )
        self.large, self.max_elements = large, 150_000 if large else 3000
        self.sizes = self.random.choices(_LARGE_SIZES if large else _SIZES[:9] if smooth else _SIZES, k=3)
        self.arrays, self.count, self.worlds = {}, 0, []

    def program(self, symbolic, length):
        random = self.random
        symbolic = random.random() < 0.4 if symbolic is None else symbolic
        dims = {"n": (5, 2, 1), "m": (3, 7, 1)} if self.smooth else self._dims()
        # With these bounds, an axis such as min(n, 1) that is the same at every choice is provably so.
        declared = {name: Dim(name, min=min(sizes)) for name, sizes in dims.items()}
        self.worlds = [Reference(self.arrays).names for _ in range(3 if symbolic else 1)]
        scope, types = Scope(self, [], depth=0), []
        for k in range(random.randint(1, 3)):
            shape = self.shape([*self.sizes, *(["n", "n", "m"] if symbolic else [])])
            if symbolic and not k:
                shape = ["n", *shape[:1]]
            dtype = DTYPES[random.choice(self.palette)]
            shapes = [[dims[s][w] if s in dims else s for s in shape] for w in range(len(self.worlds))]
            scope.bind(f"x{k}", [random_array(self.numbers, dtype, s, self.smooth) for s in shapes])
            types.append(as_dtype(dtype)[tuple(declared.get(size, size) for size in shape)])
        inputs = list(scope.variables)
        scope.grow(length or random.randint(2, 12))
        if self.seed % 100 == 99 and not self.smooth and {"u8", "f32"} <= set(self.allowed):
            moves.dequantize(scope)  # No other move makes the blocks that it needs.
            scope.grow(2)
        calls = zip(*([laid_out(self.numbers, value) for value in x.values] for x in inputs))
        outputs = tuple(x.name for x in scope.results())
        return RandomProgram(
            self.seed, tuple(types), tuple(calls), tuple(scope.statements), outputs, self.arrays
        )

    def _dims(self):
        pick = self.random.choice
        if self.large:
            return {"n": (pick([67, 200]), 13, pick([1, 4])), "m": (33, pick([7, 128]), pick([1, 2]))}
        return {"n": (pick([5, 9, 19]), 2, pick([0, 1])), "m": (3, pick([7, 16]), pick([0, 1, 2]))}

    def shape(self, sizes):
        typical = 130 if self.large else 12
        shape = self.random.choices(sizes, k=self.random.choice([0, 1, 1, 2, 2, 2, 3, 3]))
        while (
            math.prod(size if isinstance(size, int) else typical for size in shape) > self.max_elements // 2
        ):
            shape.pop()
        return shape

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"


class Scope:
    """The body of one function. Every name is new, so all bodies can share one namespace."""

    def __init__(self, generator, variables, depth, closed=False):
        self.generator, self.random, self.smooth = generator, generator.random, generator.smooth
        self.variables, self.depth, self.closed = list(variables), depth, closed
        self.statements = []

    def bind(self, name, values):
        variable = Var(name, [np.asarray(value) for value in values])
        for world, value in zip(self.generator.worlds, variable.values):
            world[name] = value
        self.variables.append(variable)
        return variable

    def assign(self, expression, count=1, definitions=()):
        """Adds a statement and gives its variables. Raises what NumPy raises if it cannot be run."""
        names = [self.generator.name("v") for _ in range(count)]
        lines = (*definitions, f"{', '.join(names)} = {expression}")
        code = compile("\n".join(lines), "<proposal>", "exec")
        for world in self.generator.worlds:
            exec(code, world)
        made = [self.bind(name, [world[name] for world in self.generator.worlds]) for name in names]
        for value in (value for variable in made for value in variable.values):
            if value.size > self.generator.max_elements or value.ndim > MAX_RANK:
                raise Unspecified("too large")
            if self.smooth and is_float(value.dtype) and not np.all(np.abs(value) < 100):
                raise Unspecified("too steep for finite differences")
        self.statements.append(Statement(tuple(names), lines))
        return made[0] if count == 1 else made

    def grow(self, count):
        table = moves.table(self.smooth, self.generator.control and self.depth < 2, self.depth < 2)
        for _ in range(20 * count):
            kept = len(self.variables), len(self.statements)
            try:
                self.random.choice(table)(self)
            except _REFUSALS:
                del self.variables[kept[0] :], self.statements[kept[1] :]
            else:
                count -= 1
            if not count:
                break

    def pick(self, test=lambda variable: True):
        """Recent variables are likelier, so that programs are deep."""
        fitting = [x for x in self.variables if test(x) and (not self.smooth or is_float(x.dtype))]
        return fitting[-1 - min(int(self.random.expovariate(0.45)), len(fitting) - 1)]

    def array(self, dtype, shape, values=None):
        """A new constant or parameter."""
        generator = self.generator
        loaded = values is None and generator.params and not self.closed and self.random.random() < 0.3
        name = generator.name("p" if loaded else "c")
        if values is None:
            values = random_array(generator.numbers, dtype, shape, self.smooth)
        generator.arrays[name] = np.asarray(values, dtype)
        return self.assign(f"{'load' if loaded else 'constant'}({name!r})")

    def inner(self, closed=False):
        return Scope(self.generator, [] if closed else self.variables, self.depth + 1, closed or self.closed)

    def definition(self, name, parameters, result, prologue=()):
        body = [*prologue, *(line for statement in self.statements for line in statement.lines)]
        return [f"def {name}({parameters}):", *(f"    {line}" for line in [*body, f"return {result}"])]

    def results(self):
        """What nothing else uses, and now and then something that is used, or is an input."""
        uses = " ".join(
            line.partition("=")[2] + " " for statement in self.statements for line in statement.lines
        )
        used = set(uses.replace(",", " ").replace("(", " ").replace(")", " ").split())
        variables = [x for x in self.variables if not self.smooth or is_float(x.dtype)]
        ends = [x for x in variables if x.name not in used and x.name[0] == "v"][-4:] or variables[-1:]
        return ends + ([self.random.choice(variables)] if self.random.random() < 0.3 else [])
