"""What rewritten code calls and subscripts: built-ins, `math`, and the NumPy that would not ask a wire."""

from __future__ import annotations

import bisect
import builtins
import cmath
import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import DTypeLike

from cospan.frontend import aliasing, dispatch
from cospan.frontend.aliasing import OuterWrite, PlainWrite
from cospan.frontend.building import is_tracing
from cospan.frontend.flow.blocks import Function
from cospan.frontend.flow.branches import require, truth
from cospan.frontend.flow.callbacks import PURE_SCIPY, has_effects, traced_or_called, with_known_options
from cospan.frontend.flow.effects import Later, performed
from cospan.frontend.flow.iterables import Counted, counted_of, is_tensor, positions_of, range_of
from cospan.frontend.flow.lists import Unfit, counted_out, has_rows, item_of, store_of
from cospan.frontend.flow.mapping import mapped
from cospan.frontend.flow.objects import operated, special
from cospan.frontend.flow.rewriting import with_runtime
from cospan.frontend.flow.session import Site, is_record, this_session
from cospan.frontend.flow.sparse import is_sparse
from cospan.frontend.flow.stores import Store
from cospan.frontend.wire import Wire, can_lift, emit, has_wires, is_number, lift, method_of_number, table_of
from cospan.ir.type_rules import NeedsRank, as_tensor, size_of
from cospan.ops.elementwise import common_dtype
from cospan.support.errors import CospanError, TraceError
from cospan.types.tensors import UNKNOWN, RecordType, ScalarType, ShapeType, as_dtype, bool_, c128, f64, i64

NOT_REAL = "the eigenvalues are not real"


def _typed(x: Any) -> Wire:
    if (wire := lift(x)).type.is_generic:
        raise NeedsRank("the types of its inputs")
    return wire


def _known(wire: Wire) -> Any:
    """The Python number that a wire stands for, if that is known."""
    value = wire.type.value if isinstance(wire.type, ScalarType) else size_of(wire.type)
    return value if isinstance(value, int | float) else wire


def _number(x: Any, dtype: Any) -> Wire:
    return emit("as_number", emit("cast", x, dtype=dtype))


def _int(x: Wire) -> Any:
    return _known(emit("whole", _typed(x), rounding="trunc"))


def _float(x: Wire) -> Any:
    return _known(x * 1.0) if is_number(_typed(x)) else _number(x, f64)


def _bool(x: Wire) -> Any:
    flag = truth(x)
    return emit("as_number", flag) if isinstance(flag, Wire) and not is_number(flag) else flag


def _type(x: Any, *rest: Any) -> Any:
    """The class of what a wire stands for."""
    if rest or not isinstance(x, Wire):
        return type(x, *rest)
    if isinstance(_typed(x).type, RecordType | ShapeType):
        return dict if isinstance(x.type, RecordType) else tuple
    if aliasing.is_either(x):
        raise TraceError(f"this input {aliasing.EITHER}: test np.ndim(x) == 0 in place of its class")
    if not aliasing.is_scalar(x):
        return np.ndarray
    dtype = as_tensor(x.type).dtype
    scalar = np.float64 if dtype.is_fixed else dtype.numpy.type
    return type(scalar(0).item()) if is_number(x) else scalar


def _hasattr(x: Any, name: str) -> bool:
    """What the value that a wire stands for would say."""
    if not isinstance(x, Wire) or isinstance(_typed(x).type, RecordType):
        return hasattr(x, name)
    if aliasing.is_either(x) and hasattr(np.ndarray, name) == hasattr(np.generic, name):
        return hasattr(np.ndarray, name)
    return hasattr(_type(x), name)


