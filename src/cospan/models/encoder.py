"""A text encoder with its weights and tokenizer, embedding texts in ragged batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import CospanError, Diagram, FormatError
from cospan.api.quantizing import packed_matrices, unpacking
from cospan.models import bert
from cospan.models.checkpoint import Checkpoint
from cospan.models.pooling import Recipe, read_recipe
from cospan.models.pretrained import Pretrained, Weights
from cospan.passes.quantizing import Packing
from cospan.support.extras import require
from cospan.support.progress import progress_bar

T = TypeVar("T")

_BATCH_TOKENS = 2048
"""Enough for the products to run at full speed. It bounds the memory for any number of texts."""

_TOKENIZED_AT_ONCE = 256

_CHARACTERS_A_TOKEN = 12
"""A guess at how much of a long text fills the limit. Where it is too little, the whole text is read."""


class Reader(Pretrained):
    """What encoders and classifiers share: texts become ragged rows of ids, cut at the model's limit."""

    def __init__(self, checkpoint: Checkpoint, diagram: Diagram, stored: Weights, recipe: Recipe) -> None:
        super().__init__(checkpoint, diagram, stored, bert.is_spare)
        self._recipe = recipe
        self._packings: dict[str, Packing] = {}

    def _quantize(self, format: str) -> None:
        self._packings, blocks = packed_matrices(self._diagram, self._loaded, format)
        self._diagram, self._loaded = unpacking(self._diagram, self._packings), {**self._loaded, **blocks}
        self.signature, self.params = self._diagram.check(params=self._loaded), dict(self._loaded)

    @property
    def max_tokens(self) -> int:
        """Longer texts are cut to this, their special tokens included."""
        return self._recipe.max_tokens

    def encode(self, texts: Iterable[str]) -> cs.Ragged:
        """The token ids of each text, which is what `diagram` takes."""
        return cs.Ragged.from_rows(self._rows(_checked(texts)), np.int64)

    if not TYPE_CHECKING:

        def generate(self, *args: object, **options: object) -> NoReturn:
            raise CospanError(
                f"{self._checkpoint.name} is an encoder: it reads texts, but does not write them"
            )

        stream = generate

    @cached_property
    def _cutter(self) -> Any:
        tokenizer = self._tokenizer.backend
        if self.max_tokens <= tokenizer.num_special_tokens_to_add(False):
            limit = f"the limit of {self._checkpoint.name}, {self.max_tokens},"
            raise FormatError(f"{limit} leaves room for special tokens at most")
        tokenizer.enable_truncation(self.max_tokens, direction=self._tokenizer.truncation_side)
        if self._recipe.lower_case:
            # In the normaliser, lowering leaves special tokens such as [SEP] alone.
            normalizers = require("tokenizers", extra="models").normalizers
            own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        return tokenizer

    def _rows(self, texts: Iterator[str]) -> Iterator[list[int]]:
        while group := [self._recipe.prompt + text for text in itertools.islice(texts, _TOKENIZED_AT_ONCE)]:
            parts = [self._likely_kept(text) for text in group]
            for text, part, encoding in zip(group, parts, self._cutter.encode_batch_fast(parts)):
                is_enough = len(part) == len(text) or len(encoding) == self.max_tokens
                yield (encoding if is_enough else self._cutter.encode(text)).ids

    def _likely_kept(self, text: str) -> str:
        """A tokenizer reads a whole book before it cuts it. No token spans a space, so cut at one first."""
        count = _CHARACTERS_A_TOKEN * self.max_tokens
        if len(text) <= count:
            return text
        if self._tokenizer.truncation_side == "right":
            return text[:count].rpartition(" ")[0].rstrip(" ")
        return "".join(text[-count:].partition(" ")[1:])


class Encoder(Reader):
    """`diagram` maps ragged token ids to one embedding a row, given `params`. Made by `cs.models.load`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        sizes = bert.from_config(checkpoint.config)
        recipe = read_recipe(checkpoint, sizes.longest)
        ids = cs.i64["b", cs.RaggedDim("j0", max=sizes.longest)]
        diagram = (bert.bert(sizes) >> recipe.pooling).typed(ids)
        super().__init__(checkpoint, diagram, bert.arranged(checkpoint.weights, sizes), recipe)

    def embed(self, texts: Iterable[str], *, progress: bool | None = None) -> NDArray[np.float32]:
        """One row for each text. The texts are read as they are needed, so they may come from a generator.

        `progress` draws a bar; by default it does so on a terminal, once the work takes a while.
        """
        compiled = self._compiled if self._is_as_loaded() else self.diagram.compile(params=self.params)
        parts = [np.empty((0, self.signature.outputs[0].shape[1]), np.float32)]
        with progress_of("Embedding", texts, progress) as bar:
            for batch in batches(self._rows(_checked(texts))):
                parts.append(compiled(batch))
                bar.advance(len(parts[-1]))
        return np.concatenate(parts)

    @cached_property
    def _compiled(self) -> Any:
        return self.diagram.compile(params=self._loaded)


def progress_of(title: str, texts: object, progress: bool | None) -> AbstractContextManager[Any]:
    total = len(texts) if isinstance(texts, Sized) else None
    return progress_bar(title, total, 1.0 if progress is None else 0 if progress else math.inf)


def checked(text: object, index: int) -> str:
    if not isinstance(text, str):
        raise CospanError(f"text {index} must be a string, not {text!r:.60}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CospanError(f"text {index} is not valid text: {error}") from None
    return text


def numbered(texts: Iterable[T]) -> Iterator[tuple[int, T]]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise CospanError(f"expected a list of texts, not {texts!r:.60}; for one text, pass [text]")
    return enumerate(texts)


def _checked(texts: Iterable[str]) -> Iterator[str]:
    return (checked(text, index) for index, text in numbered(texts))


def batches(rows: Iterator[list[T]]) -> Iterator[cs.Ragged]:
    ids: list[T] = []
    lengths: list[int] = []
    for row in rows:
        if lengths and len(ids) + len(row) > _BATCH_TOKENS:
            yield cs.Ragged.from_lengths(np.array(ids, np.int64), lengths)
            ids, lengths = [], []
        ids += row
        lengths.append(len(row))
    if lengths:
        yield cs.Ragged.from_lengths(np.array(ids, np.int64), lengths)
