"""BERT and its kin, from token ids to a vector for each token, with the parameter names of their checkpoints.

They have no attention mask: a batch of texts is ragged, so there is no padding to hide.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import Copy, Diagram, FormatError, Id, Spider, Wire
from cospan.models.config import Config
from cospan.models.decoder import ACTIVATIONS, embedding, layer_count
from cospan.nn import LayerNorm, Linear, residual

__all__ = ["Sizes", "bert"]

Task = Literal["embedding", "sequence", "token"]

MODEL_TYPES = {"bert": "Bert", "distilbert": "DistilBert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}

# The heads that pretraining adds are not part of the encoder.
_TASKS: dict[str, Task] = {
    "Model": "embedding",
    "ForMaskedLM": "embedding",
    "ForPreTraining": "embedding",
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
}
_UNUSED_BY_THE_ENCODER = """
    attention_probs_dropout_prob hidden_dropout_prob classifier_dropout tie_word_embeddings directionality
    pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type
    dropout attention_dropout qa_dropout seq_classif_dropout tie_weights_ sinusoidal_pos_embds
    sbert_ce_default_activation_function sentence_transformers
"""
_OLDER_NAMES = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of all-MiniLM-L6-v2. With a `padding` id, positions count on from that."""

    vocabulary: int = 30522
    context: int = 512
    width: int = 384
    hidden: int = 1536
    heads: int = 12
    layers: int = 6
    segments: int = 2
    activation: str = "gelu"
    eps: float = 1e-12
    family: Literal["bert", "distilbert", "roberta"] = "bert"
    padding: int | None = None

    @property
    def longest(self) -> int:
        """The most tokens that have a position."""
        return self.context if self.padding is None else self.context - self.padding - 1


def embeddings(sizes: Sizes, paired: bool) -> Diagram:
    def past_padding(ids: Wire) -> Wire:
        is_token = cs.cast(ids != sizes.padding, dtype=cs.i64)
        return is_token.cumsum(axis=-1) * is_token + sizes.padding

    counted = cs.positions(limit=sizes.context) if sizes.padding is None else cs.trace(past_padding)
    places = counted >> embedding(sizes.context, sizes.width, "position_embeddings")
    words = embedding(sizes.vocabulary, sizes.width, "word_embeddings")
    if sizes.segments:
        segment = Id() if paired else cs.trace(lambda: cs.constant(np.int64(0)))
        words = words @ (segment >> embedding(sizes.segments, sizes.width, "token_type_embeddings")) >> cs.add
    copied = Copy() @ Id() >> Id() @ cs.Swap() if paired else Copy()
    return copied >> words @ places >> cs.add >> _norm(sizes, "LayerNorm")


def _norm(sizes: Sizes, name: str) -> Diagram:
    return LayerNorm(sizes.width, sizes.eps, name=name)


def _dense(sizes: Sizes, name: str) -> Diagram:
    return Linear(sizes.width, sizes.width, name=name)


def _attention(sizes: Sizes, *names: str) -> Diagram:
    query, key, value = (_dense(sizes, name) >> cs.split_heads(heads=sizes.heads) for name in names)
    return Spider(1, 3) >> query @ key @ value >> cs.attention() >> cs.merge_heads


def _mlp(sizes: Sizes, widen: str, narrow: str) -> Diagram:
    wide = Linear(sizes.width, sizes.hidden, name=widen) >> ACTIVATIONS[sizes.activation]
    return wide >> Linear(sizes.hidden, sizes.width, name=narrow)


def block(sizes: Sizes) -> Diagram:
    if sizes.family == "distilbert":
        attend = (_attention(sizes, "q_lin", "k_lin", "v_lin") >> _dense(sizes, "out_lin")).named("attention")
        think = residual(_mlp(sizes, "lin1", "lin2").named("ffn"))
        return residual(attend) >> _norm(sizes, "sa_layer_norm") >> think >> _norm(sizes, "output_layer_norm")
    attend = _attention(sizes, "query", "key", "value").named("self") >> _dense(sizes, "output.dense")
    attend = (residual(attend) >> _norm(sizes, "output.LayerNorm")).named("attention")
    think = residual(_mlp(sizes, "intermediate.dense", "output.dense"))
    return attend >> think >> _norm(sizes, "output.LayerNorm")


