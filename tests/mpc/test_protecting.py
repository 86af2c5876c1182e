"""`protect` and placed diagrams as users call, train, save and draw them."""

import pickle
import re

import numpy as np
import pytest

import cospan as cs
from cospan import datasets, f32, nn, optim
from cospan.draw.style import REGIONS
from tests.dialects.secure.cases import ALICE, BOB, CAROL, NARROW, PUBLIC, TRIO, WIDE, protected

MODEL = nn.Linear(6, 8, name="fc1") >> cs.relu >> nn.Linear(8, 3, name="fc2")
PARAMS = MODEL.init(seed=0)
X, LABELS = np.random.default_rng(0).standard_normal((5, 6), "float32"), np.array([0, 2, 1, 1, 0])


def private(diagram=MODEL, **options):
    options = {
        "inputs": [ALICE],
        "output": ALICE,
        "on": TRIO,
        "dtype": WIDE,
        "params": PARAMS,
        "owner": BOB,
    } | options
    return cs.mpc.protect(diagram, **options)


def test_a_model_runs_with_its_owners_parameters():
    np.testing.assert_allclose(private()(X), MODEL(X, params=PARAMS), atol=1e-6)
    other = MODEL.init(seed=1)
    np.testing.assert_allclose(private()(X, params=other), MODEL(X, params=other), atol=1e-6)
    signature = private().check(f32["b", 6])
    boundary, learned = str(signature).splitlines()
    assert boundary == "f32[b, 6] @ alice -> f32[b, 3] @ alice"
    assert learned.startswith("  alice learns fixed128(24, 40)[b, 3] @ rep(alice, bob, carol)")
    assert {type.placement for type in signature.params.values()} == {BOB}


def test_it_keeps_its_parameters_when_it_is_typed_or_explored():
    np.testing.assert_allclose(private().typed(f32["b", 6])(X), MODEL(X, params=PARAMS), atol=1e-6)
    assert "fc1" in private().explore(X).html


def test_opened_parameters_keep_their_owner_and_declared_types_their_meaning():
    opened = private().open_params()
    record, pixels = opened.check(PARAMS, f32["b", 6]).inputs
    assert ({type.placement for type in record.fields.values()}, pixels.placement) == ({BOB}, ALICE)
    np.testing.assert_allclose(opened(PARAMS, X), MODEL(X, params=PARAMS), atol=1e-6)
    coarse = MODEL.typed(cs.fixed64(8, 4)["b", 6])
    assert np.array_equal(coarse.open_params()(PARAMS, X), coarse(X, params=PARAMS))
    shared = (cs.Id() @ cs.Id() >> cs.add >> MODEL.typed(f32["b", 6] @ TRIO)).open_params()
    assert shared.check(PARAMS, f32["b", 6], f32["b", 6]).outputs == (f32["b", 3] @ TRIO,)


def test_each_party_is_given_only_its_own_values():
    diagrams = cs.mpc.lower(private(dtype=NARROW), f32[5, 6]).diagrams
    floats = {name: [t.shape for t in d.check().inputs if t.dtype is f32] for name, d in diagrams.items()}
    assert floats == {"alice": [(5, 6)], "bob": [value.shape for value in PARAMS.values()], "carol": []}
    assert [diagram.outputs for diagram in diagrams.values()] == [
        3,
        1,
        1,
    ]  # With the token and the verdict.


def test_a_function_that_waits_for_its_types_has_its_owner_too():
    @cs.trace
    def flat(x):
        rows, width = x.shape
        return nn.Linear(width, 3, name="fc")(x).reshape(rows * 3)

    params = flat.init(0, f32[5, 6])
    assert private(flat, params=params).check(f32["b", 6]).params["fc.bias"] == f32[3] @ BOB
    np.testing.assert_allclose(private(flat, params=params)(X), flat(X, params=params), atol=1e-6)


def test_a_reveal_inside_a_function_that_waits_for_its_types_still_runs_on_shares():
    @cs.trace
    def square(x):
        rows, _ = x.shape
        return cs.square.on(TRIO)(x[: rows - 1])

    assert isinstance(square(X), cs.mpc.Shares)


