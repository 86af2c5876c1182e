"""Lists that loops and branches append to: the items of all rounds stand in the list as one array."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from cospan.frontend import aliasing, dispatch
from cospan.frontend.flow.session import containers_in, this_session
from cospan.frontend.wire import Wire, emit, has_wires, is_number, lift
from cospan.support.errors import TraceError
from cospan.types.dims import same

GROWS = (
    "a list that a loop or a branch on wires changes in length can only be appended to, and outside cs.jit "
    "only in a for loop; cs.jit also pops numbers. Make the array first, with np.zeros(n), and write into it"
)


class Form(NamedTuple):
    """What the rows of an array are as items of a list."""

    is_weak: bool = False
    container: Any = None
    """If they are tuples or lists of scalars, which."""

    def item(self, row: Wire) -> Any:
        parts = [emit("as_number", x) if self.is_weak else x for x in (row if self.container else [row])]
        return _frozen(self.container(parts) if self.container else parts[0])

    def listed(self, array: Any) -> list[Any]:
        rows = array.tolist() if self.is_weak else array
        return list(map(self.container, rows) if self.container else rows)


def _frozen(item: Any) -> Any:
    """A write into it would not reach the list."""
    this_session().freeze(item)
    if isinstance(item, Wire) and item.ndim:
        item = lift(item).detached()
        aliasing.memory_of(item).is_listed = True
    return item


def common_form(forms: Sequence[Form]) -> Form:
    if len({form.container for form in forms}) > 1:
        raise TraceError(GROWS)
    return Form(all(form.is_weak for form in forms), forms[0].container)


@dataclass(eq=False)
class Rows:
    """Some items of a list. Inside a loop, those of the earlier rounds have no array."""

    array: Wire | None = None
    kept: Wire | None = None
    """Which of the array's rows are items, if a branch decides that."""
    form: Form = field(default_factory=Form)
    last: Any = None
    """The last item of the list up to here, if that is known."""
    store: Any = None
    """A `stores.Store` that holds all the items, in place of the above."""

    def __new__(cls, *_: object, **__: object) -> "Rows":
        rows = super().__new__(cls)
        _alive[id(rows)] = rows
        this_session().watch()
        return rows

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(GROWS)

    __array__ = __bool__ = __add__ = __radd__ = __iter__ = __eq__ = __hash__ = __str__ = refuse


_alive: WeakValueDictionary[int, Rows] = WeakValueDictionary()
"""While there are none, no list is searched for them, which would make a loop over it quadratic."""


class Unfit(TraceError):
    """A list is used in a way that needs a store."""

    def __init__(self, items: object = None, cause: str = GROWS) -> None:
        super().__init__(cause)
        self.items = items


class LastItem(Unfit):
    """A loop reads the last item of a list that it appends to, and so has to carry that."""


def store_of(items: Any) -> Any:
    """A copy of a list would see the changes to its store, and so is refused."""
    store = next((x.store for x in items if type(x) is Rows and x.store), None) if has_rows(items) else None
    if store is not None and (store.owner is not items or len(items) > 1):
        raise TraceError(GROWS)
    return store


def length_of(items: Sequence[Any]) -> Any:
    return store.length() if (store := store_of(items)) else as_array(items).shape[0]


def has_rows(value: Any) -> bool:
    return type(value) in (list, tuple) and len(_alive) > 0 and Rows in map(type, value)


def counted_out(value: Any) -> Any:
    """What Python itself is about to go over, unpack or match, and would take rows for one item."""
    return Rows().refuse() if has_rows(value) else value


@dataclass(eq=False)
class _Compared:
    items: Sequence[Any]

    def __eq__(self, other: Any) -> Any:
        is_empty = type(other) is type(self.items) and not other
        return length_of(self.items) == 0 if is_empty else Rows().refuse()

    def __ne__(self, other: Any) -> Any:
        return (self == other) == 0


def compared(value: Any) -> Any:
    if has_rows(value):
        return _Compared(value)
    return Rows().refuse() if len(_alive) and any(map(has_rows, containers_in(value))) else value


def item_of(items: Sequence[Any], key: Any) -> Any:
    if isinstance(key, slice):
        array, form = as_array(items), joined(items).form
        if array.ndim > 1 and form.container is not tuple:  # The two lists would share these items.
            Rows().refuse()
        return type(items)([Rows(+array[key], None, form)])  # type: ignore[call-arg]
    if store := store_of(items):
        return store.get(key)
    if type(key) is int and not has_rows(items[key:] if key < 0 else items[: key + 1]):
        return items[key]
    ends_there = type(key) is int and key < 0 and not has_rows(items[key:][1:])
    if ends_there and (last := _last(items[: len(items) + key + 1])) is not None:
        return _frozen(last)
    if any(type(item) is Rows and item.array is None for item in items):
        raise LastItem(items)
    return joined(items).form.item(as_array(items)[key])


def _last(items: Sequence[Any]) -> Any:
    """The last item, if it is one from before a loop or a few branches, or one that those have appended."""
    later, last = list[Rows](), None
    for item in reversed(items):
        if (last := item.last if type(item) is Rows else item) is not None:
            break
        if item.kept is None or item.form.container or not same(item.kept.type.shape[0], 1):
            return None
        later.append(item)
    for rows in reversed(later) if last is not None else ():
        is_weak = rows.form.is_weak and is_number(lift(last))
        last = emit("where", lift(rows.kept)[0], lift(rows.array)[0], last)
        last = emit("as_number", last) if is_weak else last
    return last


def joined(items: Sequence[Any]) -> Rows:
    store = store_of(items)
    parts: list[Rows] = [store.rows()] if store else [x if type(x) is Rows else _row(x) for x in items]
    if any(part.array is None for part in parts):
        raise Unfit(items)
    if len(parts) == 1:
        return parts[0]
    array, kept = dispatch.call("concatenate", [lift(part.array) for part in parts]), None
    if any(part.kept is not None for part in parts):
        kept = dispatch.call("concatenate", list(map(kept_of, parts)))
    return Rows(array, kept, common_form([part.form for part in parts]))


def kept_of(rows: Rows) -> Wire:
    shape = lift(rows.array).shape[:1]
    return emit("broadcast_to", np.True_, shape=shape) if rows.kept is None else rows.kept


def _row(item: Any) -> Rows:
    container = type(item) if type(item) in (tuple, list) and item else None
    parts = _frozen(item) if container else [item]
    if not all(isinstance(part, Wire | int | float | complex | np.generic | np.ndarray) for part in parts):
        raise TraceError(GROWS)
    wires = list(map(lift, parts))
    if container and (any(wire.ndim for wire in wires) or len({wire.dtype for wire in wires}) > 1):
        raise TraceError(GROWS)
    row = dispatch.call("stack", wires)
    return Rows(row[None] if container else row, None, Form(all(map(is_number, wires)), container))


def stacked(value: Any) -> Any:
    """An item of a comprehension that is about to become an array."""
    return (
        as_array(value)
        if has_rows(value)
        else lift(value)
        if type(value) in (list, tuple) and has_wires(value)
        else value
    )


def as_array(value: Any) -> Any:
    """A list with rows as the array that NumPy would make of it. Any other value stays as it is."""
    if not has_rows(value):
        return value
    rows = joined(value)
    return +lift(rows.array) if rows.kept is None else lift(rows.array)[rows.kept]
