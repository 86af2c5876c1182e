"""A language model with its weights and tokenizer, writing text."""

from __future__ import annotations

import copy
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, NoReturn, Self, TypedDict, Unpack, cast, overload

import numpy as np

from cospan import CheckError, CospanError, Diagram, Dim
from cospan.api.compiling import checksum
from cospan.check.arguments import as_array
from cospan.check.parameters import flatten
from cospan.models.boundary import boundary_of, without_masks
from cospan.models.checkpoint import Checkpoint
from cospan.models.codec import Codec, Foreign, Messages, StoredCodec, as_codec
from cospan.models.config import Config
from cospan.models.decoder import Decoder
from cospan.models.generation import (
    GenerationRules,
    Stop,
    Text,
    generation_config,
    in_batches,
    split_stops,
    start_token,
    until,
)
from cospan.models.pretrained import Weights, are_equal, used_weights
from cospan.models.runner import Runner
from cospan.models.sampling import Sampler, require_number
from cospan.models.saving import Architecture, save
from cospan.models.switching import SwitchingRunner
from cospan.support.errors import suggestion
from cospan.support.progress import progress_bar
from cospan.types.tensors import DType, as_dtype

Prompt = str | Messages

_BATCH = 32
"""The most texts that are written at once, which bounds the memory of their caches."""

_TOKENS_A_STEP = 12
"""Reading about so many tokens of a prompt takes as long as one step of writing."""

_HEAD = "lm_head.weight"


def _fitted(checkpoint: Checkpoint, build: Callable[[Config], Decoder]) -> tuple[Decoder, Config, Weights]:
    """A tied matrix may be stored under either name. Two that differ are never tied."""
    config = checkpoint.config
    decoder = build(config)
    stored = {
        name.removeprefix(decoder.stored_prefix): array
        for name, array in decoder.arranged(checkpoint.weights).items()
    }
    if _HEAD in stored and _HEAD not in decoder.diagram.check().params:
        table = stored.setdefault(decoder.table, stored[_HEAD])
        if not are_equal(table, stored[_HEAD]):
            config = Config({**config.options, **decoder.untied}, config.source)
            decoder = build(config)
    return decoder, config, stored


def cache_dtype_of(given: str | DType | None) -> DType | None:
    dtype = None if given is None else as_dtype(given)
    if dtype is not None and not dtype.is_float:
        raise CospanError(f'cache_dtype is a float, such as "f16", not {given!r:.80}')
    return dtype