def identical(first: Any, second: Any) -> Any:
    """`first is second`"""
    wires = [x for x in (first, second) if isinstance(x, Wire)]
    if first is second:
        return True
    if not wires:
        copied = {id(container) for container, _, _ in this_session().frozen}
        ids = {id(vars(x) if is_record(x) else x) for x in (first, second)}
        are_tuples = isinstance(first, tuple) and has_wires(first) and has_wires(second)
        is_open = type(first) is type(second) and (ids <= copied or are_tuples)
    elif len(wires) == 1:
        other = second if wires[0] is first else first
        if type(other) is bool and is_number(wires[0]) and as_tensor(_typed(wires[0]).type).dtype is bool_:
            return wires[0] if other else emit("invert", wires[0])
        is_open = bool(wires[0].alias) and id(other) in aliasing.memory_of(wires[0]).origins
    else:
        one, two = map(aliasing.memory_of, wires)
        is_open = two in one.rivals
        if one is two and any(map(aliasing.may_be_scalar, wires)):
            raise NeedsRank("the types of its inputs")
        if one is two and first.type == second.type and any(map(aliasing.may_be_copy, wires)):
            raise aliasing.UnknownLayout("the strides decide whether these are one array: do not ask by `is`")
    if is_open:
        raise TraceError(
            "a branch or a loop decides whether these are one array or object: keep a flag in place of `is`"
        )
    return False


def matched(subject: Any) -> Any:
    """What `match` looks at. Patterns test classes, so a shape must be a tuple and a record a dict."""
    if type(counted_out(subject)) in (tuple, list) and has_wires(subject):
        return type(subject)(map(matched, subject))
    if not isinstance(subject, Wire):
        return subject
    if isinstance(_typed(subject).type, RecordType):
        return {name: matched(part) for name, part in subject.items()}
    return tuple(subject) if isinstance(subject.type, ShapeType) else subject


def _len(x: Any) -> Any:
    if isinstance(x, Counted):
        return emit("maximum", x.count, 0)
    is_array = isinstance(x, Wire) and not isinstance(x.type, RecordType | ShapeType) and x.ndim
    return x.shape[0] if is_array else len(x)


def _as_python_compares(x: Wire) -> Wire:
    """Nothing beats a NaN that comes first, and a later one beats nothing."""
    return emit("where", (x != x) | (x[:1] != x[:1]), x[:1], x) if x.dtype.kind == "f" else x


def best_by(builtin: Function, items: Any, key: Function) -> Any:
    """`min` or `max` with a key."""
    if (counted := counted_of(items)) is None:
        return builtin(items, key=key)
    keys = mapped(key, counted)
    if not has_wires(keys):
        return counted.item(builtin(range(len(keys)), key=keys.__getitem__))
    if lift(keys).ndim != 1:
        raise TraceError(f"the key of {builtin.__name__} must give one number for each item")
    return counted.item(
        _number(dispatch.call(f"arg{builtin.__name__}", _as_python_compares(lift(keys))), i64)
    )


def _extreme(builtin: Function, kind: str, beats: Function, *args: Any, **options: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Wire) and not options and args[0].ndim == 1:
        return dispatch.call(builtin.__name__, _as_python_compares(args[0]))
    items = list(args[0]) if len(args) == 1 else list(args)
    if options.keys() - {"default"} or not any(isinstance(item, Wire) for item in items):
        return builtin(items, **options)
    best = items[0]
    for item in items[1:]:
        pair = _typed(item), _typed(best)
        if any(as_tensor(each.type).shape for each in pair):
            raise TraceError(f"Python's {builtin.__name__} compares scalars: for arrays write np.{kind}")
        if all(as_tensor(each.type).dtype.is_integer for each in pair):
            best = _known(emit(kind, best, item))
        elif not isinstance(flag := truth(beats(item, best)), Wire):
            best = item if flag else best
        else:
            chosen = emit("where", flag, *pair)
            this_session().mixes += pair[0].dtype != pair[1].dtype
            best = emit("as_number", chosen) if all(map(is_number, pair)) else chosen
    return best


def _over_rows(builtin: Function, x: Any, *rest: Any) -> Any:
    """Where the length is known, it is Python's own loop."""
    if not isinstance(x, Wire) or (
        builtin is sum and isinstance(_len(x), int) and len(x) <= this_session().short
    ):
        return builtin(x, *rest)
    if builtin is sum:
        rows = dispatch.call("sum", x, axis=0, dtype=None if x.dtype == np.bool_ else x.dtype)
        return rest[0] + rows if rest else rows
    return _bool(dispatch.call(builtin.__name__, x, axis=0))


