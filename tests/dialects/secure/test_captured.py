"""With an owner, the arrays that a model captured are secret, wherever in it they lie."""

import copy
import pickle

import numpy as np
import onnx
import pytest

import cospan as cs
from cospan import f64, nn
from cospan.mpc.trial import write_config
from tests.dialects.secure.cases import ALICE, BOB, TRIO

W, BIAS, ORDER = np.array([[0.73125, -1.5], [2.25, 0.5]]), np.float64(3.40625), np.array([-1, 0, 1])
X = np.array([[1.0, -2.0], [0.0, 3.0]])


def private(model, **options):
    return cs.mpc.protect(model, inputs=[ALICE], output=ALICE, on=TRIO, owner=BOB, **options)


def assert_hidden(diagram, *arrays):
    pickled, shown = pickle.dumps(diagram), diagram.to_text() + diagram.draw(None, f64[2, 2]).svg
    for array in arrays:
        assert array.tobytes() not in pickled
        assert str(array.flat[0]) not in shown


@cs.trace
def waits_for_types(x):
    rows, width = x.shape
    return (x @ W + BIAS).reshape(rows * width)


MODELS = {
    "plain": lambda x: (x @ W + BIAS) ** np.float64(2),
    "named": cs.trace(lambda x: x @ W).named("first") >> cs.trace(lambda x: x + BIAS).named("second"),
    "loop": lambda x: cs.scan(lambda h, row: (h @ W + row + BIAS, h), np.zeros(2), x)[0],
    "counted": lambda x: cs.while_loop(
        lambda c: c[0] < np.int64(3), lambda c: (c[0] + np.int64(2), c[1] @ W + BIAS), (np.int64(0), x)
    )[1],
    "gradient": cs.grad(lambda x: ((x @ W + BIAS) ** 2).sum()),
    "batched": cs.vmap(lambda x: x @ W + BIAS),
    "indices": lambda x: (x @ W + BIAS)[:, ORDER],
    "waiting": waits_for_types,
}


@pytest.mark.parametrize("name", MODELS)
def test_captured_arrays_are_the_owners(name, tmp_path):
    expected, protected = cs.trace(MODELS[name])(X), private(MODELS[name])
    np.testing.assert_allclose(protected(X), expected, atol=1e-6)
    typed = protected.typed(f64[2, 2])
    assert_hidden(typed, W, BIAS)
    assert {type.placement for type in typed.check().params.values()} == {BOB}
    cs.save(typed, tmp_path / "public.safetensors")
    assert W.tobytes() not in (tmp_path / "public.safetensors").read_bytes()
    loaded, _ = cs.load(tmp_path / "public.safetensors")
    np.testing.assert_allclose(loaded(X, params=typed.params), expected, atol=1e-6)


def test_copies_keep_the_weights_and_pickles_do_not(tmp_path):
    model = nn.Linear(2, 2, name="fc") >> cs.trace(lambda x: x @ W)
    params = model.init(seed=0)
    protected = private(model, params=params)
    for twin in (copy.copy(protected), copy.deepcopy(protected)):
        np.testing.assert_allclose(twin(X), model(X, params=params), atol=1e-6)
        assert_hidden(twin, W, params["fc.weight"])
    used = cs.mpc.lower(protected, f64[2, 2])
    result, protocol = used(X), pickle.dumps(used)
    assert np.array_equal(pickle.loads(protocol)(X, params=protected.params), result)
    assert W.tobytes() not in protocol
    assert params["fc.weight"].tobytes() not in protocol
    assert "bob/params.npz" in write_config(tmp_path, private(MODELS["plain"]))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(private(waits_for_types)))(X), waits_for_types(X))


def test_a_captured_array_gets_no_gradient():
    loss = nn.Linear(2, 2) >> cs.trace(lambda x: (x @ W).sum())
    params, gradient = loss.init(seed=0), cs.grad(loss, wrt="params")
    got, expected = private(gradient, params=params)(X), gradient(X, params=params)
    assert list(got) == list(expected)
    for path in expected:
        np.testing.assert_allclose(got[path], expected[path], atol=1e-5)


def test_two_models_never_share_their_arrays():
    first, second = private(lambda x: x @ W), private(lambda x: x @ W.T)
    with pytest.raises(cs.CheckError, match="two different layers"):
        (first @ second).check()


def test_an_array_that_cannot_be_hoisted_is_refused():
    opened = (nn.Linear(2, 2) >> cs.trace(lambda x: x @ W)).open_params()
    with pytest.raises(cs.CheckError, match="would be public"):
        cs.mpc.protect(opened, inputs=[BOB, ALICE], output=ALICE, on=TRIO, owner=BOB)
    compared = cs.mpc.compare(opened, nn.Linear(2, 2).init(seed=0), X, dtype=cs.fixed128(24, 40))  # No owner.
    assert max(wire.error for wire in compared.wires) < 1e-6


def test_scalars_and_integers_of_an_imported_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        net (double[n, 2] x) => (double[n, 2] y) <double shift = {3.40625}, int64[2] counts = {7919, 3}>
        { scale = Cast<to = 11>(counts)  scaled = Mul(x, scale)  y = Add(scaled, shift) }""")
    diagram, params = cs.from_onnx(model)
    protected = private(diagram, params=params)
    assert_hidden(protected, BIAS, np.array([7919, 3]), np.array([7919.0, 3.0]))
    np.testing.assert_allclose(protected(X), X * [7919, 3] + BIAS, atol=1e-6)


SECRET = np.float64(0.73125)
OPTIONS = {
    "pad": lambda x: np.pad(x, 1, constant_values=np.array([SECRET, 2])),
    "pad of integers": lambda x: np.pad(x.astype(int), 1, constant_values=np.int64(73125)),
    "slope": cs.leaky_relu(negative_slope=SECRET),
    "temperature": lambda x: cs.attention(x, x, x, scale=SECRET),
    "gradient": cs.grad(lambda x: cs.elu(x, alpha=np.array(SECRET)).sum()),
    "mask": lambda x: cs.softmax(x + np.array([[SECRET, -np.inf], [0, 1]])),
    "in a loop": lambda x: cs.while_loop(
        lambda c: ~c[0], lambda c: (np.True_, c[1] * np.int64(73125)), (np.False_, x)
    )[1],
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_masks_and_numbers_in_loops_are_the_owners(name):
    protected = private(OPTIONS[name], check=False).typed(f64[2, 2])
    text = protected.to_text()
    assert "73125" not in text and SECRET.tobytes() not in pickle.dumps(protected)
    got = cs.from_text(text)(X, params=protected.params)
    np.testing.assert_allclose(got, cs.trace(OPTIONS[name])(X), atol=1e-6)


def test_an_option_that_must_be_known_is_refused():
    with pytest.raises(cs.CheckError, match="cannot hide the q of quantile"):
        private(lambda x: np.quantile(x, SECRET))(X)


def test_the_program_is_the_same_for_any_weights():
    def text(gain, bias, offset, keep):
        def model(x):
            y = x * gain + bias + offset
            y[keep] = 0
            return y

        protected = private(model)
        np.testing.assert_allclose(protected(X), model(X), atol=1e-6)
        return protected.to_text()

    blank = text(np.ones(2), np.zeros(2), np.zeros(2), np.array([False, True]))
    assert blank == text(W[0], W[1], X[0], np.array([True, False]))


def test_an_empty_array_may_be_captured():
    model = cs.trace(lambda x: np.concatenate([x, W[:0]]) @ W)
    np.testing.assert_allclose(private(model)(X), X @ W, atol=1e-3)
