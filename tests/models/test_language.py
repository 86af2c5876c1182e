"""Loading and generation, on tiny checkpoints written here."""

import json
import signal
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import cospan as cs
from cospan.models.config import Config
from cospan.models.generation import in_batches, until
from cospan.models.registry import FAMILIES
from cospan.models.sampling import Sampler

GPT2 = {"model_type": "gpt2", "vocab_size": 256, "n_positions": 700, "n_embd": 16, "n_head": 2, "n_layer": 2}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "max_position_embeddings": 700,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}


def write_model(folder, config, dtype=np.float32, shards=1):
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    diagram = FAMILIES[config["model_type"]](Config(config)).diagram
    random = np.random.default_rng(0)
    params = {
        path: (0.5 * random.standard_normal(t.shape)).astype(dtype)
        for path, t in diagram.check().params.items()
    }
    files = {
        path: f"part{i % shards}.safetensors" if shards > 1 else "model.safetensors"
        for i, path in enumerate(params)
    }
    for name in set(files.values()):
        save_file(
            {path: params[path] for path in params if files[path] == name}, folder / name, {"format": "pt"}
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cs.models.load(write_model(tmp_path_factory.mktemp("gpt2"), GPT2))


def assert_greedy(model, prompt, count):
    """Each token from the cached step is a best one by the interpreter, which sees the whole text."""
    written = list(model.tokens(prompt, count))
    logits = model.diagram(np.array([prompt + written[:-1]]), params=model.params)[0, len(prompt) - 1 :]
    np.testing.assert_allclose(logits[np.arange(count), written], logits.max(-1), atol=1e-3)


@pytest.mark.parametrize(("length", "count"), [(1, 400), (600, 101)])
def test_the_cache_grows_and_long_prompts_go_in_parts(tiny, length, count):
    assert_greedy(tiny, np.random.default_rng(1).integers(0, 256, length).tolist(), count)


def test_a_sharded_bf16_llama(tmp_path):
    model = cs.models.load(write_model(tmp_path, LLAMA, ml_dtypes.bfloat16, shards=3))
    assert model.signature.outputs == (cs.f32["b", "t", 256],)
    assert_greedy(model, [5, 6, 7], 40)


def test_streams_do_not_disturb_each_other_and_join_to_the_text(tiny):
    alone = [list(tiny.tokens([first], 20)) for first in (1, 2)]
    assert list(map(list, zip(*zip(tiny.tokens([1], 20), tiny.tokens([2], 20))))) == alone
    options = {"temperature": 50.0, "seed": 3}  # Random bytes, so characters span tokens or are broken.
    assert tiny.generate("a", 200, **options) == tiny.decode(tiny.tokens(tiny.encode("a"), 200, **options))
    assert tiny.generate("a", 20, **options) != tiny.generate("a", 20, temperature=50.0, seed=4)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
def test_ctrl_c_stops_generation_and_leaves_the_model_usable(tiny):
    before = tiny.generate("Once", 9, ignore_eos=True)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 1)  # Again, if a callback of gc swallows it.
            while True:
                tiny.generate("Once", 600, ignore_eos=True)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert tiny.generate("Once", 9, ignore_eos=True) == before


def test_generation_stops_at_the_end_token(tiny, tmp_path):
    written = list(tiny.tokens([1], 30))
    model = cs.models.load(write_model(tmp_path, GPT2 | {"eos_token_id": written[-1]}))
    assert list(model.tokens([1], 30)) == written[: written.index(written[-1])]
    assert list(model.tokens([1], 30, ignore_eos=True)) == written


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ("a" * 701, {}, "701 tokens, past the model's context of 700"),
        ("a" * 690, {}, "at most 11 new ones fit"),
        ("a", {"max_new_tokens": -1}, "max_new_tokens"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"chat": True}, "no chat template"),
        ([1, 2], {}, "a prompt is text"),
        (["a", ""], {}, "empty"),
        ("a", {"stop": ""}, "stop is a text"),
        ("a", {"min_p": 2}, "min_p is a number from 0 to 1"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty is a number above 0"),
    ],
)
def test_bad_requests(tiny, prompt, options, message):
    with pytest.raises(cs.CospanError, match=message):
        tiny.generate(prompt, **options)


