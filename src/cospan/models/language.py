"""A language model with its weights and tokenizer, writing text."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict, Unpack

import numpy as np

from cospan import CospanError
from cospan.models.chat import chat_prompt
from cospan.models.checkpoint import Checkpoint
from cospan.models.config import Config
from cospan.models.decoder import Decoder
from cospan.models.generation import GenerationRules
from cospan.models.incremental import step_diagram
from cospan.models.pretrained import Pretrained, Weights
from cospan.models.sampling import Sampler, require_number

Prompt = str | Sequence[Mapping[str, str]]

_PREFILL = 512
"""The most tokens in one step, which bounds the memory for a long prompt."""

_WINDOW = 32
"""The cache is read in multiples of this, so that most steps have the shapes of the one before."""

_DEVICE_WINDOW = 256
"""The same for a framework's compiler, which may compile anew for each shape."""

_FIRST_ROOM = 256

_HEAD = "lm_head.weight"


def _fitted(checkpoint: Checkpoint, build: Callable[[Config], Decoder]) -> tuple[Decoder, Weights]:
    """A tied matrix may be stored under either name. Two that differ are never tied."""
    config = checkpoint.config
    decoder = build(config)
    stored = {name.removeprefix(decoder.stored_prefix): array for name, array in checkpoint.weights.items()}
    if _HEAD in stored and _HEAD not in decoder.diagram.check().params:
        table = stored.setdefault(decoder.table, stored[_HEAD])
        if not np.array_equal(table, stored[_HEAD]):
            decoder = build(Config({**config.options, "tie_word_embeddings": False}, config.source))
    return decoder, stored


