"""The user's functions, rewritten as they are called: also the methods that Python calls unasked."""

import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import TypeVar, cast

import numpy as np

from cospan.frontend.building import is_tracing
from cospan.frontend.flow.rewriting import with_runtime
from cospan.frontend.flow.session import this_session
from cospan.frontend.flow.state import is_installed, is_users, package_of
from cospan.frontend.wire import Wire

F = TypeVar("F")
Method = Callable[..., object]

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_OPERANDS = (int, float, list, tuple, np.ndarray)
"""Numbers and wires leave an operator to any other class."""


def converted(function: F, package: str | None = None) -> F:
    """The function rewritten, if it is the user's: not in an installed package, other than this one."""
    return cast(F, _converted(function, package))


def _converted(function: object, package: str | None) -> object:
    if type(function) is FunctionType:
        filename = function.__code__.co_filename
        is_foreign = is_installed(filename) and package not in (None, package_of(function))
        return with_runtime(function) if is_users(filename) and not is_foreign else function
    if type(function) is MethodType:
        inner = converted(function.__func__, package)
        return function if inner is function.__func__ else MethodType(inner, function.__self__)
    if type(function) is partial:
        inner = converted(function.func, package)
        return function if inner is function.func else partial(inner, *function.args, **function.keywords)
    call = _own(_in_class(type(function), "__call__"), package)
    return MethodType(call, function) if call else function


def _in_class(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _own(method: object, package: str | None) -> Method | None:
    is_rewritten = type(method) is FunctionType and (new := converted(method, package)) is not method
    return new if is_rewritten else None


def special(value: object, name: str) -> Method | None:
    """The method `__name__` of a value, rewritten, if that is the user's."""
    if type(value) in (Wire, int, float, bool) or not is_tracing():
        return None
    method = _own(_in_class(type(value), f"__{name}__"), this_session().package)
    return method and MethodType(method, value)


def constructor(kind: object) -> Method | None:
    """What calls a class with its `__init__` rewritten."""
    if not isinstance(kind, type) or _in_class(type(kind), "__call__") is not vars(type)["__call__"]:
        return None
    if not _own(_in_class(kind, "__init__"), this_session().package):
        return None

    def construct(*args: object, **options: object) -> object:
        new = cast(Method, kind.__new__)(kind, *args, **options)
        if isinstance(new, kind):
            (special(new, "init") or new.__init__)(*args, **options)  # type: ignore[misc]
        return new

    return construct


def operated(name: str, left: object, *right: object) -> object:
    """An operator, by the name of its method. Where a method of the user's comes first, that is rewritten."""
    if name == "ne" and _in_class(type(left), "__ne__") is object.__ne__ and special(left, "eq"):
        equal = operated("eq", left, *right)
        return equal == 0 if isinstance(equal, Wire) else not equal
    method, rest = special(left, name), right
    if name.startswith("i") and right and _in_class(type(left), f"__{name}__") is None:
        method = special(left, name[1:])
    for other in right:
        if type(other) is not type(left) and issubclass(type(other), type(left)):
            method = None  # A subclass may go first.
        elif type(left) in (Wire, int, float) and not issubclass(type(other), _OPERANDS):
            method, rest = special(other, _MIRRORED.get(name, f"r{name}")), (left,)
    if method and (result := method(*rest)) is not NotImplemented:
        return result
    return getattr(operator, f"__{name}__")(left, *right)


def having(value: object, name: str) -> object:
    """What the attribute of this name is looked up in."""
    found = _in_class(type(value), name) if type(value) is not Wire and is_tracing() else None
    if type(found) is not property:
        return value
    get, put = (_own(each, this_session().package) for each in (found.fget, found.fset))
    if get is None:
        return value
    write: Method = partial(put, value) if put else partial(setattr, value, name)
    return type(
        type(value).__name__, (), {name: property(lambda _: get(value), lambda _, x: cast(None, write(x)))}
    )()


def attribute(value: object, name: str, *default: object) -> object:
    """`getattr`"""
    return getattr(having(value, name), name, *default)
