"""GGUF files that the gguf package writes, against llama.cpp and against the same weights unpacked."""

import json
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import cospan as cs
from tests.api.test_quantizing import random_blocks

Type = gguf.GGMLQuantizationType
IDS = np.random.default_rng(1).integers(0, 40, 14)
WINDOW = {"attention.sliding_window": 4}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
HEAD_NORMS, POST_NORMS = "attn_q_norm attn_k_norm", "post_attention_norm post_ffw_norm"
CASES = {
    "llama": ({"rope.freq_base": 50.0}, "output rope_freqs"),
    "qwen2": (YARN, "attn_q.bias attn_k.bias attn_v.bias"),
    "qwen3": ({"attention.key_length": 32, "attention.value_length": 32}, HEAD_NORMS),
    "gemma2": (WINDOW | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}, POST_NORMS),
    "gemma3": (
        WINDOW | {"block_count": 6, "rope.freq_base": 30.0, "rope.scaling.factor": 8.0},
        f"{HEAD_NORMS} {POST_NORMS}",
    ),
    "phi3": (
        {
            "rope.dimension_count": 12,
            "rope.scaling.attn_factor": 1.2,
            "rope.scaling.original_context_length": 256,
        },
        "output rope_factors_short rope_factors_long",
    ),
    "olmo2": ({}, f"output {HEAD_NORMS} {POST_NORMS}"),
    "granite": (
        {"embedding_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.1, "logit_scale": 2.0},
        "attn_q.bias attn_k.bias attn_v.bias attn_output.bias",
    ),
    "smollm3": ({"block_count": 4, "attention.rope_pattern": [True, True, True, False]}, ""),
}


