"""Each family of decoders, as its differences from Llama. `assume` gives the defaults of its config."""

from collections.abc import Callable
from dataclasses import replace

from cospan import Diagram
from cospan.models.config import Config
from cospan.models.decoder import Decoder
from cospan.models.experts import mixture, stacked
from cospan.models.rotary import read_rotary
from cospan.models.transformer import Transformer, layers_of, read_activation, read_windows


def _built(config: Config, name: str, model: Transformer, harmless: str = "") -> Decoder:
    config.choose("architectures", [f"{name}ForCausalLM"])
    decoder = model.decoder(config)
    config.refuse_the_rest(f"attention_dropout pretraining_tp cache_implementation {harmless}")
    return decoder


def _biased(config: Config, mlp: bool = False) -> Transformer:
    bias = config.get("attention_bias", bool, False)
    return Transformer(qkv_bias=bias, output_bias=bias, mlp_bias=mlp and config.get("mlp_bias", bool, False))


def _same_window(config: Config, is_on: bool = True) -> list[int | None]:
    window = config.get("sliding_window", int, None) if is_on else None
    return [window for _ in layers_of(config)]


def llama(config: Config) -> Decoder:
    config.choose("rope_interleaved", False)
    return _built(config, "Llama", _biased(config, mlp=True), "is_llama_config")


def mistral(config: Config) -> Decoder:
    config.assume(num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131072)
    windows = read_windows(config, config.get("sliding_window", int, None), lambda layer: True)
    return _built(config, "Mistral", Transformer(windows=windows))


def _qwen(config: Config, name: str, model: Transformer) -> Decoder:
    config.assume(num_key_value_heads=32, sliding_window=4096, max_position_embeddings=32768)
    config.choose("use_mrope", False)
    window = (
        config.get("sliding_window", int, None) if config.get("use_sliding_window", bool, False) else None
    )
    first = config.index("max_window_layers", 28)
    windows = read_windows(config, window, lambda layer: layer >= first)
    return _built(config, name, replace(model, windows=windows), "sliding_window")


def qwen2(config: Config) -> Decoder:
    return _qwen(config, "Qwen2", Transformer(qkv_bias=True))


def qwen3(config: Config) -> Decoder:
    config.assume(head_dim=128)
    return _qwen(config, "Qwen3", replace(_biased(config), qk_norm="head"))


def _gemma(config: Config, period: int) -> Transformer:
    """The last layer of each `period` sees the whole text."""
    config.assume(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, num_attention_heads=8)
    config.assume(num_key_value_heads=4, head_dim=256, sliding_window=4096, tie_word_embeddings=True)
    config.choose("use_bidirectional_attention", False)
    window = config.get("sliding_window", int, None)
    return replace(
        _biased(config),
        norms=(
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
        ),
        centred_norms=True,
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_scale=config.get("hidden_size", int) ** 0.5,
        attention_scale=config.get("query_pre_attn_scalar", float, 256) ** -0.5,
        logit_softcap=config.get("final_logit_softcapping", float, None),
        windows=read_windows(config, window, lambda layer: (layer + 1) % period > 0),
    )


def gemma2(config: Config) -> Decoder:
    config.assume(vocab_size=256000, max_position_embeddings=8192)
    config.assume(final_logit_softcapping=30.0, attn_logit_softcapping=50.0)
    model = replace(_gemma(config, 2), attention_softcap=config.get("attn_logit_softcapping", float, None))
    return _built(config, "Gemma2", model, "hidden_act sliding_window_size")


def gemma3_text(config: Config) -> Decoder:
    config.assume(vocab_size=262208, max_position_embeddings=131072)
    model = _gemma(config, config.get("sliding_window_pattern", int, 6))
    ropes = Config(config.get("rope_parameters", dict, {}), f"the rope options in {config.source}")
    far = {"rope_theta": config.get("rope_theta", float, 1e6)} | ropes.get("full_attention", dict, {})
    near = {"rope_theta": config.get("rope_local_base_freq", float, 1e4)}
    whole = read_rotary(config, far | config.get("rope_scaling", dict, {}))
    sliding = read_rotary(config, near | ropes.get("sliding_attention", dict, {}))
    ropes.refuse_the_rest()
    sliding = replace(sliding, context=whole.context)
    rotaries = [sliding if window else whole for window in model.windows or ()]
    # This family's attention has no cap, whatever its config says.
    unused = "hidden_act attn_logit_softcapping"
    return _built(config, "Gemma3", replace(model, qk_norm="head", rotaries=rotaries), unused)


