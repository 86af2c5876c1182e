"""Calls whose effect lies outside the program, as that of `print` does. `cs.jit` makes them as it runs.

Each is a box that calls back into Python. They keep their order because each updates one array, the count
of calls so far, which branches and loops carry like any other that they write.
"""

from __future__ import annotations

import copy
import io
import pickle
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from cospan.frontend import aliasing
from cospan.frontend.flow.lists import Rows, as_array, has_rows, joined
from cospan.frontend.flow.session import this_session
from cospan.frontend.flow.state import State
from cospan.frontend.tracer import current
from cospan.frontend.wire import Wire, emit, emit_many, is_number, lift
from cospan.ir.op import REQUIRED, USER, Primitive
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Use
from cospan.support.errors import CospanError, TraceError, caller
from cospan.types.tensors import DType, TensorType, Type, bool_, i64

Function = Callable[..., Any]
Recipe = Callable[[Iterator[Any]], Any]
"""Makes a value when the program runs, from the arrays on its wires."""

_IN_A_DIAGRAM = "a function that becomes a diagram cannot print or draw: return the values, or pass them in"
_KEPT = 1 << 16
_LOGGING = ("debug", "info", "warning", "error", "critical", "log")


@dataclass
class Run:
    """One call of a compiled function."""

    objects: dict[int, Any]
    """The generators that it is given, and those that it makes."""
    results: list[Any] = field(default_factory=list)
    """What the first calls have given. A program that starts again gets that, and does not repeat them."""
    count: int = 0

    def within(self, compiled: Function, *inputs: Any) -> Any:
        token = running.set(self)
        try:
            return compiled(*inputs)
        finally:
            running.reset(token)


running: ContextVar[Run] = ContextVar("running")


class World:
    """What lies outside a function that is traced for `cs.jit`. Without a `count`, nothing is printed."""

    def __init__(self, count: Wire | None, room: Wire) -> None:
        self.room = room
        """How many rounds a loop may make that appends to a list. A call that needs more starts again."""
        self.count, self.is_used = None if count is None else count.detached(), False
        if self.count is not None:
            self.count.zero_d = "array"
        self.objects: dict[int, tuple[int, Any, bytes]] = {}
        """By its id, each stand-in for a generator: its number in a `Run`, itself, and its state."""
        self.files: list[io.IOBase] = []
        self.uses_outside = False

    def stand_in(self, generator: Any) -> Any:
        own = copy.deepcopy(generator)
        self.objects[id(own)] = len(self.objects), own, pickle.dumps(own)
        return own

    def use(self) -> None:
        tracer = current()
        while tracer.parent is not None:
            tracer = tracer.parent
        if tracer is not self.room.builder:
            raise TraceError(_IN_A_DIAGRAM)
        self.is_used = True

    def require_complete(self) -> None:
        if any(pickle.dumps(own) != state for _, own, state in self.objects.values()):
            raise TraceError("every call would get the same draws here: draw outside and pass the array in")
        if any(file.closed for file in self.files):
            raise TraceError("this file would be opened only while tracing: open it outside, and pass it in")


