"""Quantised weights, against the gguf package."""

import gguf
import numpy as np
import pytest

import cospan as cs
from cospan import f32, i64, nn, optim, u8
from cospan.types.blocks import FORMATS


def unpacked(packed, format):
    return gguf.dequantize(packed, gguf.GGMLQuantizationType[format.upper()])


def random_blocks(format, *lead, count=2, scale=0.01):
    """Any bytes, but for scales of a modest size."""
    layout, random = FORMATS[format], np.random.default_rng(len(lead) + count)
    blocks = random.integers(0, 256, (*lead, count, layout.nbytes), np.uint8)
    for factor in filter(None, (layout.scale, layout.minimum)):
        halves = random.normal(0, scale, (*lead, count, 1)).astype(np.float16)
        blocks[..., factor.half : factor.half + 2] = halves.view(np.uint8)
    return blocks.reshape(*lead, -1)


def normal(*shape):
    """Of so few bits that native products do not round them."""
    return np.round(np.random.default_rng(sum(shape)).normal(size=shape) * 2048).astype(np.float32) / 2048


def assert_close(got, wanted, error=3e-6):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=error * abs(wanted).max(initial=0))


def assert_close_after_rounding(got, wanted):
    assert_close(got, wanted, 1e-4)


def bytes_of_temporaries(compiled):
    buffers = [key for key in compiled._machine.plan.registers if getattr(key, "role", "") == "temporary"]
    return [buffer.bytes for buffer in buffers]


@pytest.mark.parametrize("format", FORMATS)
def test_unpacking_has_the_bits_of_gguf(format):
    packed, unpack = random_blocks(format, 5), cs.dequantize(format=format)
    wanted = unpacked(packed, format).tobytes()
    assert unpack(packed).tobytes() == wanted
    assert unpack.compile(u8["n", packed.shape[1]])(packed).tobytes() == wanted


@pytest.mark.parametrize(
    ("format", "is_bound"),
    [(format, True) for format in FORMATS]
    + [pytest.param(f, False, marks=pytest.mark.slow) for f in FORMATS],
)
def test_native_products_read_the_blocks(format, is_bound):
    packed = random_blocks(format, 43, count=768 // FORMATS[format].size)
    weights = unpacked(packed, format)
    product = cs.trace(lambda x, w: np.maximum(x @ cs.dequantize(w, format=format).T, 0))
    if is_bound:
        product = cs.Id() @ cs.Load("w", u8[packed.shape]) >> product
    given, params = ([], {"w": packed}) if is_bound else ([packed], None)
    compiled = product.compile(f32["m", 768], *given, params=params)
    for rows in (0, 1, 3, 4, 13, 101):
        x = normal(rows, 768)
        assert_close(compiled(x, *given), np.maximum(x.astype("f8") @ weights.T, 0))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 160_000, 3), (100, 3200, 600), (1, 32, 50_001)])
