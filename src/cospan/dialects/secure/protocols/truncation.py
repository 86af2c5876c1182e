"""Dividing a secret by a power of two."""

from cospan.dialects.fixed.words import Word, width_for
from cospan.dialects.secure.circuit import mask_for, tell
from cospan.dialects.secure.protocols.bits import as_number
from cospan.dialects.secure.protocols.carries import carry
from cospan.dialects.secure.protocols.shares import Secret, Shared, Split


def truncate(x: Secret, count: int, exact: bool = True) -> Secret:
    """To the nearest, with ties to even. It needs `abs(x) < 2**(ring - 2)`.

    The value is moved up to be positive, and written as a + b, where the first two parties know a and the
    third knows b. That sum wraps just when a or b has its top bit set. So shifting each by its sign is right
    but for the carry from the low bits, unless both have, and that product is needed only to `count` bits.

    Unless it is `exact`, the carry is left out, which saves most of the cost. Which neighbour comes out
    then depends on the dropped bits and on masks that parties know, so no result may depend on which.
    """
    ring, trio = x.bits, x.trio
    if count > ring - 3:
        return truncate(truncate(x, ring - 3, exact), count - ring + 3, exact)
    b, a = _halves(x.latest())
    a += (1 << ring - 2) + (1 << count - exact) - 1
    top_of_a, top_of_b = ((word >> ring - 1).resized(width_for(count)) for word in (a, b))
    both = Split(trio, False, {trio[2]: top_of_b}) * Shared.known_to_pair(top_of_a, trio)
    correction = (both if exact else both.shared()).map(lambda part: part.resized(ring) << ring - count)
    from_a = Shared.known_to_pair(a.shift_signed(count) - (1 << ring - 2 - count), trio)
    result = Split(trio, False, {trio[2]: b.shift_signed(count)}).shared() + from_a + correction
    return result + as_number(carry(trio, b, a, count, to_even=True), ring) if exact else result


def _halves(x: Secret) -> tuple[Word, Word]:
    first, second, third = x.trio
    if not isinstance(x, Split) or x.terms.keys() == {third}:
        return x.shared().halves()
    masks = {party: mask_for(x.terms[party], party, third) for party in (first, second) if party in x.terms}
    partner = {first: second, second: first}
    opened = [tell(x.terms[party] - mask, party, partner[party]) for party, mask in masks.items()]
    return x.total([x.terms.get(third), *masks.values()]), x.total(opened)
