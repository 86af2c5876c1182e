"""The rule by which operand types mix can be replaced for one trace."""

import inspect

import numpy as np
import pytest

import cospan as cs
import cospan.api.declarations  # It fills the registry.
from cospan import f16, f32, f64, i32, i64
from cospan.frontend.promotion import MIXED_PORTS
from cospan.ir.op import Macro, registry

MIXES = [
    lambda x, y: x + y,
    lambda x, y: x < y,
    lambda x, y: x @ y,
    lambda x, y: np.where(x > 0, x, y),
    lambda x, y: np.stack([x, x, y]),
    lambda x, y: np.einsum("i,i", x, y),
    lambda x, y: np.select([x > 0], [y], x),
    lambda x, y: (cs.Swap() >> cs.multiply)(x, y),
]


@pytest.mark.parametrize("function", MIXES)
def test_strict_refuses_what_numpy_widens(function):
    assert cs.trace(function, promotion="numpy") == cs.trace(function)
    cs.trace(function).check(f32["n"], f64["n"])
    strict = cs.trace(function, promotion="strict")
    assert strict.check(f32["n"], f32["n"]) == cs.trace(function).check(f32["n"], f32["n"])
    with pytest.raises(cs.CheckError, match=r"does not mix f\d\d and f\d\d(?s:.*)test_promotion.py:"):
        strict.check(f32["n"], f64["n"])


def test_strict_takes_python_numbers_that_fit_and_any_indices():
    cs.trace(lambda x, i: x[i] * 0.5 + 1 + x.shape[0], f32["n"], i32["m"], promotion="strict")
    with pytest.raises(cs.CheckError, match="does not mix i32 and f64"):
        cs.trace(lambda i: i * 0.5, i32["m"], promotion="strict")


def test_a_rule_that_gives_a_dtype():
    def narrowest_float(*types):
        return min(
            (t.dtype for t in types if t.dtype.kind == "f"), key=lambda dtype: dtype.bits, default=None
        )

    diagram = cs.trace(lambda x, y, n: x * y + (n + n), promotion=narrowest_float)
    assert diagram.check(f16["n"], f64["n"], i64[()]).outputs == (f16["n"],)
    assert diagram(np.float16([2]), np.array([1.5]), np.array(4)).tolist() == [11]


def test_encrypted_if_any_operand_is():
    encrypted = cs.DType("encrypted_i64", np.dtype("i8"), "i", 64)

    def rule(*types):
        return encrypted if any(type.dtype is encrypted for type in types) else None

    diagram = cs.trace(
        lambda x, w, b: (x @ w + b, w * b + 1), encrypted["n"], i32["n", 2], i32[2], promotion=rule
    )
    assert diagram.check().outputs == (encrypted[2], i32["n", 2])


def test_a_rule_that_gives_a_placement():
    shared = cs.Replicated(cs.Host("a"), cs.Host("b"), cs.Host("c"))

    def share_between_hosts(*types):
        return types[0] @ shared if len({type.placement for type in types} - {None}) > 1 else None

    types = i64["n"] @ cs.Host("a"), i64["n"] @ cs.Host("b")
    assert cs.trace(lambda x, y: x * y, *types, promotion=share_between_hosts).check().outputs == (
        i64["n"] @ shared,
    )


def test_an_unknown_rule():
    with pytest.raises(cs.TraceError, match="did you mean 'strict'"):
        cs.trace(lambda x: x, promotion="strikt")


NEVER_MIX = """
    bincount coordinates equal_bins given_bins histogram histogram2d repeated_positions span
    accumulate_from cofactors matrix_rank pinv
    all any assigned bernoulli broadcast_arrays categorical convert_like dropout dynamic_slice edge_like
    fold_seed full_like getitem logical_and logical_or logical_xor mean meshgrid outer_left std take
    central_difference round_halves widen_halves setitem take_along_axis var
    adamw sgd binary_cross_entropy_with_logits cross_entropy huber_loss l1_loss mse_loss softmax_cross_entropy
    applied_at attn_mask indexed_dropout key_padding_mask seeds_for_rows
    own_batch_norm running_batch_norm training_batch_norm with_statistics in_training no_derivative
    common_divisor count_before is_among
    attention_heads attention_scores lora lora_weight merge_groups patch split_groups
"""


def is_library(operation):
    body = inspect.getclosurevars(operation.expand).nonlocals.get("function")
    return getattr(body, "__module__", "").startswith("cospan.library")


def test_every_definition_with_several_operands_says_whether_they_mix():
    several = {
        name
        for name, operation in registry.items()
        if isinstance(operation, Macro) and operation.inputs not in (0, 1) and is_library(operation)
    }
    assert several - set(MIXED_PORTS) == set(NEVER_MIX.split())
    assert set(MIXED_PORTS) <= set(registry)
