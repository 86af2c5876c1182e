"""Encoders against BERT written out in NumPy."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import cospan as cs
from cospan.models import bert, encoder

WORDS = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "A"]
SIZES = bert.Sizes(len(WORDS), context=12, width=8, hidden=16, heads=2, layers=2)
CONFIG = {
    "model_type": "bert",
    "vocab_size": len(WORDS),
    "max_position_embeddings": 12,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
_rng = np.random.default_rng(0)
WEIGHTS = {
    path: _rng.normal(0, 0.5, w.shape).astype("float32") for path, w in bert.bert(SIZES).init().items()
}
TEXTS = ["a b c", "", "c c a b a"]


def modules(*kinds):
    folders = {"Transformer": ""}
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": folders.get(kind, kind)} for kind in kinds
    ]


def load(folder, files=None, weights=WEIGHTS, **config):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(weights, folder / "model.safetensors")
    pooled = {"modules.json": modules("Transformer", "Pooling"), "Pooling/config.json": {}} if files else {}
    for name, content in {"config.json": CONFIG | config, **pooled, **(files or {})}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return cs.models.load(folder)


def token_vectors(text, weights=WEIGHTS):
    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    ids = [1, *map(WORDS.index, text.split()), 2]
    word, position, kind = (
        weights[f"embeddings.{name}_embeddings.weight"].astype(float)
        for name in ("word", "position", "token_type")
    )
    x = norm(word[ids] + position[: len(ids)] + kind[0], "embeddings")
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (
            linear(x, f"{layer}.attention.self.{name}").reshape(-1, 2, 4)
            for name in ("query", "key", "value")
        )
        scores = np.exp(np.einsum("thd,shd->hts", q, k) / 2)
        mixed = np.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v).reshape(-1, 8)
        x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        h = linear(x, f"{layer}.intermediate.dense")
        h = h * (1 + np.vectorize(math.erf)(h / math.sqrt(2))) / 2
        x = norm(x + linear(h, f"{layer}.output.dense"), f"{layer}.output")
    return x


def interpreted(model, texts):
    return model.diagram(model.encode(texts), params=model.params)


def test_every_pooling_in_the_order_given(tmp_path):
    modes = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
    model = load(tmp_path, {"Pooling/config.json": {"pooling_mode": modes}})
    expected = [
        np.concatenate(
            [
                x[-1],
                np.average(x, 0, range(1, len(x) + 1)),
                x.sum(0) / len(x) ** 0.5,
                x.mean(0),
                x.max(0),
                x[0],
            ]
        )
        for x in map(token_vectors, TEXTS)
    ]
    np.testing.assert_allclose(model.embed(TEXTS), expected, atol=1e-4)


def test_the_recipe_around_the_encoder(tmp_path):
    files = {
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        "sentence_bert_config.json": {"max_seq_length": 5, "do_lower_case": True},
        "config_sentence_transformers.json": {
            "prompts": {"q": "c "},
            "default_prompt_name": "q",
            "truncate_dim": 3,
        },
    }
    first = token_vectors("c a b")[0]
    result = interpreted(load(tmp_path, files), ["A b b b"])
    np.testing.assert_allclose(result, [(first / np.linalg.norm(first))[:3]], atol=1e-5)


def test_a_plain_checkpoint_with_old_names_in_half_precision(tmp_path):
    halves = {path: weight.astype("float16") for path, weight in WEIGHTS.items()}
    stored = {
        f"bert.{path}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
        for path, weight in halves.items()
    }
    model = load(
        tmp_path, weights=stored | {"cls.predictions.bias": np.zeros(7)}, architectures=["BertForMaskedLM"]
    )
    assert model.max_tokens == 12
    np.testing.assert_allclose(
        interpreted(model, TEXTS), [token_vectors(t, halves).mean(0) for t in TEXTS], atol=1e-4
    )


def test_any_number_of_texts_go_in_bounded_batches(tmp_path, capsys):
    model, sizes, read = load(tmp_path), [], []
    compiled = model._compiled
    model._compiled = lambda ids: sizes.append((len(ids.values), len(read))) or compiled(ids)
    result = model.embed((read.append(n) or TEXTS[n % 3] for n in range(3000)), progress=True)
    np.testing.assert_allclose(result, [token_vectors(text).mean(0) for text in TEXTS] * 1000, atol=1e-4)
    assert max(tokens for tokens, _ in sizes) <= encoder._BATCH_TOKENS
    assert sizes[0][1] < 1000
    assert model.embed([]).shape == (0, 8)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "config", "cause"),
    [
        (None, {"position_embedding_type": "relative_key"}, "relative_key"),
        (None, {"is_decoder": True}, "is_decoder"),
        (None, {"hidden_act": "mish"}, "mish"),
        (None, {"sliding_window": 4}, "sliding_window"),
        (None, {"architectures": ["BertForQuestionAnswering"]}, "BertForQuestionAnswering"),
        (None, {"num_attention_heads": 3}, "3 heads"),
        (None, {"num_hidden_layers": 1}, "no place for"),
        (None, {"num_hidden_layers": 3}, "encoder.layer.2"),
        (None, {"intermediate_size": 32}, "intermediate.dense"),
        ({"modules.json": modules("Transformer", "Pooling", "Dense")}, {}, "Dense"),
        ({"modules.json": {"type": 1}}, {}, "must hold a list"),
        ({"Pooling/config.json": {"pooling_mode": "median"}}, {}, "median"),
        ({"Pooling/config.json": {"pooling_mode_new": True}}, {}, "pooling_mode_new"),
        ({"sentence_bert_config.json": {"query_length": 3}}, {}, "query_length"),
        ({"sentence_bert_config.json": {"max_seq_length": 1}}, {}, "special tokens"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, files, config, cause):
    with pytest.raises(cs.CospanError, match=cause):
        load(tmp_path, files, **config).encode(["a"])


@pytest.mark.parametrize(
    ("texts", "cause"),
    [("a b", r"pass \[text\]"), (None, "list of texts"), (["a", 3], "text 1"), (["\ud800"], "text 0")],
)
def test_wrong_texts_are_refused(tmp_path, texts, cause):
    with pytest.raises(cs.CospanError, match=cause):
        load(tmp_path).embed(texts)


def test_an_encoder_does_not_write(tmp_path):
    with pytest.raises(cs.CospanError, match="is an encoder"):
        load(tmp_path).generate("Once")


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_text_gives_the_tokens_that_reading_all_of_it_would(tmp_path, side):
    model = load(tmp_path, {"tokenizer_config.json": {"truncation_side": side}})
    whole = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    whole.enable_truncation(model.max_tokens, direction=side)
    pieces = ["a", "b", "c", " ", " ", " " * 20, "\n", "a" * 30, "."]
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(pieces, random.integers(80))) for _ in range(300)] + ["a." * 500]
    assert [row.tolist() for row in model.encode(texts)] == [whole.encode(text).ids for text in texts]


def test_an_option_left_empty_is_not_set(tmp_path):
    model = load(tmp_path, {"sentence_bert_config.json": {"max_seq_length": 5, "model_args": {}}})
    assert model.max_tokens == 5


def test_embeddings_follow_the_weights_and_the_diagram_is_read_only(tmp_path):
    model, path = load(tmp_path), "encoder.layer.1.output.LayerNorm.bias"
    before = model.embed(TEXTS)
    model.params[path] = model.params[path] + 1
    np.testing.assert_allclose(model.embed(TEXTS), before + 1, atol=1e-5)
    with pytest.raises(AttributeError):
        model.diagram = model.diagram >> cs.negative