def test_a_gradient_by_parameters():
    gradient = cs.grad(MODEL @ cs.Id() >> nn.cross_entropy, wrt="params")
    got = private(gradient, inputs=[ALICE, ALICE], output=BOB, dtype=NARROW)(X, LABELS)
    for path, want in gradient(X, LABELS, params=PARAMS).items():
        np.testing.assert_allclose(got[path], want, atol=2e-4)


def test_weights_stay_in_shares_between_training_steps():
    optimizer = optim.SGD(0.1, momentum=0.9)
    step = optim.training_step(MODEL @ cs.Id() >> nn.mse_loss, optimizer)
    secret = cs.mpc.protect(
        step, inputs=[TRIO, TRIO, ALICE, BOB], output=[TRIO, TRIO, CAROL], on=TRIO, dtype=NARROW
    )
    plain = shared = PARAMS, optimizer.init(PARAMS)
    for _ in range(2):
        plain, shared = step(*plain[:2], X, X[:, :3]), secret(*shared[:2], X, X[:, :3])
    assert shared[2] == pytest.approx(plain[2], abs=1e-3)
    for path, got in cs.mpc.reveal(BOB)(shared[0]).items():
        np.testing.assert_allclose(got, plain[0][path], atol=1e-3)


def test_logistic_regression_on_columns_of_two_owners():
    images, digits = datasets.digits()
    pixels, is_odd = images.reshape(-1, 64), (digits % 2).astype("float32")

    @cs.trace
    def train(left, right, labels):
        x = np.concatenate([left, right, np.ones_like(labels)[:, None]], axis=1)

        def descend(weights, _):
            slope = cs.grad(lambda w, x, y: nn.binary_cross_entropy_with_logits(x @ w, y))(weights, x, labels)
            return weights - slope, slope[0]

        return cs.scan(descend, np.zeros(65, "float32"), np.zeros(25))[0]

    def accuracy(weights):
        return np.mean((pixels[400:] @ weights[:64] + weights[64] > 0) == is_odd[400:])

    data = pixels[:400, :32], pixels[:400, 32:], is_odd[:400]
    secret = cs.mpc.protect(train, inputs=[ALICE, BOB, ALICE], output=PUBLIC, on=TRIO, dtype=NARROW)
    plain = accuracy(train(*data))
    assert plain > 0.8 and abs(accuracy(secret(*data)) - plain) <= 0.01


def test_shares_are_not_an_array_and_each_party_has_two_of_three():
    shares = protected(cs.multiply, TRIO)(np.array([3, -4]), np.array([5, 6]))
    assert shares.type == cs.i64[2] @ TRIO
    (first, second), (again, third) = shares.held_by(ALICE), shares.held_by("bob")
    assert np.array_equal(second, again) and (first + second + third).view("int64").tolist() == [15, -24]
    for misuse in (np.asarray, cs.relu):
        with pytest.raises(cs.CheckError, match="is secret: open it with"):
            misuse(shares)


def test_shares_of_another_format_or_place_are_refused():
    shares = protected(cs.square, TRIO, NARROW)(X)
    with pytest.raises(
        cs.CheckError, match=r"must be shared in fixed128\(24, 40\), but is shared in fixed64"
    ):
        cs.mpc.protect(cs.square, inputs=[TRIO], output=ALICE, on=TRIO, dtype=WIDE)(shares)
    with pytest.raises(cs.CheckError, match="but is shares of"):
        cs.mpc.lower(cs.square, f32[5, 6] @ ALICE)(shares)
    with pytest.raises(cs.CheckError, match="in one dtype"):
        (protected(cs.square, ALICE, NARROW) >> protected(cs.square, ALICE, WIDE))(X)