def _on_floats(name: str, *args: Any) -> Any:
    """A function of `math`, which works in f64 and raises outside its domain."""
    known = [_known(_typed(arg)) for arg in args]
    if any(as_tensor(lift(arg).type).shape for arg in args):
        raise TraceError(f"math.{name} takes scalars: for arrays write np.{_MATH[name]}")
    if not has_wires(known):
        return getattr(math, name)(*known)
    if name == "log" and len(args) == 2:
        return _on_floats(name, args[0]) / _on_floats(name, args[1])
    operands = [emit("cast", arg, dtype=f64) for arg in args]
    function = _MATH[name]
    result = emit(function, *operands) if function == "erf" else dispatch.call(function, *operands[:2])
    for operand in operands[2:]:
        result = dispatch.call(function, result, operand)
    if name in _OUTSIDE:
        fits = emit("invert", _OUTSIDE[name](operands[0]))
        result = emit("guard", result, fits, message="math domain error", error="ValueError")
    if name in ("pow", "fmod"):
        fits = functools.reduce(operator.or_, [x != x for x in operands], result == result)
        result = emit("guard", result, fits, message="math domain error", error="ValueError")
    if name in _GROWING:
        fits = functools.reduce(operator.or_, [abs(x) == np.inf for x in operands], abs(result) != np.inf)
        result = emit("guard", result, fits, message="math range error", error="OverflowError")
    return emit("as_number", result)


_GROWING = ("exp", "exp2", "expm1", "sinh", "cosh", "pow")
_SAME = (
    "sqrt exp exp2 expm1 log log1p log2 log10 sin cos tan sinh cosh tanh erf fabs fmod hypot cbrt copysign"
)
_MATH = {
    **{name: name for name in f"{_SAME} degrees radians isnan isinf isfinite nextafter".split()},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "pow": "power",
}
_OUTSIDE: dict[str, Callable[[Wire], Wire]] = {
    **dict.fromkeys(("log", "log2", "log10"), lambda x: x <= 0),
    **dict.fromkeys(("asin", "acos"), lambda x: abs(x) > 1),
    "sqrt": lambda x: x < 0,
    "log1p": lambda x: x <= -1,
    "acosh": lambda x: x < 1,
    "atanh": lambda x: abs(x) >= 1,
}


def _isqrt(x: Wire) -> Wire:
    root = emit("cast", _on_floats("sqrt", x), dtype=i64)
    return _number(root - (root * root > emit("cast", x, dtype=i64)), i64)


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    gap, larger = abs(a - b), emit("maximum", abs(a), abs(b))
    return _bool((a == b) | ((gap < np.inf) & ((gap <= rel_tol * larger) | (gap <= abs_tol))))


def _in_python(function: Function, *args: Any) -> Any:
    """A function of `math` that has no kernel. Only `cs.jit` can call back for it."""
    if not this_session().can_call_back:
        raise TraceError(
            f"math.{function.__name__} cannot be traced: use cs.jit, or declare it with cs.primitive"
        )
    return emit("as_number", performed(Later(function, args, {}), f64, (), float))


def _on_integers(name: str, *args: Any) -> Wire:
    return _number(
        functools.reduce(functools.partial(dispatch.call, name), [emit("cast", x, dtype=i64) for x in args]),
        i64,
    )


def _bisection(side: str) -> Function:
    def position(a: object, x: object, *bounds: object, **options: object) -> Wire:
        if bounds or options or np.ndim(lift(x)):
            raise TraceError("bisect can be traced with numbers and a number alone: use np.searchsorted")
        return _number(dispatch.call("searchsorted", lift(a), x, side=side), i64)

    return position


def _complex(real: Any, imag: Any = 0.0) -> Any:
    return real + imag * 1j


def _on_complex(name: str, z: Any, *base: Any) -> Any:
    """A function of `cmath`, which works in c128."""
    if base:
        return _on_complex(name, z) / _on_complex(name, *base)
    z = emit("cast", z, dtype=c128)
    result = dispatch.call(_CMATH[name], z)
    if name in ("log", "log10"):
        result = emit("guard", result, z != 0, message="math domain error", error="ValueError")
    return emit("as_number", result)