@pytest.mark.parametrize("ids", [[-1], [256], [1.5], [[1]]])
def test_ids_outside_the_vocabulary_are_refused(tiny, ids):
    with pytest.raises(cs.CospanError, match="integers from 0 to 255"):
        tiny.tokens(ids)


def test_sampling_filters():
    logits = np.log(np.float32([0.1, 0.4, 0.3, 0.2]))

    def kept(**options):
        tokens, probabilities = Sampler(
            **dict.fromkeys(["temperature", "top_k", "top_p", "seed"]) | options
        ).choices(logits)
        return dict(zip(tokens.tolist(), probabilities))

    assert kept(top_k=2) == pytest.approx({1: 4 / 7, 2: 3 / 7})
    assert kept(top_p=0.75) == pytest.approx({1: 4 / 9, 2: 3 / 9, 3: 2 / 9})
    assert kept(temperature=0.5) == pytest.approx({0: 1 / 30, 1: 16 / 30, 2: 9 / 30, 3: 4 / 30})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"rope_scaling": {"rope_type": "axial", "factor": 2.0}}, "axial"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_size": "16"}, "positive integer"),
        ({"intermediate_size": 32}, r"to be f32\[32, 16\], but it is f32\[24, 16\]"),
        ({"num_hidden_layers": 3}, "missing"),
        ({"num_hidden_layers": 1}, "no place for"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(tmp_path, change, message):
    (write_model(tmp_path, LLAMA) / "config.json").write_text(json.dumps(LLAMA | change))
    with pytest.raises(cs.CospanError, match=message):
        cs.models.load(tmp_path)


def test_files_as_users_save_them(tmp_path):
    config = write_model(tmp_path, GPT2) / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + json.dumps(GPT2, indent=2).replace("\n", "\r\n").encode())
    assert cs.models.load(str(tmp_path)).context == 700
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(cs.FormatError, match="truncated"):
        cs.models.load(tmp_path)
    with pytest.raises(cs.CospanError, match="no folder"):
        cs.models.load(tmp_path / "absent")


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "options",
    [
        {"attention_bias": True, "mlp_bias": True, "head_dim": 8},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
            "head_dim": 16,
        },
    ],
)
def test_llama_options_against_transformers(tmp_path, options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, ids = cs.models.load(write_model(tmp_path, LLAMA | options)), np.arange(60)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(model.diagram(ids, params=model.params), expected, atol=1e-4)


def test_a_language_model_does_not_embed(tiny):
    with pytest.raises(cs.CospanError, match="load an encoder"):
        tiny.embed(["a"])


def with_weights(folder, change):
    weights = change(load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return cs.models.load(folder)


def test_a_stored_head_is_used_whatever_the_config_says(tiny, tmp_path):
    def logits(model):
        return model.diagram(np.array([[1, 2]]), params=model.params)

    write_model(tmp_path, GPT2)
    same = with_weights(tmp_path, lambda w: w | {"lm_head.weight": w["wte.weight"]})
    assert list(same.params) == list(tiny.params)
    other = with_weights(tmp_path, lambda w: w | {"lm_head.weight": -w["wte.weight"]})
    np.testing.assert_allclose(logits(other), -logits(tiny), atol=1e-5)
    write_model(tmp_path, GPT2)
    alone = with_weights(tmp_path, lambda w: {k.replace("wte", "lm_head"): v for k, v in w.items()})
    np.testing.assert_allclose(logits(alone), logits(tiny), atol=1e-5)


def test_generation_follows_the_weights_and_the_diagram_is_read_only(tmp_path):
    model = cs.models.load(write_model(tmp_path, GPT2))
    assert_greedy(model, [1, 2], 3)
    with pytest.raises(ValueError, match="read-only"):
        model.params["ln_f.weight"] *= -1
    model.params["ln_f.weight"] = -model.params["ln_f.weight"]
    assert_greedy(model, [1, 2], 3)
    model.params["ln_f.weight"] *= -1
    assert_greedy(model, [1, 2], 3)
    with pytest.raises(AttributeError):
        model.diagram = model.diagram >> cs.negative


@pytest.mark.parametrize(("count", "expected"), [(3, "語"), (4, "語\ufffd"), (6, "語だ")])
def test_text_that_goes_on_from_byte_tokens(tmp_path, count, expected):
    write_model(tmp_path, GPT2)
    pieces = tokenizers.models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(pieces)
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = cs.models.load(tmp_path)
    model.tokens = lambda *args, **options: iter("語だ".encode()[:count])
    assert model.generate("日本") == expected


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"num_beams": 4}, "num_beams=4 .* temperature=0"),
        ({"stop_strings": ["a"]}, "stop_strings"),
        ({"eos_token_id": "2"}, "needs token ids"),
        ({"bad_words_ids": [[256]]}, "needs token ids"),
        ([], "must hold an object"),
    ],
)
def test_generation_settings_that_cannot_be_followed_are_refused(tmp_path, rules, message):
    (write_model(tmp_path, GPT2) / "generation_config.json").write_text(json.dumps(rules))
    with pytest.raises(cs.CospanError, match=message):
        cs.models.load(tmp_path).generate("a")


