"""Each family of decoders against transformers, on tiny random models."""

import json
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

import cospan as cs
from cospan.models.experts import mixture
from cospan.models.registry import FAMILIES

SIZES = {
    "vocab_size": 50,
    "max_position_embeddings": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}
LONG = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}
SLIDING = {"sliding_window": 4, "use_sliding_window": True}
GEMMA = {"sliding_window": 4, "head_dim": 6, "query_pre_attn_scalar": 5, "final_logit_softcapping": 3.0}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
CASES = {
    "mistral": {"sliding_window": 4, "head_dim": 6},
    "qwen2": SLIDING | {"max_window_layers": 1, "rope_scaling": YARN},
    "qwen3": {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.0},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {
        "sliding_window": 6,
        "partial_rotary_factor": 0.5,
        "rope_scaling": LONG,
        "original_max_position_embeddings": 12,
    },
    "olmo2": {},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.5,
        "logits_scaling": 2,
        "mlp_bias": True,
    },
    "smollm3": SLIDING | {"no_rope_layer_interval": 2},
    "mixtral": {"num_local_experts": 5, "intermediate_size": 64, "sliding_window": 4},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
}


def write_random(folder, config):
    """With the config as a publisher writes it. The weights are large enough for any mistake to show."""
    (folder / "config.json").write_text(json.dumps(config))
    types = FAMILIES[config["model_type"]](cs.models.Config(config)).diagram.check().params
    random = np.random.default_rng(0)
    params = {
        path: random.normal(len(t.shape) == 1 and "norm" in path, 0.3, t.shape).astype(np.float32)
        for path, t in types.items()
    }
    save_file(params, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_like_transformers(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    # The config in its current form, and each expert's matrices apart.
    theirs.save_pretrained(folder / "again")
    ids = np.random.default_rng(1).integers(0, 50, (2, 20))
    for model, length in ((cs.models.load(folder / "again"), 9), (cs.models.load(folder), 20)):
        expected = theirs(torch.tensor(ids[:, :length])).logits.detach()
        np.testing.assert_allclose(model.diagram(ids[:, :length], params=model.params), expected, atol=2e-4)
    written = list(model.tokens(ids[0, :7].tolist(), 12))
    expected = theirs.generate(torch.tensor(ids[:1, :7]), max_new_tokens=12, use_cache=False)
    assert written == expected[0, 7:].tolist()
    assert model.why_uncached is None


@pytest.mark.frameworks
@pytest.mark.parametrize("kind", CASES)
def test_logits_and_greedy_tokens(tmp_path, kind):
    assert_like_transformers(write_random(tmp_path, {"model_type": kind} | SIZES | CASES[kind]))


@pytest.mark.slow
def test_a_cache_grows_without_a_second_copy(tmp_path):
    sizes = SIZES | {"num_hidden_layers": 8, "head_dim": 256, "max_position_embeddings": 512}
    model = cs.models.load(write_random(tmp_path, {"model_type": "mistral"} | sizes))
    ids = [i % 50 for i in range(300)]
    list(model.tokens(ids[:2], 1))
    tracemalloc.start()
    try:
        for length in (*range(16, 270, 16), 270):  # Short turns, each of which goes on from the last.
            written = list(model.tokens(ids[:length], 1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert written == [model.diagram(np.array([ids[:270]]), params=model.params)[0, -1].argmax()]
    assert peak < 1.4 * sum(x.nbytes for x in model._runner()._idle[0].compiled.state[0].values())


def test_a_cache_in_halves_rounds_the_logits_a_little(tmp_path):
    folder, ids = write_random(tmp_path, {"model_type": "olmo2"} | SIZES), list(range(20))
    model = cs.models.load(folder, cache_dtype="f16")
    with model._runner().writing([ids[:-1]], 2) as following:
        logits = [following([ids[:-1]])[0], following([ids])[0]]
    assert {field.dtype.name for field in model._runner()._idle[0].compiled.state[0].values()} == {"float16"}
    np.testing.assert_allclose(logits, model.diagram(np.array([ids]), params=model.params)[0, -2:], atol=0.02)
    with pytest.raises(cs.CospanError, match="cache_dtype is a float"):
        cs.models.load(folder, cache_dtype="i8")


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("qwen2", {"use_mrope": True}, "use_mrope"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types='linear_attention'"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types .* 2 entries"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("olmo2", {"clip_qkv": 8}, "clip_qkv"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("granite", {"rope_scaling": YARN | {"finetuned": True}}, "finetuned"),
        ("phi3", {"rope_scaling": LONG}, "short_factor .* 4 entries"),
    ],
)
def test_options_that_are_not_implemented_are_refused_by_name(tmp_path, kind, change, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | SIZES | change))
    with pytest.raises(cs.CospanError, match=message):
        cs.models.load(tmp_path)


def test_a_family_of_a_users(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mine", None)
    cs.models.register("mine", lambda c: cs.models.Transformer(logit_scale=c.get("heat", float)).decoder(c))
    config, ids = {"model_type": "mine", "heat": 2} | SIZES, np.array([[1, 2, 3]])
    mine = cs.models.load(write_random(tmp_path, config))
    plain = cs.models.families.llama(cs.models.Config(SIZES)).diagram
    np.testing.assert_allclose(mine.diagram(ids, params=mine.params), 2 * plain(ids, params=mine.params))
    with pytest.raises(cs.CospanError, match="sets cold"):
        write_random(tmp_path, config | {"cold": 1})
    cs.models.register("mine", lambda config: cs.relu)
    with pytest.raises(cs.CospanError, match=r"must give a cs\.models\.Decoder"):
        cs.models.load(tmp_path)


@pytest.mark.parametrize("hidden", [8, 128])  # Tokens are grouped by large experts alone.
def test_only_the_chosen_experts_are_computed(hidden):
    mlp = mixture(32, hidden, 12, 3, cs.silu, rescale=False).typed(cs.f32["b", "t", 32])
    params = {path: 10 * weight for path, weight in mlp.init().items()}
    x = np.random.default_rng(0).normal(size=(2, 1, 32)).astype("float32")
    expected = mlp(x, params=params)
    chosen = np.argsort(x @ params["mlp.gate.weight"].T)[..., -3:]
    for name in ("gate_up_proj", "down_proj"):
        params[f"mlp.experts.{name}"][np.setdiff1d(range(12), chosen)] = np.nan
    np.testing.assert_allclose(mlp.compile(params=params)(x), expected, rtol=1e-4, atol=1e-4)


class Numbers:
    def encode(self, text):
        return list(map(int, text.split()))

    def decode(self, ids):
        return "".join(f" {id}" for id in ids)


@pytest.mark.parametrize("kind", ["phi3", "mixtral"])
def test_a_batch_writes_what_the_whole_model_would(tmp_path, kind):
    """Phi-3's texts get long, and so change their frequencies, at different steps."""
    model = cs.models.load(write_random(tmp_path, {"model_type": kind} | SIZES | CASES[kind]))
    model.tokenizer = cs.models.LanguageModel(model.diagram, model.params, Numbers()).tokenizer
    prompts = [" ".join(map(str, range(length))) for length in (10, 14, 2)]
    for prompt, text in zip(prompts, model.generate(prompts, 5), strict=True):
        *ids, last = Numbers().encode(prompt + text)
        assert len(ids) == len(prompt.split()) + 4
        assert model.diagram(np.array([ids]), params=model.params)[0, -1].argmax() == last