_CMATH = {
    **{name: name for name in ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "phase": "angle",
}

_ON_WIRES: dict[Any, Function] = {
    range: range_of,
    np.ndindex: positions_of,
    int: _int,
    float: _float,
    bool: _bool,
    complex: _complex,
    len: _len,
    hasattr: _hasattr,
    type: _type,
    max: functools.partial(_extreme, max, "maximum", operator.gt),
    min: functools.partial(_extreme, min, "minimum", operator.lt),
    **{builtin: functools.partial(_over_rows, builtin) for builtin in (sum, builtins.any, builtins.all)},
    **{getattr(math, name): functools.partial(_on_floats, name) for name in _MATH},
    **{getattr(cmath, name): functools.partial(_on_complex, name) for name in _CMATH},
    **{bisect.bisect_left: _bisection("left"), bisect.bisect_right: _bisection("right")},
    math.isqrt: _isqrt,
    math.dist: lambda p, q: _on_floats("sqrt", ((lift(p) - lift(q)) ** 2).sum()),
    math.isclose: _is_close,
    **{f: functools.partial(_in_python, f) for f in (math.gamma, math.lgamma, math.erfc, math.remainder)},
    math.fsum: functools.partial(_in_python, math.fsum),
    math.gcd: functools.partial(_on_integers, "gcd"),
    math.lcm: functools.partial(_on_integers, "lcm"),
}


def on_wires(function: Any) -> Function | None:
    """What stands for a function of Python's or NumPy's when it is given wires, if it needs that."""
    kind = type(function)
    if kind in (type, type(len)) and function in _ON_WIRES:
        return _ON_WIRES[function]
    if kind is type and issubclass(function, np.number | np.bool_):
        return lambda x: emit("cast", x, dtype=as_dtype(function))
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if kind is type(len) and type(owner) is np.ndarray:
        return functools.partial(_array_method, owner, name)
    if kind is type(len) and isinstance(owner, np.ufunc) and name == "at":
        return functools.partial(_in_place, function)
    if kind is type(len) and isinstance(owner, np.ufunc) and this_session().world:
        return functools.partial(traced_or_called, function, function)
    if name == "dot" and is_sparse(owner):
        return lambda x: operated("matmul" if np.ndim(x) else "mul", owner, x)
    if getattr(function, "__objclass__", None) in (int, float):
        return lambda x, *args: getattr(x, name)(*args) if name[0] == "_" else method_of_number(name, x)
    if function is np.poly1d:
        return _Polynomial
    module = getattr(function, "__module__", None) if kind is not np.ufunc else "numpy"
    module = "scipy.sparse.linalg" if type(owner).__name__ == "SuperLU" else module  # It names none.
    if module in ("statistics", "fractions", "decimal"):
        return functools.partial(_on_values, function, f"{module}.{name}")
    if not isinstance(module, str) or isinstance(function, type) or has_effects(module, name):
        return None
    is_scipys = module.startswith(PURE_SCIPY) or (kind is np.ufunc and not hasattr(np, name))
    if is_scipys and not this_session().can_call_back and (ours := dispatch.in_place_of_scipy(function)):
        return functools.partial(with_known_options, ours, name)
    if module.startswith(PURE_SCIPY) and this_session().world:
        return functools.partial(traced_or_called, function, function)
    if module.partition(".")[0] != "numpy":
        return None
    if name in _WRITERS:
        return functools.partial(_in_place, function)
    if name in _WRITTEN_OUT:
        return _WRITTEN_OUT[name]
    full = f"{module}.{name}".removeprefix("numpy.")
    if full in dispatch.FUNCTIONS:
        return functools.partial(traced_or_called, functools.partial(_numpy, function, full), function)
    if module.startswith("numpy.polynomial") and not name:
        return functools.partial(
            _from_source, cast(FunctionType, kind.__call__), f"polynomial.{kind.__name__}", function
        )
    source = getattr(function, "__wrapped__", function)
    is_python = type(source) is FunctionType and not module.startswith(("numpy.ma", "numpy.testing"))
    # A wire answers isscalar through its class, and says why if it cannot.
    if name == "isscalar" or not (is_python or this_session().world):
        return None
    traced = functools.partial(_from_source, source, full) if is_python else function
    return functools.partial(traced_or_called, traced, function)


def _on_values(function: Function, name: str, *args: object, **options: object) -> object:
    """Python's exact arithmetic, which tests the classes of its numbers."""
    try:
        return function(*args, **options)
    except (TypeError, AttributeError, TraceError) as error:
        advice = "compute with NumPy, as by np.mean, np.median or np.std"
        raise TraceError(f"{name} needs values, which wires do not have: {advice}") from error


def _from_source(source: FunctionType, name: str, *args: Any, **options: Any) -> Any:
    """A function that NumPy writes in Python is traced like one of the user's, if that works."""
    try:
        return with_runtime(source)(*args, **options)
    except (NeedsRank, OuterWrite, PlainWrite):
        raise
    except (CospanError, AttributeError, TypeError) as error:
        raise dispatch.untraceable(name) from error


_WRITERS = ("fill_diagonal", "copyto", "put", "putmask", "place", "put_along_axis")


def _in_place(function: Function, *args: Any, **options: Any) -> Any:
    if args and type(args[0]) is np.ndarray:
        raise PlainWrite(args[0])
    return function(*args, **options)


def _array_method(array: Any, name: str, *args: Any, **options: Any) -> Any:
    if name in ("fill", "put"):
        raise PlainWrite(array)
    return getattr(table_of(array), name)(*args, **options)


def _numpy(function: Function, name: str, *args: Any, **options: Any) -> Any:
    if isinstance(function, np.ufunc):  # It asks its operands, once their lists are wires.
        return function(
            *(lift(x) if isinstance(x, list | tuple) and has_wires(x) else x for x in args), **options
        )
    if name == "arange" and not all(map(_may_be_size, args)):
        return _arange(*args, **options)
    result = dispatch.call(name, *args, **options)
    if name in ("linalg.eig", "linalg.eigvals") and this_session().expects_real and args[0].dtype.kind != "c":
        parts = result if isinstance(result, tuple) else (result,)
        real = [
            emit("guard", x.real, parts[0].imag == 0, message=NOT_REAL, error="ValueError") for x in parts
        ]
        return type(result)(*real) if parts is result else real[0]
    return result


def _may_be_size(value: Any) -> bool:
    return isinstance(value, int) or (type := lift(value).type) is UNKNOWN or size_of(type) is not None


def _arange(*args: Any, **options: Any) -> Any:
    start, stop, step = [0, *args, 1] if len(args) == 1 else [*args, 1][:3]
    count = emit("whole", (stop - start) / step, rounding="ceil")
    values = start + dispatch.call("arange", count) * ((start + step) - start)
    return values.astype(options["dtype"]) if options.get("dtype") is not None else values


def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    axes = [dispatch.call("arange", size, dtype=dtype) for size in dimensions]
    grids = dispatch.call("meshgrid", *axes, indexing="ij", sparse=sparse)
    return grids if sparse else dispatch.call("stack", list(grids))


def _logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None
) -> Any:
    values = base ** dispatch.call("linspace", start, stop, num, endpoint)
    return values if dtype is None else values.astype(dtype)


