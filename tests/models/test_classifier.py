"""BERT's kin and their heads against transformers, on tiny random models."""

import numpy as np
import pytest

import cospan as cs

pytestmark = pytest.mark.frameworks

SIZES = {"vocab_size": 12, "max_position_embeddings": 16, "initializer_range": 0.5, "num_labels": 3}
BERT = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
ROWS = [[2, 5, 1, 7, 3], [2, 3], [2, 9, 9, 8, 0, 4, 3]]


def saved(folder, kind, head, **options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    own = {"dim": 8, "hidden_dim": 12, "n_heads": 2, "n_layers": 1} if kind == "distilbert" else BERT
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own, **options)
    theirs = getattr(transformers, f"AutoModel{head}").from_config(config).eval().requires_grad_(False)
    for weight in theirs.parameters():
        weight += 0.3 * torch.randn_like(weight)
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("head", ["ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_a_ragged_batch(tmp_path, kind, head):
    torch, theirs, ours = pytest.importorskip("torch"), saved(tmp_path, kind, head), cs.models.load(tmp_path)
    results = ours.diagram(cs.Ragged.from_rows(ROWS), params=ours.params)
    for row, result in zip(ROWS, results, strict=True):
        ids = torch.tensor([row])
        expected = theirs.base_model(ids)[0][0].mean(0) if head == "ForMaskedLM" else theirs(ids).logits[0]
        np.testing.assert_allclose(result, expected, atol=1e-4)
    assert head == "ForMaskedLM" or set(ours.params) == set(theirs.state_dict())


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_texts_and_pairs_with_a_bare_vocabulary(tmp_path, head):
    theirs = saved(tmp_path, "bert", head)
    (tmp_path / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd", "##a"])
    )
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    ours, texts = cs.models.load(tmp_path), [("a B", "ca d"), "", "d a x", ("a " * 20, "b " * 9)]
    for text, logits, labels in zip(texts, ours.logits(texts), ours.classify(texts), strict=True):
        parts = [text] if isinstance(text, str) else text
        expected = theirs(**tokenizer(*parts, truncation=True, max_length=16, return_tensors="pt")).logits[0]
        np.testing.assert_allclose(logits, expected, atol=1e-4)
        assert labels == np.char.add("LABEL_", expected.argmax(-1).numpy().astype(str)).tolist()
    assert ours.classify([]) == []
    with pytest.raises(cs.CospanError, match="text 1 must be a string"):
        ours.classify(["a", ("a", 1)])
