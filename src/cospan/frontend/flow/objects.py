"""The user's functions, rewritten as they are called: also the methods that Python calls unasked."""

import operator
from collections.abc import Callable
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import TypeVar, cast

import numpy as np

from cospan.frontend.building import is_tracing
from cospan.frontend.flow.lists import counted_out
from cospan.frontend.flow.rewriting import with_runtime
from cospan.frontend.flow.session import this_session
from cospan.frontend.flow.sparse import sparse_product
from cospan.frontend.flow.state import is_installed, is_users, package_of
from cospan.frontend.wire import Wire

F = TypeVar("F")
Method = Callable[..., object]

_POST_INIT = "__post_init__"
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
    init, post_init = (
        _own(_in_class(kind, name), this_session().package) for name in ("__init__", _POST_INIT)
    )
    if init is None and post_init is None:
        return None

    def construct(*args: object, **options: object) -> object:
        new = cast(Method, kind.__new__)(kind, *args, **options)
        if not isinstance(new, kind):
            return new
        if own := special(new, "init"):
            own(*args, **options)
            return new
        # A dataclass's `__init__` has no source, and finds this in place of the class's method.
        if post_init and hasattr(new, "__dict__"):
            vars(new)[_POST_INIT] = lambda *given: (vars(new).pop(_POST_INIT), post_init(new, *given))
        else:
            list(map(counted_out, (*args, *options.values())))
        cast(Method, _in_class(type(new), "__init__"))(new, *args, **options)
        getattr(new, "__dict__", {}).pop(_POST_INIT, None)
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
        if (product := sparse_product(name, left, other)) is not None:
            return product
        if type(other) is not type(left) and issubclass(type(other), type(left)):
            method = None  # A subclass may go first.
        elif type(left) in (Wire, int, float) and not issubclass(type(other), _OPERANDS):
            method, rest = special(other, _MIRRORED.get(name, f"r{name}")), (left,)
    if method and (result := method(*rest)) is not NotImplemented:
        return result
    return getattr(operator, f"__{name}__")(left, *right)


def iterated(value: object) -> object:
    """What Python itself is about to go over or unpack."""
    return own() if (own := special(value, "iter")) else counted_out(value)


def managed(value: object) -> object:
    """What `with` enters."""
    enter, leave = special(value, "enter"), special(value, "exit")
    if enter is None or leave is None:
        return value
    return type("Managed", (), {"__enter__": staticmethod(enter), "__exit__": staticmethod(leave)})()


def having(value: object, name: str) -> object:
    """What the attribute of this name is looked up in."""
    if type(value) is Wire or not is_tracing():
        return value
    found, package = _in_class(type(value), name), this_session().package
    get: Method | None = None
    assign = special(value, "setattr")
    put: Method = partial(assign or partial(setattr, value), name)
    if type(found) is property and (getter := _own(found.fget, package)):
        get = partial(getter, value)
        put = partial(setter, value) if (setter := _own(found.fset, package)) else put
    elif type(found) is cached_property and name not in vars(value) and (getter := _own(found.func, package)):
        get = partial(_cached, getter, value, name)
    elif (missing := special(value, "getattr")) and name not in object.__dir__(value):
        get = partial(missing, name)
    elif assign:
        get = partial(getattr, value, name)
    if get is None:
        return value
    return type("Owner", (), {name: property(lambda _: get(), lambda _, new: cast(None, put(new)))})()


def _cached(get: Method, value: object, name: str) -> object:
    return vars(value).setdefault(name, get(value))


def attribute(value: object, name: str, *default: object) -> object:
    """`getattr`"""
    return getattr(having(value, name), name, *default)
