"""The vocabulary in a GGUF file, as the `tokenizer.json` that cuts text as llama.cpp does."""

from collections.abc import Sequence
from typing import Any

from cospan import CospanError, FormatError
from cospan.models.config import Config

_UNKNOWN, _CONTROL, _USERS = 2, 3, 4
_ENDS_OF_TURNS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: int) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3")
_SPLITS: dict[str, Sequence[str]] = {
    "default": (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"),
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_words(1),)),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (_words(3),)),
    "tekken": (_cased_words(1),),
    "gpt-4o": (_cased_words(3, f"{_SUFFIX}?"),),
}
"""What cuts a text into words, one pattern after another, by the file's name for it."""


class Vocabulary:
    """`keys` are those under `tokenizer.ggml.`. With `trims`, a special token takes the spaces after it."""

    def __init__(self, keys: Config, trims: bool) -> None:
        self._keys, self._trims = keys, trims
        self._kind = keys.get("model", str, "none")
        self._tokens: list[str] = keys.get("tokens", list, [])
        self._types = keys.get("token_type", list, [1] * len(self._tokens))
        if len(self._types) != len(self._tokens) or not all(type(token) is str for token in self._tokens):
            raise FormatError(f"{keys.source} does not have a text and a type for each token")

    def _id(self, role: str) -> int | None:
        id = self._keys.options.get(f"{role}_token_id")
        return id if type(id) is int and id >= 0 else None

    @property
    def stops(self) -> list[int]:
        """Files often leave out the token that ends a turn of a chat."""
        named = {id for role in ("eos", "eot", "eom") if (id := self._id(role)) is not None}
        return sorted(named.union(id for id, token in enumerate(self._tokens) if token in _ENDS_OF_TURNS))

    @property
    def specials(self) -> dict[str, str]:
        ids = {role: self._id(name) for role, name in _ROLES.items()}
        known = {role: id for role, id in ids.items() if id is not None and id < len(self._tokens)}
        usual = {"unk": 0, "bos": 1, "eos": 2} if self._kind == "llama" and len(self._tokens) > 2 else {}
        return {f"{role}_token": self._tokens[id] for role, id in (usual | known).items()}

    def as_json(self) -> dict[str, object]:
        keys = self._keys
        if self._kind in ("none", "no_vocab") or not self._tokens:
            raise CospanError(
                f"{keys.source} is missing, so the model takes ids alone: use model.tokens(ids)"
            )
        ids = {token: id for id, token in enumerate(self._tokens)}
        is_bytes = keys.choose("model", "gpt2", "llama") == "gpt2"
        stages, starts = self._on_bytes() if is_bytes else self._in_pieces(ids)
        added = [
            {"id": id, "content": token, "special": kind != _USERS, "normalized": False}
            | {"single_word": False, "lstrip": False, "rstrip": self._trims and token.startswith("<|")}
            for id, (token, kind) in enumerate(zip(self._tokens, self._types))
            if kind in (_UNKNOWN, _CONTROL, _USERS) and token and ids[token] == id
        ]
        stages["model"] |= {"type": "BPE", "vocab": ids}
        return stages | {"added_tokens": added, "post_processor": self._template(ids, starts)}

    def _on_bytes(self) -> tuple[dict[str, Any], bool]:
        """The stages, and whether a text starts with a token unless the file says."""
        name = self._keys.choose("pre", *_SPLITS)
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in _SPLITS[name]
        ]
        on_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        is_llama3 = name in (*_LLAMA3, "tekken")
        return {
            "model": {"merges": self._keys.get("merges", list, []), "ignore_merges": is_llama3},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, on_bytes]},
            "decoder": on_bytes,
        }, is_llama3

    def _in_pieces(self, ids: dict[str, int]) -> tuple[dict[str, Any], bool]:
        """SentencePiece joins the pair that makes the piece with the best score."""
        scores = self._keys.get("scores", list, [0.0] * len(self._tokens))
        if len(scores) != len(self._tokens) or not all(type(score) is float for score in scores):
            raise FormatError(f"{self._keys.source} does not have a score for each token")
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        normalizers: list[object] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        decoders: list[object] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._keys.get("add_space_prefix", bool, True):
            normalizers.append({"type": "Prepend", "prepend": "▁"})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "model": {"merges": merges, "byte_fallback": True, "unk_token": self.specials.get("unk_token")},
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }, True

    def _template(self, ids: dict[str, int], starts: bool) -> dict[str, object]:
        specials = self.specials
        before, after = (
            [specials[role]] if role in specials and self._keys.get(f"add_{role}", bool, usual) else []
            for role, usual in (("bos_token", starts), ("eos_token", False))
        )
        pieces: list[object] = [{"SpecialToken": {"id": token, "type_id": 0}} for token in before + after]
        pieces.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
        used = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in before + after}
        return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": used}