def _from_iterable(iter: object, dtype: DTypeLike, count: int = -1) -> Wire:
    array = lift(mapped(lambda item: item, iter) if isinstance(iter, Counted) else iter)
    if isinstance(count, Wire) or count >= 0:
        if (is_enough := truth(count <= array.shape[0])) is not True:
            require(lift(is_enough), ValueError("iterator too short"))
        array = array[: emit("where", count < 0, array.shape[0], count) if is_tensor(count) else count]
    return array.astype(dtype)


class _Polynomial:
    """An `np.poly1d` of wires. That drops leading zeros, so it has only what those do not change."""

    def __init__(self, c_or_r: object) -> None:
        self.wires = dispatch.call("atleast_1d", c_or_r)

    def __call__(self, x: object) -> object:
        return dispatch.call("polyval", self.wires, x)

    def deriv(self, m: int = 1) -> _Polynomial:
        padded = dispatch.call("pad", self.wires, (1, 0))
        slopes = padded[:-1] * dispatch.call("arange", self.wires.shape[0], 0, -1)
        return _Polynomial(slopes).deriv(m - 1) if m else self

    def __getattr__(self, name: str) -> NoReturn:
        if not hasattr(np.poly1d, name) or name.startswith("_"):
            raise AttributeError(name)
        raise TraceError(f"an np.poly1d of wires has no {name}: keep its coefficients, and use np.polyval")


