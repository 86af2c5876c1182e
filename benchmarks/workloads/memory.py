"""Peak memory while generating, against its bound: 1.25 times the weights on disk, the cache, and 200 MB."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks.harness import Workload, measure, peak_memory
from benchmarks.workloads.experts import mixture
from benchmarks.workloads.gguf_file import gguf_path
from benchmarks.workloads.gguf_models import MODEL

PROMPT, NEW_TOKENS = 600, 16


def generating(source, peer):
    with ProcessPoolExecutor(1) as apart:  # Making the file is no part of the peak.
        name = apart.submit(source).result()
    import cospan as cs

    model, random = cs.models.load(name), np.random.default_rng(0)
    if source is not mixture:  # The tokenizer counts too.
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
    "memory_experts": Workload(partial(generating, mixture)),
}
