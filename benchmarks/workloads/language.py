"""Greedy generation with a key-value cache, a long prefill, and the time to the first token."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Workload, measure, peak_memory

PROMPT = "The quickest way to understand a program is to draw it, because"
NEW_TOKENS = 64
PREFILL = 512
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def _reference(name):
    cases = json.loads((Path(__file__).parents[2] / "tests/models/greedy.json").read_text())["cases"]
    return next(case for case in cases if (case["model"], case["prompt"]) == (name, PROMPT))


def _weight_bytes(name):
    import cospan as cs

    return sum(array.nbytes for array in cs.models.load(name).params.values())


def _transformers(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def decode(name, peer):
    case = _reference(name)
    if peer == "transformers":
        import torch

        model, ids = _transformers(name), torch.tensor([case["prompt_ids"]])
        options = {
            "max_new_tokens": NEW_TOKENS,
            "min_new_tokens": NEW_TOKENS,
            "do_sample": False,
            "pad_token_id": 0,
        }

        def write():
            assert model.generate(ids, **options)[0, ids.shape[1] :][:32].tolist() == case["greedy_ids"]

        return measure(write)
    import cospan as cs

    ours = cs.models.load(name)

    def generate():
        assert ours.generate(PROMPT, max_new_tokens=NEW_TOKENS, ignore_eos=True).startswith(case["text"])

    result = measure(generate, seconds=5)
    return result | {
        "peak memory over the weights": peak_memory() / sum(a.nbytes for a in ours.params.values())
    }


def _streaming(name):
    from benchmarks.limits import streaming_bandwidth

    size = _weight_bytes(name)
    return NEW_TOKENS * size / streaming_bandwidth(size), "to stream the weights once a token"


def prefill(peer):
    """GPT-2's logits at each of 512 positions."""
    import cospan as cs

    case, model = _reference(GPT2), cs.models.load(GPT2)
    ids = np.random.default_rng(0).integers(0, 50257, (1, PREFILL))
    ids[0, : len(case["prompt_ids"])] = case["prompt_ids"]
    if peer == "torch":
        import torch

        theirs = torch.inference_mode()(_transformers(GPT2))

        def run():
            return theirs(torch.from_numpy(ids), use_cache=False).logits.numpy()
    elif peer == "jax.jit":
        run = _jax_gpt2(model.params, ids)
    elif peer == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(
            cs.to_onnx(model.diagram, params=model.params).SerializeToString()
        )

        def run():
            return session.run(None, {session.get_inputs()[0].name: ids})[0]
    else:
        run = partial(model.diagram.compile(params=model.params), ids)
    top = case["first_top5"]
    np.testing.assert_allclose(
        run()[0, len(case["prompt_ids"]) - 1][np.array(top["ids"])], top["logits"], atol=2e-3
    )
    return measure(run, seconds=6)


def _prefill_limit():
    from benchmarks.limits import at_peak

    layers, width, vocabulary = 12, 768, 50257
    return at_peak(PREFILL * width * (layers * (12 * width + 2 * PREFILL) + vocabulary))


def _jax_gpt2(params, ids):
    import jax

    def norm(p, name, x):
        return (
            jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * p[f"{name}.weight"] + p[f"{name}.bias"]
        )

    def dense(p, name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    @jax.jit
    def logits(p, ids):
        x = p["wte.weight"][ids] + p["wpe.weight"][:PREFILL]
        for h in (f"h.{index}" for index in range(12)):
            qkv = dense(p, f"{h}.attn.c_attn", norm(p, f"{h}.ln_1", x)).reshape(1, PREFILL, 3, 12, 64)
            mixed = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
            x += dense(p, f"{h}.attn.c_proj", mixed.reshape(x.shape))
            x += dense(p, f"{h}.mlp.c_proj", jax.nn.gelu(dense(p, f"{h}.mlp.c_fc", norm(p, f"{h}.ln_2", x))))
        return norm(p, "ln_f", x) @ p["wte.weight"].T

    args = jax.device_put((params, ids))
    return lambda: logits(*args).block_until_ready()


FIRST_TOKEN = {
    "cospan": f"import cospan as cs; print(cs.models.load({SMOLLM2!r}).generate({PROMPT!r}, 1))",
    "transformers": f"""
import torch, transformers as t
model = t.AutoModelForCausalLM.from_pretrained({SMOLLM2!r}, dtype=torch.float32)
tokenizer = t.AutoTokenizer.from_pretrained({SMOLLM2!r})
print(tokenizer.decode(model.generate(**tokenizer({PROMPT!r}, return_tensors="pt"), max_new_tokens=1)[0, -1]))
""",
}


def first_token(peer):
    """From the start of a process. The first run fills cospan's code cache, and the others find it warm."""

    def run():
        done = subprocess.run(
            [sys.executable, "-c", FIRST_TOKEN[peer]], capture_output=True, text=True, check=True
        )
        assert done.stdout == " it\n"

    return measure(run)


WORKLOADS = {
    "gpt2": Workload(partial(decode, GPT2), ["transformers"], limit=partial(_streaming, GPT2)),
    "smollm2": Workload(partial(decode, SMOLLM2), ["transformers"], limit=partial(_streaming, SMOLLM2)),
    "prefill": Workload(prefill, ["torch", "jax.jit", "onnxruntime"], limit=_prefill_limit),
    "first_token": Workload(first_token, ["transformers"]),
}