@pytest.mark.frameworks
def test_generation_settings_against_transformers(tiny, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    plain = list(tiny.tokens([1], 30))
    write_model(tmp_path, GPT2 | {"eos_token_id": plain[2]})
    for rules in [
        {},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"eos_token_id": plain[:2], "min_length": 6},
        {"eos_token_id": plain[:2], "min_length": 20, "min_new_tokens": 4},
        {"suppress_tokens": plain[1:3], "begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[1:3], plain[-1:]]},
        {"sequence_bias": [[plain[:2], -50.0], [[7], 2.0]]},
        {"forced_bos_token_id": 9, "forced_eos_token_id": 8, "begin_suppress_tokens": [*range(128)]},
    ]:
        (tmp_path / "generation_config.json").write_text(json.dumps(rules))
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        expected = theirs.generate(torch.tensor([[1]]), max_new_tokens=30)[0, 1:].tolist()
        expected = [id for id in expected if id not in rules.get("eos_token_id", ())]
        assert list(cs.models.load(tmp_path).tokens([1], 30)) == expected, rules


@pytest.mark.parametrize("options", [{}, {"temperature": 3.0, "seed": 1, "stop": ["e", "\ufffd\ufffd"]}])
def test_a_batch_gives_what_each_prompt_gives_alone(tiny, options):
    prompts = ["a" * 300, "Once", "b", "upon a time" * 20]
    assert tiny.generate(prompts, 260, **options) == [tiny.generate(each, 260, **options) for each in prompts]
    assert len(set(tiny.generate(["a"] * 34, 8, temperature=50.0, seed=0))) == 34
    assert tiny.generate([]) == []


def test_a_long_prompt_does_not_pad_the_short_ones():
    texts = [SimpleNamespace(ids=[0] * length) for length in (9, 400, 5, 8, 410, 7)]
    lengths = [[len(text.ids) for text in batch] for batch in in_batches(texts, 3, 100)]
    assert lengths == [[5, 7, 8], [9], [400, 410]]


def test_a_stop_text_may_span_pieces():
    assert list(until(iter(["ab", "c<", "x<", "/", "s>d"]), ["</s>", "zz"])) == ["ab", "c", "<x"]
    assert "".join(until(iter(["a<", "/"]), ["</s>"])) == "a</"


def test_a_text_goes_on_from_the_cache_of_the_one_before(tiny):
    first = [*range(50), *tiny.tokens([*range(50)], 10)]
    cache = max(tiny._runner()._idle, key=lambda cache: cache.shared_with(first))
    compiled, read = cache.compiled, []
    cache.compiled = lambda ids, *rest: read.append(ids.size) or compiled(ids, *rest)
    try:
        assert_greedy(tiny, [*first, 1, 2, 3], 2)
        assert_greedy(tiny, [*first[:20], 9], 1)
    finally:
        cache.compiled = compiled
    assert read == [4, 1, 1]


def test_an_edited_model_generates_with_a_cache(tiny):
    edited = tiny.replace(diagram=tiny.diagram.replace({"h.0.mlp": lambda old: old >> cs.negative}))
    assert_greedy(edited, [1, 2], 40)
    assert edited.why_uncached is None and edited.generate("a") != tiny.generate("a")
    with pytest.raises(cs.CheckError, match=r"no parameter 'ln_f\.wieght'"):
        tiny.replace(params={"ln_f.wieght": 1.0})


def test_an_edited_pattern_keeps_the_cache(tiny):
    one_head = cs.trace(lambda pattern: pattern * np.float32([1, 0])[:, None, None])
    edited = tiny.replace(diagram=tiny.diagram.replace({"h.0.attn.pattern": one_head}))
    assert_greedy(edited, [1, 2], 40)
    assert edited.why_uncached is None


def test_adapters_are_saved_merged(tiny, tmp_path):
    diagram, ids = cs.nn.lora(tiny.diagram, "h.*.attn.c_attn", rank=2, alpha=4), np.array([[1, 2, 3]])
    adapters = {path: x + 0.3 for path, x in diagram.init(0).items() if path not in tiny.params}
    tuned = tiny.replace(diagram=diagram, params=adapters)
    tuned.save(tmp_path)
    again = cs.models.load(tmp_path)
    expected = diagram(ids, params=tuned.params)
    np.testing.assert_allclose(again.diagram(ids, params=again.params), expected, atol=1e-4)


def test_tokenizers_that_users_bring(tiny, tmp_path):
    folder = write_model(tmp_path, GPT2)
    for tokenizer in tiny.tokenizer, folder, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")):
        own = cs.models.LanguageModel(tiny.diagram, tiny.params, tokenizer=tokenizer)
        assert own.encode("é a") == tiny.encode("é a") and own.decode(own.encode("é a")) == "é a"
    assert own.context == 700 and own.generate("Once") == tiny.generate("Once")


def test_saving_keeps_weights_and_refuses_other_edits(tiny, tmp_path):
    same = tiny.diagram.replace({"h.0.mlp": lambda old: old >> cs.Id()})
    tuned = tiny.replace(diagram=same, params={"ln_f.bias": tiny.params["ln_f.bias"] + 1})
    tuned.save(tmp_path / "tuned")
    again = cs.models.load(tmp_path / "tuned")
    np.testing.assert_equal(again.params, tuned.params)
    assert again.encode("é") == tiny.encode("é")
    with pytest.raises(cs.CospanError, match=r"cannot express this edit, which first differs at h\.1"):
        tiny.replace(diagram=tiny.diagram.replace({"h.1.mlp": lambda old: old >> cs.relu})).save(
            tmp_path / "no"
        )
    assert not (tmp_path / "no").exists()
    with pytest.raises(cs.CospanError, match=r"use cs\.save"):
        cs.models.LanguageModel(tiny.diagram, tiny.params).save(tmp_path / "no")


@pytest.mark.frameworks
def test_saving_batches_and_options_against_transformers(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = cs.models.load(write_model(tmp_path, LLAMA | {"torch_dtype": "bfloat16"}, ml_dtypes.bfloat16))
    model = model.replace(params={"model.norm.weight": np.linspace(1, 2, 16, dtype="f4")})
    model.save(tmp_path / "saved")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path / "saved", padding_side="left", pad_token="!"
    )
    prompts = ["Once upon", "a", "time"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True, return_token_type_ids=False)
    expected = theirs.generate(**batch, max_new_tokens=12, eos_token_id=None)[:, 9:]
    assert model.generate(prompts, 12) == [model.decode(ids) for ids in expected.tolist()]

    def written(**options):
        return theirs.generate(torch.tensor([[7, 8]]), max_new_tokens=40, eos_token_id=None, **options)[
            0, 2:
        ].tolist()

    assert (
        list(model.tokens([7, 8], 40, repetition_penalty=1.7)) == written(repetition_penalty=1.7) != written()
    )
    stop = next(letter for letter in model.decode(written())[3:] if letter.isascii() and letter.isalnum())
    assert list(model.tokens([7, 8], 40, stop=stop)) == written(stop_strings=stop, tokenizer=tokenizer)
    logits = torch.randn(1, 99, generator=torch.Generator().manual_seed(0))
    kept = transformers.MinPLogitsWarper(0.2)(None, logits / 0.7).softmax(-1)[0].numpy()
    tokens, probabilities = Sampler(0.7, None, None, None, min_p=0.2).choices(logits[0].numpy())
    np.testing.assert_allclose(np.bincount(tokens, probabilities, 99), kept, atol=1e-6)