class Later:
    """A call with wires in its arguments, which can be made only when the program runs."""

    def __init__(self, function: Function, args: Sequence[Any], options: dict[str, Any]) -> None:
        self.wires: list[Wire] = []
        self._keys: list[object] = []
        self._parts = function, tuple(args), options
        parts = self._recipe(self._parts)
        self.make: Recipe = lambda arrays: _called(*parts(arrays))
        self.key = tuple(self._keys)
        """Equal for two calls that differ in their wires alone."""

    def _recipe(self, value: Any) -> Recipe:
        kind, world = type(value), this_session().world
        if isinstance(value, Later):
            self.wires += value.wires
            self._keys.append(value.key)
            return value.make
        if isinstance(value, Wire):
            self.wires.append(lift(value).detached())
            form = "number" if is_number(value) else "scalar" if aliasing.is_scalar(value) else "array"
            self._keys.append((Wire, form))
            return lambda arrays: _FORMS[form](next(arrays))
        if has_rows(value):
            array, items = self._recipe(as_array(value)), joined(value).form
            self._keys.append((kind, items))
            return lambda arrays: kind(items.listed(array(arrays)))
        if isinstance(value, tuple | list) or kind is dict:
            self._keys.append((kind, len(value)))
            parts = list(map(self._recipe, value.items() if kind is dict else value))
            return lambda arrays: getattr(kind, "_make", kind)([part(arrays) for part in parts])
        owner = getattr(value, "__self__", None) if callable(value) else None
        if owner is not None and not isinstance(owner, type(sys)):
            self._keys.append(name := value.__name__)
            recipe = self._recipe(owner)
            return lambda arrays: getattr(recipe(arrays), name)
        if id(value) in world.objects:
            self._keys.append((Run, number := world.objects[id(value)][0]))
            return lambda arrays: running.get().objects[number]
        for stream in ("stdout", "stderr"):
            if value is getattr(sys, stream):  # It may have been redirected by then.
                self._keys.append((sys, stream))
                return lambda arrays: getattr(sys, stream)
        if kind is not FunctionType and State([value], copies_arrays=False).has_wires:
            raise TraceError(f"a {kind.__name__} that holds wires has no text yet: print its parts")
        world.files += [value] if isinstance(value, io.IOBase) else []
        held = value.copy() if kind is np.ndarray else value
        if kind is np.ndarray:
            held.flags.writeable = False  # A write would not reach the array that it is a copy of.
        is_plain = isinstance(value, str | int | float | np.generic)
        self._keys.append(pickle.dumps(value) if is_plain or kind is np.ndarray else _identity(value))
        return lambda arrays: held


_FORMS: dict[str, Function] = {"number": lambda x: x.item(), "scalar": lambda x: x[()], "array": lambda x: x}


def _identity(value: Any) -> Hashable:
    return value.__code__ if type(value) is FunctionType and not value.__closure__ else id(value)


def _called(function: Function, args: Sequence[Any], options: dict[str, Any]) -> Any:
    return function(*args, **options)


class Text(Later):
    """A string that is not known yet. It can be printed, and made part of another."""

    def __add__(self, other: object) -> Any:
        return text("{}{}".format, self, other) if isinstance(other, str | Text) else NotImplemented

    def __radd__(self, other: object) -> Any:
        return text("{}{}".format, other, self) if isinstance(other, str) else NotImplemented

    def _refuse(self, *_: object) -> NoReturn:
        raise TraceError("a wire has no text until the program runs: print it, or return the value")

    __str__ = __repr__ = __format__ = __bool__ = __eq__ = __hash__ = __len__ = __getattr__ = _refuse


def _holds(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_holds, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Wire | Text | Rows)


def text(function: Function, /, *args: Any, **options: Any) -> Any:
    """A call that gives a string. Under `cs.jit` a wire's own name must not pass for what it holds."""
    if this_session().world is None or not _holds((args, options)):
        return function(*args, **options)
    return Text(function, args, options)


class _Name(str):
    __slots__ = ()

    def __format__(self, spec: str) -> str:
        return str(self)


def sketched(value: Any) -> Any:
    """For the message of an exception, in which the names of wires stand for their values."""
    if type(value) is tuple:
        return tuple(map(sketched, value))
    if not isinstance(value, Text):
        return _Name(repr(value)) if isinstance(value, Wire) else value
    function, args, options = value._parts
    try:
        return function(*sketched(args), **{name: sketched(each) for name, each in options.items()})
    except TypeError:  # As for a `%d`.
        return getattr(function, "__self__", "")


@dataclass(frozen=True)
class Label:
    key: Hashable
    make: Recipe = field(compare=False, repr=False)


def _types(use: Use, *types: Type) -> tuple[TensorType, TensorType]:
    return i64[()], TensorType(use["dtype"], tuple(use.size("size", size) for size in use["shape"]))


def _calling(call: Label, dtype: DType, shape: tuple[int, ...]) -> Function:
    def perform(count: Any, *arrays: Any) -> tuple[Any, Any]:
        run = running.get()
        if count < run.count:
            return count + 1, run.results[count] if count < len(run.results) else _too_late()
        result = np.asarray(call.make(iter(arrays)), dtype.numpy)
        run.count += 1
        run.results += [result] if count < _KEPT else []
        return count + 1, result

    return perform


def _too_late() -> NoReturn:
    raise CospanError(f"this call would have to start again, after more than {_KEPT} prints and draws")


_OUTSIDE = Primitive(
    f"{USER}outside", None, 2, dict.fromkeys(("call", "dtype", "shape"), REQUIRED), Trait.MAY_RAISE,
    infer=_types, impl=_calling,
)  # fmt: skip


