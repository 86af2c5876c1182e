"""Tokenizers against those that transformers makes of the same files."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

import cospan as cs
from cospan.models.chat import chat_prompt
from cospan.models.checkpoint import Checkpoint
from cospan.models.tokenizer import Tokenizer

TEXTS = [
    "a b",
    " a  12 ab",
    "A é́ 你好",
    "a</s>b <s> a",
    "a <x> b<y>a [SEP] <|endoftext|>",
    "a , b . a ' b",
    "",
    "\n",
]


def written(kind):
    """A `tokenizer.json` whose stages are not those of any class."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *"▁abA12,.'<>xy", "▁a", "ab"]
    if kind == "bytes":
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "12", "ĠĠ", "<s>", "</s>"]
    elif kind == "pieces":
        pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    elif kind == "words":
        pieces += ["[UNK]", "[CLS]", "[SEP]", "##b", "e", "你"]
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(
        {
            "bytes": lambda: models.BPE(ids, [("Ġ", "a"), ("1", "2"), ("Ġ", "Ġ")]),
            "pieces": lambda: models.BPE(ids, [("▁", "a"), ("a", "b")], byte_fallback=True),
            "words": lambda: models.WordPiece(ids, unk_token="[UNK]"),
            "unigram": lambda: models.Unigram([(piece, -1.0) for piece in pieces], 3),
        }[kind]()
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ids["<s>"])])
    return json.loads(tokenizer.to_str()), len(pieces)


def write(folder, files, model_type="llama"):
    folder.mkdir(exist_ok=True)
    for name, content in {"config.json": {"model_type": model_type}, **files}.items():
        (folder / name).write_text(json.dumps(content))
    return Tokenizer(Checkpoint(folder))


def variations(size):
    """Settings, and further files."""
    added = {
        str(size): {"content": "<x>", "special": True, "lstrip": True},
        str(size + 1): {"content": "<y>", "special": False, "normalized": False},
    }
    for settings in [
        {},
        {"legacy": True, "do_lower_case": False, "add_bos_token": False, "add_eos_token": True},
        {"add_prefix_space": True, "strip_accents": False, "tokenize_chinese_chars": False},
        {"add_prefix_space": False, "split_special_tokens": True, "clean_up_tokenization_spaces": True},
        {"eos_token": {"__type": "AddedToken", "content": "<x>", "rstrip": True}, "image_token": "<y>"},
        {"additional_special_tokens": ["<y>", "<x>"]},
        {"extra_special_tokens": {"image_token": "<x>"}},
    ]:
        yield settings, {}
    older = {"special_tokens_map.json": {"eos_token": "<y>"}, "added_tokens.json": {"<x>": size}}
    yield {"eos_token": "</s>"}, older
    yield {"eos_token": "</s>", "added_tokens_decoder": added}, older


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "kind", "model_type"),
    [
        ("PreTrainedTokenizerFast", "pieces", "llama"),
        (None, "pieces", "llama"),
        (None, "bytes", "gpt2"),
        (None, "words", "bert"),
        ("LlamaTokenizer", "pieces", "llama"),
        ("LlamaTokenizerFast", "bytes", "llama"),
        ("CodeLlamaTokenizer", "pieces", "llama"),
        ("GPT2Tokenizer", "bytes", "llama"),
        ("GPTNeoXTokenizer", "bytes", "llama"),
        ("Qwen2Tokenizer", "bytes", "llama"),
        ("RobertaTokenizer", "bytes", "bert"),
        ("BertTokenizerFast", "words", "gpt2"),
        ("DistilBertTokenizer", "words", "bert"),
        ("XLMRobertaTokenizer", "unigram", "bert"),
        (None, "pieces", "gemma2"),
        ("T5Tokenizer", "unigram", "t5"),
        ("LlamaTokenizer", "pieces", "phi3"),
        ("GPT2Tokenizer", "bytes", "qwen2"),
    ],
)
def test_against_transformers(tmp_path, name, kind, model_type):
    transformers = pytest.importorskip("transformers")
    file, size = written(kind)
    messages = [{"role": "user", "content": "a", "name": None}]
    template = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}|{{ messages | tojson }}"
    for number, (settings, files) in enumerate(variations(size)):
        folder, settings = (
            tmp_path / str(number),
            settings | {"tokenizer_class": name, "chat_template": template},
        )
        ours = write(folder, {"tokenizer.json": file, "tokenizer_config.json": settings, **files}, model_type)
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        for text in TEXTS:
            ids = theirs(text).input_ids
            assert ours.encode(text, add_special_tokens=True) == ids, (settings, text)
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), (settings, text)
        laid_out = theirs.apply_chat_template(messages, tokenize=False)
        assert chat_prompt(Checkpoint(folder), ours, messages) == laid_out, settings


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tokenizer_class": "InternLM2Tokenizer"}, "InternLM2Tokenizer, which is not implemented"),
        ({"tokenizer_class": "BertTokenizer"}, "needs WordPiece"),
        ({"added_tokens_decoder": {"999": {"content": "<x>"}}}, "the id 999, but"),
        ({"added_tokens_decoder": {"one": {"content": "<x>"}}}, "the id 'one'"),
        ({"bos_token": {"lstrip": True}}, "has no 'content'"),
        ({"tokenizer_class": "LlamaTokenizer", "legacy": "false"}, "must be a bool"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, settings, cause):
    files = {"tokenizer.json": written("pieces")[0], "tokenizer_config.json": settings}
    with pytest.raises(cs.CospanError, match=cause):
        write(tmp_path, files).encode("a", add_special_tokens=True)


def test_a_word_list_with_no_unknown_token_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "vocab.txt").write_text("[UNK] \na \n")
    with pytest.raises(cs.FormatError, match=r"lacks \[UNK\]"):
        Tokenizer(Checkpoint(tmp_path)).encode("b", True)
