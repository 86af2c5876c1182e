"""Layers, activations and losses. Each is a diagram."""

from typing import TYPE_CHECKING

from cospan import (
    attention,
    dropout,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from cospan.nn.layer import Layer, parameter
from cospan.nn.layers import (
    Attention,
    CausalAttention,
    Dropout,
    Embedding,
    Flatten,
    Linear,
    residual,
    skip,
    stack,
)
from cospan.nn.losses import binary_cross_entropy_with_logits, cross_entropy, huber_loss, l1_loss, mse_loss
from cospan.nn.norms import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    FrozenBatchNorm,
    GroupNorm,
    LayerNorm,
    RMSNorm,
)
from cospan.nn.recurrent import GRU, LSTM
from cospan.nn.transformers import MultiheadAttention, TransformerDecoderLayer, TransformerEncoderLayer
from cospan.nn.windows import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    Upsample,
)

if TYPE_CHECKING:
    from cospan.nn.adapters import load_lora, lora, merge_lora, save_lora
else:

    def __getattr__(name: str) -> object:
        """Adapters load on first use, since they bring the editing passes and the file format with them."""
        if name not in __all__:
            raise AttributeError(f"cospan.nn has no {name!r}")
        from cospan.nn import adapters

        return getattr(adapters, name)


__all__ = [
    "GRU",
    "LSTM",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "Attention",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CausalAttention",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "Flatten",
    "FrozenBatchNorm",
    "GroupNorm",
    "Layer",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MultiheadAttention",
    "RMSNorm",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "Upsample",
    "attention",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "elu",
    "gelu",
    "huber_loss",
    "l1_loss",
    "leaky_relu",
    "load_lora",
    "log_softmax",
    "lora",
    "merge_lora",
    "mse_loss",
    "parameter",
    "relu",
    "residual",
    "save_lora",
    "sigmoid",
    "silu",
    "skip",
    "softmax",
    "softplus",
    "stack",
    "tanh",
]
