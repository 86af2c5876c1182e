"""Random integer expressions that can be evaluated on dims and on Python ints alike."""

import operator

from cospan.support.errors import CheckError
from cospan.types.dims import Dim, maximum, minimum

SYMBOLS = {"a": Dim("a"), "b": Dim("b", min=1), "c": Dim("c", max=6), "d": Dim("d", min=2, max=9)}
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum]


def random_expression(rng, depth):
    """A function from the symbols' values, ints or dims, to the expression's."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.35:
            number = rng.randint(-4, 9)
            return lambda values: number
        name = rng.choice(list(SYMBOLS))
        return lambda values: values[name]
    operation, left = rng.choice(OPERATIONS), random_expression(rng, depth - 1)
    if operation in (operator.floordiv, operator.mod) and rng.random() < 0.7:
        divisor = rng.choice([-3, 2, 2, 3, 4, 6, 8])
        return lambda values: operation(left(values), divisor)
    right = random_expression(rng, depth - 1)
    return lambda values: operation(left(values), right(values))


def random_values(rng):
    return {
        name: rng.choice([dim.min, dim.min + 1, rng.randint(dim.min, dim.max or 40), dim.max or 1000])
        for name, dim in SYMBOLS.items()
    }


def samples(rng, count, *expressions):
    """Values of the symbols and of the expressions, wherever nothing is divided by zero."""
    for _ in range(count):
        values = random_values(rng)
        try:
            results = [expression(values) for expression in expressions]
        except ZeroDivisionError:
            continue
        yield values, *results


def sizes(rng, count, depth):
    """Random expressions, each with its size."""
    while count:
        expression = random_expression(rng, depth)
        try:
            size = expression(SYMBOLS)
        except (ZeroDivisionError, CheckError) as error:
            assert "zero" in str(error)
            continue
        count -= 1
        yield expression, size
