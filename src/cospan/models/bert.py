"""BERT, from token ids to a vector for each token, with the parameter names of its checkpoints.

It has no attention mask: a batch of texts is ragged, so there is no padding to hide.
"""

from dataclasses import dataclass

import numpy as np

import cospan as cs
from cospan import Diagram, FormatError, Spider
from cospan.models.config import Config
from cospan.models.decoder import ACTIVATIONS, embedding, layer_count
from cospan.nn import LayerNorm, Linear, residual
from cospan.nn.layer import body_of

__all__ = ["Sizes", "bert"]

_UNUSED_BY_THE_ENCODER = """
    attention_probs_dropout_prob hidden_dropout_prob classifier_dropout tie_word_embeddings directionality
    pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type
"""


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of all-MiniLM-L6-v2."""

    vocabulary: int = 30522
    context: int = 512
    width: int = 384
    hidden: int = 1536
    heads: int = 12
    layers: int = 6
    segments: int = 2
    activation: str = "gelu"
    eps: float = 1e-12


def embeddings(sizes: Sizes) -> Diagram:
    words = embedding(sizes.vocabulary, sizes.width, "word_embeddings")
    places = cs.positions(limit=sizes.context) >> embedding(sizes.context, sizes.width, "position_embeddings")
    first_segment = body_of(lambda: cs.constant(np.int64(0))) >> embedding(
        sizes.segments, sizes.width, "token_type_embeddings"
    )
    added: Diagram = cs.Copy() >> (words @ first_segment >> cs.add) @ places >> cs.add
    return added >> LayerNorm(sizes.width, sizes.eps, name="LayerNorm")


def attention(sizes: Sizes) -> Diagram:
    query, key, value = (
        Linear(sizes.width, sizes.width, name=name) >> cs.split_heads(heads=sizes.heads)
        for name in ("query", "key", "value")
    )
    attend = Spider(1, 3) >> query @ key @ value >> cs.attention() >> cs.merge_heads
    mix = Linear(sizes.width, sizes.width, name="output.dense")
    return residual(attend.named("self") >> mix) >> LayerNorm(sizes.width, sizes.eps, name="output.LayerNorm")


def block(sizes: Sizes) -> Diagram:
    widen = Linear(sizes.width, sizes.hidden, name="intermediate.dense")
    narrow = Linear(sizes.hidden, sizes.width, name="output.dense")
    think = residual(widen >> ACTIVATIONS[sizes.activation] >> narrow)
    return (
        attention(sizes).named("attention")
        >> think
        >> LayerNorm(sizes.width, sizes.eps, name="output.LayerNorm")
    )


def bert(sizes: Sizes) -> Diagram:
    """`i64[b, t] -> f32[b, t, width]`, with no weights. `t` may be ragged."""
    model, layer = embeddings(sizes).named("embeddings"), block(sizes)
    for index in layer_count(sizes.layers):
        model = model >> layer.named(f"encoder.layer.{index}")
    return model


def from_config(config: Config) -> Sizes:
    sizes = Sizes(
        vocabulary=config.get("vocab_size", int),
        context=config.get("max_position_embeddings", int),
        width=config.get("hidden_size", int),
        hidden=config.get("intermediate_size", int),
        heads=config.get("num_attention_heads", int),
        layers=config.get("num_hidden_layers", int),
        segments=config.get("type_vocab_size", int, 2),
        activation=config.choose("hidden_act", "gelu", *(name for name in ACTIVATIONS if name != "gelu")),
        eps=config.get("layer_norm_eps", float, 1e-12),
    )
    if sizes.width % sizes.heads:
        raise FormatError(f"in {config.source}, {sizes.heads} heads do not divide a width of {sizes.width}")
    # The heads that pretraining adds are not part of the encoder. A classifier's would change the result.
    config.choose("architectures", ["BertModel"], ["BertForMaskedLM"], ["BertForPreTraining"])
    config.choose("position_embedding_type", "absolute")
    config.refuse_the_rest(_UNUSED_BY_THE_ENCODER)
    return sizes