def phi3(config: Config) -> Decoder:
    config.assume(rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096)
    for name in ("attention_bias", "mlp_bias", "lm_head_bias"):
        config.choose(name, False)
    rope = config.get("rope_parameters", dict, {})
    rope = config.get("rope_scaling", dict, {}) or rope
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Its first names for the same scaling.
        rope = rope | {"rope_type": "longrope"}
    rotaries = [read_rotary(config, rope, partial=True)] * len(layers_of(config))
    model = Transformer(fused=True, windows=_same_window(config), rotaries=rotaries)
    return _built(config, "Phi3", model, "resid_pdrop embd_pdrop auto_map full_attn_mod interpolate_factor")


def olmo2(config: Config) -> Decoder:
    config.assume(rms_norm_eps=1e-5, max_position_embeddings=2048)
    norms = "", "post_attention_layernorm", "", "post_feedforward_layernorm"
    return _built(config, "Olmo2", replace(_biased(config), norms=norms, qk_norm="whole"))


def granite(config: Config) -> Decoder:
    config.assume(max_position_embeddings=2048)
    model = replace(
        _biased(config, mlp=True),
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        attention_scale=config.get("attention_multiplier", float, 1.0),
        residual_scale=config.get("residual_multiplier", float, 1.0),
        logit_scale=1 / config.get("logits_scaling", float, 1.0),
    )
    return _built(config, "Granite", model)


def smollm3(config: Config) -> Decoder:
    config.assume(
        num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True, max_position_embeddings=32768
    )
    period, rotary = config.get("no_rope_layer_interval", int, 4), read_rotary(config)
    usual = [(layer + 1) % period > 0 for layer in layers_of(config)]
    turns = config.each("no_rope_layers", len(usual), (0, 1), usual)
    window, slides = config.get("sliding_window", int, None), config.get("use_sliding_window", bool, False)
    model = replace(
        _biased(config, mlp=True),
        rotaries=[rotary if turn else None for turn in turns],
        windows=read_windows(config, window, lambda layer: slides and not turns[layer]),
    )
    return _built(config, "SmolLM3", model, "max_window_layers")


def _experts(config: Config, hidden: int, rescale: bool) -> Diagram:
    count = config.get("num_local_experts", int, config.get("num_experts", int))
    config.ignore("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "intermediate_size")
    width, chosen = config.get("hidden_size", int), config.get("num_experts_per_tok", int)
    return mixture(width, hidden, count, chosen, read_activation(config), rescale)


def mixtral(config: Config) -> Decoder:
    config.assume(num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, max_position_embeddings=131072)
    config.assume(num_experts=8, num_experts_per_tok=2)
    mlp = _experts(config, config.get("intermediate_size", int), rescale=True)
    model = Transformer(windows=_same_window(config), mlps=[mlp for _ in layers_of(config)])
    return replace(_built(config, "Mixtral", model), arranged=stacked)


def qwen3_moe(config: Config) -> Decoder:
    config.assume(num_key_value_heads=4, sliding_window=4096, max_position_embeddings=32768)
    config.assume(num_experts=128, num_experts_per_tok=8)
    hidden, rescale = config.get("moe_intermediate_size", int, 768), config.get("norm_topk_prob", bool, False)
    mlp, dense = _experts(config, hidden, rescale), config.get("mlp_only_layers", list, [])
    period = config.get("decoder_sparse_step", int, 1)
    model = replace(
        _biased(config),
        qk_norm="head",
        windows=_same_window(config, config.get("use_sliding_window", bool, False)),
        mlps=[None if layer in dense or (layer + 1) % period else mlp for layer in layers_of(config)],
    )
    return replace(_built(config, "Qwen3Moe", model, "sliding_window max_window_layers"), arranged=stacked)


DECODERS: tuple[Callable[[Config], Decoder], ...] = (
    llama,
    mistral,
    qwen2,
    qwen3,
    gemma2,
    gemma3_text,
    phi3,
    olmo2,
    granite,
    smollm3,
    mixtral,
    qwen3_moe,
)
