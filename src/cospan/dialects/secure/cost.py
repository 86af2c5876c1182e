"""What a protocol costs in rounds and bytes."""

from __future__ import annotations

from dataclasses import dataclass, field

from cospan.types.dims import Size, substitute


@dataclass(frozen=True, repr=False)
class Cost:
    """Polynomials in the dims. `sent` has the bytes of tensors from each sender to each receiver."""

    rounds: Size = 0
    sent: dict[tuple[str, str], Size] = field(default_factory=dict, hash=False)

    @property
    def bytes(self) -> Size:
        return sum(self.sent.values())

    def sent_by(self, party: str) -> Size:
        return sum(count for (sender, _), count in self.sent.items() if sender == party)

    def at(self, **sizes: int) -> Cost:
        """With numbers for these dims."""
        sent = {link: substitute(count, sizes) for link, count in self.sent.items()}
        return Cost(
            substitute(self.rounds, sizes), {link: count for link, count in sent.items() if count != 0}
        )

    def __add__(self, other: Cost) -> Cost:
        links = sorted({*self.sent, *other.sent})
        return Cost(
            self.rounds + other.rounds, {k: self.sent.get(k, 0) + other.sent.get(k, 0) for k in links}
        )

    def __mul__(self, times: Size) -> Cost:
        return Cost(self.rounds * times, {link: count * times for link, count in self.sent.items()})

    def __repr__(self) -> str:
        links = "".join(
            f"\n  {sender} -> {receiver}: {count}" for (sender, receiver), count in self.sent.items()
        )
        return f"rounds: {self.rounds}\nbytes: {self.bytes}{links}"
