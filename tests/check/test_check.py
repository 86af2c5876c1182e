"""The checker: signatures, inference, conditions and error messages."""

import numpy as np
import pytest

import cospan as cs
from cospan import Dim, f32, f64, i64, nn
from cospan.ir.op import make_op


def test_a_signature_has_symbolic_dims_and_parameters():
    model = nn.Linear(64, 128, name="fc1") >> cs.relu >> nn.Linear(128, 10, name="fc2")
    signature = model.check(f32["b", 64])
    assert str(signature) == "f32[b, 64] -> f32[b, 10]"
    assert signature.outputs == (f32["b", 10],)
    assert signature.params["fc1.weight"] == f32[128, 64]


def test_an_error_names_the_line_the_path_both_types_and_the_source():
    encoder = nn.Linear(64, 128, name="fc1").named("encoder")
    model = encoder >> nn.Linear(100, 10, name="fc2")
    with pytest.raises(cs.CheckError) as caught:
        model.check(f32["b", 64])
    headline, line, path, got, needs = (" ".join(line.split()) for line in str(caught.value).splitlines())
    assert headline == "fc2 needs a last axis of 100, but gets 128"
    assert line.startswith("test_check.py:") and line.endswith(
        'model = encoder >> nn.Linear(100, 10, name="fc2")'
    )
    assert path == "in fc2 / matmul"
    assert got.startswith("got f32[b, 128] from encoder / fc1 (test_check.py:")
    assert needs == "needs f32[..., 100]"


@pytest.mark.parametrize(
    ("diagram", "expected"),
    [
        (nn.Linear(3, 5), "f32[..., 3] -> f32[..., 5]"),
        (cs.softmax, "F[..., n] -> F[..., n]"),
        (cs.add, "T[...], T[...] -> T[...]"),
        (cs.tanh.typed(f32["b", "t"]) >> cs.sum(axis=1), "f32[b, t] -> f32[b]"),
        (cs.tanh.typed(f32["n"]) @ cs.tanh.typed(f32["n"]) >> cs.add, "f32[n], f32[n] -> f32[n]"),
        (cs.tanh.typed(f32["n"]) @ cs.tanh.typed(f32["n"]), "f32[n], f32[n_2] -> f32[n], f32[n_2]"),
    ],
)
def test_inference(diagram, expected):
    assert str(diagram.check()) == expected


def test_variables_stand_for_axes_dtypes_and_whole_types():
    same = cs.add.typed(cs.type_var("A"), cs.type_var("A"))
    assert same.check(f64["n", 2], f64["n", 2]).outputs == (f64["n", 2],)
    for other in (f32["n", 2], f64[1, 2]):
        with pytest.raises(cs.CheckError):
            same.check(f64["n", 2], other)
    masked = cs.multiply.typed(cs.type_var("A"), cs.bool_[cs.type_var("A").shape])
    assert masked.check(f32[3, "k"], cs.bool_[3, "k"]).outputs == (f32[3, "k"],)
    assert str(nn.Linear(64, 2).check(f32[..., 64])) == "f32[..., 64] -> f32[..., 2]"


def test_unproved_equalities_are_errors():
    with pytest.raises(cs.CheckError):
        cs.reshape(shape=("n", 3)).check(f32["n", 2])
    with pytest.raises(cs.Undecidable, match="cannot broadcast"):
        cs.add.check(f32["2*n"], f32["3*n"])


def test_broadcasting_and_reshaping_dims():
    assert cs.add.check(f32["n + 1 - n"], f32["m"]).outputs == (f32["m"],)
    assert cs.add(np.ones((2, 0)), np.ones((2, 1))).shape == (2, 0)
    merged = cs.trace(lambda x: x.reshape(x.shape[0], x.shape[1], -1), f32["a", "b", 2, 3])
    assert merged.check().outputs == (f32["a", "b", 6],)


def test_a_minus_one_cancels_a_symbolic_dim_that_turns_out_to_be_zero():
    flat = cs.trace(lambda x: x.reshape(x.shape[0], -1), f32["b", 2, 3])
    assert flat(np.ones((0, 2, 3), "f4")).shape == (0, 6)
    assert flat.compile()(np.ones((0, 2, 3), "f4")).shape == (0, 6)


def test_unproved_inequalities_are_conditions_tested_on_entry():
    table = np.arange(8, dtype="f4")
    placed = cs.trace(lambda x: x + cs.constant(table)[: x.shape[0]], f32["t"])
    assert [str(condition) for condition in placed.check().conditions] == ["t <= 8"]
    assert str(cs.reshape(shape=(-1, 8)).check(f32["d"])) == "f32[d] -> f32[d // 8, 8]  where d % 8 == 0"
    for run in (placed, placed.compile()):
        assert run(np.zeros(3, "f4")).tolist() == [0, 1, 2]
        with pytest.raises(cs.CheckError):
            run(np.zeros(9, "f4"))
    assert not placed.check(f32[Dim("t", max=8)]).conditions


def test_dims_are_solved_in_any_order():
    pair = cs.Id(2).typed(f32["t + 1"], f32["t"])
    for run in (pair, pair.compile()):
        assert len(run(np.ones(3, "f4"), np.ones(2, "f4"))[1]) == 2
        with pytest.raises(cs.CheckError, match="t is"):
            run(np.ones(3, "f4"), np.ones(3, "f4"))