_WRITTEN_OUT: dict[str, Function] = {
    "fromiter": _from_iterable,
    "indices": _indices,
    "logspace": _logspace,
    "fromfunction": lambda function, shape, dtype=float: function(*_indices(shape, dtype)),
    "diag_indices": lambda n, ndim=2: (dispatch.call("arange", n),) * ndim,
}


def is_symbolic(value: Any) -> bool:
    if isinstance(value, slice):
        return has_wires((value.start, value.stop, value.step))
    return (
        any(map(is_symbolic, value))
        if type(value) is tuple
        else isinstance(value, Counted) or has_wires(value)
    )


def made(value: Any, site: Site) -> Any:
    """Notes where a plain array is made. It is a wire instead, if an earlier attempt wrote a wire into it."""
    is_list = type(value) is list and this_session().may_store
    if not (is_list or (type(value) is np.ndarray and can_lift(value))) or not is_tracing():
        return value
    # Nothing else refers to it, or to the memory that it is a view of.
    base, session = getattr(value, "base", None), this_session()
    # How many references a call adds depends on debuggers and on hooks such as torch.compile's.
    probe = object()
    is_new = _references(value) <= _unshared(object()) and (
        base is None or _references(base) <= _references(probe) + 1
    )
    if is_new and is_list:
        Store(value, site) if site in session.stores else session.lists.update({id(value): (value, site)})
        return value
    if is_new and site in session.promoted:
        wire = lift(value)
        wire.zero_d = "array"
        if value.flags.c_contiguous:
            aliasing.mark_contiguous(wire)
        return wire
    if is_new:
        owner = base if isinstance(base, np.ndarray) else value
        session.made[id(owner)] = owner, site
    return value


def _references(value: object) -> int:
    return sys.getrefcount(value)


def _unshared(value: object) -> int:
    return _references(value)


_TABLES = (np.ndarray, list, tuple, np.flatiter, range, *map(type, (np.mgrid, np.ogrid, np.r_, np.c_)))


def indexed(value: Any) -> Any:
    """What is subscripted in place of a value."""
    is_table = type(value) in _TABLES or type(value) is dict or special(value, "getitem")
    return _Table(value) if is_table else value