def test_products_too_deep_or_wide_for_one_pass(rows, depth, columns):
    packed, x = random_blocks("q4_0", columns, count=depth // 32), normal(rows, depth)
    product = cs.trace(lambda x: x @ cs.dequantize(packed, format="q4_0").T).compile(x)
    assert_close(product(x), x.astype("f8") @ unpacked(packed, "q4_0").T, 1e-5)


def test_large_activations_overflow_only_if_the_result_does():
    small, packed = cs.quantize(layer := nn.Linear(64, 5), layer.init(0), "q8_0")
    x = normal(3, 64) * np.float32(1e37)
    assert_close(small.compile(x, params=packed)(x) / 1e37, small(x, params=packed) / 1e37, 1e-3)


def test_rounding_a_row_costs_15_bits_of_each_groups_largest():
    packed, random = random_blocks("q8_0", 40, count=4), np.random.default_rng(0)
    x = (random.normal(size=(5, 4, 32)) * [[1e-3], [1], [1e3], [1]]).astype("f4")
    x[:, 1, 0] = np.nextafter(np.float32(8), 0)
    weights, steps = unpacked(packed, "q8_0"), abs(x).max(axis=-1).repeat(32, axis=-1) * 2.0**-15
    product = cs.trace(lambda x: x @ cs.dequantize(packed, format="q8_0").T).compile(f32["m", 128])
    x = x.reshape(5, 128)
    assert (abs(product(x) - x.astype("f8") @ weights.T) <= steps @ abs(weights.T)).all()


def test_every_use_of_packed_weights_in_native_code():
    def uses(w, x, y, ids):
        return (
            y @ w[1],
            w[0] @ x[0],
            x @ w[:, 3:20].swapaxes(1, 2),
            x[:, :32] @ w[0, :, 32:64].T,
            x[:, :32] @ w[0, :, 1:33].T,
            w[1][ids],
            x @ w[ids % 2].swapaxes(1, 2),
            w[0][:, ids],
            w * 2,
        )

    packed = random_blocks("q4_0", 2, 530, count=9)
    args = normal(2, 288), normal(7, 530), np.array([5, -1, 0])
    diagram = cs.trace(lambda w, x, y, ids: uses(cs.dequantize(w, format="q4_0"), x, y, ids))
    results = diagram.compile(u8[packed.shape], f32["m", 288], f32[7, 530], i64["n"])(packed, *args)
    for got, wanted in zip(results, uses(unpacked(packed, "q4_0").astype("f8"), *args), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_packs_the_matrices(format):
    model = nn.Linear(256, 40) >> cs.relu >> nn.Linear(40, 3)
    params, x = model.init(0), normal(4, 256)
    params["linear_0.weight"][0] = 0
    small, packed = cs.quantize(model, params, format)
    assert [path for path in packed if packed[path] is not params[path]] == ["linear_0.weight"]
    original, blocks = params["linear_0.weight"], packed["linear_0.weight"]
    weights = unpacked(blocks, format)
    assert abs(weights - original).max() < 2.2 * abs(original).max() / 2 ** int(format[1])
    if format.endswith("0"):
        assert np.array_equal(blocks, gguf.quantize(original, gguf.GGMLQuantizationType[format.upper()]))
    assert_close(small(x, params=packed), model(x, params=params | {"linear_0.weight": weights}))


@pytest.fixture(scope="module")
def tied():
    table = cs.Load("table", f32[3000, 64])
    model = cs.trace(lambda ids: np.tanh(cs.gather(table(), ids)) @ table().T).named("model")
    return model, *cs.quantize(model, model.init(0), "q8_0")


def test_a_tied_table_is_never_unpacked_whole(tied):
    model, small, packed = tied
    compiled, ids = small.compile(i64[2], params=packed), np.array([7, 2999])
    plain = {"model.table": unpacked(packed["model.table"], "q8_0")}
    assert_close_after_rounding(compiled(ids), model(ids, params=plain))
    assert max(bytes_of_temporaries(compiled)) < 3000 * 64
    with pytest.raises(IndexError):
        compiled(np.array([0, 3000]))


@pytest.mark.parametrize("format", ["q4_k", "q5_0", "q6_k"])
def test_a_tied_table_is_held_once_and_its_rows_keep_their_bits(format):
    packed, ids = random_blocks(format, 300, count=512 // FORMATS[format].size), np.array([[7, -1, 33]])
    table = cs.Load("table", u8[packed.shape]) >> cs.dequantize(format=format)
    both = cs.trace(lambda ids, x: (cs.gather(table(), ids), x @ table().T))
    compiled = both.compile(i64[1, "n"], f32[1, 512], params={"table": packed})
    assert compiled(ids, normal(1, 512))[0].tobytes() == unpacked(packed, format)[ids].tobytes()
    assert sum(array.nbytes for array in compiled._machine._constants) < 1.2 * packed.nbytes


def test_weights_stay_packed_under_vmap(tied):
    _, small, packed = tied
    compiled, ids = cs.vmap(small).compile(i64[3, 2], params=packed), np.arange(6).reshape(3, 2)
    assert_close_after_rounding(compiled(ids), small(ids, params=packed))
    assert max(bytes_of_temporaries(compiled)) < 3000 * 64


def test_a_quantised_diagram_is_drawn_saved_and_loaded(tied, tmp_path):
    _, small, packed = tied
    assert "dequantize" in small.draw(None, i64[2], params=packed, depth=3).svg
    assert "view" in small.draw(None, i64[2], params=packed, depth=1, expand="dequantize").svg
    cs.save(small, tmp_path / "small.cospan", params=packed)
    again, stored = cs.load(tmp_path / "small.cospan")
    assert again == small
    assert np.array_equal(again(np.arange(3), params=stored), small(np.arange(3), params=packed))


def test_gradients_pass_through_packed_weights():
    model = nn.Linear(64, 2048, bias=False) >> cs.tanh >> cs.sum
    small, packed = cs.quantize(model, model.init(0), "q4_0")
    plain, x = {path: unpacked(blocks, "q4_0") for path, blocks in packed.items()}, normal(3, 64)
    compiled = cs.grad(small).compile(f32[3, 64], params=packed)
    assert_close(compiled(x), cs.grad(model)(x, params=plain))
    assert_close(cs.grad(small)(x, params=packed), compiled(x))
    assert max(bytes_of_temporaries(compiled)) < 2048 * 64


def test_adapters_train_on_packed_weights():
    model = nn.Linear(32, 32, name="up") >> cs.tanh >> nn.Linear(32, 2, name="down")
    small, packed = cs.quantize(model, model.init(0), "q4_0")
    adapted = nn.lora(small, ["up", "down"], rank=2)
    loss, data = adapted @ cs.Id() >> nn.mse_loss, (normal(8, 32), normal(8, 2))
    run = optim.fit(
        loss, data, optim.AdamW(0.03), params=adapted.init(0, params=packed), steps=40, progress=False
    )
    assert run.losses[-1] < run.losses[0] / 4
    assert np.array_equal(run.params["up.weight"], packed["up.weight"])


def test_a_row_of_any_scale_keeps_its_digits():
    packed, scales = random_blocks("q4_0", 9), np.array([[1e-25], [1e25], [0]], "f4")
    product = cs.trace(lambda x, w: x @ cs.dequantize(w, format="q4_0").T)
    compiled, x = product.compile(f32["m", 64], u8[packed.shape]), normal(3, 64) * scales
    for got, row in zip(compiled(x, packed), x):
        assert_close_after_rounding(got, unpacked(packed, "q4_0").astype("f8") @ row)
    x[:2, 40] = np.nan, np.inf
    assert not np.isfinite(compiled(x, packed)[:2]).any()


def test_packed_weights_in_loops_and_on_ragged_rows():
    layer = nn.Linear(32, 32, name="step")
    looped = cs.trace(lambda xs: cs.scan(lambda h, x: (np.tanh(layer(h + x)),) * 2, xs[0], xs)[1])
    rows = cs.Ragged.from_lengths(normal(5, 32), [2, 0, 3])
    for model, x in ((looped.typed(f32[5, 32]), normal(5, 32)), (layer >> cs.sum(axis=1), rows)):
        params = model.init(0)
        small, packed = cs.quantize(model, params, "q4_0")
        wanted = model(x, params=params | {"step.weight": unpacked(packed["step.weight"], "q4_0")})
        assert_close_after_rounding(small.compile(x, params=packed)(x), wanted)


@pytest.mark.frameworks
@pytest.mark.parametrize("format", ["q8_0", "q5_k"])
def test_unpacking_on_the_other_back_ends(format):
    import jax.numpy as jnp
    import onnxruntime
    import torch

    packed = random_blocks(format, 3)
    unpack, module = cs.trace(lambda w: cs.dequantize(w, format=format)).typed(u8[packed.shape]), {}
    session = onnxruntime.InferenceSession(cs.to_onnx(unpack).SerializeToString())
    exec(cs.to_python(unpack), module)
    function = [value for value in module.values() if callable(value)][-1]
    results = [unpack(torch.from_numpy(packed)), unpack(jnp.asarray(packed)), function(packed)]
    for got in results + session.run(None, {session.get_inputs()[0].name: packed}):
        np.testing.assert_array_equal(got, unpacked(packed, format))


def test_what_cannot_be_packed_is_refused():
    model = nn.Linear(32, 2, bias=False)
    with pytest.raises(cs.CheckError, match=r"one of q8_0.*'q3'"):
        cs.quantize(model, model.init(0), "q3")
    waiting = cs.trace(lambda x: model(x if x.ndim == 2 else x[None]))
    with pytest.raises(cs.CheckError, match="waits for its types"):
        cs.quantize(waiting, model.init(0))
    assert cs.quantize(waiting, model.init(0), "q8_0", f32[32])[1]["linear_0.weight"].dtype == np.uint8
    for value in (np.nan, 1e30):
        with pytest.raises(cs.CheckError, match=r"linear_0\.weight"):
            cs.quantize(model, {"linear_0.weight": np.full((2, 32), value, "f4")}, "q8_0")
    with pytest.raises(cs.CheckError, match="34-byte blocks"):
        cs.dequantize(np.zeros((2, 35), "u1"), format="q8_0")


def test_adapters_stay_floats():
    model = nn.lora(nn.Linear(32, 32, name="fc"), "fc", rank=32)
    _, packed = cs.quantize(model, model.init())
    assert [path for path, array in packed.items() if array.dtype == np.uint8] == ["fc.weight"]
