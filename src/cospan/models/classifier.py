"""An encoder with a head that scores labels, for each text or for each token."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import CospanError, Diagram, FormatError
from cospan.api.quantizing import unpacking
from cospan.models import bert
from cospan.models.checkpoint import Checkpoint
from cospan.models.config import Config
from cospan.models.encoder import Reader, batches, checked, numbered, progress_of
from cospan.models.pooling import Recipe, token_limit

Texts = Iterable[str | tuple[str, str]]


class Classifier(Reader):
    """`diagram` maps ragged token ids to logits, given `params`. Made by `cs.models.load`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self._sizes, self._task = bert.from_config(config), bert.task_of(config)
        self.labels = _labels(config)
        """The name of each logit."""
        stored = bert.arranged(checkpoint.weights, self._sizes, f"{self._sizes.family}.")
        recipe = Recipe(token_limit(checkpoint, self._sizes.longest))
        super().__init__(checkpoint, self._built(paired=False), stored, recipe)

    def _built(self, paired: bool) -> Diagram:
        sizes = self._sizes
        ids = cs.i64["b", cs.RaggedDim("j0", max=sizes.longest)]
        model = bert.bert(sizes, paired).named(sizes.family) >> bert.head(sizes, self._task, len(self.labels))
        return model.typed(*[ids] * (1 + paired))

    def logits(self, texts: Texts, *, progress: bool | None = None) -> NDArray[np.float32] | cs.Ragged:
        """A row of scores for each text, or pair of texts. A token classifier has one for each token."""
        paired = self._sizes.segments > 1
        compiled = self._scorer if self._is_as_loaded() else self._scoring.compile(params=self.params)
        parts, lengths = [np.empty((0, len(self.labels)), np.float32)], []
        with progress_of("Classifying", texts, progress) as bar:
            for batch in batches(self._segmented(texts)):
                ids, segments = (cs.Ragged.from_lengths(row, batch.lengths) for row in batch.values.T)
                scores = compiled(ids, segments) if paired else compiled(ids)
                parts.append(scores.values if isinstance(scores, cs.Ragged) else np.asarray(scores))
                lengths += batch.lengths.tolist()
                bar.advance(len(batch))
        joined = np.concatenate(parts)
        return (
            cs.Ragged.from_lengths(joined, np.array(lengths, np.int64)) if self._task == "token" else joined
        )

    def classify(self, texts: Texts, *, progress: bool | None = None) -> list[str] | list[list[str]]:
        """The best label of each text, or of each of its tokens. A multi-label model gives all that apply."""
        problem, labels = self._checkpoint.config.options.get("problem_type"), np.array(self.labels)
        if problem == "regression" or len(labels) == 1:
            raise CospanError(f"{self._checkpoint.name} gives scores, not labels: call logits")
        logits = self.logits(texts, progress=progress)
        rows = logits.rows() if isinstance(logits, cs.Ragged) else logits
        several = problem == "multi_label_classification" and self._task != "token"
        return [labels[row > 0 if several else row.argmax(-1)].tolist() for row in rows]

    if not TYPE_CHECKING:

        def embed(self, *args: object, **options: object) -> NoReturn:
            raise CospanError(f"{self._checkpoint.name} is a classifier: call classify or logits")

    @cached_property
    def _scoring(self) -> Diagram:
        return unpacking(self._built(self._sizes.segments > 1), self._packings)

    @cached_property
    def _scorer(self) -> cs.Compiled:
        return self._scoring.compile(params=self._loaded)

    def _segmented(self, texts: Texts) -> Iterator[list[tuple[int, int]]]:
        """Each token's id, and which text of a pair it is in."""
        for index, text in numbered(texts):
            parts = text if isinstance(text, tuple | list) and len(text) == 2 else [text]
            encoding = self._cutter.encode(*(checked(part, index) for part in parts))
            yield list(zip(encoding.ids, encoding.type_ids, strict=True))


def _labels(config: Config) -> list[str]:
    names = config.get("id2label", dict, None)
    if names is None:
        return [f"LABEL_{index}" for index in range(min(config.get("num_labels", int, 2), 1 << 20))]
    if set(names) != set(map(str, range(len(names)))):
        raise FormatError(f"id2label in {config.source} must number its labels from 0, not {names!r:.80}")
    return [str(names[str(index)]) for index in range(len(names))]
