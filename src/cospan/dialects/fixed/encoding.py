"""Between ordinary tensors and the words that stand for fixed-point numbers."""

from cospan.dialects.fixed.formats import out_of_range
from cospan.dialects.fixed.words import Word, choose
from cospan.ir.builder import Value
from cospan.ops.assertions import guard
from cospan.types.fixed import Fixed, OutOfRange
from cospan.types.tensors import DType, f64, i64, integer_limits, u64


def scaled(x: Value, fraction: int, ring: int, magnitude_bits: int) -> Word:
    """The nearest integer to a float times `2**fraction`, which must be below `2**magnitude_bits`."""
    whole = (x.cast(f64) * 2.0**fraction).apply("rint")
    if magnitude_bits < 64:
        return Word.of(whole.cast(i64), ring)
    size = whole.apply("absolute")
    high = (size * 2.0**-64).apply("floor")
    with x.builder.exactly():
        word = Word((size - high * 2.0**64).cast(u64), high.cast(u64))
    return choose(whole < 0, -word, word)


def encode(x: Value, dtype: Fixed, what: str = "a value") -> Word:
    """Rounds to the nearest, and refuses what is out of range."""
    if x.known is not None and x.known.size == 1:
        what = f"the constant {x.known.item()}"
    if x.dtype.is_float:
        x = x.cast(f64)
        whole = (x * 2.0**dtype.fractional).apply("rint")
        x = guarded(x, whole.apply("absolute") < 2.0**dtype.magnitude_bits, dtype, what)
        return scaled(x, dtype.fractional, dtype.bits, dtype.magnitude_bits)
    low, high = integer_limits(x.dtype)
    largest = int(dtype.limit) - 1
    if x.dtype.is_bool and largest < 1:
        x = guarded(x, ~x, dtype, what)
    elif high > largest or low < -largest:
        fits = x.apply("less_equal", min(high, largest)) & x.apply("greater_equal", max(low, -largest))
        x = guarded(x, fits, dtype, what)
    return Word.of(x, dtype.bits) << dtype.fractional


def saturated(x: Value, dtype: Fixed) -> Value:
    """Floats, with those beyond the range brought to its ends."""
    return x.cast(f64).apply("minimum", dtype.largest).apply("maximum", -dtype.largest)


def decode(word: Word, fraction: int, dtype: DType = f64) -> Value:
    """What a cast to this dtype gives: integers round towards zero."""
    if dtype.is_bool:
        return ~word.equal(0)
    if dtype.is_integer:
        return (
            choose(word.is_negative(), word + ((1 << fraction) - 1), word)
            .shift_signed(fraction)
            .low.cast(dtype)
        )
    number = word.low.bitcast(i64).cast(f64)
    if word.bits == 128:
        with number.builder.exactly():
            number = number + (word.high + (word.low >> 63)).bitcast(i64).cast(f64) * 2.0**64
    return (number * 2.0**-fraction).cast(dtype)


def recode(word: Word, source: Fixed, target: Fixed) -> Word:
    """From one fixed-point dtype to another."""
    word = word.resized(max(source.bits, target.bits), signed=True)
    dropped = source.fractional - target.fractional
    word = word.rounded(max(dropped, 0))
    room = target.magnitude_bits - max(-dropped, 0)
    if room < source.magnitude_bits - max(dropped - 1, 0):
        largest = (1 << max(room, 0)) - 1
        fits = ~(word.less(-largest) | word.like(largest).less(word))
        word = word.map(lambda limb: guarded(limb, fits, target, "a value"))
    return (word << max(-dropped, 0)).resized(target.bits)


def guarded(x: Value, fits: Value, dtype: Fixed, what: str) -> Value:
    """A guard for a value that is encoded. A constant is refused at once."""
    inside = f" in {' / '.join(x.builder.path)}" if x.builder.path else ""
    message = f"{what}{inside} {out_of_range(dtype)}"
    if fits.known is not None and not fits.known.all():
        raise OutOfRange(message, x.builder.origin)
    return guard(x, fits, message)
