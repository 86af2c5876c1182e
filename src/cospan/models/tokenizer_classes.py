"""What each of transformers' tokenizer classes puts in place of the stages that `tokenizer.json` has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cospan.models.config import Config

Stages = dict[str, object]
"""Entries of a `tokenizer.json`. Under "model" are the options that go with its vocabulary."""

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    """`specials` are the defaults of its special tokens. `around` names those before and after a text.

    `between` names those between the texts of a pair, whose second has the type `second`.
    """

    model: str | None = None
    stages: Callable[[Config], Stages] | None = None
    specials: Mapping[str, str] = field(default_factory=dict)
    around: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    resets_specials: bool = False
    """Whether its special tokens lose their options, such as `rstrip`."""
    between: tuple[str, ...] = ()
    second: int = 0


def _tokens(**contents: str) -> dict[str, str]:
    return {f"{role}_token": content for role, content in contents.items()}


def _bytes(settings: Config, **options: bool) -> Stages:
    space = settings.get("add_prefix_space", bool, False)
    return {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True, **options}


def _gpt2(settings: Config) -> Stages:
    return {"model": {}, "normalizer": None, "pre_tokenizer": _bytes(settings), "decoder": _bytes(settings)}


def _neox(settings: Config) -> Stages:
    return _gpt2(settings) | {"normalizer": {"type": "NFC"}}


def _qwen2(settings: Config) -> Stages:
    words = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
    steps = [words, _bytes(settings, use_regex=False)]
    return _neox(settings) | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _metaspace(scheme: str, split: bool) -> Stages:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _pieces(scheme: str, strips: bool) -> Stages:
    decoders: list[Stages] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if strips:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": {"fuse_unk": True, "byte_fallback": True},
        "normalizer": None,
        "pre_tokenizer": _metaspace(scheme, split=False),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _llama(settings: Config) -> Stages:
    if not settings.get("add_prefix_space", bool, True):
        return _pieces("never", strips=False)
    return _pieces("always" if settings.get("legacy", bool, False) else "first", strips=True)


def _code_llama(settings: Config) -> Stages:
    return _pieces("first" if settings.get("add_prefix_space", bool, True) else "never", strips=True)


def _bert(settings: Config) -> Stages:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", bool, True),
        "strip_accents": settings.get("strip_accents", bool, None),
        "lowercase": settings.get("do_lower_case", bool, True),
    }
    return {
        "model": {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _xlm_roberta(settings: Config) -> Stages:
    spaces = _metaspace("always" if settings.get("add_prefix_space", bool, True) else "never", split=True)
    words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
    return {"model": {"unk_id": 3}, "pre_tokenizer": words, "decoder": spaces}


def _gemma(settings: Config) -> Stages:
    space = {"pattern": {"String": " "}}
    return _pieces("never", strips=False) | {
        "normalizer": {"type": "Replace", "content": "▁", **space},
        "pre_tokenizer": {"type": "Split", "behavior": "MergedWithPrevious", "invert": False, **space},
    }


def _t5(settings: Config) -> Stages:
    return _xlm_roberta(Config({})) | {"model": {"unk_id": 2}}


_END = "<|endoftext|>"
_GPT2 = _tokens(bos=_END, eos=_END, unk=_END)
_LLAMA = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_INFILLING = _tokens(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>", fill="<FILL_ME>")
_ROBERTA = _LLAMA | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_GEMMA = _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_CLS_SEP = ("cls_token",), ("sep_token",)

AS_WRITTEN = TokenizerClass()

CLASSES = {
    **dict.fromkeys(("PreTrainedTokenizer", "TokenizersBackend", "BloomTokenizer"), AS_WRITTEN),
    **dict.fromkeys(
        ("BertTokenizer", "DistilBertTokenizer"),
        TokenizerClass("WordPiece", _bert, _BERT, _CLS_SEP, between=("sep_token",), second=1),
    ),
    "GPT2Tokenizer": TokenizerClass("BPE", _gpt2, _GPT2),
    "GPTNeoXTokenizer": TokenizerClass("BPE", _neox, _GPT2 | _tokens(pad="<|padding|>"), ((), ())),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE", _qwen2, _tokens(eos=_END, unk=_END, pad=_END), resets_specials=True
    ),
    "RobertaTokenizer": TokenizerClass("BPE", _gpt2, _ROBERTA, _CLS_SEP, between=("sep_token",) * 2),
    "LlamaTokenizer": TokenizerClass("BPE", _llama, _LLAMA),
    "CodeLlamaTokenizer": TokenizerClass("BPE", _code_llama, _LLAMA | _INFILLING, (("bos_token",), ())),
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram", _xlm_roberta, _ROBERTA, (("bos_token",), ("eos_token",)), between=("eos_token",) * 2
    ),
    "GemmaTokenizer": TokenizerClass("BPE", _gemma, _GEMMA),
    "T5Tokenizer": TokenizerClass(
        "Unigram", _t5, _tokens(eos="</s>", unk="<unk>", pad="<pad>"), ((), ("eos_token",))
    ),
}

USUAL = {
    "gpt2": "GPT2Tokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "t5": "T5Tokenizer",
    **dict.fromkeys(("bert", "distilbert"), "BertTokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3_text"), "GemmaTokenizer"),
}
"""By `model_type`, for checkpoints that name no class."""

ALWAYS_USUAL = ("qwen2", "mistral", "mixtral", "phi3", "olmo2", "granite")
"""For these, the class that a checkpoint names does not count."""
