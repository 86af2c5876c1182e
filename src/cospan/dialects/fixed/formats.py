"""What a fixed-point dtype has room for, and how to say what it lacks."""

from cospan.types.fixed import Fixed, fixed64, fixed128

SPARE_BITS = 2
"""What a product leaves free in its ring: the sign, and the bit that makes a secret truncation never fail."""

EXP_CEILING = 15 / 16
"""The part of the range that `exp` can reach, on shares."""

DEFAULT_FORMAT = fixed128(24, 40)
"""What secret floats are computed in, unless the diagram names another dtype."""


def safe_bound(format: Fixed) -> float:
    """A result that is no larger than this when computed in f64 is in range."""
    return min(format.largest, format.limit * (1 - 2.0**-48))


def function_error(format: Fixed) -> float:
    """On shares, an elementary function or a quotient `y` is off by at most this times `1 + abs(y)`."""
    return 4 * 2.0 ** -min(format.fractional, 3 * format.bits // 8)


def headroom(format: Fixed) -> int:
    """How many more fractional bits a value can carry before it is truncated."""
    return format.bits - SPARE_BITS - format.integral - format.fractional


def missing_bits(format: Fixed) -> int:
    """How many bits the ring lacks for a product."""
    return max(0, format.fractional - headroom(format))


def no_room(format: Fixed) -> str:
    """Why a dtype cannot be multiplied, as the rest of a sentence about a box."""
    ring, integral, fractional, count = format.bits, format.integral, format.fractional, missing_bits(format)
    fewer = fractional - (count + 1) // 2
    remedies = [f"fixed{ring}({integral}, {fewer})"] * (fewer >= 0)
    remedies += [f"fixed128({integral}, {fractional})"] * (ring == 64 and count <= 64)
    return (
        f"has no room for a product in {format}: it needs {integral} + 2*{fractional} + "
        f"{SPARE_BITS} = {ring + count} bits and the ring has {ring}, so "
        f"{'1 bit is' if count == 1 else f'{count} bits are'} missing; "
        f"use {' or '.join(remedies) or 'fewer bits'}"
    )


def out_of_range(format: Fixed, integral: int | None = None) -> str:
    """The rest of a sentence about a value that does not fit, and that needs so many integral bits."""
    wider = _widened(format, integral)
    cause = f"is out of range for {format}, which holds finite numbers smaller than {format.limit:g}"
    return f"{cause}; {wider} holds up to {wider.limit:.3g}" if wider.limit > format.limit else cause


def _widened(format: Fixed, integral: int | None) -> Fixed:
    """With so many integral bits and room for products, or else with all that leave 16 fractional."""
    room = 128 - SPARE_BITS
    most = room - 2 * min(format.fractional, 16)
    integral = max(min(most if integral is None else integral, most), min(format.integral + 1, room))
    fractional = min(format.fractional, (room - integral) // 2)
    fits = format.bits == 64 and integral + 2 * fractional + SPARE_BITS <= 64
    return (fixed64 if fits else fixed128)(integral, fractional)
