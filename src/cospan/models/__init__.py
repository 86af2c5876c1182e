"""Pretrained models as diagrams: GPT-2, the Llama family, and BERT encoders."""

import os
from typing import Any

from cospan.models import gpt2, llama
from cospan.models.checkpoint import Checkpoint
from cospan.models.language import LanguageModel
from cospan.support.errors import CospanError

__all__ = ["LanguageModel", "gpt2", "load"]

_LANGUAGE_MODELS = {"gpt2": gpt2.from_config, "llama": llama.from_config}


def load(name: str | os.PathLike[str], *, device: str | None = None) -> Any:
    """The model in a folder, or on the Hugging Face hub under this name.

    Its diagram is checked against the checkpoint's header, and its weights are mapped into memory.
    """
    checkpoint = Checkpoint(name)
    kind = checkpoint.config.get("model_type", str)
    if kind in _LANGUAGE_MODELS:
        return LanguageModel(checkpoint, _LANGUAGE_MODELS[kind], device)
    if kind == "bert":
        from cospan.models.encoder import Encoder

        if device not in (None, "cpu"):
            raise CospanError(f"encoders run on ragged batches, which {device!r} does not take")
        return Encoder(checkpoint)
    known = ", ".join([*_LANGUAGE_MODELS, "bert"])
    raise CospanError(f"{name} has the architecture {kind!r}, and cospan implements {known}")
