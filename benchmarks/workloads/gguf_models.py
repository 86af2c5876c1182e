"""SmolLM2-135M beside llama.cpp, on the same GGUF file: writing, reading, a batch, and a long context.

llama.cpp is the build that `pip install llama-cpp-python` compiles for this CPU, with flash attention and
without. The rows that read also give the divergence of each peer's logits from those of the model in f32.
"""

import itertools
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import OURS, Workload, measure
from benchmarks.workloads.gguf_file import gguf_path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = "F16", "Q8_0", "Q4_0", "Q4_K_M"
PEERS = "llama.cpp", "llama.cpp flash attention"
HALVED = f"{OURS}, cache in f16"
NEW_TOKENS, SHORT, READ, LONG, BATCH, COMPARED = 64, 13, 512, 2048, 8, 384


def _tokenizer():
    import cospan as cs

    return cs.models.load(MODEL).tokenizer


def _prose(count):
    """So many tokens of Python's manual."""
    return _tokenizer().encode(" ".join((topics["execmodel"] + topics["types"]).split()))[:count]


class Ours:
    def __init__(self, format, cache_dtype=None):
        import cospan as cs

        self.model = cs.models.load(gguf_path(MODEL, format), cache_dtype=cache_dtype)

    def write(self, prompt, count):
        """What the prompt shares with the text before it is not read again."""
        return list(self.model.tokens(prompt, count, ignore_eos=True))

    def batch(self, prompts, count):
        texts = list(map(self.model.decode, prompts))
        assert list(map(self.model.encode, texts)) == prompts
        return partial(self.model.generate, texts, count, ignore_eos=True)

    def logits(self, ids):
        return self.model.diagram.compile(params=self.model.params)(np.array([ids]))[0]


class LlamaCpp:
    def __init__(self, format, has_flash_attention, sequences=1, context=2 * READ):
        import llama_cpp as llama

        import cospan as cs

        llama.llama_backend_init()
        path = bytes(gguf_path(MODEL, format))
        model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_threads = options.n_threads_batch = cs.thread_count()
        options.n_ctx, options.n_seq_max, options.flash_attn_type = context, sequences, has_flash_attention
        self.llama, self.context, self.held = llama, llama.llama_init_from_model(model, options), []
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.pending = llama.llama_batch_init(LONG, 0, 1)

    def _decode(self, entries):
        """Each entry is a token, its position, its sequence, and whether its logits are wanted."""
        llama, batch = self.llama, self.pending
        batch.n_tokens = len(entries)
        for i, entry in enumerate(entries):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = entry
            batch.n_seq_id[i] = 1
        assert llama.llama_decode(self.context, batch) == 0
        rows = (llama.llama_get_logits_ith(self.context, i) for i, entry in enumerate(entries) if entry[3])
        return [np.ctypeslib.as_array(row, (self.vocabulary,)) for row in rows]

    def _write(self, prompts, count, kept=0):
        self.llama.llama_memory_seq_rm(self.llama.llama_get_memory(self.context), -1, kept, -1)
        texts, starts = [list(prompt) for prompt in prompts], [kept] * len(prompts)
        for _ in range(count):
            spans = (range(start, len(text)) for start, text in zip(starts, texts))
            entries = [(texts[s][i], i, s, i == span[-1]) for s, span in enumerate(spans) for i in span]
            starts = list(map(len, texts))
            for text, logits in zip(texts, self._decode(entries), strict=True):
                text.append(int(logits.argmax()))
        return [text[-count:] for text in texts]

    def write(self, prompt, count):
        kept, self.held = len(prompt) - 1 if prompt == self.held else 0, prompt
        return self._write([prompt], count, kept)[0]

    def batch(self, prompts, count):
        return partial(self._write, prompts, count)

    def logits(self, ids):
        self._write([], 0)
        return np.stack(self._decode([(id, i, 0, True) for i, id in enumerate(ids)]))


def _loaded(format, peer, **sizes):
    if peer in PEERS:
        return LlamaCpp(format, peer == PEERS[1], **sizes)
    return Ours(format, "f16" if peer == HALVED else None)


def _reference(ids):
    """transformers' logits in f32, which are kept beside the files."""
    path = gguf_path(MODEL, "F16").with_suffix(".npz")
    if not path.exists() or np.load(path)["ids"].tolist() != ids:
        import torch
        from transformers import AutoModelForCausalLM

        with torch.inference_mode():
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            np.savez(path, ids=ids, logits=model(torch.tensor([ids])).logits[0].numpy())
    return np.load(path)["logits"]


def _divergence(model):
    """The mean Kullback-Leibler divergence of the next token's distribution from that of the f32 model."""
    from scipy.special import log_softmax

    ids = _prose(COMPARED)
    true, own = (log_softmax(x.astype("f8"), axis=-1) for x in (_reference(ids), model.logits(ids)))
    return float((np.exp(true) * (true - own)).sum(axis=-1).mean())


def _timed(call, tokens, check):
    figures = measure(call, check=check)
    return figures | {"tokens a second": round(tokens / figures["steady"])}


def _afresh(model, length, count):
    """Prompts take turns, so that neither peer has the start of one in its cache."""
    prose = _prose(length + 1)
    prompts = itertools.cycle([prose[:-1], prose[1:]])

    def check(written):
        assert len(written) == count
        assert length > COMPARED or written[0] in np.argsort(-_reference(_prose(COMPARED))[length - 1])[:5]

    return lambda: model.write(next(prompts), count), check


def write(format, peer):
    call, check = _afresh(_loaded(format, peer), SHORT, NEW_TOKENS)
    return _timed(call, NEW_TOKENS, check)


def read(format, peer):
    call, check = _afresh(model := _loaded(format, peer), READ, 1)
    figures = _timed(call, READ, check)
    divergence = _divergence(model)
    assert divergence < (1 if format.startswith("Q4") else 0.01)
    return figures | {"divergence from f32, in nats": f"{divergence:.4g}"}


def batch(format, peer):
    tokenizer, words = _tokenizer(), topics["execmodel"].split()
    prompts = [tokenizer.encode(" ".join(words[40 * row :][:30]))[: 8 + row] for row in range(BATCH)]

    def check(written):
        assert len(written) == BATCH and all(written)

    call = _loaded(format, peer, sequences=BATCH).batch(prompts, NEW_TOKENS)
    return _timed(call, BATCH * NEW_TOKENS, check)


def context(format, peer):
    """Both keep the prompt in their caches, so this times the writing alone."""
    model, prose = _loaded(format, peer, context=LONG + 256), _prose(LONG)
    at_the_start = measure(partial(model.write, prose[:SHORT], NEW_TOKENS), seconds=0)["steady"]
    figures = _timed(partial(model.write, prose, NEW_TOKENS), NEW_TOKENS, lambda written: None)
    return figures | {"share of its speed at the start": at_the_start / figures["steady"]}


def _streaming(format):
    from benchmarks.limits import streaming_bandwidth

    size = gguf_path(MODEL, format).stat().st_size
    return NEW_TOKENS * size / streaming_bandwidth(size), "to stream the weights once a token"


WORKLOADS = {
    f"gguf_{run.__name__}_{format.lower()}": Workload(
        partial(run, format),
        PEERS,
        (OURS, HALVED) if run is context else (OURS,),
        limit=partial(_streaming, format) if run is write else None,
    )
    for run, formats in ((write, FORMATS), (read, FORMATS), (batch, FORMATS[:3]), (context, FORMATS[:3:2]))
    for format in formats
}
