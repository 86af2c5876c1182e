"""Pretrained models as diagrams: decoders that write text, and encoders that read it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast, overload

from cospan import CospanError
from cospan.api.quantizing import packed_matrices, unpacking
from cospan.models import bert, families, gpt2
from cospan.models.checkpoint import Checkpoint
from cospan.models.config import Config
from cospan.models.decoder import Decoder
from cospan.models.language import LanguageModel, Prompt, cache_dtype_of
from cospan.models.registry import FAMILIES, register
from cospan.models.transformer import Transformer
from cospan.types.blocks import block_format
from cospan.types.tensors import DType

if TYPE_CHECKING:
    from cospan import Ragged
    from cospan.models.classifier import Classifier
    from cospan.models.encoder import Encoder

    class Model(LanguageModel, Encoder, Classifier):
        """Only the checkpoint tells which it is, so type checkers get the members of all."""

        @overload
        def encode(self, prompt: Prompt, *, chat: bool = False) -> list[int]: ...  # type: ignore[overload-overlap]
        @overload
        def encode(self, texts: Iterable[str], /) -> Ragged: ...
        def encode(self, prompt: object, *, chat: bool = False) -> object: ...


__all__ = ["Config", "Decoder", "LanguageModel", "Transformer", "families", "gpt2", "load", "register"]


def load(
    name: str | os.PathLike[str],
    *,
    device: str | None = None,
    quantize: str | None = None,
    cache_dtype: str | DType | None = None,
) -> Model:
    """The model in a folder or a .gguf file, or on the Hugging Face hub under this name.

    Its diagram is checked against the checkpoint's header, and its weights are mapped into memory.
    `quantize` packs its matrices in a format of `cs.quantize`. `cache_dtype` is that of `LanguageModel`.
    """
    format, stored = None if quantize is None else block_format(quantize).name, cache_dtype_of(cache_dtype)
    model = _as_stored(name, device)
    if not isinstance(cast(object, model), LanguageModel):
        if stored:
            raise CospanError(f"{name} writes no text, so it has no cache for cache_dtype")
        if format:
            model._quantize(format)
        return model
    model._cache_dtype = stored
    if format is None:
        return model
    packings, blocks = packed_matrices(model.diagram, model.params, format)
    model = model.replace(diagram=unpacking(model.diagram, packings), params=blocks)
    model._loaded = dict(model.params)
    return model


def _as_stored(name: str | os.PathLike[str], device: str | None) -> Model:
    path = os.path.expanduser(name)
    if os.path.isfile(path) or (path.lower().endswith(".gguf") and not os.path.isdir(path)):
        from cospan.models.gguf_checkpoint import GGUFCheckpoint

        file = GGUFCheckpoint(name)
        return cast("Model", LanguageModel.from_checkpoint(file, file.decoder, device))
    checkpoint = Checkpoint(name)
    kind = checkpoint.config.get("model_type", str)
    if kind in FAMILIES:
        return cast("Model", LanguageModel.from_checkpoint(checkpoint, FAMILIES[kind], device))
    if kind in bert.MODEL_TYPES:
        from cospan.models.classifier import Classifier
        from cospan.models.encoder import Encoder

        if device not in (None, "cpu"):
            raise CospanError(f"encoders run on ragged batches, which {device!r} does not take")
        return cast(
            "Model", (Encoder if bert.task_of(checkpoint.config) == "embedding" else Classifier)(checkpoint)
        )
    known = ", ".join([*FAMILIES, *bert.MODEL_TYPES])
    raise CospanError(f"{name} has the architecture {kind!r}, and cospan implements {known}")
