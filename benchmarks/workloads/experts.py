"""A mixture of experts with random weights, reading and writing, beside transformers in f32."""

import itertools
import json
from functools import partial

import numpy as np

from benchmarks.harness import OURS, Workload, measure

MIXTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 32_000,
    "max_position_embeddings": 4096,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_hidden_layers": 8,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 384,
}


def _write_mixture(folder):
    """Random weights in bf16, with each expert's matrices apart, as they are published."""
    from safetensors.numpy import save_file

    import cospan as cs
    from cospan.models.registry import FAMILIES

    random, weights = np.random.default_rng(0), {}
    for path, type in FAMILIES["qwen3_moe"](cs.models.Config(MIXTURE)).diagram.check().params.items():
        array = ((random.random(type.shape, "f4") - 0.5) / 16 + ("norm" in path)).astype(cs.bf16.numpy)
        layer, name = path.rsplit(".", 1)
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(name)
        if parts is None:
            weights[path] = array
        for expert, matrices in enumerate(array if parts else []):
            for part, matrix in zip(parts, np.split(matrices, len(parts))):
                weights[f"{layer}.{expert}.{part}.weight"] = matrix
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(MIXTURE))


def mixture():
    from platformdirs import user_cache_path

    folder = user_cache_path("cospan") / "mixture"
    if not (folder / "config.json").exists():
        _write_mixture(folder)
    return folder


def generating(length, count, peer):
    import torch
    from transformers import AutoModelForCausalLM

    folder, prompts = mixture(), np.random.default_rng(0).integers(0, 30_000, (2, length)).tolist()
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def write(ids):
        written = theirs.generate(torch.tensor([ids]), max_new_tokens=count, min_new_tokens=count)
        return written[0, length:].tolist()

    wanted, turns = write(prompts[0]), itertools.cycle(prompts)  # So that no prompt is in the cache.
    if peer == OURS:
        import cospan as cs

        ours = cs.models.load(folder)

        def write(ids):
            return list(ours.tokens(ids, count, ignore_eos=True))

    return measure(lambda: write(next(turns)), check=partial(np.testing.assert_equal, wanted))


WORKLOADS = {
    "experts_read": Workload(partial(generating, 512, 1), ["transformers"]),
    "experts_write": Workload(partial(generating, 4, 64), ["transformers"]),
}
