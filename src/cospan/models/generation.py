"""A text as it is written, under a model's own rules: where it ends, and what it avoids."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cospan import CospanError, FormatError
from cospan.models.checkpoint import Checkpoint
from cospan.models.codec import Codec
from cospan.models.config import Config
from cospan.models.sampling import Sampler, require_number

Stop = str | int | Sequence[str | int] | None

_LEAD = 8
"""So many tokens of the prompt settle how the text after them is decoded."""

_NEUTRAL = {
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "token_healing": False,
    "exponential_decay_length_penalty": [],
    "stop_strings": [],
    "force_words_ids": [],
    "constraints": [],
    "dola_layers": [],
    "watermarking_config": {},
}
"""The options that are not implemented, each with the value at which it changes nothing."""


def generation_config(checkpoint: Checkpoint) -> Config:
    has_own = checkpoint.find("generation_config.json") is not None
    return checkpoint.options("generation_config.json") if has_own else checkpoint.config


def start_token(checkpoint: Checkpoint) -> int:
    """The one that an encoder-decoder's text begins with."""
    for config in (generation_config(checkpoint), checkpoint.config):
        if type(start := config.options.get("decoder_start_token_id")) is int:
            return start
    raise FormatError(f"{checkpoint.config.source} has no 'decoder_start_token_id'")


class GenerationRules:
    """They change the logits in transformers' order, before a token is chosen."""

    def __init__(self, config: Config, vocabulary: int) -> None:
        self._config, self._vocabulary = config, vocabulary
        for name, neutral in _NEUTRAL.items():
            config.choose(name, neutral)
        self.stops = self._ids("eos_token_id")
        self._penalty = config.get("repetition_penalty", float, 1.0)
        self._ngram, self._min_length, self._min_new = (
            0 if config.options.get(name) == 0 else config.get(name, int, None)
            for name in ("no_repeat_ngram_size", "min_length", "min_new_tokens")
        )
        self._never, self._not_first = self._ids("suppress_tokens"), self._ids("begin_suppress_tokens")
        self._first, self._last = self._ids("forced_bos_token_id"), self._ids("forced_eos_token_id")
        self._biases = [self._bias(entry) for entry in config.get("sequence_bias", list, [])]
        words = (self._words("bad_words_ids", entry) for entry in config.get("bad_words_ids", list, []))
        self._banned = [ids for ids in words if len(ids) > 1 or ids[0] not in self.stops]

    def with_options(self, repetition_penalty: float | None) -> GenerationRules:
        require_number("repetition_penalty", repetition_penalty, float, math.ulp(0))
        rules = copy.copy(self)
        rules._penalty = repetition_penalty or self._penalty
        return rules

    def require_no_beams(self) -> None:
        """For a caller who does not say how to choose a token."""
        if (beams := self._config.get("num_beams", int, 1)) > 1:
            cause = f"num_beams={beams} in {self._config.source} is not implemented"
            raise CospanError(f"{cause}; for the likeliest token at each step, pass temperature=0")

    def applied(
        self, logits: NDArray[np.float32], ids: Sequence[int], written: int, is_last: bool
    ) -> NDArray[np.float32]:
        """The logits of the token after `ids`, of which the model has `written` the last few."""
        logits = np.array(logits, np.float32)
        for words, bias in self._biases:
            logits[words[-1]] += bias if _ends_in(ids, words[:-1]) else 0
        if self._penalty != 1:
            seen = logits[list(ids)]
            logits[list(ids)] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        repeats = (
            [ids[end - self._ngram : end] for end in range(self._ngram, len(ids) + 1)] if self._ngram else []
        )
        logits[[words[-1] for words in (*repeats, *self._banned) if _ends_in(ids, words[:-1])]] = -np.inf
        if len(ids) < (self._min_length or 0) if self._min_new is None else written < self._min_new:
            logits[self.stops] = -np.inf
        if forced := (is_last and self._last) or (len(ids) == 1 and self._first):
            logits[:] = -np.inf
            logits[forced] = 0
        logits[self._never] = -np.inf
        if written == (1 if self._first and len(ids) - written == 1 else 0):
            logits[self._not_first] = -np.inf
        return logits

    def _ids(self, name: str) -> list[int]:
        """Configs keep ids that the vocabulary lacks, which the model never writes."""
        value = self._config.options.get(name)
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(id) is int for id in ids):
            raise self._invalid(name, value)
        return [id for id in ids if 0 <= id < self._vocabulary]

    def _words(self, name: str, ids: object) -> list[int]:
        if not (
            ids
            and isinstance(ids, list)
            and all(type(id) is int and 0 <= id < self._vocabulary for id in ids)
        ):
            raise self._invalid(name, ids)
        return ids

    def _bias(self, entry: object) -> tuple[list[int], float]:
        if not (isinstance(entry, list) and len(entry) == 2 and type(entry[1]) in (int, float)):
            raise self._invalid("sequence_bias", entry)
        return self._words("sequence_bias", entry[0]), entry[1]

    def _invalid(self, name: str, value: object) -> FormatError:
        return FormatError(f"{name} in {self._config.source} needs token ids, not {value!r:.80}")


