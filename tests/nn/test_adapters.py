"""Low-rank adapters, against their formula."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import cospan as cs
from cospan import f32, nn, optim
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.ir.program import nodes_of
from cospan.models.gpt2 import gpt2

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 4)).astype("f4")
IDS = np.array([[3, 1, 4, 1, 5]])


def trained(diagram, params, *types):
    """The parameters with adapters that are not at zero."""
    filled = diagram.init(1, *types, params=params)
    zeros = {path: x for path, x in filled.items() if "lora" in path and not x.any()}
    return filled | {path: RANDOM.normal(0, 0.3, x.shape).astype(x.dtype) for path, x in zeros.items()}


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


def looped(x):
    w = W()
    return cs.scan(lambda h, row: (h := np.tanh(w @ h + row), h), x[0], x)[1]


def layers(x):
    return cs.scan(lambda h, w: (np.tanh(h @ w.T), None), x, cs.Load("stack", f32[3, 4, 4])())[0]


def branched(x):
    w = W()
    return cs.cond(x.sum() > -100, lambda: x @ w, lambda: x)


APART = ("traced", "scaled", "tied", "tied embedding", "two ways", "table and head")
"""Where merging makes new parameters."""
CASES = {
    "convolution": (nn.Conv1d(4, 3, 2, name="conv"), "conv", X.T[None]),
    "attention": (nn.Attention(4, 2), "attention_0", X),
    "recurrent": (nn.GRU(4, 3), "*", X),
    "traced": (cs.trace(lambda x: np.einsum("bi,oi->bo", x @ W(), V()) @ W().T), ["w", "v"], X),
    "sliced": (cs.trace(lambda x: x @ W()[:2].T + x @ W()[2:].T).named("two"), "two", X),
    "scaled": (cs.trace(lambda x: x @ (2 * W())), "w", X),
    "tied": (gpt2(11, 8, 8, 2, 1), ["lm_head", "c_attn"], IDS),
    "shared": ((layer := nn.Linear(4, 4, name="fc")) >> layer, "fc", X),
    "embedding": (nn.Embedding(7, 4, name="table"), "table", IDS),
    "tied embedding": (gpt2(11, 8, 8, 2, 1), ["wte", "wpe"], IDS),
    "indexed": (cs.trace(lambda ids: cs.Load("t", f32[7, 4])()[ids]), "t", IDS),
    "captured by a loop": (cs.trace(looped), "w", X),
    "two ways": (cs.trace(lambda x: looped(x) @ W()), "w", X),
    "table and head": (cs.trace(lambda ids: cs.gather(W(), ids % 4) @ W()), "w", IDS),
    "stacked": (cs.trace(layers), "stack", X),
    "passed to a layer": (cs.Id() @ W >> cs.trace(lambda x, w: x @ w.T).named("apply"), "w", X),
    "branch": (cs.trace(branched), "w", X),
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
    assert merged.keys() == base.keys() or name in APART
    assert not any("lora" in path for path in merged)
    nn.save_lora(tmp_path, adapted, params, x)
    again, loaded = nn.load_lora(tmp_path, net.typed(x), base)
    close(again(x, params=loaded), y)


def load(*shape):
    return cs.Load("w", cs.f64[shape])()


def in_loop(x):
    w = load(13, 11)
    return cs.while_loop(lambda h: h.sum() < 1e9, lambda h: h @ w.T @ w / 30, x, max_steps=2)


F64 = {"dtype": cs.f64}
FACTORED = {
    "convolution": (nn.Conv2d(11, 13, 2, stride=2, padding=1, **F64), (2, 11, 3, 3)),
    "grouped": (nn.Conv1d(22, 26, 2, groups=2, **F64), (2, 22, 3)),
    "transposed": (nn.ConvTranspose1d(13, 11, 2, stride=2, **F64), (2, 13, 3)),
    "transposed in groups": (nn.ConvTranspose1d(26, 22, 2, 2, 1, groups=2, **F64), (2, 26, 3)),
    "gru": (nn.GRU(11, 13, **F64), (2, 3, 11)),
    "cut": (cs.trace(lambda x: x @ load(26, 11)[:13].T), (2, 11)),
    "einsum": (cs.trace(lambda x: np.einsum("oi,bti->tob", load(13, 11), x)), (2, 3, 11)),
    "rows": (cs.trace(lambda x: load(13, 11)[(x > 0).astype(int)]), (2, 3)),
    "stack": (cs.trace(lambda x: cs.scan(lambda h, w: (h, x @ w.T), x, load(3, 13, 11))[1]), (2, 11)),
    "experts": (cs.trace(lambda x: load(3, 13, 11)[(x[:, 0] > 0).astype(int)] @ x[..., None]), (4, 11)),
    "while": (cs.trace(in_loop), (2, 11)),
}


@pytest.mark.parametrize("name", FACTORED)
def test_the_gradient_of_an_adapter_needs_none_of_its_weight(name):
    net, shape = FACTORED[name]
    x, net = RANDOM.normal(size=shape), net.typed(cs.f64[shape]).named("net")
    loss = nn.lora(net, "net", rank=2, alpha=3) >> cs.sin >> cs.sum
    params = trained(loss, {})
    grad = cs.grad(loss, wrt="params", frozen=[path for path in params if "lora" not in path])
    grads = grad(x, params=params)
    assert sum(g.size for g in grads.values()) < sum(value.size for value in params.values()) / 2
    move = {path: RANDOM.normal(size=g.shape) for path, g in grads.items()}
    low, high = (loss(x, params=params | {p: params[p] + h * move[p] for p in move}) for h in (-1e-6, 1e-6))
    close(sum(np.vdot(grads[path], move[path]) for path in move), (high - low) / 2e-6)
    sizes = {value.size for path, value in params.items() if "lora" not in path and value.ndim > 1}
    made = nodes_of(lower(check(grad.graph, [cs.f64[shape]])))
    kinds = ("matmul", "scatter")
    assert not {math.prod(n.types[0].shape) for n in made if n.op.kind in kinds} & {*sizes, 13 * 11}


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
