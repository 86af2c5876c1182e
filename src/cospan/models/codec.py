"""Text to token ids and back, by a model's own tokenizer or by one that a user brings."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from cospan import CospanError
from cospan.models.chat import chat_prompt
from cospan.models.checkpoint import Checkpoint
from cospan.models.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]


class Foreign(Protocol):
    """A tokenizer of transformers, of tokenizers or of tiktoken, or any object with these two methods."""

    def encode(self, text: str, /) -> object: ...
    def decode(self, ids: list[int], /) -> object: ...


class Codec:
    """This one has no tokenizer, for a model that runs on ids alone."""

    def encode(self, text: str) -> list[int]:
        raise _no_tokenizer()

    def encode_chat(self, messages: Messages) -> list[int]:
        raise CospanError("the model's tokenizer has no chat template")

    def decode(self, ids: Iterable[int]) -> str:
        raise _no_tokenizer()

    @property
    def end(self) -> object:
        """The id of the token that ends a text, if there is one."""
        return None

    @property
    def tidies_spaces(self) -> bool:
        """Whether a later token may take back the text of an earlier one."""
        return False

    def pieces(self, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """A token's text depends on those before it, and a character may take several tokens."""
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            text = "" if self.tidies_spaces else self.added(before, waiting)
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                before, waiting = waiting, []
        if text := self.added(before, waiting):
            yield text

    def added(self, before: list[int], ids: list[int]) -> str:
        """One broken character spoils a whole run of byte tokens, those before it too."""
        start, whole = self.decode(before), self.decode(before + ids)
        return whole[len(start) :] if whole.startswith(start) else self.decode(ids)


def _no_tokenizer() -> CospanError:
    return CospanError("the model has no tokenizer: give it one with tokenizer=, or call tokens on ids")


class StoredCodec(Codec):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tokenizer = checkpoint, Tokenizer(checkpoint)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Messages) -> list[int]:
        text = chat_prompt(self._checkpoint, self._tokenizer, messages)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids)

    @property
    def end(self) -> object:
        token = self._tokenizer.special_tokens.get("eos_token")
        return token and self._tokenizer.backend.token_to_id(token)

    @property
    def tidies_spaces(self) -> bool:
        return self._tokenizer.tidies_spaces


class _ForeignCodec(Codec):
    def __init__(self, tokenizer: Foreign) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return _ids(self._tokenizer.encode(text))

    def encode_chat(self, messages: Messages) -> list[int]:
        apply = getattr(self._tokenizer, "apply_chat_template", None)
        if apply is None or not getattr(self._tokenizer, "chat_template", None):
            return super().encode_chat(messages)
        return _ids(apply(list(messages), add_generation_prompt=True, return_dict=False))

    def decode(self, ids: Iterable[int]) -> str:
        special = set(getattr(self._tokenizer, "all_special_ids", ()))
        return str(self._tokenizer.decode([int(id) for id in ids if id not in special]))

    @property
    def end(self) -> object:
        return getattr(self._tokenizer, "eos_token_id", None)

    @property
    def tidies_spaces(self) -> bool:
        return bool(getattr(self._tokenizer, "clean_up_tokenization_spaces", False))


def _ids(encoded: object) -> list[int]:
    ids = getattr(encoded, "ids", encoded)
    if not isinstance(ids, Iterable) or isinstance(ids, str | Mapping):
        raise CospanError(f"a tokenizer's encode gives a list of ids, not {encoded!r:.80}")
    return list(map(int, ids))


def as_codec(tokenizer: Codec | Foreign | str | os.PathLike[str] | None) -> Codec:
    if tokenizer is None or isinstance(tokenizer, Codec):
        return tokenizer or Codec()
    if isinstance(tokenizer, str | os.PathLike):
        return StoredCodec(Checkpoint(tokenizer))
    if not all(callable(getattr(tokenizer, name, None)) for name in ("encode", "decode")):
        raise CospanError(
            f"a tokenizer is a model's name, or has encode and decode, unlike {tokenizer!r:.80}"
        )
    return _ForeignCodec(tokenizer)
