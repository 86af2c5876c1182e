"""Decoders of a user's own write what their diagrams say, with a cache wherever that is proved right."""

import numpy as np
import pytest

import cospan as cs
from cospan import nn
from cospan.models import LanguageModel

VOCABULARY, WIDTH, CONTEXT = 23, 8, 48
RANDOM = np.random.default_rng(0)
TABLE, EXPERTS = RANDOM.normal(size=(CONTEXT, WIDTH)).astype("f4"), RANDOM.normal(size=(4, 8, 8)).astype("f4")
TRIANGLE = np.tri(CONTEXT, dtype="f4")


def causal(x, ids):
    return cs.attention(x, x, x, causal=True)


def behind(ids):
    places = cs.positions(ids)
    return places[:, None] - places


def written_out(x, ids):
    length = ids.shape[-1]
    x = x + nn.parameter("places", cs.f32, TABLE.shape, ("normal", 1.0))[:length]
    seen = cs.trace(lambda: TRIANGLE)()[:length, :length]
    scores = np.where(seen == 0, -np.inf, x @ x.mT / 8)
    return (cs.softmax(scores) * np.float32(0.5)) @ x


def routed(x, ids):
    x = causal(x, ids)
    gates, chosen = cs.top_k(x[..., :4].reshape(-1, 4), k=2)
    outputs = cs.gather(EXPERTS, chosen) @ x.reshape(-1, 1, WIDTH, 1)
    return (outputs[..., 0] * cs.softmax(gates)[..., None]).sum(1).reshape(x.shape)


def token_by_token(x, ids):
    _, rows = cs.scan(lambda _, row: ((), row - row.max()), (), causal(x, ids)[0])
    return rows[None]


CACHED = {
    "no attention": lambda x, ids: x,
    "window": lambda x, ids: cs.attention(x, x, x, causal=True, window=3, softcap=2.0),
    "mask by position": lambda x, ids: cs.attention(x, x, x, (behind(ids) >= 0) & (behind(ids) % 3 != 1)),
    "mask by token": lambda x, ids: cs.attention(
        x, x, x, (ids[:, :, None] - ids[:, None]) % 2 == 0, causal=True
    ),
    "added mask": lambda x, ids: cs.attention(x, x, x, np.where(behind(ids) < 0, -1e9, -behind(ids) / 4)),
    "written out": written_out,
    "running sum of positions": lambda x, ids: x * np.cos(cs.positions(ids).cumsum())[:, None],
    "routed": routed,
    "token by token": token_by_token,
}
RECOMPUTED = {
    "ahead, later on": lambda x, ids: cs.attention(x, x, x, (behind(ids) >= 0) | (cs.positions(ids) == 9)),
    "faint mask": lambda x, ids: cs.attention(x, x, x, np.where(behind(ids) < 0, -2.0, 0.0)),
    "row all hidden": lambda x, ids: cs.attention(x, x, x, np.where(behind(ids) < 1, -1e30, 0.0)),
    "mean": lambda x, ids: causal(x - x.mean(1, keepdims=True), ids),
    "positions from the end": lambda x, ids: x * np.cos(cs.positions(ids)[::-1])[:, None],
}


def decoder(mix):
    embed, unembed = nn.Embedding(VOCABULARY, WIDTH, name="embed"), nn.Linear(WIDTH, VOCABULARY, name="head")

    def logits(ids):
        x = embed(ids)
        return unembed(
            causal(x + cs.cast(mix(x, ids), dtype=cs.f32), ids) if mix is not CACHED["no attention"] else x
        )

    diagram = cs.trace(logits).typed(cs.i64["b", cs.Dim("t", max=CONTEXT)])
    return LanguageModel(diagram, diagram.init(1))


