"""The integer tables and the sizes that a packed program is given in place of ragged dims."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from cospan.dialects.ragged.values import Lengths, offsets_of
from cospan.support.errors import CheckError
from cospan.types.dims import Dim, Size, fold, is_ragged, product, symbols, total, totalled
from cospan.types.overflow import grows_fast, require_word
from cospan.types.ragged_shapes import Shape

Sizes = Mapping[str, int | Lengths]
"""The value of each symbol: an int, or for a ragged one its length in every row."""


def extent(shape: Shape) -> Size:
    """How many items one row takes up in the packed form: the product of the ragged axes."""
    return product(filter(is_ragged, shape))


def item_count(batch: Size, each: Size) -> Size:
    return total(each) if is_ragged(each) else batch * each


def fixed_axes(shape: Shape, batch_axis: int | None) -> list[int]:
    return [axis for axis, size in enumerate(shape) if axis != batch_axis and not is_ragged(size)]


def packed_shape(shape: Shape, batch: Size, batch_axis: int | None) -> Shape:
    """The batch and the ragged axes merged into one leading axis, and then the others."""
    return item_count(batch, extent(shape)), *(shape[axis] for axis in fixed_axes(shape, batch_axis))


def longest(symbol: Dim) -> Dim:
    return Dim(f"_longest_{symbol}")


def evaluate(size: Size, sizes: Sizes) -> Any:
    """An int, or an array with the size's value in every row."""
    if not isinstance(size, Dim):
        return size
    if size.name:
        if size.name in sizes:
            return sizes[size.name]
        if (lengths := totalled(size)) is None:
            raise CheckError(f"the arguments do not tell the dim {size}")
        return int(evaluate(lengths, sizes).sum())
    if grows_fast(size):
        columns = {str(symbol): evaluate(symbol, sizes) for symbol in symbols(size)}
        for row in set(np.broadcast(*columns.values())):
            require_word(size, dict(zip(columns, map(int, row))))
    return fold(
        size,
        const=lambda value: value,
        symbol=lambda symbol: evaluate(symbol, sizes),
        add=np.add,
        mul=np.multiply,
        floordiv=np.floor_divide,
        mod=np.remainder,
        min=np.minimum,
        max=np.maximum,
        power=np.power,
    )


class Column(NamedTuple):
    """For each row, its value of a size, or the sum of those before it."""

    kind: Literal["length", "start"]
    size: Size


class RowTable(NamedTuple):
    batch: Size
    columns: tuple[Column, ...]

    @property
    def shape(self) -> Shape:
        return self.batch, len(self.columns)

    def build(self, sizes: Sizes) -> Lengths:
        table = np.empty((evaluate(self.batch, sizes), len(self.columns)), np.int64)
        for index, column in enumerate(self.columns):
            table[:, index] = evaluate(column.size, sizes)
            if column.kind == "start":
                table[:, index] = offsets_of(table[:, index])[:-1]
        return table


class TokenTable(NamedTuple):
    """For each packed item, the row that it is in, or its position there."""

    kind: Literal["row", "position"]
    lengths: Size

    @property
    def shape(self) -> Shape:
        return (total(self.lengths),)

    def build(self, sizes: Sizes) -> Lengths:
        lengths = evaluate(self.lengths, sizes)
        if self.kind == "row":
            return np.repeat(np.arange(len(lengths), dtype=np.int64), lengths)
        offsets = offsets_of(lengths)
        return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


Table = RowTable | TokenTable