def write(path, architecture="llama", keys=None, extras="", width=64, types=(), vocabulary=None):
    """A random model, whose matrices take the `types` in turn. Gives the tensors as floats."""
    keys = {
        "vocab_size": len(vocabulary["tokens"]) if vocabulary else 40,
        "context_length": 512,
        "embedding_length": width,
        "feed_forward_length": width,
        "block_count": 1,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | (keys or {})
    size, table = keys.get("attention.key_length", width // 4), (keys["vocab_size"], width)
    layer = {"attn_output": (width, 4 * size), "ffn_down": (width, width)}
    if architecture == "phi3":
        layer |= {"attn_qkv": (8 * size, width), "ffn_up": (2 * width, width)}
    else:
        layer |= {f"attn_{x}": (heads * size, width) for x, heads in zip("qkv", (4, 2, 2))}
        layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (width, width))
    layer |= {} if architecture == "olmo2" else dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    shapes = {"token_embd": table, "output_norm": (width,)}
    for name in extras.split():
        if name == "output" or name.startswith("rope"):
            shapes[name] = table if name == "output" else (keys.get("rope.dimension_count", size) // 2,)
        elif name in HEAD_NORMS:
            layer[name] = layer[name.removesuffix("_norm")][:1] if architecture == "olmo2" else (size,)
        else:
            layer[name] = layer.get(name.removesuffix(".bias"), (width,))[:1]
    shapes |= {f"blk.{i}.{name}": shape for i in range(keys["block_count"]) for name, shape in layer.items()}

    writer, random, floats = gguf.GGUFWriter(path, architecture), np.random.default_rng(0), {}
    entries = {f"{architecture}.{key}": value for key, value in keys.items()}
    entries |= {f"tokenizer.ggml.{key}": value for key, value in (vocabulary or {"model": "none"}).items()}
    for key, value in entries.items():
        add = {
            int: writer.add_uint32,
            float: writer.add_float32,
            bool: writer.add_bool,
            str: writer.add_string,
        }
        add.get(type(value), writer.add_array)(key, value)
    writer.add_chat_template(
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    kinds = [Type[name] for name in types or ["F32"]]
    for name, shape in shapes.items():
        name = name if name.endswith(".bias") else f"{name}.weight"
        if len(shape) == 1:
            kind, array = Type.F32, random.uniform(0.5, 1.5, shape).astype("f4")
        elif (kind := kinds.pop(0)).name.endswith("_K"):
            array = random_blocks(kind.name.lower(), shape[0], count=shape[1] // 256, scale=1e-4)
        else:
            array = gguf.quantize(random.normal(0, width**-0.5, shape).astype("f4"), kind)
        kinds += [kind] * (len(shape) - 1)
        writer.add_tensor(name, array, raw_dtype=kind)
        floats[name] = gguf.dequantize(array, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return floats


def as_folder(folder, floats, width):
    """The Llama of `write`, as transformers would store it."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    config = {"model_type": "llama", "vocab_size": 40, "max_position_embeddings": 512, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    params = {}
    for path in cs.models.families.llama(cs.models.Config(config)).diagram.check().params:
        array = floats[names.get_name(path, try_suffixes=[".weight"])]
        if "q_proj" in path or "k_proj" in path:
            heads = array.reshape(-1, width // 4, width)
            array = np.concatenate([heads[:, ::2], heads[:, 1::2]], axis=1).reshape(array.shape)
        params[path] = np.ascontiguousarray(array)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(params, folder / "model.safetensors")
    return folder


def test_logits_are_those_of_the_unpacked_weights(tmp_path):
    types = ["Q6_K", "Q4_1", "BF16", "Q4_K", "Q8_0", "Q5_K", "Q5_0", "Q4_0"]
    floats = write(tmp_path / "m.gguf", width=256, types=types)
    model, plain = cs.models.load(tmp_path / "m.gguf"), cs.models.load(as_folder(tmp_path, floats, 256))
    assert sum(array.dtype == np.uint8 for array in model.params.values()) == 6
    assert not model.params["model.embed_tokens.weight"].flags.owndata
    wanted = plain.diagram(IDS[None], params=plain.params)
    np.testing.assert_allclose(model.diagram(IDS[None], params=model.params), wanted, atol=1e-5)
    written = list(model.tokens(IDS.tolist(), 4))
    assert (
        written == plain.diagram(np.r_[IDS, written][None], params=plain.params)[0, -5:-1].argmax(-1).tolist()
    )
    with pytest.raises(cs.CospanError, match="ids alone"):
        model.generate("text")
    with pytest.raises(cs.CospanError, match="quantised"):
        model.save(tmp_path / "out")


def test_quantize_on_the_way_in(tmp_path):
    folder = as_folder(tmp_path, write(tmp_path / "m.gguf"), 64)
    write(tmp_path / "q.gguf", types=["Q4_0"])
    wanted = cs.models.load(tmp_path / "q.gguf")
    for name in (folder, tmp_path / "m.gguf"):
        assert all(array.dtype == np.float32 for array in cs.models.load(name).params.values())
        model = cs.models.load(name, quantize="q4_0")
        np.testing.assert_equal(dict(model.params), dict(wanted.params))
        np.testing.assert_array_equal(*(m.diagram(IDS[None], params=m.params) for m in (model, wanted)))


@pytest.mark.frameworks
@pytest.mark.parametrize("architecture", CASES)
def test_each_family_agrees_with_llama_cpp(tmp_path, architecture):
    llama = pytest.importorskip("llama_cpp")
    write(path := tmp_path / "m.gguf", architecture, *CASES[architecture])
    theirs = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 256, 1, 1
    context, wanted = llama.llama_init_from_model(theirs, options), []
    for id in IDS:
        assert llama.llama_decode(context, llama.llama_batch_get_one((llama.llama_token * 1)(id), 1)) == 0
        wanted.append(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (40,)).copy())
    llama.llama_free(context)
    llama.llama_model_free(theirs)
    model = cs.models.load(path)
    np.testing.assert_allclose(model.diagram(IDS[None], params=model.params)[0], wanted, atol=0.02)


def _pieces():
    words = ["▁", "a", "b", "1", "ab", "▁a", "▁ab", "ba", "▁▁", "bab"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words, "[go]"]
    scores = [0.0] * 259 + [-9.0, -9.0, -9.0, -9.0, -3.0, -4.0, -2.0, -1.0, -8.0, -5.0, 0.0]
    types = [2, 3, 3] + [6] * 256 + [1] * len(words) + [4]
    return {"model": "llama", "tokens": tokens, "scores": scores, "token_type": types}


def _on_bytes(name):
    from tokenizers.pre_tokenizers import ByteLevel

    merges = ["1 1", "11 11", "a b", "Ġ ab", "Ġ Ġ", "' s", "b A", "Ġ 1", ". Ċ"]
    tokens = ["<unk>", "<s>", "</s>", *sorted(ByteLevel.alphabet()), *(m.replace(" ", "") for m in merges)]
    types = [3] * 3 + [1] * (len(tokens) - 2) + [4]
    vocabulary = {"model": "gpt2", "pre": name, "tokens": [*tokens, "bab", "[go]"], "token_type": types}
    return vocabulary | {"merges": merges, "bos_token_id": 1, "eos_token_id": 2}


TEXTS = ["ab bab  abab's 11111 é😀.\n abA", " ab", "bab</s>ab [go] ab"]


def test_the_vocabulary_and_the_chat_template(tmp_path):
    for name, vocabulary, words in (
        ("pieces.gguf", _pieces(), ["<s>", "▁ab", "▁", "bab", "<0x21>"]),
        ("bytes.gguf", _on_bytes("smollm"), ["ab", "Ġ", "b", "ab", "!"]),
    ):
        write(tmp_path / name, vocabulary=vocabulary)
        model = cs.models.load(tmp_path / name)
        ids = [vocabulary["tokens"].index(word) for word in words]
        assert model.encode("ab bab!") == ids
        assert model.encode("ab bab!", chat=True) == [1, *(id for id in ids if id != 1), 2]
        assert model.decode(model.encode(TEXTS[0])) == TEXTS[0]


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "name", [None, "default", "gpt-2", "smollm", "qwen2", "llama-bpe", "dbrx", "tekken", "gpt-4o"]
)
def test_texts_are_cut_as_by_llama_cpp(tmp_path, name):
    llama = pytest.importorskip("llama_cpp")
    write(path := tmp_path / "m.gguf", vocabulary=_on_bytes(name) if name else _pieces())
    theirs, model = llama.Llama(str(path), vocab_only=True, verbose=False), cs.models.load(path)
    for text in TEXTS:
        assert model.encode(text) == theirs.tokenize(text.encode(), special=True)


def test_truncated_and_foreign_files(tmp_path):
    write(path := tmp_path / "m.gguf", vocabulary=_pieces(), types=["Q8_0"])
    whole = path.read_bytes()
    count = whole.index(b"tokenizer.ggml.scores") + len("tokenizer.ggml.scores") + 8
    endless = whole[:count] + struct.pack("<Q", 2**62) + whole[count + 8 :]
    cut = [whole[:size] for size in (0, 3, 10, 30, 700, 3000, len(whole) // 2, len(whole) - 40)]
    for number, content in enumerate([*cut, endless, b"PK\3\4" + whole[4:], whole[:4] + b"\x63" + whole[5:]]):
        (broken := tmp_path / f"{number}.gguf").write_bytes(content)
        with pytest.raises(cs.FormatError, match="truncated or is not GGUF"):
            cs.models.load(broken)


@pytest.mark.parametrize(
    ("architecture", "keys", "error", "message"),
    [
        ("mamba", {}, cs.FormatError, "architecture 'mamba'"),
        ("llama", {"expert_count": 8}, cs.CospanError, "expert_count"),
        ("llama", {"attention.max_alibi_bias": 8.0}, cs.CospanError, "max_alibi_bias"),
        ("llama", {"feed_forward_length": 32}, cs.FormatError, "mlp.* is \\[64, 64\\]"),
        ("qwen3", {}, cs.FormatError, "no tensor for .*_norm"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(tmp_path, architecture, keys, error, message):
    write(tmp_path / "m.gguf", architecture, keys, types=["Q8_0"])
    with pytest.raises(error, match=message):
        cs.models.load(tmp_path / "m.gguf")


@pytest.mark.models
def test_encoders_are_quantised_too():
    for name, read in (
        ("sentence-transformers/all-MiniLM-L6-v2", lambda model: model.embed(["a cat", "two small dogs"])),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", lambda model: model.logits([("cat?", "a cat")]) / 10),
    ):
        model = cs.models.load(name, quantize="q8_0")
        assert sum(array.nbytes for array in model.params.values()) < 25e6
        np.testing.assert_allclose(read(model), read(cs.models.load(name)), atol=0.02)