def test_on_and_reveal_with_inferred_places():
    np.testing.assert_allclose(
        (MODEL.on(TRIO) >> cs.mpc.reveal(CAROL))(X, params=PARAMS), MODEL(X, params=PARAMS), atol=1e-6
    )
    with pytest.raises(cs.CheckError, match="nothing says who has input 0"):
        (cs.Copy() >> cs.relu.on(ALICE) @ cs.tanh.on(BOB))(X)


def test_python_numbers_are_never_public_by_accident():
    protocol = protected(cs.greater, PUBLIC)
    assert protocol(3, 2) and not protocol(2.5, 3.0)
    with pytest.raises(cs.CheckError, match="Python numbers are public"):
        protocol.compile(float, float)


def test_a_secret_out_of_range_is_refused_without_its_value():
    with pytest.raises(cs.mpc.OutOfRange, match="a value of bob's is out of range") as caught:
        protected(cs.add)(1.0, 987654321.0)
    assert "9876" not in str(caught.value).splitlines()[0]


def test_a_dtype_with_no_room_is_refused_by_the_check_where_it_is_multiplied():
    cramped = cs.fixed64(31, 32)
    with pytest.raises(cs.CheckError, match=r"(?s)fc1 has no room .* 33 bits are missing.* fc1 / matmul"):
        private(dtype=cramped).check()
    assert protected(cs.add, dtype=cramped)(3.25, 4.5) == 7.75


def test_mapping_a_protected_diagram_takes_no_more_rounds():
    whole, mapped = protected(cs.multiply), cs.vmap(protected(cs.multiply))
    assert cs.mpc.lower(mapped, f32["n"], f32["n"]).cost == cs.mpc.lower(whole, f32["n"], f32["n"]).cost
    np.testing.assert_allclose(mapped(X, X), X * X, atol=1e-3)


def test_a_derivative_is_taken_before_protecting():
    with pytest.raises(cs.CheckError, match="differentiate first"):
        cs.grad(protected(cs.sum)).check(f32[3])


@pytest.mark.parametrize(
    "export",
    [
        "to_onnx",
        "to_python",
        *(pytest.param(f"to_{x}", marks=pytest.mark.frameworks) for x in ("torch", "jax")),
    ],
)
def test_exports_refuse_to_drop_places(export):
    for diagram, type in ((protected(cs.square), f32[3]), (cs.square, f32[3] @ ALICE)):
        with pytest.raises(cs.CheckError, match=f"{export} cannot .* placed diagram"):
            getattr(cs, export)(diagram, type)


def test_ragged_batches_and_state_are_refused():
    with pytest.raises(cs.CheckError, match="ragged batch cannot be placed"):
        protected(cs.relu)(cs.Ragged.from_rows([[1.0], [2.0, 3.0]]))
    with pytest.raises(cs.CheckError, match="keeps no state"):
        protected(cs.square, ALICE).compile(f32[3], state={0: 0})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs": [ALICE, BOB]}, "inputs= has 2 placements, but the diagram needs 1"),
        ({"on": PUBLIC}, "on= needs three parties"),
        ({"dtype": f32}, "dtype= needs fixed point"),
        ({"owner": None}, "say who has them, with owner="),
        ({"output": 3}, "expected a placement"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(cs.CheckError, match=cause):
        private(**options)


def test_it_is_saved_with_its_places_and_without_its_parameters(tmp_path):
    cs.save(private(), tmp_path / "private.cospan")
    loaded, params = cs.load(tmp_path / "private.cospan")
    assert (loaded, params) == (private(), {})
    unpickled = pickle.loads(pickle.dumps(private()))
    np.testing.assert_allclose(loaded(X, params=PARAMS), unpickled(X, params=PARAMS), atol=1e-6)


def test_a_picture_has_a_region_for_each_party():
    svg = private(output=CAROL).draw(None, f32["b", 6]).svg
    texts = set(re.findall(r">([^<>]+)</text>", svg))
    assert {"alice", "bob", "carol", "rep(alice, bob, carol)", "f32[b, 6]", "fixed128(24, 40)[b, 8]"} <= texts
    assert all(svg.count(colour) > 1 for colour in REGIONS[:4])
