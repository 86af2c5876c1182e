"""Tensors that share memory, so that a write in place becomes new values for all of them."""

from __future__ import annotations

from collections.abc import Callable

from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import Refusal
from cospan.library.basics import dtype_of, flattened, positions, reshape, shape_of
from cospan.library.stateful import in_training
from cospan.types.dims import product

Read = Callable[[Wire], Wire]
Write = Callable[[Wire, Wire], Wire]
"""From the whole and a new value for the view, the new whole."""


class Tensor:
    """The latest value of a tensor. A view has a `parent`, and is read from it again after any write."""

    sides: tuple[Tensor, ...] = ()

    def __init__(
        self, wire: Wire, parent: Tensor | None = None, read: Read | None = None, write: Write | None = None
    ) -> None:
        self._wire, self._parent, self._read, self._write = wire, parent, read, write
        self.base: Tensor = parent.base if parent else self
        self.version: int = parent.base.version if parent else 0

    def bases(self) -> list[Tensor]:
        """What a write to it may change."""
        found = [self.base]
        for each in found:
            found += [side.base for side in each.sides if side.base not in found]
        return found

    def latest_version(self) -> int:
        """Of a base: how many times it has been written to."""
        return self.version

    def _stale(self) -> list[Tensor]:
        chain, at, latest = [], self, self.base.latest_version()
        while at._parent is not None and at.version != latest:
            chain.append(at)
            at = at._parent
        return chain[::-1]

    def get(self) -> Wire:
        for view in self._stale():
            assert view._read is not None and view._parent is not None
            view._wire, view.version = view._read(view._parent._wire), self.base.version
        return self._wire

    def set(self, wire: Wire) -> None:
        self.get()
        version, at = self.base.version + 1, self
        while True:
            at._wire, at.version = wire, version
            if at._parent is None:
                return at._written()
            wire, at = (at._write or at._scattered)(at._parent._wire, wire), at._parent

    def _written(self) -> None:
        pass

    def _scattered(self, whole: Wire, value: Wire) -> Wire:
        """The view of the positions says where each of its elements lies."""
        assert self._read is not None
        if dtype_of(whole) != dtype_of(value):
            raise Refusal("writes through a view of another dtype")
        places = self._read(reshape(positions(product(shape_of(whole))), shape_of(whole)))
        return reshape(emit("scatter", flattened(whole), places, value, mode="set"), shape_of(whole))


class Either(Tensor):
    """One tensor as the model evaluates and another as it trains, as a dropout's result is."""

    def __init__(self, evaluating: Tensor, training: Tensor, wire: Wire | None = None) -> None:
        super().__init__(by_mode(evaluating.get(), training.get()) if wire is None else wire)
        self.sides = evaluating, training
        self._seen = self._versions()

    def _versions(self) -> list[int]:
        return [side.base.latest_version() for side in self.sides]

    def latest_version(self) -> int:
        if (versions := self._versions()) != self._seen:
            self._wire = by_mode(*(side.get() for side in self.sides))
            self._seen, self.version = versions, self.version + 1
        return self.version

    def _written(self) -> None:
        evaluating, training = self.sides
        evaluating.set(by_mode(self._wire, evaluating.get()))
        training.set(by_mode(training.get(), self._wire))
        self._seen = self._versions()


def by_mode(evaluating: Wire, training: Wire) -> Wire:
    return evaluating if evaluating is training else in_training(training, evaluating)
