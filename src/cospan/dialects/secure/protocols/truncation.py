"""Dividing a secret by a power of two, rounding at random to one of the two nearest integers."""

from cospan.dialects.fixed.words import Word, width_for
from cospan.dialects.secure.circuit import mask_for, tell
from cospan.dialects.secure.protocols.shares import Secret, Shared, Split


def truncate(x: Secret, count: int) -> Secret:
    """Two rounds. It needs `abs(x) < 2**(ring - 2)`, and then it is unbiased and never further off.

    The value is moved up to be positive, and written as a + b, where the first two parties know a, which is
    uniform in its low bits, and the third knows b. That sum wraps just when a or b has its top bit set. So
    shifting each by its sign is right unless both have, and that product is needed only to `count` bits.
    """
    ring, trio = x.bits, x.trio
    if count > ring - 3:
        return truncate(truncate(x, ring - 3), count - ring + 3)
    narrow = width_for(count)
    b, a = _halves(x.latest(), narrow)
    a += (1 << ring - 2) + (1 << count) - 1
    top_of_a, top_of_b = ((word >> ring - 1).resized(narrow) for word in (a, b))
    both = Split(trio, False, {trio[2]: top_of_b}) * Shared.known_to_pair(top_of_a, trio)
    correction = both.shared().map(lambda part: part.resized(ring) << ring - count)
    from_a = Shared.known_to_pair(a.shift_signed(count) - (1 << ring - 2 - count), trio)
    return Split(trio, False, {trio[2]: b.shift_signed(count)}).shared() + from_a + correction


def _halves(x: Secret, narrow: int) -> tuple[Word, Word]:
    first, second, third = x.trio
    if isinstance(x, Split) and x.terms.keys() != {third}:
        masks = {
            party: mask_for(x.terms[party], party, third) for party in (first, second) if party in x.terms
        }
        partner = {first: second, second: first}
        opened = [tell(x.terms[party] - mask, party, partner[party]) for party, mask in masks.items()]
        return x.total([x.terms.get(third), *masks.values()]), x.total(opened)
    b, a = x.shared().halves()
    dither = mask_for(a, *x.trio, bits=narrow).resized(x.bits)
    return b - dither, a + dither
