"""Looking into GPT-2 and changing it: caching activations, a sweep of patches, and a step of LoRA."""

import itertools

import numpy as np

from benchmarks.harness import Workload, measure, peak_memory

GPT2 = "openai-community/gpt2"
LAYERS, POSITIONS = 12, 15
JOHN, MARY = 1757, 5335
CLEAN = np.array([[50256, 2215, JOHN, 290, MARY, 1816, 284, 262, 3650, 11, JOHN, 2921, 257, 4144, 284]])
CORRUPT = np.where(np.arange(POSITIONS) == 10, MARY, CLEAN)
TEXT = np.random.default_rng(0).integers(0, 50257, (1, 128))


def _transformers():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32).eval()


def _with_hooks(peer):
    """`run(ids, hooks)`: the logits, while `hooks[layer]` sees each block's output and may replace it."""
    import torch

    torch.set_grad_enabled(False)
    if peer == "TransformerLens":
        from transformer_lens.model_bridge import TransformerBridge

        lens = TransformerBridge.boot_transformers(GPT2, device="cpu")

        def run(ids, hooks):
            named = [(f"blocks.{n}.hook_out", lambda x, hook, f=f: f(x)) for n, f in hooks.items()]
            return lens.run_with_hooks(torch.from_numpy(ids), fwd_hooks=named)

        return run
    model = _transformers()

    def run(ids, hooks):
        blocks = model.transformer.h
        handles = [blocks[n].register_forward_hook(lambda _, __, x, f=f: f(x)) for n, f in hooks.items()]
        logits = model(torch.from_numpy(ids), use_cache=False).logits
        for handle in handles:
            handle.remove()
        return logits

    return run


def _cached(run, ids):
    seen = {}
    run(ids, {n: lambda x, n=n: seen.setdefault(n, x) for n in range(LAYERS)})
    return seen


def activations(peer):
    """The logits of 128 tokens, and the output of every block."""

    def check(seen):
        assert len(seen) == LAYERS
        assert all(tuple(x.shape) == (*TEXT.shape, 768) for x in seen.values())

    if peer != "cospan":
        run = _with_hooks(peer)
        return measure(lambda: _cached(run, TEXT), check=check)
    import cospan as cs

    lm = cs.models.load(GPT2)
    tapped = lm.diagram.tap("h.*").compile(params=lm.params)
    return measure(lambda: tapped(TEXT)[1], check=check)


def _sweep(lm):
    """One program. `vmap` runs what comes before a patch once, and the layers' sweeps share that too."""
    import cospan as cs

    trunk, head = lm.diagram.split("h.11")

    @cs.trace(cs.i64[CLEAN.shape], cs.i64[CLEAN.shape])
    def sweep(clean, corrupt):
        good, bad = (trunk.tap("h.*")(ids)[1] for ids in (clean, corrupt))
        chosen, rows = np.eye(POSITIONS, dtype=bool)[:, None, :, None], []
        for path in trunk.paths("h.*"):
            patches = {path: np.where(chosen, good[path], bad[path])}
            logits = head(cs.vmap(trunk.patch(path), in_axes=(None, 0))(corrupt, patches)[:, :, -1])
            rows.append(logits[:, 0, MARY] - logits[:, 0, JOHN])
        return np.stack(rows)

    compiled = sweep.compile(params=lm.params)
    return lambda: compiled(CLEAN, CORRUPT)


def patching(peer):
    """How much each block's output at each position restores of a difference of logits."""

    def check(table):
        """The answer moves from the name that differs to the last position."""
        assert (table[0].argmax(), table[-1].argmax()) == (10, POSITIONS - 1)

    if peer == "cospan":
        import cospan as cs

        return measure(_sweep(cs.models.load(GPT2)), seconds=0, least=1, check=check)
    import torch

    run = _with_hooks(peer)
    chosen = torch.eye(POSITIONS, dtype=torch.bool)[:, :, None]

    def sweep():
        """All positions go in one batch, which is quicker than the usual call for each."""
        good, batch = _cached(run, CLEAN), CORRUPT.repeat(POSITIONS, 0)
        rows = (run(batch, {n: lambda x, n=n: torch.where(chosen, good[n], x)})[:, -1] for n in range(LAYERS))
        return np.stack([row[:, MARY] - row[:, JOHN] for row in rows])

    return measure(sweep, seconds=0, least=1, check=check)


def lora_step(peer):
    """One step of AdamW on 128 tokens, with adapters of rank 8 on each `c_attn`."""
    losses = []
    if peer == "peft":
        import peft
        import torch

        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        model, ids = peft.get_peft_model(_transformers(), config).eval(), torch.from_numpy(TEXT)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)

        def step():
            optimizer.zero_grad()
            (loss := model(ids, labels=ids, use_cache=False).loss).backward()
            optimizer.step()
            losses.append(loss.item())

        figures = measure(step, seconds=0, least=5)
    else:
        import time

        import cospan as cs

        lm = cs.models.load(GPT2)
        model = cs.nn.lora(lm.diagram, "h.*.attn.c_attn", rank=8, alpha=16)
        loss = cs.trace(
            lambda ids: cs.nn.cross_entropy(model(ids)[:, :-1].reshape(-1, 50257), ids[:, 1:].reshape(-1))
        )
        options = {"params": model.init(0, params=lm.params), "trainable": "*.lora_*", "progress": False}
        times = [time.perf_counter()]
        run = cs.optim.fit(
            loss,
            [(TEXT,)],
            cs.optim.AdamW(1e-3),
            steps=6,
            callback=lambda _: times.append(time.perf_counter()),
            **options,
        )
        first, *later = (end - start for start, end in itertools.pairwise(times))
        figures, losses = {"first": first, "steady": float(np.median(later))}, run.losses
    assert losses[-1] < losses[0]
    return figures | {"megabytes at the peak": peak_memory() / 1e6}


WORKLOADS = {
    "activations": Workload(activations, ["TransformerLens", "transformers"]),
    "patching": Workload(patching, ["TransformerLens", "transformers"]),
    "lora_step": Workload(lora_step, ["peft"]),
}