def assert_follows(model, prompts, sources=()):
    """The logits of each step are those of the interpreter on the whole text."""
    texts = [list(prompt) for prompt in prompts]
    with model._runner().writing(texts, CONTEXT, sources) as following:
        while max(map(len, texts)) <= CONTEXT:
            for row, (text, logits) in enumerate(zip(texts, following(texts), strict=True)):
                others = [np.array([source]) for source in sources[row:][:1]]
                if len(text) in (*range(12), 33, CONTEXT):
                    expected = model.diagram(*others, np.array([text]), params=model.params)[0, -1]
                    np.testing.assert_allclose(logits, expected, atol=1e-4)
                text.append((len(text) * 7 + text[0]) % VOCABULARY)


@pytest.mark.parametrize("name", [*CACHED, *RECOMPUTED])
def test_each_step_gives_the_logits_of_the_whole_text(name):
    model = decoder((CACHED | RECOMPUTED)[name])
    assert model.context == CONTEXT
    assert_follows(model, [[3, 1, 4]])
    assert (model.why_uncached is None) == (name in CACHED), model.why_uncached


@pytest.mark.parametrize("name", ["mask by token", "routed", "ahead, later on"])
def test_a_batch_of_unequal_texts(name):
    assert_follows(decoder((CACHED | RECOMPUTED)[name]), [[3, 1, 4, 1, 5], [9], [2, 6]])


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (lambda x, ids: cs.attention(x, x, x), "may let a position see a later one"),
        (lambda x, ids: x * (3 / ids.shape[-1]), "depends on the number of positions"),
        (lambda x, ids: x[:, ::-1], "slice"),
        (lambda x, ids: x.cumsum(1), "cumsum works along the text"),
        (
            lambda x, ids: cs.softmax(np.where(behind(ids) < 0, -np.inf, x @ x.mT)).mT @ x,
            "may let a position",
        ),
    ],
)
def test_what_the_proof_refuses_is_named(mix, cause):
    assert cause in decoder(mix).why_uncached


def test_a_lookup_that_fails_only_past_the_text():
    model = decoder(
        lambda x, ids: (
            causal(x, ids) + cs.attention(x, x, x, cs.gather(TABLE[:6, 0], behind(ids)), causal=True)
        )
    )
    text = [1, *model.tokens([1], 6)]
    assert model.diagram(np.array([text[:-1]]), params=model.params)[0].argmax(-1).tolist() == text[1:]
    with pytest.raises(IndexError):
        list(model.tokens([1], 7))


def test_an_encoder_decoder():
    embed, unembed = nn.Embedding(VOCABULARY, WIDTH, name="embed"), nn.Linear(WIDTH, VOCABULARY, name="head")

    def logits(source, ids):
        memory, x = embed(source), embed(ids)
        memory = cs.attention(memory, memory, memory)
        x = x + cs.attention(x, x, x, cs.gather(TABLE[:5, 0], np.clip(behind(ids), 0, 4)), causal=True)
        return unembed(cs.attention(x, memory, memory) + x)

    diagram = cs.trace(logits).typed(cs.i64["b", "s"], cs.i64["b", "t"])
    model = LanguageModel(diagram, diagram.init(2), start=5)
    for sources in [[1, 2, 3]], [[4]], [[1, 2], [4], [3, 3, 0, 1]]:
        assert model._runner().takes_batches
        assert_follows(model, [[5]] * len(sources), sources)
    assert model.why_uncached is None
    text = [5, *model.tokens([1, 2], 6)]
    assert (
        diagram(np.array([[1, 2]]), np.array([text[:-1]]), params=model.params)[0].argmax(-1).tolist()
        == text[1:]
    )


def test_what_is_no_language_model_is_refused():
    with pytest.raises(cs.CheckError, match="logits for each token"):
        LanguageModel(cs.trace(lambda ids: cs.gather(TABLE, ids).sum(1)), {})
    with pytest.raises(cs.CheckError, match="token ids alone"):
        LanguageModel(cs.add, {})
    with pytest.raises(cs.CospanError, match="no tokenizer"):
        decoder(causal).generate("a")
