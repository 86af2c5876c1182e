"""Traits: what a pass may ask about an operation, in place of its name."""


class Trait:
    """Bits, which combine with `|`. They are plain ints, since passes ask about every node."""

    ELEMENTWISE = 1 << 0
    """Each element of the result comes from the operands' elements at its place, after broadcasting."""
    UFUNC = 1 << 1
    """An elementwise operation whose operands are promoted to one dtype, as NumPy's ufuncs do."""
    COMPARISON = 1 << 2
    FLOATING = 1 << 3
    """It computes in floats, whatever its operands are."""
    BITWISE = 1 << 4
    CONVERSION = 1 << 5
    """It changes the dtype, and nothing else."""
    COMMUTATIVE = 1 << 6
    """Its operands can change places, to the last bit."""
    REDUCTION = 1 << 7
    """It folds the axes in `axis` with an associative operation."""
    ARG_REDUCTION = 1 << 8
    """It gives a position along `axis`."""
    CUMULATIVE = 1 << 9
    ACCUMULATES = 1 << 10
    """It adds or multiplies many elements, in an order that a back end may choose."""
    LAYOUT = 1 << 11
    """It only copies elements, to places that its attributes give."""
    VIEW = 1 << 12
    """In NumPy, its result may share the memory of its operand."""
    INDEXING = 1 << 13
    """It reads or writes at places that an operand gives."""
    SOURCE = 1 << 14
    """It has no operands."""
    CONTROL = 1 << 15
    """A branch or a loop."""
    MAY_RAISE = 1 << 16
    """Some values make it raise, so it may be neither run early nor dropped by a law."""
    MACHINE_DEPENDENT = 1 << 17
    """On floats, its last bit differs between processors and libraries."""
    FLAT = 1 << 18
    """Its derivative is zero."""
    LOOP = 1 << 19
    """Its first `carries` operands go round its body."""
    LITERAL = 1 << 20
    """Its result is its attribute `value`: an array, a number or a dtype."""
    REARRANGES = 1 << 21
    """Its result has all the elements of its one operand, unless it is empty, and no others."""
    REAL_ONLY = 1 << 22
    """It orders its operands, or has no meaning for complex numbers for another reason."""
    TRANSFER = 1 << 23
    """It only changes where a value lives, so a program has it only if it is lowered to keep it."""
    STEERED = 1 << 24
    """Its first operand says how it runs, and its bodies get the others."""
    CUSTOM_RULE = 1 << 25
    """It carries a user's rule for its derivative."""
    READS_TYPE = 1 << 26
    """It needs the type of its operand, and not the elements."""
    DESCRIBES = 1 << 27
    """Its results are sizes, shapes or dtypes, which the types of its operands give."""
    ON_RECORDS = 1 << 28
    """It puts values into a record, or takes one out, as they are."""
    ADDS = 1 << 29
    """It adds or subtracts elements, and computes nothing else."""
    DIVIDES = 1 << 30
    """Its second operand is a divisor."""
    ROUNDS_AWAY = 1 << 31
    """It may give the next whole number away from zero."""
    EXPONENTIAL = 1 << 32
    """No multiple of its operands' bits is enough for every result."""
    WITHIN_ONE = 1 << 33
    """On real numbers, its result lies between -1 and 1."""
    CONTRACTS = 1 << 34
    """It multiplies by its operands as by matrices, summing over the axes that they share."""
    LOOKS_UP = 1 << 35
    """It reads its first operand at the places that any others give."""
    CUTS = 1 << 36
    """Its results are parts of its first operand, at places that its attributes give."""
    OWN_PARAMS = 1 << 37
    """It hides the parameters of the graphs in its attributes from the diagram around it."""
    DIFFERENTIATES = 1 << 38
    """It is the whole derivative of its `body`, whose inputs it takes first."""
    PLUMBING = 1 << 39
    """A definition that derivatives and batching open. Any other stays one box, as does its derivative."""
    CHOOSES = 1 << 40
    """A `where` in it is the user's choice of values. In any other definition it is part of a formula."""
    BORROWS = 1 << 41
    """Its `impl` neither keeps nor writes its operands, tests its own results, and may be run again."""
