"""The methods that a wire shares with an array, which type checkers read in the generated methods.pyi."""


class ArrayMethods:
    """`Wire.__getattr__` finds each in the library."""

    __slots__ = ()
