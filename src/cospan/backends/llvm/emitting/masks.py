"""The places at which a mask is true."""

from __future__ import annotations

from cospan.backends.llvm.emitting.points import Nest
from cospan.backends.llvm.emitting.sizes import set_word
from cospan.backends.llvm.runtime import memory
from cospan.backends.llvm.runtime.builder import Index
from cospan.backends.llvm.runtime.ir import I1, I64
from cospan.types.tensors import bool_

_BITS = 64


def emit_places(nest: Nest) -> None:
    """The mask becomes words of bits, so the work is in proportion to the places found."""
    b, (length,) = nest.b, nest.extents
    (places, mask), found = map(nest.starts.__getitem__, nest.stage.code[0].views), nest.b.variable(0)

    def list_word(start: Index, count: Index | None) -> None:
        word = b.variable(b.bitcast(memory.load(b, b.offset(mask, start), bool_, _BITS, count), I64))
        with b.repeat() as leave_unless:
            bits = word.get()
            leave_unless(b.icmp("!=", bits, I64(0)))
            set_word(
                b, places, found.get(), start + b.index(b.intrinsic("llvm.cttz", I64, [bits, I1(1)], [I64]))
            )
            found.set(found.get() + 1)
            word.set(b.and_(bits, b.sub(bits, I64(1))))

    b.vector_loop(0, length, _BITS, list_word)
    set_word(b, places, length, found.get())
