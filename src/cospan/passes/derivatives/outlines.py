"""The types that a derivative box gives while ranks or dtypes are still unknown, and it cannot expand."""

from collections.abc import Sequence

from cospan.check.check import check_body, has_deferred
from cospan.check.checked import Checked, Typing
from cospan.check.paths import is_named_as_statistic, is_under
from cospan.check.statistics import running_statistics
from cospan.ir.op import Op
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.passes.derivatives.rules import is_real
from cospan.passes.derivatives.variables import PARAMS
from cospan.types.dims import same_shape
from cospan.types.tensors import UNKNOWN, DtypeVar, RecordType, TensorType, Type, leaf_types


def outline(op: Op, types: tuple[Type, ...]) -> Typing:
    """A derivative has the type of its value. Where that narrows an input, inference is told so."""
    if has_deferred(op["body"]):
        raise NeedsRank()
    body = check_body(op["body"], types[: len(op["body"].inputs)])
    return Typing(op, _outputs(op, types, body), conditions=body.conditions, params=body.params)


def _outputs(op: Op, types: tuple[Type, ...], body: Checked) -> tuple[Type, ...]:
    count = len(body.inputs)
    variables = [_params(op, body) if target == PARAMS else _input(types[target]) for target in op["wrt"]]
    results = body.outputs
    if op.kind == "jvp":
        _narrow(types[count:], variables)
        return (*results, *(type if isinstance(type, TensorType) else UNKNOWN for type in results))
    if op.kind == "vjp":
        _narrow(types[count:], results)
        return (*results, *variables)
    loss = results[0] if results else None
    if isinstance(loss, TensorType) and not loss.has_rank and len(loss.shape) == 1:
        raise NeedsRank(pair=(loss.shape[0], False))
    if loss is not UNKNOWN:
        require_scalar(op, results)
    return (*variables, *results[1:]) if op.kind == "grad" else (*results, *variables)


def require_scalar(op: Op, outputs: Sequence[Type]) -> None:
    if not outputs or (len(outputs) > 1 and not op["has_aux"]):
        raise Mismatch(
            f"needs one result, but its diagram has {len(outputs)}: pass has_aux=True, or use cs.vjp", None
        )
    loss = outputs[0]
    if isinstance(loss, RecordType) or any(leaf.shape for leaf in leaf_types(loss)):
        raise Mismatch(f"needs a scalar result, but its diagram gives {loss}: sum it, or use cs.vjp", None)
    if any(leaf.dtype.is_complex for leaf in leaf_types(loss)):
        raise Mismatch(f"needs a real result, but its diagram gives {loss}: take .real, or use cs.vjp", None)
    if not all(is_real(leaf) or leaf.is_generic for leaf in leaf_types(loss)):
        raise Mismatch(f"needs a float result, but its diagram gives {loss}", None)


def _input(type: Type) -> Type:
    if not isinstance(type, TensorType):
        return UNKNOWN
    if isinstance(type.dtype, DtypeVar) and not type.dtype.floating:
        raise NeedsRank("the dtype of its input", (DtypeVar("", floating=True), type.dtype))
    return type


def _params(op: Op, body: Checked) -> Type:
    types = body.signature.params
    if not types or any(type.is_generic for type in types.values()):
        return UNKNOWN
    absent = {
        path for path in running_statistics(body) if not is_named_as_statistic(path) and op.kind != "jvp"
    }
    floats = {
        path: type
        for path, type in types.items()
        if path not in absent and all(map(is_real, leaf_types(type)))
    }
    return RecordType(
        {
            path: type
            for path, type in floats.items()
            if not any(is_under(path, each) for each in op["frozen"])
        }
    )


def _narrow(derivatives: Sequence[Type], values: Sequence[Type]) -> None:
    for given, value in zip(derivatives, values):
        if not isinstance(given, TensorType) or not isinstance(value, TensorType):
            continue
        if isinstance(given.dtype, DtypeVar) and given.dtype != value.dtype:
            raise NeedsRank(pair=(given.dtype, value.dtype))
        if not given.has_rank and len(given.shape) == 1 and given.shape[0] not in value.shape[:1]:
            raise NeedsRank(pair=(given.shape, value.shape))
        if not same_shape(given.shape, value.shape):
            raise NeedsRank()
