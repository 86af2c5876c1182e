"""The replaceable rule by which the operands of a traced operation come to one type."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cospan.frontend.wire import Promotion, Recorder, Wire
from cospan.ir.op import Op, Operand, flat, lookup, make_op, with_trait
from cospan.ir.traits import Trait
from cospan.ir.type_rules import NeedsRank, need_dtype
from cospan.ops.elementwise import common_dtype
from cospan.support.errors import CheckError, TraceError, suggestion
from cospan.types.tensors import UNKNOWN, DType, NatType, ScalarType, TensorType, as_dtype

Rule = Callable[..., Any]
"""Maps the operands' tensor types to a dtype, to a type whose dtype and placement count, or to None."""

_EVERY_PORT = slice(None)

_MIX_ALL = """
    batch_norm concatenate corrcoef cov digitize group_norm gru lstm matmul polyval trapezoid
    allclose array_equal clip column_stack conv1d conv2d conv3d convolve correlate cross divmod dot dstack
    einsum float_power fmax fmin fmod heaviside hstack hypot inner interp isclose isin kron layer_norm
    linear linspace logaddexp logaddexp2 copysign matvec outer rms_norm rotary searchsorted stack tensordot
    vdot vecdot vecmat vstack weighted_average contract
    conv_transpose1d conv_transpose2d conv_transpose3d convolution transposed_convolution
"""

MIXED_PORTS: dict[str, slice] = {
    **{kind: _EVERY_PORT for kind in with_trait(Trait.UFUNC) if lookup(kind).inputs == 2},
    **dict.fromkeys(_MIX_ALL.split(), _EVERY_PORT),
    "attention": slice(0, 3),
    "select": slice(0, None, 2),
    "where": slice(1, 3),
    "update_slice": slice(0, 2),
    "scatter": slice(0, 3, 2),
}
"""For each kind of box that mixes operands, which they are. Indices, masks and seeds never mix."""


def strict(*types: TensorType) -> DType:
    """Refuses operands of different dtypes."""
    dtypes = list(dict.fromkeys(type.dtype for type in types))
    if len(dtypes) > 1:
        raise CheckError(
            f"strict promotion does not mix {' and '.join(map(str, dtypes))}: cast one with astype"
        )
    return dtypes[0]


@dataclass(frozen=True)
class _Promoting:
    """Brings the operands of each box that mixes them to the type that the rule gives."""

    rule: Rule

    def __call__(self, builder: Recorder, op: Op, args: list[Wire]) -> list[Wire] | None:
        sizes = sum(isinstance(part, Operand) for part in flat(tuple(op.attrs.values())))
        ports = range(len(args) - sizes)[MIXED_PORTS.get(op.kind, slice(0))]
        types = [args[port].type for port in ports]
        if len(types) > 1 and any(type is UNKNOWN for type in types):
            raise NeedsRank("the types that its promotion rule is given")
        is_tensor = [isinstance(type, TensorType) for type in types]
        numbers = sum(isinstance(type, NatType | ScalarType) for type in types)
        if len(types) < 2 or not any(is_tensor) or sum(is_tensor) + numbers < len(types):
            return None
        # A Python number counts as a scalar of the dtype that NumPy would give it here.
        weak = TensorType(need_dtype(common_dtype(types)), ())
        seen = [type if tensor else weak for type, tensor in zip(types, is_tensor)]
        target = self._target(op, seen)
        if target is None:
            return None
        args = list(args)
        for port, type in zip(ports, seen):
            args[port] = _brought_to(builder, args[port], type, target)
        return builder.add(op, args)

    def _target(self, op: Op, types: list[TensorType]) -> TensorType | None:
        try:
            answer = self.rule(*types)
        except CheckError as error:
            cause = str(error).splitlines()[0]
            raise CheckError(f"{op.name} gets {' and '.join(map(str, types))}, but {cause}") from None
        return answer if answer is None or isinstance(answer, TensorType) else as_dtype(answer)[()]


def _brought_to(builder: Recorder, wire: Wire, type: TensorType, target: TensorType) -> Wire:
    moves = target.placement not in (None, type.placement)
    if type.dtype != target.dtype or (moves and not isinstance(wire.type, TensorType)):
        (wire,) = builder.add(make_op("cast", dtype=target.dtype), [wire])
    if moves:
        (wire,) = builder.add(make_op("move", to=target.placement), [wire])
    return wire


def promotion_rule(choice: str | Rule) -> Promotion | None:
    """What `cs.trace(promotion=choice)` does before each box is added."""
    if callable(choice):
        return _Promoting(choice)
    if choice not in ("numpy", "strict"):
        hint = suggestion(str(choice), ("numpy", "strict"))
        raise TraceError(f'promotion is "numpy", "strict" or a function, not {choice!r:.80}{hint}')
    return _Promoting(strict) if choice == "strict" else None
