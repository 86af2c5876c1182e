"""Python's and NumPy's functions that go over items, or call another on each, as loops."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from cospan.frontend import dispatch
from cospan.frontend.building import is_tracing
from cospan.frontend.flow.blocks import Function
from cospan.frontend.flow.branches import require, truth
from cospan.frontend.flow.comprehensions import Clause, listed
from cospan.frontend.flow.iterables import Counted, counted_of, positions_of
from cospan.frontend.flow.lists import (
    Form,
    Rows,
    as_array,
    counted_out,
    has_rows,
    item_of,
    joined,
    stacked,
    store_of,
)
from cospan.frontend.flow.objects import special
from cospan.frontend.flow.session import this_session
from cospan.frontend.flow.state import State
from cospan.frontend.flow.values import is_leaf
from cospan.frontend.wire import Wire, emit, has_wires, lift, method_of_array, table_of
from cospan.support.errors import TraceError, Undecidable


def over_items(function: Any, callee: Callable[[Any], Function]) -> Function | None:
    """What to call instead, if it is one of these. `callee` is the same for the functions that it takes."""
    owner: Any = getattr(function, "__self__", None)

    def ordered(items: Any, /, *, key: Function | None = None, reverse: bool = False) -> list[Any]:
        return _in_order(items, key and callee(key), reverse)

    def along_axis(func1d: Function, axis: int, arr: Any, *args: Any, **options: Any) -> Any:
        apply = _along_axis if _reaches_wires(func1d, arr, args, options) else function
        return apply(callee(func1d), axis, as_array(arr), *args, **options)

    def vectorized(*args: Any, **options: Any) -> Any:
        if not _reaches_wires(function, args, options):
            return function(*args, **options)
        return _vectorized(function, callee(function.pyfunc), *map(as_array, args), **options)

    def append(item: Any) -> None:
        this_session().samples[this_session().lists[id(owner)][1]] = item
        function(item)

    if (
        type(owner) is list
        and function.__name__ in ("append", "extend", "pop")
        and (store := store_of(owner))
    ):
        return cast(Function, getattr(store, function.__name__))
    if id(owner) in this_session().lists and function.__name__ == "append":
        return append
    if type(owner) is list and function.__name__ == "sort":
        return lambda **options: owner.__setitem__(slice(None), ordered(owner, **options))
    if has_rows(owner) and function.__name__ == "reverse":
        return lambda: owner.__setitem__(slice(None), item_of(owner, slice(None, None, -1)))
    if has_rows(owner) and function.__name__ == "copy":
        return lambda: item_of(owner, slice(None))
    if type(owner) is list and function.__name__ == "index":
        return partial(_index, owner)
    if function is list:
        return lambda items=(), /: item_of(items, slice(None)) if store_of(items) else list(items)
    if function is map or function is reduce:
        return lambda inner, *args, **options: function(callee(inner), *map(counted_out, args), **options)
    if type(function) is partial and function.func is method_of_array and function.args[0] == "tolist":
        return partial(_as_list, function.args[1]) if this_session().world else None
    if type(function) is np.vectorize:
        return vectorized
    return ordered if function is sorted else along_axis if function is np.apply_along_axis else None


def _reaches_wires(*values: object) -> bool:
    return State(values, copies_arrays=False).has_wires


def _matches(items: Any, value: Any) -> Any:
    """Which of some numbers equal a number, if wires decide that. Otherwise None."""
    if type(items) not in (list, tuple) or not items or not is_leaf(value) or np.ndim(value):
        return None
    if has_rows(items):
        return None if (array := as_array(items)).ndim > 1 else array == value
    if not has_wires([items, value]) or not all(is_leaf(x) and not np.ndim(x) for x in items):
        return None
    flags = [item is value or item == value for item in items]
    return lift(flags) if has_wires(flags) else None


def contains(value: Any, items: Any) -> Any:
    """`value in items`"""
    if own := special(items, "contains"):
        return truth(own(value))
    found = _matches(items, value) if is_tracing() else None
    return value in items if found is None else found.any().item()


def _index(items: list[Any], value: Any, *bounds: Any) -> Any:
    if bounds or (found := _matches(items, value)) is None:
        return counted_out(items).index(value, *bounds)
    require(found.any(), ValueError("the value is not in the list"))
    return found.argmax().item()


def _as_list(array: Wire) -> Any:
    if array.ndim > 2:
        raise TraceError("tolist() can be traced for at most two axes: return the array")
    if not array.ndim:
        return method_of_array("item", array)
    return [Rows(+array, None, Form(True, list if array.ndim == 2 else None))]


def mapped(function: Function, items: Any) -> Any:
    return as_array(listed(Clause(items, False, function, lambda _: True)))


def _at_each(shape: tuple[Any, ...], function: Function, is_cast: bool) -> Any:
    """NumPy casts every result to the dtype of the first, which must not depend on values."""
    session, places = this_session(), positions_of(shape)
    mixes = session.mixes
    results = (
        lift(mapped(lambda index: stacked(function(index)), places)) if shape else lift(function(()))[None]
    )
    if session.mixes != mixes and not is_cast:
        cause = "NumPy takes the dtype from the first result, and this function gives several"
        raise TraceError(f"{cause}: write 0.0 for 0, or give np.vectorize otypes=")
    return results.reshape((*shape, *results.shape[1:]))


def _vectorized(outer: np.vectorize, function: Function, *args: Any, **options: Any) -> Any:
    if outer.excluded or outer.signature or len(outer.otypes or "d") > 1:
        raise TraceError("np.vectorize cannot be traced with excluded=, signature= or several results")
    arrays = dispatch.call(
        "broadcast_arrays", *(dispatch.call("asarray", x) for x in (*args, *options.values()))
    )

    def one(index: Any) -> Any:
        items = [x[index].item() for x in arrays]
        result = function(*items[: len(args)], **dict(zip(options, items[len(args) :])))
        if isinstance(result, tuple | list) or np.ndim(result):
            raise TraceError("np.vectorize can be traced only where its function gives one number")
        return result

    # It computes on Python's numbers, but learns its dtype on NumPy's.
    if not outer.otypes and any(x.dtype not in (np.int64, np.float64, np.complex128) for x in arrays):
        raise TraceError("np.vectorize needs otypes= to be traced on arrays of this dtype")
    if not outer.otypes:
        one((0,) * arrays[0].ndim)
    result = _at_each(arrays[0].shape, one, bool(outer.otypes))
    return dispatch.call("asarray", result, dtype=outer.otypes and np.dtype(outer.otypes[0]))


def _along_axis(function: Function, axis: int, array: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(array, Wire):
        array = table_of(array) if type(array) is np.ndarray else lift(array)
    rows = dispatch.call("moveaxis", array, axis, -1)
    result = _at_each(rows.shape[:-1], lambda index: function(rows[index], *args, **options), False)
    own, first = range(rows.ndim - 1, result.ndim), axis % rows.ndim
    return dispatch.call("moveaxis", result, tuple(own), tuple(range(first, first + len(own))))


def _in_order(items: Any, key: Function | None, reverse: bool) -> list[Any]:
    counted = counted_of(items)
    if counted is None:
        items = list(items)
        keys = items if key is None else list(map(key, items))
        with suppress(TraceError, Undecidable):  # Python can, unless it has to compare two wires.
            return [items[k] for k in sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)]
        array, form = as_array([joined(items)]), joined(items).form
        counted = Counted(len(items), lambda at: form.item(array[at]))
    elif not has_wires(keys := as_array(items) if key is None else mapped(key, counted)):
        if not isinstance(keys, Counted):
            return [counted.item(k) for k in sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)]
        keys = mapped(lambda item: item, counted)
    keys = lift(keys)
    if keys.ndim != 1 or keys.dtype.kind == "c":
        raise TraceError("sorted needs one real number for each item: give it a key, or use np.argsort")
    require(emit("equal", keys, keys).all(), ValueError("sorted has no order for NaN: use np.sort"))
    order = dispatch.call("argsort", keys, descending=bool(reverse))
    result = listed(Clause(order, False, lambda at: counted.item(at.item()), lambda _: True))
    if any(
        lift(x.array).ndim > 1 and not x.form.container if type(x) is Rows else np.ndim(x) for x in result
    ):
        raise TraceError("sorted would copy these arrays: write x[np.argsort(keys)]")
    return result
