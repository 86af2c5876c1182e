"""Fixed point in the clear and on shares: NumPy's results within the stated errors, or a true OutOfRange."""

import dataclasses
import re
from contextlib import suppress

import numpy as np

import cospan as cs
from tests.random_programs.comparing import within
from tests.random_programs.passes import NotApplicable, joins
from tests.random_programs.program import Statement, shown
from tests.random_programs.reference import ELEMENTARY, PRODUCTS, Reference, Unspecified, is_float

FORMATS = (cs.fixed64(20, 20), cs.fixed128(24, 40), cs.fixed64(7, 24))
OPTIONS = {"dtypes": ["f64", "f64", "f64", "f64", "i64", "i32"]}

_NO_PROTOCOL = "floor_divide|remainder|arctan2|nextafter|gcd|cumprod|bitwise|_shift|invert|bitcast"
_REFUSED = (
    "has no protocol|on a secret on|at a secret|secret start|needs a fixed size|a constant exponent"
    "|nothing here is placed"
)


class Rounded(Reference):
    """Makes the errors that the manual allows, and notes whether any value gives cause for OutOfRange."""

    def __init__(self, arrays, format, random=None):
        super().__init__(arrays)
        self.format, self.noise, self.has_cause = format, random, False
        self.unit = 4 * 2.0 ** -min(format.fractional, 3 * format.bits // 8)

    def note(self, sizes):
        self.has_cause |= not np.all(np.abs(sizes) < self.format.limit * 15 / 16 - 1)

    def off_by(self, x, error):
        if self.noise is None:
            return x
        return np.where(np.isfinite(x + error), x + self.noise.uniform(-1, 1, np.shape(x)) * error, x)

    def encoded(self, x):
        if isinstance(x, list):
            return list(map(self.encoded, x))
        if not is_float(np.asarray(x).dtype):
            return x
        self.note(x)
        if self.noise is not None and self.noise.random() < 0.25:  # Noise alone would never make two equal.
            return np.rint(x / np.float64(self.format.last_place)) * self.format.last_place
        return self.off_by(x, self.format.last_place * (x % self.format.last_place != 0))

    def apply(self, name, /, *args, **attrs):
        operands = args
        if name not in ("reshape", "transpose", "broadcast_to"):
            once = {id(arg): self.encoded(arg) for arg in args}  # So that x != x stays false.
            operands = [once[id(arg)] for arg in args]
        y = super().apply(name, *operands, **attrs)
        if is_float(y.dtype) and y.dtype != np.float64:
            raise NotApplicable  # NumPy rounds to a narrower float, where shares do not.
        values = [y, *(args[0] if name == "concatenate" else args[:1] if name == "astype" else args)]
        if any(is_float(np.asarray(x).dtype) for x in values):
            for x in values:  # An integer that meets a float is encoded too.
                self.note(1.0 * x)
        return self.off_by(y, self.error(name, args, attrs, np.abs(y))) if is_float(y.dtype) else y

    def error(self, name, args, attrs, size):
        last, unit = self.format.last_place, self.unit
        if name in ("log", "log1p", "sqrt", "divide", "floor_divide", "remainder"):
            edge = np.abs(args[-1] + 1.0 * (name == "log1p"))
            self.has_cause |= bool(np.any((edge > 0) & (edge < 2 * last)))
        if name in PRODUCTS:
            self.note(partial := getattr(np, name)(np.maximum(np.abs(args[0]), 1), **attrs))
            return last * args[0].size * partial
        if name == "power":
            x, z = (np.abs(1.0 * arg) for arg in args)
            self.note(np.where(np.less(args[1], 0), x**z, 0))
            inverse = 1 + size * np.less(args[1], 0)
            return unit * (1 + size) * (1 + z) * (1 + np.abs(np.log(x + last))) * inverse
        if name in ("sin", "cos"):
            return unit * (1 + np.abs(1.0 * args[0]))
        if name in (*ELEMENTARY, "sqrt", "divide"):
            return unit * (1 + size)
        return last * (name in ("multiply", "matmul")) + size * 2.0**-52 * (size > 2.0**53 * last)


def _floats(program):
    """The constants that are floats, or are cast to them."""
    for variable, name in re.findall(r"(v\d+) = \w+\('([^']+)'\)", program.source):
        if is_float(program.arrays[name].dtype) or f"astype({variable}, f64)" in program.source:
            yield 1.0 * program.arrays[name]


def require_legal(program, format, args, run):
    """Fails unless `run(*args)` is what some run with legal errors would give or raise."""
    try:
        outcome = run(*args)
    except cs.OutOfRange as error:
        outcome = error
    # A constant is refused at once, even in a branch that is not taken.
    if isinstance(outcome, cs.OutOfRange) and any(
        (np.abs(x) >= format.limit).any() for x in _floats(program)
    ):
        return
    samples, random = [], np.random.default_rng(0)
    for count in (1, 4, 16, 200):
        for _ in range(count):
            reference = Rounded(program.arrays, format, random if samples else None)
            with suppress(Unspecified, IndexError), np.errstate(all="ignore"):
                results = program.run(reference.names, list(map(reference.encoded, args)))
                samples.append([np.asarray(reference.encoded(result)) for result in results])
            if isinstance(outcome, cs.OutOfRange) and reference.has_cause:
                return
        if not samples:
            raise NotApplicable
        if isinstance(outcome, cs.OutOfRange):
            problem = f"raises, though every value is in range: {outcome}"
        elif (problem := _difference(program, outcome, samples)) is None:
            return
    raise AssertionError("\n".join([f"in {format}, {problem}", *map(shown, args)]))


def _difference(program, outcome, samples):
    results = map(np.asarray, outcome if isinstance(outcome, tuple) else (outcome,))
    for name, got, legal in zip(program.outputs, results, zip(*samples), strict=True):
        if (got.dtype, got.shape) != (legal[0].dtype, legal[0].shape):
            return f"{name} is {shown(got)}, but NumPy gives {shown(legal[0])}"
        zero = np.zeros((), got.dtype)  # Adding it drops the sign of a zero, which fixed point lacks.
        if (stray := ~within(got + zero, np.stack(legal) + zero)).any():
            return f"{name} has {shown(got[stray])}, but NumPy gives {shown(legal[0][stray])}"
    return None


def _prepared(program, unknown):
    """The last variables that need none of these operations, with finite arguments, and a format."""
    names = [name for statement in program.statements for name in statement.targets]
    names = [name for name in names if not re.search(unknown, program.giving(name).source)]
    if not names:
        raise NotApplicable
    outputs = dict.fromkeys([*(name for name in program.outputs if name in names), *names[-2:]])
    calls = [
        [np.nan_to_num(x.astype(x.dtype.newbyteorder("=")), posinf=3, neginf=-3)[...] for x in call]
        for call in program.calls
    ]
    return program.giving(*outputs), calls, FORMATS[program.seed % len(FORMATS)]


def _retyped(program, format):
    """The program with each f64 variable cast to fixed point."""

    def line(text):
        found = re.match(r" *(v\d+) = ", text)
        cast = "; {0} = {0}.astype(cs.{1}) if {0}.dtype == f64 else {0}"
        return text + cast.format(found[1], format) if found else text

    statements = [Statement(each.targets, tuple(map(line, each.lines))) for each in program.statements]
    types = [type.with_dtype(format) if type.dtype.is_float else type for type in program.types]
    return dataclasses.replace(program, statements=statements, types=types)


@joins(every=4, **OPTIONS)
def fixed_point(program):
    program, calls, format = _prepared(program, "bitcast|nextafter")
    diagram = _retyped(program, format).diagram
    for args in calls:
        require_legal(program, format, args, lambda *args: diagram(*args, params=program.params))


def _on_shares(program, runner):
    program, (args, *_), format = _prepared(program, _NO_PROTOCOL)
    hosts = ["alice", "bob", "carol"]
    private = cs.mpc.protect(
        program.diagram,
        inputs=hosts[: len(args)],
        output="carol",
        on=cs.Replicated(*hosts),
        dtype=format,
        params=program.params,
        owner="bob" if program.params or program.seed % 2 else None,
    )
    try:
        require_legal(program, format, args, lambda *args: runner(private, args)(*args))
    except cs.CospanError as error:
        if re.search(_REFUSED, str(error)):
            raise NotApplicable from error
        raise


@joins(every=10, needs=["cryptography"], **OPTIONS)
def on_shares(program):
    """Ranges are tested by opening values."""
    _on_shares(program, lambda private, args: private)


@joins(every=10, needs=["cryptography"], **OPTIONS)
def protocol(program):
    """What separate parties run, with the tests on shares."""
    _on_shares(program, lambda private, args: cs.mpc.lower(private, *args))
