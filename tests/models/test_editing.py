"""Taps and patches against hooks on transformers' models, and adapters against PEFT's."""

import numpy as np
import pytest

import cospan as cs
from cospan import nn, optim

pytestmark = pytest.mark.frameworks

IDS = np.array([[3, 1, 4, 1, 5, 9], [2, 7, 1, 8, 2, 8]])
SIZES = {"vocab_size": 20, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2}
OPTIONS = {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None}
FAMILIES = {
    "gpt2": ({}, "transformer.", "h.1", "attn", ["c_attn", "c_proj"]),
    "llama": (
        {"num_key_value_heads": 2, "intermediate_size": 8},
        "",
        "model.layers.1",
        "self_attn",
        ["q_proj", "down_proj"],
    ),
}


class Pair:
    def __init__(self, name, folder):
        self.torch, self.transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
        options, self.prefix, self.block, attention, self.targets = FAMILIES[name]
        self.torch.manual_seed(0)
        config = self.transformers.AutoConfig.for_model(name, **SIZES, **OPTIONS, **options)
        self.transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        self.folder, self.attention, self.lm = folder, f"{self.block}.{attention}", cs.models.load(folder)
        self.output = f"{self.attention}.{'c_proj' if name == 'gpt2' else 'o_proj'}"

    def theirs(self, folder=None):
        load = self.transformers.AutoModelForCausalLM.from_pretrained
        return load(folder or self.folder, attn_implementation="eager").eval()

    def logits(self, model):
        return model(self.torch.from_numpy(IDS)).logits


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, tmp_path_factory):
    return Pair(request.param, tmp_path_factory.mktemp(request.param))


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach(), rtol=2e-4, atol=2e-4)


def test_taps_are_what_hooks_see(pair):
    theirs, hooked, paths = pair.theirs(), {}, [pair.block, pair.attention, f"{pair.block}.mlp"]
    for path in paths:
        theirs.get_submodule(pair.prefix + path).register_forward_hook(
            lambda _, __, y, path=path: hooked.update({path: y[0] if isinstance(y, tuple) else y})
        )
    result = theirs(pair.torch.from_numpy(IDS), output_attentions=True, use_cache=True)
    layer = result.past_key_values.layers[1]
    marks = {"pattern": result.attentions[1], "key": layer.keys, "value": layer.values}
    hooked |= {f"{pair.attention}.{name}": value for name, value in marks.items()}
    logits, seen = pair.lm.diagram.tap(*hooked)(IDS, params=pair.lm.params)
    close(logits, result.logits)
    for path, value in hooked.items():
        close(seen[path], value)


def test_a_patch_and_its_gradient(pair):
    theirs, path = pair.theirs(), f"{pair.block}.mlp"
    value = pair.torch.randn(2, 6, 16, requires_grad=True)
    theirs.get_submodule(pair.prefix + path).register_forward_hook(lambda *_: value)
    (loss := pair.logits(theirs).tanh().sum()).backward()
    ours = cs.value_and_grad(pair.lm.diagram.patch(path) >> cs.tanh >> cs.sum, wrt=1)
    total, gradients = ours(IDS, {path: value.detach().numpy()}, params=pair.lm.params)
    close(total, loss)
    close(gradients[path], value.grad)


@pytest.mark.parametrize("mark", ["heads", "pattern"])
def test_ablating_a_head(pair, mark):
    theirs, kept = pair.theirs(), np.float32([1, 0, 1, 1])
    columns = pair.torch.from_numpy(kept.repeat(4))
    theirs.get_submodule(pair.prefix + pair.output).register_forward_pre_hook(lambda _, xs: xs[0] * columns)
    edited = pair.lm.diagram.replace(
        {f"{pair.attention}.{mark}": cs.trace(lambda x: x * kept[:, None, None])}
    )
    close(edited(IDS, params=pair.lm.params), pair.logits(theirs))
    ids = pair.torch.from_numpy(IDS[:1])
    expected = theirs.generate(ids, max_new_tokens=4, do_sample=False, pad_token_id=0)[0, 6:].tolist()
    assert list(pair.lm.replace(diagram=edited).tokens(IDS[0], 4)) == expected


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*embedding")
@pytest.mark.parametrize("tables", [[], ["wte", "embed_tokens"]])
def test_adapters_go_to_peft_and_back(pair, tables, tmp_path):
    peft, torch = pytest.importorskip("peft"), pair.torch
    options = {
        "rank_pattern": {pair.targets[1]: 3},
        "alpha_pattern": {pair.targets[0]: 5},
        "use_rslora": True,
    }
    config = peft.LoraConfig(r=2, target_modules=pair.targets + tables, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(pair.theirs(), config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    adapted, params = nn.load_lora(tmp_path / "theirs", pair.lm.diagram, pair.lm.params)
    close(adapted(IDS, params=params), pair.logits(theirs))

    loss = cs.trace(
        lambda ids: nn.cross_entropy(adapted(ids)[:, :-1].reshape(-1, 20), ids[:, 1:].reshape(-1))
    )
    run = optim.fit(
        loss, [(IDS,)], optim.SGD(0.05), params=params, trainable="*.lora_*", steps=3, progress=False
    )
    optimizer, ids = (
        torch.optim.SGD([p for p in theirs.parameters() if p.requires_grad], 0.05),
        torch.from_numpy(IDS),
    )
    for ours in run.losses:
        optimizer.zero_grad()
        (value := theirs(ids, labels=ids).loss).backward()
        optimizer.step()
        close(ours, value)

    nn.save_lora(tmp_path / "ours", adapted, run.params)
    logits = adapted(IDS, params=run.params)
    close(logits, pair.logits(peft.PeftModel.from_pretrained(pair.theirs(), tmp_path / "ours").eval()))
    plain, merged = nn.merge_lora(adapted, run.params)
    pair.lm.replace(diagram=plain, params=merged).save(tmp_path / "merged")
    close(logits, pair.logits(pair.theirs(tmp_path / "merged")))
