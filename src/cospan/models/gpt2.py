"""GPT-2, with the parameter names of its published checkpoints."""

from typing import Any

import numpy as np

import cospan as cs
from cospan import Copy, Diagram
from cospan.models.config import Config
from cospan.models.decoder import ACTIVATIONS, Decoder, embedding, layer_count, unembedding, weight
from cospan.nn import LayerNorm, residual
from cospan.nn.layer import body_of, parameter

__all__ = ["gpt2"]

_TRAINING_ONLY = """
    attn_pdrop embd_pdrop resid_pdrop n_ctx n_special predict_special_tokens reorder_and_upcast_attn
    summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj
"""


def dense(inputs: int, outputs: int, name: str) -> Diagram:
    """A linear layer whose weight is stored as `[inputs, outputs]`."""

    def affine(x: Any) -> Any:
        return x @ weight("weight", inputs, outputs) + parameter(
            "bias", cs.f32, (outputs,), ("constant", 0.0)
        )

    return body_of(affine).named(name)


def attention(width: int, heads: int) -> Diagram:
    thirds = body_of(lambda x: np.split(x, 3, axis=-1))
    split = cs.split_heads(heads=heads)
    attend: Diagram = split @ split @ split >> cs.attention(causal=True) >> cs.merge_heads
    return dense(width, 3 * width, "c_attn") >> thirds >> attend >> dense(width, width, "c_proj")


def block(width: int, heads: int, hidden: int, activation: Diagram, eps: float) -> Diagram:
    mlp = dense(width, hidden, "c_fc") >> activation >> dense(hidden, width, "c_proj")
    attend = LayerNorm(width, eps, name="ln_1") >> attention(width, heads).named("attn")
    think = LayerNorm(width, eps, name="ln_2") >> mlp.named("mlp")
    return residual(attend) >> residual(think)


def _decoder(
    vocabulary: int, context: int, width: int, heads: int, layers: int,
    hidden: int, activation: str = "gelu_new", eps: float = 1e-5, tied: bool = True,
) -> Decoder:  # fmt: skip
    tokens = embedding(vocabulary, width, "wte")
    places = cs.positions(limit=context) >> embedding(context, width, "wpe")
    trunk = Copy() >> tokens @ places >> cs.add
    layer = block(width, heads, hidden, ACTIVATIONS[activation], eps)
    for index in layer_count(layers):
        trunk = trunk >> layer.named(f"h.{index}")
    head = LayerNorm(width, eps, name="ln_f") >> unembedding(
        "/wte.weight" if tied else "weight", vocabulary, width
    )
    return Decoder(
        trunk,
        head,
        context,
        "wte.weight",
        "transformer.",
        (".attn.bias", ".attn.masked_bias", "lm_head.weight"),
    )


def gpt2(
    vocabulary: int = 50257, context: int = 1024, width: int = 768, heads: int = 12, layers: int = 12
) -> Diagram:
    """Token ids to logits, with no weights. The defaults are those of the smallest published model."""
    return Diagram(_decoder(vocabulary, context, width, heads, layers, 4 * width).diagram.graph, "gpt2")


def from_config(config: Config) -> Decoder:
    names = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
    vocabulary, context, width, heads, layers = (config.get(name, int) for name in names)
    hidden = config.get("n_inner", int, 4 * width)
    activation = config.choose("activation_function", *ACTIVATIONS)
    eps, tied = config.get("layer_norm_epsilon", float, 1e-5), config.get("tie_word_embeddings", bool, True)
    config.choose("architectures", ["GPT2LMHeadModel"], ["GPT2Model"])
    config.choose("scale_attn_weights", True)
    config.choose("scale_attn_by_inverse_layer_idx", False)
    config.refuse_the_rest(_TRAINING_ONLY)
    return _decoder(vocabulary, context, width, heads, layers, hidden, activation, eps, tied)
