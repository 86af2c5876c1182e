"""Published checkpoints against what transformers computes for them. They are downloaded on first use."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cospan as cs

CASES = json.loads(Path(__file__).with_name("greedy.json").read_text())["cases"]
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

REFERENCE = json.loads(Path(__file__).with_name("embeddings.json").read_text())["cases"]

pytestmark = pytest.mark.models
load = functools.lru_cache(maxsize=1)(cs.models.load)


@pytest.fixture
def minilm():
    return load("sentence-transformers/all-MiniLM-L6-v2")


def test_minilm_matches_transformers(minilm):
    texts, expected = [case["text"] for case in REFERENCE], [case["embedding"] for case in REFERENCE]
    ids = minilm.encode(texts)
    assert [row.tolist() for row in ids] == [case["ids"] for case in REFERENCE]
    embeddings = minilm.embed(texts)
    assert embeddings.dtype == np.float32
    np.testing.assert_allclose(embeddings, expected, atol=1e-4)
    np.testing.assert_allclose(minilm.diagram(ids, params=minilm.params), expected, atol=1e-4)
    np.testing.assert_allclose(minilm.diagram(ids[0][None], params=minilm.params), expected[:1], atol=1e-4)
    assert str(minilm.signature) == "i64[b, j0] -> f32[b, 384]"


def test_minilm_cuts_texts_at_its_own_limit(minilm):
    (ids,) = minilm.encode(["wire " * 1000])
    assert (len(ids), ids[0], ids[-1]) == (256, 101, 102)
    long, cut, shorter = minilm.embed(["wire " * 1000, "wire " * 254, "wire " * 200])
    np.testing.assert_allclose(long, cut, atol=1e-6)
    assert np.abs(long - shorter).max() > 1e-3


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['model']}: {case['prompt'][:8]}")
def test_greedy_text_and_interpreted_logits(case):
    model = load(case["model"])
    assert model.encode(case["prompt"]) == case["prompt_ids"]
    assert model.generate(case["prompt"], max_new_tokens=32) == case["text"]
    logits = model.diagram(np.array([case["prompt_ids"]]), params=model.params)[0, -1]
    np.testing.assert_allclose(logits[case["first_top5"]["ids"]], case["first_top5"]["logits"], atol=2e-3)


def test_the_chat_template():
    model = load(SMOLLM2)
    laid_out = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert model.encode("What is the capital of France?", chat=True) == model.encode(laid_out)
    assert "Paris" in model.generate([{"role": "user", "content": "What is the capital of France?"}])


def test_distilgpt2_loads():
    model = load("distilbert/distilgpt2")
    assert str(model.diagram.check()) == "i64[b, t] -> f32[b, t, 50257]  where t <= 1024"
    assert sum(array.size for array in model.params.values()) == 81_912_576


def test_the_command_streams_the_reference_text():
    command = [sys.executable, "-m", "cospan", "generate", GPT2]
    done = subprocess.run([*command, "Once", "--tokens", "32"], capture_output=True, text=True, check=True)
    assert done.stdout == CASES[1]["text"] + "\n"
    refused = subprocess.run([*command, ""], capture_output=True, text=True)
    assert refused.returncode == 1
    assert refused.stderr.startswith("CospanError: the prompt is empty")


def test_flan_t5_writes_what_transformers_does():
    model = load("google/flan-t5-small")
    assert (
        model.generate("The <extra_id_0> walks in <extra_id_1> park")
        == "The park is a small park with a large pond."
    )


def test_names_are_found_with_a_bare_vocabulary():
    (labels,) = load("dslim/bert-base-NER").classify(["Wolfgang lives in Berlin"])
    assert labels == ["O", "B-PER", "O", "O", "B-LOC", "O"]