class _Table:
    """A plain array or a list, which wires may index, or an object that the user's methods index."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getitem__(self, key: Any) -> Any:
        value = self.value
        if own := special(value, "getitem"):
            return own(key)
        if has_rows(value):
            return item_of(value, key)
        if not is_symbolic(key):
            return value[key]
        if type(value) is dict:
            return _looked_up(value, key)
        if value is np.mgrid or value is np.ogrid:
            return _grid(key, sparse=value is np.ogrid)
        if value is np.r_ or value is np.c_:
            return _side_by_side(key if type(key) is tuple else (key,), value is np.c_)
        if isinstance(value, np.ndarray | np.flatiter):
            return (table_of(value) if isinstance(value, np.ndarray) else table_of(value.base).flat)[key]
        if not isinstance(key, Wire) or isinstance(size_of(_typed(key).type), int):
            return value[key]
        return _picked(value, key)

    def __setitem__(self, key: Any, item: Any) -> None:
        if type(self.value) not in _TABLES:
            (special(self.value, "setitem") or functools.partial(operator.setitem, self.value))(key, item)
            return
        if not isinstance(key, slice) and (store := store_of(self.value)):
            store.set(key, item)
            return
        if has_rows(self.value):
            raise Unfit(self.value)
        if isinstance(self.value, np.ndarray | np.flatiter) and (is_symbolic(key) or has_wires(item)):
            if isinstance(self.value, np.ndarray) and not can_lift(self.value):
                raise TraceError(f"an array of {self.value.dtype} cannot hold wires: use arrays of numbers")
            raise PlainWrite(self.value if isinstance(self.value, np.ndarray) else self.value.base)
        if isinstance(key, Wire) and not isinstance(size_of(key.type), int):
            raise Unfit(self.value, f"a list cannot be written at the wire {key!r}: make it an array")
        self.value[key] = item

    def __delitem__(self, key: Any) -> None:
        del counted_out(self.value)[key]


def _picked(items: Sequence[object], at: Wire) -> object:
    """One of some numbers, or of tuples or lists of them that are all alike."""
    rows = [item for item in items if isinstance(item, tuple | list)]
    if len(rows) == len(items) and len({(type(row), len(counted_out(row))) for row in rows}) == 1:
        kind, parts = type(rows[0]), [_picked(column, at) for column in zip(*rows)]
        this_session().freeze(tuple(rows))
        return this_session().freeze(getattr(kind, "_make", kind)(parts))
    if rows or not all(isinstance(x, int | float | np.generic | Wire) and not np.ndim(x) for x in items):
        raise TraceError(
            "a wire can choose among numbers, or rows of them, only: make an array, with np.stack"
        )
    item = lift(list(items))[at]
    are_weak = all(is_number(x) if isinstance(x, Wire) else not isinstance(x, np.generic) for x in items)
    return emit("as_number", item) if are_weak else item


def _looked_up(table: dict[object, object], key: object) -> object:
    are_numbers = all(type(each) in (int, float, bool) for each in table)
    if not (table and are_numbers and is_tensor(key) and aliasing.is_scalar(lift(key))):
        return table[key]
    found = lift(list(table)) == key
    require(found.any(), KeyError("the key is not in the dict"))
    return _picked(list(table.values()), found.argmax())


def _side_by_side(key: tuple[Any, ...], as_columns: bool) -> Any:
    """`np.r_` and `np.c_`"""
    parts = [lift(_grid(part, False) if isinstance(part, slice) else part) for part in key]
    dtype = common_dtype([part.type for part in parts])
    arrays = [dispatch.call("atleast_1d", emit("cast", part, dtype=dtype)) for part in parts]
    if as_columns:
        arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    return dispatch.call("concatenate", arrays, axis=-1 if as_columns else 0)


def _grid(key: Any, sparse: bool) -> Any:
    def axis(part: slice) -> Any:
        start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
        if isinstance(step, complex):
            return dispatch.call("linspace", start, part.stop, int(abs(step)))
        return _numpy(np.arange, "arange", start, part.stop, step)

    if isinstance(key, slice):
        return axis(key)
    axes = list(map(axis, key))
    dtype = np.result_type(*(each.dtype for each in axes))
    grids = dispatch.call("meshgrid", *(each.astype(dtype) for each in axes), indexing="ij", sparse=sparse)
    return grids if sparse else dispatch.call("stack", list(grids))


def updating(value: Any) -> Any:
    """What is subscripted in `value[key] += x`."""
    return _Updating(value) if isinstance(value, Wire) else value


class _Updating:
    """Under a mask, an update by a scalar is made everywhere and then chosen, so nothing is selected."""

    def __init__(self, array: Wire) -> None:
        self.array = array

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        wires = [_typed(part) for part in parts if isinstance(part, Wire)]
        masks = [wire for wire in wires if wire.dtype == np.bool_]
        is_masked = len(masks) == 1 and sum(wire.ndim > 0 for wire in wires) == 1
        return _Masked(self.array, key) if is_masked else self.array[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, _Masked):
            self.array[key] = value


class _Masked:
    def __init__(self, array: Wire, key: Any) -> None:
        self.array, self.key = array, key

    def update(self, function: Function, operand: Any) -> Any:
        if np.ndim(operand):
            return function(self.array[self.key], operand)
        nowhere = dispatch.forward("zeros_like", self.array, dtype=np.bool_)
        mask = dispatch.forward("setitem", nowhere, True, key=self.key)
        self.array[...] = emit("where", mask, function(+self.array, operand), self.array)
        return self


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]:
    setattr(_Masked, f"__i{_name}__", functools.partialmethod(_Masked.update, getattr(operator, f"i{_name}")))