def bert(sizes: Sizes, paired: bool = False) -> Diagram:
    """`i64[b, t] -> f32[b, t, width]`, with no weights. `t` may be ragged.

    If `paired`, a second input tells which text of a pair each token is in.
    """
    model, layer = embeddings(sizes, paired).named("embeddings"), block(sizes)
    stack = "transformer" if sizes.family == "distilbert" else "encoder"
    for index in layer_count(sizes.layers):
        model = model >> layer.named(f"{stack}.layer.{index}")
    return model


def head(sizes: Sizes, task: Task, labels: int) -> Diagram:
    """From a vector for each token to logits. A text is judged by its first token."""
    scores = Linear(sizes.width, labels, name="classifier")
    if task == "token":
        return scores
    first: Diagram = cs.trace(lambda tokens: tokens[:, 0], cs.f32["b", "t", "d"])
    if sizes.family == "roberta":
        scores = Linear(sizes.width, labels, name="out_proj")
        return (first >> _dense(sizes, "dense") >> cs.tanh >> scores).named("classifier")
    if sizes.family == "distilbert":
        return first >> _dense(sizes, "pre_classifier") >> cs.relu >> scores
    return (first >> _dense(sizes, "dense") >> cs.tanh).named("bert.pooler") >> scores


def arranged(
    stored: Mapping[str, NDArray[np.generic]], sizes: Sizes, prefix: str = ""
) -> dict[str, NDArray[np.generic]]:
    """The weights by path, with `prefix` before those of the encoder itself."""

    def path_of(name: str) -> str:
        layer, dot, leaf = name.removeprefix(f"{sizes.family}.").rpartition(".")
        is_inside = layer.startswith(("embeddings", "encoder.", "transformer.", "pooler."))
        return prefix * is_inside + layer + dot + _OLDER_NAMES.get(leaf, leaf)

    return {path_of(name): array for name, array in stored.items()}


def is_spare(path: str) -> bool:
    """Whether a stored tensor is a buffer, or belongs to the heads of pretraining."""
    is_buffer = path.endswith(("embeddings.position_ids", "embeddings.token_type_ids"))
    return is_buffer or ".pooler." in f".{path}" or path.startswith(("cls.", "lm_head.", "vocab_"))


def task_of(config: Config) -> Task:
    name = MODEL_TYPES[config.get("model_type", str, "bert")]
    (chosen,) = config.choose("architectures", *([name + ending] for ending in _TASKS))
    return _TASKS[chosen.removeprefix(name)]


def from_config(config: Config) -> Sizes:
    kind = config.get("model_type", str, "bert")
    distilled, is_roberta = kind == "distilbert", kind.endswith("roberta")
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    names = ("dim", "hidden_dim", "n_heads", "n_layers") if distilled else names
    width, hidden, heads, layers = (config.get(name, int) for name in names)
    others = (name for name in ACTIVATIONS if name != "gelu")
    sizes = Sizes(
        vocabulary=config.get("vocab_size", int),
        context=config.get("max_position_embeddings", int),
        width=width,
        hidden=hidden,
        heads=heads,
        layers=layers,
        segments=0 if distilled else config.get("type_vocab_size", int, 2),
        activation=config.choose("activation" if distilled else "hidden_act", "gelu", *others),
        eps=1e-12 if distilled else config.get("layer_norm_eps", float, 1e-12),
        family="roberta" if is_roberta else "distilbert" if distilled else "bert",
        padding=config.index("pad_token_id", 1) if is_roberta else None,
    )
    if sizes.width % sizes.heads:
        raise FormatError(f"in {config.source}, {sizes.heads} heads do not divide a width of {sizes.width}")
    if sizes.longest < 1:
        raise FormatError(f"in {config.source}, pad_token_id leaves no position for a token")
    task_of(config)
    config.choose("position_embedding_type", "absolute")
    config.refuse_the_rest(_UNUSED_BY_THE_ENCODER)
    return sizes
