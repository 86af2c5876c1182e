"""The block formats of quantised weights, as GGML lays them out.

A block is a few bytes that stand for a run of weights along the last axis. Each weight is
`scale * (quant - zero) - minimum`, with a scale and a minimum for each group of the block.
Packing, unpacking and the native kernels are all derived from these descriptions.
"""

from typing import NamedTuple

from cospan.support.errors import CheckError


class Field(NamedTuple):
    """Bit fields of one `width` in `nbytes` bytes: each `span` of bytes is read at each of the `shifts`."""

    start: int
    nbytes: int
    span: int
    width: int
    shifts: tuple[int, ...] = (0,)

    @property
    def length(self) -> int:
        return self.nbytes * len(self.shifts)

    def place(self, index: int) -> tuple[int, int]:
        """The byte of one value, and its shift."""
        run, rest = divmod(index, self.span * len(self.shifts))
        return self.start + run * self.span + rest % self.span, self.shifts[rest // self.span]


Run = tuple[Field, ...]
"""Integers whose bits come from these fields, lowest first. A whole byte is signed, and less is unsigned."""


class Factor(NamedTuple):
    """The f16 at byte `half`, times an integer for each group if there are `runs` of those."""

    half: int
    runs: tuple[Run, ...] = ()


class BlockFormat(NamedTuple):
    name: str
    size: int
    nbytes: int
    group: int
    quants: Run
    zero: int
    scale: Factor
    minimum: Factor | None = None


def bits_of(run: Run) -> int:
    return sum(field.width for field in run)


def _nibbles(start: int, nbytes: int, span: int) -> Field:
    return Field(start, nbytes, span, 4, (0, 4))


def _single_bits(start: int, span: int, nbytes: int) -> Field:
    return Field(start, nbytes, span, 1, tuple(range(8)))


def _sixes(half: int, start: int, shift: int) -> Factor:
    return Factor(
        half, ((Field(start, 4, 4, 6),), (Field(12, 4, 4, 4, (shift,)), Field(start, 4, 4, 2, (6,))))
    )


_SIXES = _sixes(0, 4, 0), _sixes(2, 8, 4)
_SIX_BITS = _nibbles(0, 128, 64), Field(128, 64, 32, 2, (0, 2, 4, 6))

FORMATS = {
    format.name: format
    for format in (
        BlockFormat("q8_0", 32, 34, 32, (Field(2, 32, 32, 8),), 0, Factor(0)),
        BlockFormat("q4_0", 32, 18, 32, (_nibbles(2, 16, 16),), 8, Factor(0)),
        BlockFormat("q5_0", 32, 22, 32, (_nibbles(6, 16, 16), _single_bits(2, 1, 4)), 16, Factor(0)),
        BlockFormat("q4_k", 256, 144, 32, (_nibbles(16, 128, 32),), 0, *_SIXES),
        BlockFormat("q5_k", 256, 176, 32, (_nibbles(48, 128, 32), _single_bits(16, 32, 32)), 0, *_SIXES),
        BlockFormat("q6_k", 256, 210, 16, _SIX_BITS, 32, Factor(208, ((Field(192, 16, 16, 8),),))),
    )
}


def block_format(name: object) -> BlockFormat:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise CheckError(f"a block format is one of {', '.join(FORMATS)}, not {name!r:.80}")
    return FORMATS[name.lower()]
