"""Lists that a loop appends to: the items of all its rounds stand in the list as one array."""

from dataclasses import dataclass
from typing import Any, NoReturn

from cospan.frontend import dispatch
from cospan.frontend.wire import Wire, lift
from cospan.support.errors import TraceError

GROWS = (
    "a list that a loop or a branch on wires changes in length can only be appended to once in each round of "
    "a plain for loop, and then made an array: make the array first, with np.zeros(n), and write into it"
)


@dataclass(eq=False)
class Rows:
    """Inside the loop it has no array yet."""

    array: Wire | None = None

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(GROWS)

    __array__ = __bool__ = __add__ = __radd__ = __iter__ = refuse


def has_rows(value: Any) -> bool:
    return type(value) in (list, tuple) and Rows in map(type, value)


def as_array(value: Any) -> Any:
    """A list with rows as the array that NumPy would make of it. Any other value stays as it is."""
    if not has_rows(value):
        return value
    parts = [dispatch.call("stack", [item]) if type(item) is not Rows else item.array for item in value]
    if any(part is None for part in parts):
        raise TraceError(GROWS)
    return dispatch.call("concatenate", list(map(lift, parts)))