def performed(call: Later, dtype: DType = bool_, shape: Sequence[Any] = (), then: Function = bool) -> Wire:
    """What `then` makes of the call's result, each time that the program gets here."""
    world, checks = this_session().world, current().checks
    world.use()
    aliasing.refuse_outer(world.count)
    checks[:] = [current().passed()] if checks else []
    label = Label((call.key, _identity(then), caller()), lambda arrays: then(call.make(arrays)))
    operands = world.count, *call.wires, *checks
    count, result = emit_many(_OUTSIDE, *operands, call=label, dtype=dtype, shape=tuple(shape))
    aliasing.overwrite(world.count, count)
    return result


def after_effects(flag: Wire) -> Wire:
    """The flag of a check, which must not fail before what has been printed so far."""
    world = this_session().world
    return flag & emit("greater_equal", world.count, 0) if world and world.is_used else flag


def _without_traps(function: Function, *args: object, **options: object) -> object:
    if any(mode in ("raise", "call") for mode in (*args, *options.values()) if isinstance(mode, str)):
        cause = f"a program has no floating-point traps, so np.{function.__name__} cannot make it raise"
        error = TraceError(f"{cause}: write assert np.isfinite(y).all()")
        vars(error)["was_handled"] = True  # As it is written, the function would trace, and never raise.
        raise error
    return function(*args, **options)


def in_place_of(function: Any) -> Function | None:
    """What to call instead, if the function writes text, makes some, or sets traps."""
    if function is np.errstate or function is np.seterr:
        return partial(_without_traps, function)
    session, owner = this_session(), getattr(function, "__self__", None)
    if any(function is each for each in (str, repr, format)) or type(owner) is str:
        return partial(text, function)
    is_sealed = id(owner) in session.sealed and getattr(function, "__module__", None) != "logging"
    if is_sealed and session.blocks:
        cause = (
            f"{function.__name__} may change this {type(owner).__name__}, and would run only while tracing"
        )
        raise TraceError(f"{cause}: call it outside the loop or the branch")
    if session.world and (is_sealed or _reads(function)):
        session.world.uses_outside = True
    if session.world and any(owner is file for file in session.world.files) and not _writes(function, owner):
        raise TraceError("this file is written only when the program runs: read or close it outside cs.jit")
    if not _writes(function, owner) or (
        session.world is None and not session.blocks and not session.is_under_jit
    ):
        return None
    if session.world is None:
        if function.__name__ in _LOGGING and not _is_enabled(function.__name__, owner):
            return None
        cause = f"{function.__name__} would run while this is traced, and not each time that it is reached"
        raise TraceError(f"{cause}: return the values, and call it in a function under cs.jit")

    def write(*args: Any, **options: Any) -> None:
        if session.world.count is not None:
            frame = sys._getframe(1)  # Warnings and logs name the line that calls them.
            place: dict[str, Any] = {
                "co_filename": frame.f_code.co_filename,
                "co_firstlineno": frame.f_lineno,
            }
            there = FunctionType(_ON_ONE_LINE.replace(**place, co_name=frame.f_code.co_name), frame.f_globals)
            performed(Later(there, (function, args, options), {}))

    return write


_ON_ONE_LINE = (lambda function, args, options: function(*args, **options)).__code__


def _reads(function: Any) -> bool:
    is_listed = any(function is each for each in (open, np.load, np.loadtxt, np.genfromtxt, np.fromfile))
    return is_listed or getattr(function, "__name__", None) in ("read_text", "read_bytes", "read_csv", "open")


def _writes(function: Any, owner: Any) -> bool:
    if any(function is each for each in (print, warnings.warn, np.save, np.savez, np.savetxt)):
        return True
    if function is getattr(sys.modules.get("pprint"), "pprint", print):
        return True
    if (name := getattr(function, "__name__", None)) in ("write", "writelines", "flush"):
        return owner is sys.stdout or owner is sys.stderr or isinstance(owner, io.IOBase)
    return name in _LOGGING and getattr(function, "__module__", None) == "logging"


def _is_enabled(method: str, logger: Any) -> bool:
    logging = sys.modules["logging"]
    return bool((logger or logging.root).isEnabledFor(getattr(logging, method.upper(), logging.CRITICAL)))