def _ends_in(ids: Sequence[int], words: Sequence[int]) -> bool:
    return not words or ids[-len(words) :] == words


@dataclass
class Text:
    """It is done after `count` tokens, before one of the `ends`, or once it has one of the `strings`."""

    prompt: list[int]
    source: list[int] | None
    count: int
    rules: GenerationRules
    sampler: Sampler
    ends: list[int]
    strings: list[str]
    codec: Codec

    def __post_init__(self) -> None:
        self.ids, self.is_done = list(self.prompt), not self.count
        self.read = len(self.ids)
        """How many of the ids the model has been given."""

    @property
    def written(self) -> list[int]:
        return self.ids[len(self.prompt) :]

    def add(self, logits: NDArray[np.float32]) -> list[int]:
        """Chooses the next token. It gives that, or nothing if it is an end."""
        self.read, written = len(self.ids), len(self.ids) - len(self.prompt)
        is_last = written == self.count - 1
        token = self.sampler(self.rules.applied(logits, self.ids, written, is_last))
        if token in self.ends:
            self.is_done = True
            return []
        self.ids.append(token)
        text = self.codec.added(self.prompt[-_LEAD:], self.written) if self.strings else ""
        self.is_done = is_last or any(string in text for string in self.strings)
        return [token]


def split_stops(stop: Stop) -> tuple[list[str], list[int]]:
    """The texts, and the token ids."""
    stops = [] if stop is None else stop if isinstance(stop, list | tuple | set) else [stop]
    strings, ids = [each for each in stops if isinstance(each, str)], [s for s in stops if type(s) is int]
    if "" in strings or len(strings) + len(ids) < len(stops):
        raise CospanError(
            f"stop is a text that is not empty, a token id, or a list of those, not {stop!r:.80}"
        )
    return strings, ids


def until(pieces: Iterable[str], strings: Sequence[str]) -> Iterator[str]:
    """The text before the first of the strings. What may be the start of one is held back."""
    text = ""
    for piece in pieces:
        text += piece
        if found := [text.index(string) for string in strings if string in text]:
            text = text[: min(found)]
            break
        starts = (k for k in range(len(text)) if any(string.startswith(text[k:]) for string in strings))
        if safe := next(starts, len(text)):
            yield text[:safe]
            text = text[safe:]
    if text:
        yield text


def in_batches(texts: Sequence[Text], size: int, padding: int) -> list[list[Text]]:
    """Texts of like lengths, in batches of at most this size that need at most so many tokens of padding."""
    batches: list[list[Text]] = []
    for text in sorted(texts, key=lambda text: len(text.ids)):
        last = batches[-1] if batches else []
        if 0 < len(last) < size and sum(len(text.ids) - len(each.ids) for each in last) <= padding:
            last.append(text)
        else:
            batches.append([text])
    return batches
