"""Peak memory while generating, against its bound: 1.25 times the weights on disk, the cache, and 200 MB."""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks.harness import Workload, measure, peak_memory
from benchmarks.workloads.gguf_file import gguf_path
from benchmarks.workloads.gguf_models import MODEL

PROMPT, NEW_TOKENS = 600, 16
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


def _mixture():
    from platformdirs import user_cache_path

    folder = user_cache_path("cospan") / "mixture"
    if not (folder / "config.json").exists():
        _write_mixture(folder)
    return folder


def generating(source, peer):
    with ProcessPoolExecutor(1) as apart:  # Making the file is no part of the peak.
        name = apart.submit(source).result()
    import cospan as cs

    model, random = cs.models.load(name), np.random.default_rng(0)
    if source is not _mixture:  # The tokenizer counts too.
        assert model.decode(model.encode("Once")) == "Once"

    def write():
        return list(model.tokens(random.integers(0, 30_000, PROMPT).tolist(), NEW_TOKENS, ignore_eos=True))

    figures, peak = measure(write, seconds=0, least=1), peak_memory()
    weights = sum(array.nbytes for array in model.params.values())
    cache = sum(array.nbytes for array in model._runner()._idle[0].compiled.state[0].values())
    sizes = {"weights": weights, "cache": cache, "peak": peak, "bound": 1.25 * weights + cache + 200e6}
    return figures | {"megabytes": ", ".join(f"{what} {size / 1e6:.0f}" for what, size in sizes.items())}


WORKLOADS = {
    "memory_safetensors": Workload(partial(generating, partial(str, MODEL))),
    "memory_gguf": Workload(partial(generating, partial(gguf_path, MODEL, "Q4_0"))),
    "memory_experts": Workload(partial(generating, _mixture)),
}
