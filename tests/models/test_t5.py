"""T5 against transformers, on tiny random models."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import cospan as cs
from cospan.models import t5
from cospan.models.codec import as_codec
from tests.models.test_families import Numbers

pytestmark = pytest.mark.frameworks

CONFIG = {
    "model_type": "t5",
    "vocab_size": 50,
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_heads": 2,
    "num_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 10,
    "decoder_start_token_id": 0,
    "eos_token_id": None,
}
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}


@pytest.mark.parametrize("options", [{}, FLAN], ids=["first", "flan"])
def test_logits_and_greedy_tokens(tmp_path, options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | options))
    types, random = t5.t5(cs.models.Config(CONFIG | options)).diagram.check().params, np.random.default_rng(0)
    params = {
        path: random.normal("norm" in path, 0.5, t.shape).astype("float32") for path, t in types.items()
    }
    save_file(params, tmp_path / "model.safetensors", {"format": "pt"})
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path / "again")
    source, ids = random.integers(1, 50, (2, 17)), random.integers(1, 50, (2, 13))
    expected = theirs(torch.tensor(source), decoder_input_ids=torch.tensor(ids)).logits.detach()
    for ours in map(cs.models.load, (tmp_path, tmp_path / "again")):
        np.testing.assert_allclose(ours.diagram(source, ids, params=ours.params), expected, atol=5e-4)
    written = theirs.generate(torch.tensor(source[:1]), max_new_tokens=14)[0, 1:].tolist()
    assert list(ours.tokens(source[0].tolist(), 14)) == written
    assert ours.why_uncached is None
    ours.tokenizer = as_codec(Numbers())
    prompts = [Numbers().decode(source[1, :length]) for length in (9, 1, 17)]
    assert ours.generate(prompts, 14) == [ours.generate(prompt, 14) for prompt in prompts]


@pytest.mark.parametrize("is_causal", [False, True])
def test_distances_on_the_edge_of_a_bucket(is_causal):
    torch, module = pytest.importorskip("torch"), pytest.importorskip("transformers.models.t5.modeling_t5")
    for count, reach in [(32, 128), (32, 256), (64, 1024), (16, 64), (8, 32), (12, 81), (9, 20)]:
        offsets = torch.arange(-2 * reach, 2 * reach)
        expected = module.T5Attention._relative_position_bucket(offsets, not is_causal, count, reach)
        ours = t5.buckets_by_offset(count, reach, is_causal)[offsets.clip(-reach, reach) + reach]
        np.testing.assert_array_equal(ours, expected)
