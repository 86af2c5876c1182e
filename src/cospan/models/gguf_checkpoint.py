"""A GGUF file as a checkpoint: the config, the weights and the tokenizer that transformers would have."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan import CospanError, FormatError, bf16, f32
from cospan.api.quantizing import unpacking
from cospan.backends.llvm.lowering.weights import frozen, release_pages
from cospan.models.checkpoint import Checkpoint
from cospan.models.config import Config
from cospan.models.decoder import Decoder
from cospan.models.gguf_reader import File
from cospan.models.gguf_tokenizer import Vocabulary
from cospan.models.registry import FAMILIES
from cospan.passes.quantizing import Packing
from cospan.types.blocks import FORMATS

Options = dict[str, Any]

_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}": f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_RENAMED = {
    **{name: {"ffn_norm": "pre_feedforward_layernorm"} for name in ("gemma2", "gemma3")},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
_INTERLEAVED = ("llama", "granite", "smollm3")
"""These rotate neighbouring features, where transformers pairs the halves of a head."""
_FREQUENCIES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def _unless_zero(keys: Config, name: str, kind: type, default: object = None) -> Any:
    keys.ignore(name)
    return None if keys.options.get(name) == 0 else keys.get(name, kind, default)


def _biases(file: File, mlp: bool) -> Options:
    found = {"attention_bias": "blk.0.attn_q.bias" in file.tensors}
    return found | ({"mlp_bias": "blk.0.ffn_up.bias" in file.tensors} if mlp else {})


def _llama(keys: Config, file: File, common: Options) -> Options:
    keys.ignore("attention.sliding_window")  # llama.cpp has none for this architecture.
    return _biases(file, mlp=True)


def _gemma(
    keys: Config, common: Options, layers_of_27b: int, window: int | None, cap: float | None
) -> Options:
    """The file does not say how queries are scaled, and only the largest model differs."""
    is_largest = common["num_hidden_layers"] == layers_of_27b
    size = common["hidden_size"] // common["num_attention_heads"] if is_largest else common["head_dim"]
    return {
        "query_pre_attn_scalar": size,
        "sliding_window": _unless_zero(keys, "attention.sliding_window", int, window),
        "final_logit_softcapping": _unless_zero(keys, "final_logit_softcapping", float, cap),
    }


def _gemma2(keys: Config, file: File, common: Options) -> Options:
    keys.choose("attention.sliding_window_pattern", 2)
    cap = _unless_zero(keys, "attn_logit_softcapping", float, 50.0)
    return _gemma(keys, common, 46, 4096, 30.0) | {"attn_logit_softcapping": cap}


def _gemma3(keys: Config, file: File, common: Options) -> Options:
    return _gemma(keys, common, 62, None, None) | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": keys.get("attention.sliding_window_pattern", int, 6),
        "rope_local_base_freq": keys.get("rope.freq_base_swa", float, 1e4),
    }


def _phi3(keys: Config, file: File, common: Options) -> Options:
    size, trained = common["head_dim"], common["max_position_embeddings"]
    return {
        # Half a feature more, since the family rounds down.
        "partial_rotary_factor": (keys.get("rope.dimension_count", int, size) + 0.5) / size,
        "sliding_window": _unless_zero(keys, "attention.sliding_window", int),
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", int, trained),
    }


def _granite(keys: Config, file: File, common: Options) -> Options:
    keys.choose("rope.scaling.finetuned", True)  # False takes the positions away.
    return _biases(file, mlp=True) | {
        "embedding_multiplier": _unless_zero(keys, "embedding_scale", float),
        "residual_multiplier": _unless_zero(keys, "residual_scale", float),
        "attention_multiplier": _unless_zero(keys, "attention.scale", float) or common["head_dim"] ** -0.5,
        "logits_scaling": _unless_zero(keys, "logit_scale", float),
    }


def _smollm3(keys: Config, file: File, common: Options) -> Options:
    return _biases(file, mlp=True) | {"no_rope_layers": keys.get("attention.rope_pattern", list, None)}


_ARCHITECTURES: dict[str, Callable[[Config, File, Options], Options]] = {
    "llama": _llama,
    "qwen2": lambda keys, file, common: {},
    "qwen3": lambda keys, file, common: _biases(file, mlp=False),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "olmo2": lambda keys, file, common: _biases(file, mlp=False),
    "granite": _granite,
    "smollm3": _smollm3,
}
"""What each adds to the options that all have."""


def _rope_scaling(keys: Config, file: File) -> Options | None:
    """Llama 3 and Phi-3 store a divisor for each frequency, which is what longrope takes."""
    kind = keys.choose("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = _unless_zero(keys, "rope.scaling.factor", float, keys.get("rope.scale_linear", float, None))
    factor, gain = 1.0 if kind == "none" else factor or 1.0, keys.get("rope.scaling.attn_factor", float, 1.0)
    stored = [file.unpacked(name) for name in _FREQUENCIES if name in file.tensors]
    if kind == "yarn":
        keys.choose("rope.scaling.attn_factor", 1.0)
        if stored:
            raise CospanError(f"{keys.source} has yarn beside stored frequencies, which is not implemented")
        betas = {
            f"beta_{end}": keys.get(f"rope.scaling.yarn_beta_{end}", float, None) for end in ("fast", "slow")
        }
        trained = keys.get("rope.scaling.original_context_length", int, None)
        return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained} | betas
    if stored:
        short, long = ((divisors * factor).tolist() for divisors in (stored[0], stored[-1]))
        return {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain}
    keys.choose("rope.scaling.attn_factor", 1.0)
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


class GGUFCheckpoint(Checkpoint):
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self._file = os.fspath(name), File(Path(name).expanduser())
        file = self._file
        if file.value("split.count") not in (None, 0, 1):
            raise CospanError(
                f"{self.name} is one part of a model: join the parts with llama-gguf-split --merge"
            )
        self._architecture = kind = file.value("general.architecture")
        if not isinstance(kind, str) or "token_embd.weight" not in file.tensors:
            raise FormatError(f"{self.name} is GGUF, but holds no language model")
        if kind not in _ARCHITECTURES:
            known = ", ".join(_ARCHITECTURES)
            raise FormatError(
                f"{self.name} has the architecture {kind!r:.80}, and cospan reads {known} from GGUF"
            )
        self.config = Config(self._options(Config(file.section(f"{kind}."), self.name)), self.name)

    def _options(self, keys: Config) -> Options:
        file, kind = self._file, self._architecture
        width, heads = keys.get("embedding_length", int), keys.get("attention.head_count", int)
        size = keys.get("attention.key_length", int, max(width // heads, 1))
        options = {
            "model_type": kind,
            "vocab_size": len(np.atleast_1d(file.tensors["token_embd.weight"][1])),
            "max_position_embeddings": keys.get("context_length", int),
            "hidden_size": width,
            "intermediate_size": keys.get("feed_forward_length", int),
            "num_hidden_layers": keys.get("block_count", int),
            "num_attention_heads": heads,
            "num_key_value_heads": keys.get("attention.head_count_kv", int, heads),
            "head_dim": size,
            "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
            "rope_theta": keys.get("rope.freq_base", float, 1e4),
            "rope_scaling": _rope_scaling(keys, file),
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "eos_token_id": self._vocabulary().stops,
        }
        options |= _ARCHITECTURES[kind](keys, file, options)
        if "partial_rotary_factor" not in options:
            keys.choose("rope.dimension_count", size)
        for name, only in (("attention.value_length", size), ("attention.causal", True)):
            keys.choose(name, only)
        for name in ("expert_count", "expert_used_count"):
            keys.choose(name, 0)
        keys.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
        keys.refuse_the_rest("vocab_size attention.layer_norm_epsilon")
        return options

    def _vocabulary(self) -> Vocabulary:
        keys = Config(self._file.section("tokenizer.ggml."), f"the vocabulary of {self.name}")
        return Vocabulary(keys, trims=self._architecture == "phi3" and keys.options.get("model") == "llama")

    def find(self, filename: str) -> Path | None:
        return None

    def json(self, filename: str, default: Any = None) -> Any:
        if filename == "tokenizer.json":
            return self._vocabulary().as_json()
        if filename == "tokenizer_config.json":
            return self._vocabulary().specials | {
                "chat_template": self._file.value("tokenizer.chat_template")
            }
        return super().json(filename, default)

    def _path(self, name: str) -> str:
        """Transformers' name. One that we do not know stays, for the model to refuse."""
        stem, _, leaf = name.rpartition(".")
        inside = _IN_A_LAYER | _RENAMED.get(self._architecture, {})
        if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)) and match[2] in inside:
            return f"model.layers.{match[1]}.{inside[match[2]]}.{leaf}"
        return f"{_OUTSIDE[stem]}.{leaf}" if stem in _OUTSIDE else name

    def decoder(self, config: Config) -> Decoder:
        """The family's decoder, which unpacks the matrices that stay packed."""
        plain, packings = FAMILIES[config.get("model_type", str)](config), self._packings
        types = plain.diagram.check().params
        for path in types.keys() - self.weights.keys():
            raise FormatError(f"{self.name} has no tensor for {path}")
        for path in types:
            shape = self.weights[path].shape
            if path in packings:
                shape = shape[0], shape[1] // packings[path][0].nbytes * packings[path][0].size
            if shape != getattr(types[path], "shape", None):
                raise FormatError(f"{path} in {self.name} is {list(shape)}, but its sizes need {types[path]}")
        return replace(plain, trunk=unpacking(plain.trunk, packings), head=unpacking(plain.head, packings))

    @cached_property
    def _packings(self) -> dict[str, Packing]:
        return {
            self._path(name): (FORMATS[kind.lower()], array.shape, f32)
            for name, (kind, array) in self._file.tensors.items()
            if kind.lower() in FORMATS and array.ndim == 2
        }

    @cached_property
    def weights(self) -> dict[str, NDArray[Any]]:
        return {
            self._path(name): self._weight(name) for name in self._file.tensors if name not in _FREQUENCIES
        }

    def _weight(self, name: str) -> NDArray[Any]:
        (kind, stored), path = self._file.tensors[name], self._path(name)
        array: NDArray[Any]
        if kind == "BF16":
            array = stored.view(bf16.numpy)
        else:
            array = (
                self._file.unpacked(name)
                if stored.dtype == np.uint8 and path not in self._packings
                else stored
            )
        heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}.get(
            path.split(".")[-2:][0]
        )
        if heads and self._architecture in _INTERLEAVED:
            count, size = self.config.options[heads], self.config.options["head_dim"]
            if array.shape[:1] != (count * size,) or size % 2:
                raise FormatError(f"{name} in {self.name} does not have the rows of {count} heads of {size}")
            array = frozen(list(array.reshape(count, size // 2, 2, -1).swapaxes(1, 2))).reshape(array.shape)
        elif self._architecture.startswith("gemma") and name.endswith("norm.weight"):
            array = array.astype(np.float32) - 1
        release_pages(stored)
        array.flags.writeable = False
        return array
