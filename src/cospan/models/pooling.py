"""From a vector for each token to one for each text, as a checkpoint's sentence-transformers files say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import cospan as cs
from cospan import CospanError, Diagram, FormatError
from cospan.models.checkpoint import Checkpoint
from cospan.models.config import Config
from cospan.nn.layer import body_of


def _count(tokens: Any) -> Any:
    """A row with no tokens pools to zeros."""
    return np.maximum(tokens.shape[-2], 1)


def _weighted_mean(tokens: Any) -> Any:
    weights = (cs.positions(tokens, axis=-2) + 1).astype(np.float32)[:, None]
    count = _count(tokens)
    return 2 * (tokens * weights).sum(axis=-2) / (count * (count + 1))


POOLINGS: dict[str, Callable[[Any], Any]] = {
    "cls": lambda tokens: tokens[..., 0, :],
    "max": lambda tokens: tokens.max(axis=-2),
    "mean": lambda tokens: tokens.sum(axis=-2) / _count(tokens),
    "mean_sqrt_len_tokens": lambda tokens: (
        tokens.sum(axis=-2) / np.sqrt(cs.cast(_count(tokens), dtype=cs.f32))
    ),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens: tokens[..., -1, :],
}

_OLDER_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


@dataclass(frozen=True)
class Recipe:
    """What happens around the encoder. The defaults are for a checkpoint that does not say."""

    max_tokens: int
    modes: Sequence[str] = ("mean",)
    normalise: bool = False
    lower_case: bool = False
    prompt: str = ""
    kept_features: int | None = None

    @property
    def pooling(self) -> Diagram:
        def pool(tokens: Any) -> Any:
            parts = [POOLINGS[mode](tokens) for mode in self.modes]
            return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

        def unit_length(x: Any) -> Any:
            return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)

        diagram: Diagram = cs.trace(pool, cs.f32["b", "t", "d"]).named("pooling")
        if self.normalise:
            diagram = diagram >> body_of(unit_length).named("normalise")
        return diagram >> body_of(lambda x: x[..., : self.kept_features]) if self.kept_features else diagram


def token_limit(checkpoint: Checkpoint, context: int) -> int:
    """Tokenizers with no limit write a huge one, sometimes as a float."""
    tokenizer = checkpoint.options("tokenizer_config.json", {})
    return int(
        min(context, tokenizer.get("model_max_length", float, tokenizer.get("max_len", float, context)))
    )


def read_recipe(checkpoint: Checkpoint, context: int) -> Recipe:
    """`context` is the most tokens that the encoder has positions for."""
    options = checkpoint.options
    modules = _modules(checkpoint)
    max_tokens = token_limit(checkpoint, context)
    if not modules:
        return Recipe(max_tokens)

    transformer = options("sentence_bert_config.json", {})
    max_tokens = transformer.get("max_seq_length", int, max_tokens)
    lower_case = transformer.get("do_lower_case", bool, False)
    transformer.choose("transformer_task", "feature-extraction")
    transformer.choose("modality_config", _TEXT_ONLY)
    transformer.choose("module_output_name", "token_embeddings")
    transformer.refuse_the_rest("unpad_inputs")

    model = options("config_sentence_transformers.json", {})
    model.choose("model_type", "SentenceTransformer")
    prompt = Config(model.get("prompts", dict, {}), f"the prompts of {checkpoint.name}")
    default = model.get("default_prompt_name", str, None)
    text = "" if default is None else prompt.get(default, str)
    kept_features = model.get("truncate_dim", int, None)
    model.refuse_the_rest("similarity_fn_name")

    pooling = options(f"{modules['Pooling']}/config.json")
    modes = _modes(pooling)
    pooling.choose("include_prompt", True, *([] if text else [False]))
    pooling.refuse_the_rest("word_embedding_dimension embedding_dimension")
    return Recipe(min(max_tokens, context), modes, "Normalize" in modules, lower_case, text, kept_features)


def _modules(checkpoint: Checkpoint) -> dict[str, str]:
    """The folder of each module, by its kind."""
    listed, source = checkpoint.json("modules.json", []), f"the modules.json of {checkpoint.name}"
    if not isinstance(listed, list):
        raise FormatError(f"{source} must hold a list, not {listed!r:.80}")
    modules = [Config(module, source) for module in listed]
    names = [module.get("type", str) for module in modules]
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in names]
    if kinds not in ([], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        cause = f"{source} lists {', '.join(kinds)}"
        raise CospanError(f"{cause}, and cospan implements Transformer, Pooling and then Normalize")
    if modules:
        modules[0].choose("path", "")
    return {kind: module.get("path", str) for kind, module in zip(kinds, modules, strict=True)}


def _modes(pooling: Config) -> list[str]:
    flagged = [mode for mode, flag in _OLDER_FLAGS.items() if pooling.get(flag, bool, False)]
    several = isinstance(pooling.options.get("pooling_mode"), list)
    given = pooling.get("pooling_mode", list if several else str, None)
    modes = ([given] if isinstance(given, str) else given) or flagged or ["mean"]
    for mode in modes:
        if not isinstance(mode, str) or mode not in POOLINGS:
            cause = f"pooling_mode={mode!r:.80} in {pooling.source} is not implemented"
            raise CospanError(f"{cause}; cospan has {', '.join(POOLINGS)}")
    return modes