def test_dim_names_are_fresh_at_each_use():
    encoder = cs.reshape(shape=("b*t",)).typed(f32["b", "t"])
    assert (
        str((encoder @ encoder).check(f32["t", "b"], f32[2, "u"]))
        == "f32[t, b], f32[2, u] -> f32[b*t], f32[2*u]"
    )


def test_declared_results_are_checked():
    assert cs.concatenate.typed(f32["n"], f32["m"], results=f32["n + m"]).check().outputs == (f32["m + n"],)
    with pytest.raises(cs.CheckError, match=r"declared to give f32\[n\], but gives f32\[m \+ n\]"):
        cs.concatenate.typed(f32["n"], f32["m"], results=f32["n"]).check()


def test_wires_carry_nats_shapes_and_dtypes():
    count = cs.shape_of >> cs.unpack(count=2) >> cs.multiply
    assert str(count.check(f32["a", "b"])) == "f32[a, b] -> Nat(a*b)"
    assert count(np.ones((2, 3))) == 6
    flat = cs.Copy() >> cs.Id() @ (count >> cs.pack(inputs=1)) >> cs.reshape
    assert flat.check(f32["a", "b"]).outputs == (f32["a*b"],)
    assert flat.compile(f32["a", "b"])(np.ones((2, 3), "f4")).shape == (6,)
    assert (cs.Id() @ cs.dtype_of >> cs.cast).check(i64["n"], f32[2]).outputs == (f32["n"],)


def test_a_dim_that_no_input_has_is_refused():
    with pytest.raises(cs.CheckError, match="the dim k"):
        cs.broadcast_to(shape=("k", 2)).compile(f32[2])


def test_an_unknown_definition_gets_the_nearest_name():
    with pytest.raises(cs.CheckError, match="did you mean 'softmax'"):
        make_op("softmx", 1)


@pytest.mark.parametrize("dims", [(-1,), (1.5,), (True,), (3, ...), ("n +",), (None,)])
def test_bad_dims_are_refused(dims):
    with pytest.raises(cs.CheckError):
        f32[dims]


def test_inference_leaves_open_an_input_that_is_no_tensor():
    assert str(cs.reshape.check()) == "T[...], ? -> ?"
    assert cs.trace(lambda params, x: x @ params["w"]).check().inputs[0] == cs.reshape.check().inputs[1]
    with pytest.raises(cs.CheckError, match="needs a record"):
        cs.field(name="w").check(f32[...])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x[:1],
        lambda x: x[-1:] * x,
        lambda x: np.where(x[:1] > 1, x, x[-1:]),
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: x[:1] @ x,
        lambda x: np.broadcast_arrays(x[:1], x)[0],
        lambda x: np.take_along_axis(x, x[:1].argsort(), 2),
        lambda x: np.einsum("ijk,ijk->jk", x[:1], x),
        lambda x: x[:, :1] + x[:1, :1].sum(axis=1, keepdims=True),
    ],
)
def test_one_row_broadcasts_over_all_the_rows(function):
    diagram = cs.trace(function, f32["n", 2, 2])
    sums_rows = diagram.check().outputs == (f32[2, 2],)
    assert list(map(str, diagram.check().conditions)) == ["n >= 1"] * sums_rows
    gradient = cs.grad(diagram >> cs.sum)
    fast, optimized, fast_gradient = diagram.compile(), cs.optimize(diagram), gradient.compile(f32["n", 2, 2])
    for rows in (1, 3) if sums_rows else (0, 1, 3):
        x = np.arange(4 * rows, dtype="f4").reshape(rows, 2, 2)
        np.testing.assert_array_equal(fast(x), function(x), strict=True)
        np.testing.assert_array_equal(optimized(x), function(x), strict=True)
        np.testing.assert_array_equal(fast_gradient(x), gradient(x))


def test_a_minus_one_cancels_a_dim_though_the_rest_does_not_divide():
    heads = cs.trace(lambda x: x.reshape(x.shape[0], 4, -1), f32["b", "d"])
    assert str(heads.check()) == "f32[b, d] -> f32[b, 4, d // 4]  where d % 4 == 0"
    assert heads.compile()(np.ones((0, 8), "f4")).shape == heads(np.ones((0, 8), "f4")).shape == (0, 4, 2)
    pairs = cs.trace(lambda x: x.reshape(*x.shape[:2], -1, 2), f32["b", "t", "d"])
    assert str(pairs.check()) == "f32[b, t, d] -> f32[b, t, d // 2, 2]  where d % 2 == 0"


def test_even_and_odd_entries_make_the_whole():
    assert str(cs.trace(lambda x: x[1::2], f32["n"]).check()) == "f32[n] -> f32[n // 2]"
    shuffled = cs.trace(lambda x: np.concatenate([x[::2], x[1::2]]) + x, f32["n"])
    assert str(shuffled.check()) == "f32[n] -> f32[n]"
    rotated = cs.trace(lambda x: np.stack([-x[1::2], x[::2]], -1).reshape(x.shape), f32["n"])
    assert str(rotated.check()) == "f32[n] -> f32[n]  where n % 2 == 0"
    assert rotated.compile()(np.float32([1, 2, 3, 4])).tolist() == [-2, 1, -4, 3]