class Sampling(TypedDict, total=False):
    """The keywords of `LanguageModel.stream`."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    chat: bool


class _Stepper:
    """The step at one set of weights. A compiled step owns its cache, so each text takes its own."""

    def __init__(self, decoder: Decoder, params: Weights, device: str | None) -> None:
        self.diagram, self.cache = step_diagram(decoder, params)
        self.params, self.device = params, device
        self.idle: list[Any] = []

    def take(self) -> Any:
        with contextlib.suppress(IndexError):
            return self.idle.pop()
        return self.diagram.compile(params=self.params, state={0: 0}, device=self.device)

    def make_room(self, step: Any, filled: int, capacity: int) -> None:
        old, cache = step.state[0] if filled else {}, {}
        for name, type in self.cache.fields.items():
            shape: Any = getattr(type, "shape", ())
            cache[name] = np.zeros((*shape[:-2], capacity, shape[-1]), getattr(type, "dtype", None))
            if filled:
                cache[name][..., :filled, :] = old[name][..., :filled, :]
        step.set_state({0: cache})


class LanguageModel(Pretrained):
    """`diagram` maps token ids to logits, given `params`. Made by `cs.models.load`."""

    def __init__(
        self, checkpoint: Checkpoint, build: Callable[[Config], Decoder], device: str | None = None
    ) -> None:
        decoder, stored = _fitted(checkpoint, build)
        super().__init__(checkpoint, decoder.diagram, stored, lambda path: path.endswith(decoder.spare))
        self._decoder, self._device = decoder, device

    @property
    def context(self) -> int:
        """The most tokens that the model can see at once."""
        return self._decoder.context

    def encode(self, prompt: Prompt, *, chat: bool = False) -> list[int]:
        """The token ids of a text. With `chat`, or given a list of messages, the chat template applies."""
        if isinstance(prompt, str) and not chat:
            return self._tokenizer.encode(prompt, add_special_tokens=True)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, Sequence) or not all(
            isinstance(m, Mapping) and "content" in m for m in messages
        ):
            raise CospanError(
                f'a prompt is text, or a list of {{"role": ..., "content": ...}}, not {prompt!r:.80}'
            )
        return self._tokenizer.encode(
            chat_prompt(self._checkpoint, self._tokenizer, messages), add_special_tokens=False
        )

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids)

    def generate(
        self, prompt: Prompt, max_new_tokens: int = 32, ignore_eos: bool = False, **options: Unpack[Sampling]
    ) -> str:
        """The continuation of the prompt, as text. The options are those of `stream`."""
        return "".join(self.stream(prompt, max_new_tokens, ignore_eos, **options))

    if not TYPE_CHECKING:

        def embed(self, *args: object, **options: object) -> NoReturn:
            raise CospanError(f"{self._checkpoint.name} writes text: load an encoder to embed texts")

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 32,
        ignore_eos: bool = False,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool = False,
    ) -> Iterator[str]:
        """The continuation in pieces, as it is written. It is greedy unless a way to sample is given."""
        ids = self.encode(prompt, chat=chat) if prompt else []
        sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return self._pieces(ids, self.tokens(ids, max_new_tokens, ignore_eos, **sampling))

    def tokens(
        self,
        ids: Sequence[int],
        max_new_tokens: int = 32,
        ignore_eos: bool = False,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The ids that follow these ids."""
        require_number("max_new_tokens", "None" if max_new_tokens is None else max_new_tokens, int, 0)
        if not len(ids):
            raise CospanError("the prompt is empty: the model needs at least one token to go on from")
        if len(ids) > self.context:
            raise CospanError(f"the prompt has {len(ids)} tokens, past the model's context of {self.context}")
        if len(ids) + max_new_tokens - 1 > self.context:
            cause = f"{len(ids)} tokens and {max_new_tokens} new ones are past the context of {self.context}"
            raise CospanError(f"{cause}: at most {self.context + 1 - len(ids)} new ones fit")
        given, size = np.asarray(ids), self._vocabulary
        if given.ndim != 1 or given.dtype.kind not in "iu" or not 0 <= given.min() <= given.max() < size:
            raise CospanError(f"token ids are a list of integers from 0 to {size - 1}, not {ids!r:.80}")
        sampler = Sampler(temperature, top_k, top_p, seed)
        if temperature is None and top_k is None and top_p is None:
            self._rules.require_no_beams()
        stops = [] if ignore_eos else self._rules.stops
        return self._tokens(given.astype(np.int64), max_new_tokens, stops, sampler)

    @property
    def _vocabulary(self) -> int:
        return len(self._loaded[self._decoder.table])

    @cached_property
    def _rules(self) -> GenerationRules:
        return GenerationRules(self._checkpoint, self._vocabulary)

    @cached_property
    def _stepper(self) -> _Stepper:
        return _Stepper(self._decoder, self._loaded, self._device)

    def _tokens(self, pending: Any, count: int, stops: Sequence[int], sampler: Sampler) -> Iterator[int]:
        stepper = (
            self._stepper if self._is_as_loaded() else _Stepper(self._decoder, self.params, self._device)
        )
        step, ids = stepper.take(), pending.tolist()
        try:
            start, capacity, limit = 0, 0, self._rounded(len(pending) + count)
            for written in range(count):
                for first in range(0, len(pending), _PREFILL):
                    chunk = pending[first : first + _PREFILL]
                    window = self._rounded(start + len(chunk))
                    if window > capacity:
                        capacity = min(limit, max(2 * window, self._rounded(len(pending) + _FIRST_ROOM)))
                        stepper.make_room(step, start, capacity)
                    logits = step(chunk[None], np.asarray(start), np.arange(window))
                    start += len(chunk)
                token = sampler(self._rules.applied(np.asarray(logits), ids, written, written == count - 1))
                if token in stops:
                    return
                yield token
                ids.append(token)
                pending = np.array([token])
        finally:
            stepper.idle.append(step)

    def _pieces(self, before: list[int], tokens: Iterator[int]) -> Iterator[str]:
        """A token's text depends on those before it, and a character may take several tokens."""
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            text = "" if self._tokenizer.tidies_spaces else self._added(before, waiting)
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                before, waiting = waiting, []
        if text := self._added(before, waiting):
            yield text

    def _added(self, before: list[int], ids: list[int]) -> str:
        """One broken character spoils a whole run of byte tokens, those before it too."""
        start, whole = self.decode(before), self.decode(before + ids)
        return whole[len(start) :] if whole.startswith(start) else self.decode(ids)

    def _rounded(self, count: int) -> int:
        window = _WINDOW if self._device in (None, "cpu") else _DEVICE_WINDOW
        return -(-count // window) * window