class Choosing(TypedDict, total=False):
    """The keywords of `LanguageModel.tokens`."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    stop: Stop


class LanguageModel:
    """Writes text with a `diagram` that maps token ids `[b, t]` to logits `[b, t, vocabulary]`.

    `tokenizer` is another model's `tokenizer`, a model's name, or any object with `encode` and `decode`.
    `context` limits a text more than the diagram does. With a `start` token, the diagram is an
    encoder-decoder: it takes the ids of the prompt, and then those of the text, which begins with that token.
    `cache_dtype` rounds the keys and values that are kept, to f16 or bf16.
    """

    def __init__(
        self,
        diagram: Diagram,
        params: Mapping[str, object],
        tokenizer: Codec | Foreign | str | os.PathLike[str] | None = None,
        *,
        context: int | None = None,
        start: int | None = None,
        device: str | None = None,
        cache_dtype: str | DType | None = None,
    ) -> None:
        self._cache_dtype = cache_dtype_of(cache_dtype)
        require_number("context", context, int, 1)
        require_number("start", start, int, 0)
        self.tokenizer = as_codec(tokenizer)
        self._limit, self._start, self._device = context, start, device
        self._architecture: Architecture | None = None
        self._loaded: Weights = {}
        self._short: int | None = None
        self._bind(diagram, flatten(params))

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, build: Callable[[Config], Decoder], device: str | None = None
    ) -> Self:
        """What `cs.models.load` gives."""
        decoder, config, stored = _fitted(checkpoint, build)
        diagram, prefix = Diagram(decoder.diagram.graph, checkpoint.title), decoder.stored_prefix
        start = start_token(checkpoint) if diagram.inputs == 2 else None
        model = cls(
            diagram, stored, StoredCodec(checkpoint), context=decoder.context, start=start, device=device
        )
        model._loaded = used_weights(checkpoint, model.signature, stored, lambda p: p.endswith(decoder.spare))
        names = {
            path: prefix + path if prefix + path in checkpoint.weights else path for path in model.params
        }
        model._architecture, model._short = Architecture(checkpoint, config, diagram, names), decoder.short
        return model

    def replace(self, *, diagram: Diagram | None = None, params: Mapping[str, object] | None = None) -> Self:
        """The model with another diagram, or with these weights over its own. This one stays as it is."""
        given, model = flatten({} if params is None else params), copy.copy(self)
        model._bind(self.diagram if diagram is None else diagram, self.params | given)
        for path in given.keys() - model.params.keys() - self.params.keys():
            raise CheckError(f"the diagram has no parameter {path!r}{suggestion(path, model.params)}")
        return model

    def _bind(self, diagram: Diagram, params: Mapping[str, object]) -> None:
        if not isinstance(diagram, Diagram):
            raise CheckError(f"a language model needs a diagram, not {diagram!r:.80}")
        diagram = without_masks(diagram)
        if diagram.inputs != 1 + (self._start is not None):
            takes = "token ids alone" if self._start is None else "the ids of its source and of its text"
            raise CheckError(
                f"this language model takes {takes}, but the diagram has {diagram.inputs} inputs"
            )
        self._diagram = diagram
        self.signature, self._types, self._logits, self._vocabulary = boundary_of(
            diagram, params, self._limit
        )
        self.params = {path: as_array(params[path]) for path in self.signature.params}
        """The weights by path. Each call of the model reads them as they are then."""
        self._compiled: tuple[Hashable, Runner | SwitchingRunner] | None = None
        vars(self).pop("_rules", None)

    @property
    def diagram(self) -> Diagram:
        """From token ids to logits, given `params`."""
        return self._diagram

    @property
    def context(self) -> int:
        """The most tokens that the model can see at once."""
        return cast(Dim, self._types[-1].shape[-1]).max or sys.maxsize

    @property
    def why_uncached(self) -> str | None:
        """Why each token needs the whole text computed again, or None if a key-value cache serves."""
        return self._runner().why_uncached

    def __repr__(self) -> str:
        name = f" {self._architecture.checkpoint.name}" if self._architecture else ""
        return f"<{type(self).__name__}{name}: {self.signature}>"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads. An edit that the architecture lacks is refused."""
        if self._architecture is None:
            raise CospanError("transformers has no architecture for a diagram of your own: use cs.save")
        save(self._architecture, self.diagram, self.params, self._types, folder)

    def encode(self, prompt: Prompt, *, chat: bool = False) -> list[int]:
        """The token ids of a text. With `chat`, or given a list of messages, the chat template applies."""
        if isinstance(prompt, str) and not chat:
            return self.tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, Sequence) or not all(
            isinstance(m, Mapping) and "content" in m for m in messages
        ):
            raise CospanError(
                f'a prompt is text, or a list of {{"role": ..., "content": ...}}, not {prompt!r:.80}'
            )
        return self.tokenizer.encode_chat(messages)

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(ids)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, max_new_tokens: int = 32, ignore_eos: bool = False, *, chat: bool = False,
        **options: Unpack[Choosing],
    ) -> str: ...  # fmt: skip
    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_new_tokens: int = 32, ignore_eos: bool = False, *,
        chat: bool = False, **options: Unpack[Choosing],
    ) -> list[str]: ...  # fmt: skip
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = 32,
        ignore_eos: bool = False,
        *,
        chat: bool = False,
        **options: Unpack[Choosing],
    ) -> str | list[str]:
        """The continuation of a prompt, or of each in a list. The options are those of `tokens`."""
        if not isinstance(prompt, list | tuple) or any(isinstance(each, Mapping) for each in prompt):
            return "".join(
                self.stream(cast(Prompt, prompt), max_new_tokens, ignore_eos, chat=chat, **options)
            )
        texts, seen = [], Counter[tuple[int, ...]]()
        for each in prompt:
            ids = self.encode(each, chat=chat) if each else []
            texts.append(self._text(ids, max_new_tokens, ignore_eos, seen[tuple(ids)], **options))
            seen[tuple(ids)] += 1
        size = _BATCH if len(texts) > 1 and self._runner().takes_batches else 1
        with progress_bar("Writing", len(texts) * max_new_tokens) as bar:
            for batch in in_batches(texts, size, _TOKENS_A_STEP * max_new_tokens):
                for _ in self._write(batch, max_new_tokens):
                    bar.advance(len(batch))
        pieces = (until(self.tokenizer.pieces(text.prompt, text.written), text.strings) for text in texts)
        return list(map("".join, pieces))

    if not TYPE_CHECKING:

        def embed(self, *args: object, **options: object) -> NoReturn:
            raise CospanError("this model writes text: load an encoder to embed texts")

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 32,
        ignore_eos: bool = False,
        *,
        chat: bool = False,
        **options: Unpack[Choosing],
    ) -> Iterator[str]:
        """The continuation in pieces, as it is written. It ends just before a text in `stop`."""
        ids = self.encode(prompt, chat=chat) if prompt else []
        tokens = self.tokens(ids, max_new_tokens, ignore_eos, **options)
        pieces = self.tokenizer.pieces(ids if self._start is None else [], tokens)
        return until(pieces, split_stops(options.get("stop"))[0])

    def tokens(
        self,
        ids: Sequence[int],
        max_new_tokens: int = 32,
        ignore_eos: bool = False,
        **options: Unpack[Choosing],
    ) -> Iterator[int]:
        """The ids that follow these ids.

        Each is the likeliest, unless `temperature`, `top_k`, `top_p` or `min_p` is given. A
        `repetition_penalty` replaces the model's own. `stop` is a text or a token id to end at, or several.
        """
        text = self._text(ids, max_new_tokens, ignore_eos, 0, **options)
        return (token for added in self._write([text], max_new_tokens) for token in added)

    def _text(
        self, ids: Sequence[int], count: int, ignore_eos: bool, repeat: int, **options: Unpack[Choosing]
    ) -> Text:
        """`repeat` counts the equal prompts before this one, so that one seed gives each its own text."""
        for name in options.keys() - Choosing.__annotations__.keys():
            raise TypeError(f"generation has no option {name!r}{suggestion(name, Choosing.__annotations__)}")
        require_number("max_new_tokens", "None" if count is None else count, int, 0)
        if not len(ids):
            raise CospanError("the prompt is empty: the model needs at least one token to go on from")
        if len(ids) > self.context:
            raise CospanError(f"the prompt has {len(ids)} tokens, past the model's context of {self.context}")
        length = len(ids) if self._start is None else 1
        if length + count - 1 > self.context:
            cause = f"{length} tokens and {count} new ones are past the context of {self.context}"
            raise CospanError(f"{cause}: at most {self.context + 1 - length} new ones fit")
        given, size = np.asarray(ids), self._vocabulary
        if given.ndim != 1 or given.dtype.kind not in "iu" or not 0 <= given.min() <= given.max() < size:
            raise CospanError(f"token ids are a list of integers from 0 to {size - 1}, not {ids!r:.80}")
        filters = options.get("temperature"), options.get("top_k"), options.get("top_p")
        sampler = Sampler(*filters, options.get("seed"), options.get("min_p"), repeat)
        if not sampler.is_chosen:
            self._rules.require_no_beams()
        rules = self._rules.with_options(options.get("repetition_penalty"))
        strings, ends = split_stops(options.get("stop"))
        ends += [] if ignore_eos else rules.stops
        prompt, source = (given.tolist(), None) if self._start is None else ([self._start], given.tolist())
        return Text(prompt, source, count, rules, sampler, ends, strings, self.tokenizer)

    def _write(self, texts: Sequence[Text], count: int) -> Iterator[list[int]]:
        """Adds a token to each text that is not done, and yields those."""
        rows = [text.ids for text in texts]
        sources = [text.source for text in texts if text.source is not None]
        with self._runner().writing(rows, count, sources) as following:
            while not all(text.is_done for text in texts):
                # One that is done does its last step again: its final token may lie past the context.
                logits = following([text.ids[: text.read] if text.is_done else text.ids for text in texts])
                yield [
                    token for text, row in zip(texts, logits) if not text.is_done for token in text.add(row)
                ]

    @cached_property
    def _rules(self) -> GenerationRules:
        if self._architecture is None:
            return GenerationRules(
                Config({"eos_token_id": self.tokenizer.end}, "the tokenizer"), self._vocabulary
            )
        return GenerationRules(generation_config(self._architecture.checkpoint), self._vocabulary)

    def _runner(self) -> Runner | SwitchingRunner:
        """Compiled code has a copy of the weights. The loaded ones are read-only, but others may change."""
        params = {path: as_array(array) for path, array in self.params.items()}
        key = tuple(
            (
                path,
                array.dtype,
                array.shape,
                array.strides,
                array is self._loaded.get(path) or checksum(array),
            )
            for path, array in params.items()
        )
        if self._compiled is None or self._compiled[0] != key:
            runner = partial(
                Runner, params=params, types=self._types, device=self._device, cache_dtype=self._cache_dtype
            )
            short, diagram = self._short, self._logits
            self._compiled = (
                key,
                runner(diagram) if short is None else SwitchingRunner(diagram, short, runner),
            )
        return self._compiled[1]
