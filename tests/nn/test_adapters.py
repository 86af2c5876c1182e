"""Low-rank adapters, against their formula."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import cospan as cs
from cospan import f32, nn, optim
from cospan.models.gpt2 import gpt2

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 4)).astype("f4")
IDS = np.array([[3, 1, 4, 1, 5]])


def trained(diagram, params, *types):
    """The parameters with adapters that are not at zero."""
    filled = diagram.init(1, *types, params=params)
    return {
        p: RANDOM.normal(0, 0.3, x.shape).astype(x.dtype) if "lora_B" in p else x for p, x in filled.items()
    }


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_an_adapter_adds_its_product_to_the_weight():
    net = nn.Linear(4, 3) >> cs.tanh >> nn.Linear(3, 2)
    base, adapted = net.init(0), nn.lora(net, "linear_0", rank=2, alpha=6)
    close(adapted(X, params=adapted.init(1, params=base)), net(X, params=base))
    params = trained(adapted, base)
    down, up = params["linear_0.lora_A.weight"], params["linear_0.lora_B.weight"]
    assert (down.shape, up.shape, len(params)) == ((2, 4), (3, 2), 6)
    expected = base | {"linear_0.weight": base["linear_0.weight"] + 3 * up @ down}
    close(adapted(X, params=params), net(X, params=expected))
    plain, merged = nn.merge_lora(cs.from_text(adapted.to_text()), params)
    assert plain == net
    assert merged.keys() == base.keys()
    close(merged["linear_0.weight"], expected["linear_0.weight"])


def waits(x):
    return x.reshape(*x.shape[:-1], x.shape[x.ndim - 1])


W, V = cs.Load("w", f32[4, 4]), cs.Load("v", f32[4, 4])
CASES = {
    "convolution": (nn.Conv1d(4, 3, 2, name="conv"), "conv", X.T[None]),
    "attention": (nn.Attention(4, 2), "attention_0", X),
    "recurrent": (nn.GRU(4, 3), "*", X),
    "traced": (cs.trace(lambda x: np.einsum("bi,oi->bo", x @ W(), V()) @ W().T), ["w", "v"], X),
    "sliced": (cs.trace(lambda x: x @ W()[:2].T + x @ W()[2:].T).named("two"), "two", X),
    "scaled": (cs.trace(lambda x: x @ (2 * W())), "w", X),
    "tied": (gpt2(11, 8, 8, 2, 1), ["lm_head", "c_attn"], IDS),
    "shared": ((layer := nn.Linear(4, 4, name="fc")) >> layer, "fc", X),
    "waiting": (nn.Linear(4, 4) >> cs.trace(waits) >> nn.Linear(4, 4), "linear_1", X),
}


@pytest.mark.parametrize("name", CASES)
def test_merging_and_saving_keep_the_results(name, tmp_path):
    net, patterns, x = CASES[name]
    base, adapted = net.init(0), nn.lora(net, patterns, rank=2)
    close(adapted(x, params=adapted.init(1, params=base)), net(x, params=base))
    params = trained(adapted, base)
    y = adapted(x, params=params)
    assert np.abs(y - net(x, params=base)).max() > 1e-3
    plain, merged = nn.merge_lora(adapted, params, x)
    close(plain(x, params=merged), y)
    assert merged.keys() == plain.check(x).params.keys()
    assert merged.keys() == base.keys() or name in ("traced", "scaled", "tied")
    assert not any("lora" in path for path in merged)
    nn.save_lora(tmp_path, adapted, params, x)
    again, loaded = nn.load_lora(tmp_path, net.typed(x), base)
    close(again(x, params=loaded), y)


def test_an_imported_layer_gets_an_adapter_and_can_be_tapped():
    net = nn.Linear(4, 3, name="fc") >> cs.relu >> nn.Linear(3, 2, name="out")
    imported, base = cs.from_onnx(cs.to_onnx(net, f32["b", 4], params=net.init(0)))
    close(imported.tap("fc")(X, params=base)[1]["fc"], net["fc"](X, params=base))
    adapted = nn.lora(imported, "fc", rank=2)
    params = trained(adapted, base)
    close(adapted(X, params=params), nn.lora(net, "fc", rank=2)(X, params=params))


def test_refusals(tmp_path):
    net = nn.LayerNorm(4, name="norm") >> nn.Linear(4, 3, name="fc")
    adapted = nn.lora(net, "fc", rank=2)
    with pytest.raises(cs.CheckError, match="nothing at 'norm' multiplies by a weight"):
        nn.lora(net, "norm")
    with pytest.raises(cs.CheckError, match="has an adapter already"):
        nn.lora(adapted, "fc")
    with pytest.raises(cs.CheckError, match="finds no adapter"):
        nn.merge_lora(net, net.init(0))
    nn.save_lora(tmp_path, adapted, adapted.init(0))
    with pytest.raises(cs.CheckError, match=r"of another model: 'fc.lora_B.weight' is \(3, 2\) there"):
        nn.load_lora(tmp_path, nn.Linear(4, 5, name="fc"), {})
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "use_dora": true}')
    with pytest.raises(cs.FormatError, match="use_dora"):
        nn.load_lora(tmp_path, net, {})


def test_only_what_is_trainable_changes_and_is_saved(tmp_path):
    net = nn.lora(nn.Linear(4, 4, name="fc"), "fc", rank=2)
    loss, start, path = net @ cs.Id() >> nn.mse_loss, net.init(3), tmp_path / "run"

    def fit(steps, **options):
        options = {"params": start, "trainable": "*.lora_*", "progress": False} | options
        return optim.fit(loss, (X, X), optim.AdamW(0.05), steps=steps, **options)

    fit(3, checkpoint=path)
    assert not [key for key in load_file(path) if "/" in key and "lora" not in key]
    run, straight = fit(6, checkpoint=path), fit(6)
    assert run.losses[-1] < run.losses[0]
    assert run.params["fc.weight"] is start["fc.weight"]
    np.testing.assert_array_equal(run.params["fc.lora_B.weight"], straight.params["fc.lora_B.weight"])
    with pytest.raises(cs.CheckError, match="pass the params= that it started from"):
        fit(9, checkpoint=path, params=None)
    with pytest.raises(cs.CheckError, match=r"no parameter has the path '\*\.lara_A'"):
        fit(1, trainable="*.lara_A")


def test_a_weight_that_is_unpacked_gets_an_adapter():
    unpacked = cs.Load("codes", cs.i8[3, 4]) @ cs.Load("scale", f32[3, 1]) >> cs.multiply
    net = (cs.Id() @ unpacked.named("packed") >> cs.linear(inputs=2)).named("fc")
    base = {
        "fc.packed.codes": RANDOM.integers(-9, 9, (3, 4), "i1"),
        "fc.packed.scale": np.full((3, 1), 0.1, "f4"),
    }
    adapted = nn.lora(net, "fc", rank=2)
    params = trained(adapted, base)
    weight = 0.1 * base["fc.packed.codes"] + params["fc.lora_B.weight"] @ params["fc.lora_A.weight"]
    close(adapted(X, params=params), X @ weight.T)
    plain, merged = nn.merge_lora(adapted, params)
    assert list(merged) == ["fc.weight"]
    close(plain(X, params=merged), X @ weight.T)
