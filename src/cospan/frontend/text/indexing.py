"""`x[1:, ..., None, i]`, which is how a `getitem` box is written when its key has no sizes."""

from collections.abc import Callable, Sequence

from cospan.frontend.text.tokens import Cursor
from cospan.ir.op import Op

_DOTS, _WIRE = "...", "wire"


def _is_plain(entry: object) -> bool:
    if isinstance(entry, tuple):
        return len(entry) == 3 and all(end is None or type(end) is int for end in entry)
    return entry is None or type(entry) is int or (type(entry) is str and entry in (_DOTS, _WIRE))


def is_subscript(op: Op) -> bool:
    key = op["key"] if op.kind == "getitem" else None
    if not isinstance(key, tuple) or not key or not all(map(_is_plain, key)):
        return False
    return op.inputs == 1 + key.count(_WIRE)


def write_subscript(key: tuple[object, ...], inputs: Sequence[str]) -> str:
    wires = iter(inputs[1:])

    def written(entry: object) -> str:
        if isinstance(entry, tuple):
            return ":".join("" if end is None else str(end) for end in entry).removesuffix(":")
        return next(wires) if entry == _WIRE else str(entry)

    return f"{inputs[0]}[{', '.join(map(written, key))}]"


def read_key(cursor: Cursor, read_wire: Callable[[], None]) -> tuple[object, ...]:
    """Reads up to and past the closing bracket. `read_wire` reads an index that is an expression."""

    def end() -> int | None:
        if cursor.token in (":", ",", "]"):
            return None
        at, sign = cursor.start, -1 if cursor.take("-") else 1
        if cursor.kind != "number" or not isinstance(number := cursor.number(), int):
            raise cursor.error("expected an integer; for sizes, write getitem(x, key=((1, n, None),))", at)
        return sign * number

    def entry() -> object:
        if cursor.token in (_DOTS, "None"):
            return _DOTS if cursor.advance() == _DOTS else None
        if cursor.kind != "number" and cursor.token not in ("-", ":"):
            read_wire()
            if cursor.token == ":":
                raise cursor.error(
                    "a slice has integer bounds; for sizes, write getitem(x, key=((n, None, None),))"
                )
            return _WIRE
        start = end()
        if not cursor.take(":"):
            return start
        return start, end(), end() if cursor.take(":") else None

    return tuple(cursor.listed(entry, "]"))
