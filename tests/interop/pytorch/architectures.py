"""Published architectures beside their diagrams. `make test-architectures` runs them all."""

import sys
import time
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import cospan as cs
from cospan import f32, i64
from cospan.types.dims import substitute

STAND_INS = Path(__file__).parents[2] / "stand_ins"

SMALL = {
    "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48,
    "vocab_size": 64, "max_position_embeddings": 64, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2,
}  # fmt: skip
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = DECODER | {"sliding_window": 4}
SEQ2SEQ = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "vocab_size": 64,
    "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0,
}  # fmt: skip
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 4}
VIT = {**{key: SMALL[key] for key in list(SMALL)[:4]}, "image_size": 32, "patch_size": 8}
WAVE = SMALL | {
    "conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}  # fmt: skip
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}

TEXT = {"input_ids": i64["b", "t"], "attention_mask": i64["b", "t"]}
IDS = {"input_ids": i64["b", "t"]}
PAIR = TEXT | {"decoder_input_ids": i64["b", "u"]}
IMAGE = {"pixel_values": f32["b", 3, 32, 32]}
SOUND = {"input_values": f32["b", 200]}

TRANSFORMERS = {
    "bert": ("MaskedLM", SMALL, TEXT),
    "roberta": ("SequenceClassification", SMALL, TEXT),
    "distilbert": ("QuestionAnswering", SMALL | {"hidden_dim": 48}, TEXT),
    "albert": ("", SMALL | {"embedding_size": 16, "num_hidden_layers": 2}, TEXT),
    "electra": ("TokenClassification", SMALL | {"embedding_size": 16}, TEXT),
    "deberta-v2": ("", SMALL | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, TEXT),
    "mpnet": ("", SMALL, TEXT),
    "modernbert": ("", SMALL | {"num_hidden_layers": 2, "local_attention": 4}, TEXT),
    "roformer": ("", SMALL | {"embedding_size": 32}, TEXT),
    "convbert": ("", SMALL | {"embedding_size": 32}, TEXT),
    "gpt2": ("CausalLM", SMALL, IDS),
    "gpt_neox": ("CausalLM", SMALL, TEXT),
    "gptj": ("CausalLM", SMALL | {"rotary_dim": 4}, TEXT),
    "opt": ("CausalLM", SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32}, TEXT),
    "bloom": ("CausalLM", SMALL, TEXT),
    "falcon": ("CausalLM", SMALL, IDS),
    "llama": ("CausalLM", DECODER, TEXT),
    "mistral": ("CausalLM", WINDOWED, TEXT),
    "qwen3": ("CausalLM", DECODER, IDS),
    "gemma2": ("CausalLM", WINDOWED, TEXT),
    "gemma3_text": ("CausalLM", WINDOWED, IDS),
    "phi3": ("CausalLM", DECODER, IDS),
    "cohere": ("CausalLM", DECODER, IDS),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4}, IDS),
    "mamba": ("CausalLM", SMALL | {"state_size": 4}, {"input_ids": i64["b", 5]}),
    "t5": ("Seq2SeqLM", T5 | {"vocab_size": 64}, PAIR),
    "bart": ("Seq2SeqLM", SEQ2SEQ, PAIR),
    "marian": ("Seq2SeqLM", SEQ2SEQ, PAIR),
    "vit": ("ImageClassification", VIT, IMAGE),
    "beit": ("", VIT | {"use_relative_position_bias": True}, IMAGE),
    "dinov2": ("", VIT | {"image_size": 48}, IMAGE),
    "swin": (
        "",
        {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
        IMAGE,
    ),
    "convnext": ("ImageClassification", STAGES | {"num_stages": 2}, IMAGE),
    "resnet": (
        "ImageClassification",
        STAGES | {"embedding_size": 8},
        {"pixel_values": f32["b", 3, "h", "w"]},
    ),
    "segformer": ("SemanticSegmentation", {"hidden_sizes": [8, 8, 10, 16], "depths": [1] * 4}, IMAGE),
    "clip": ("", {"text_config": SMALL, "vision_config": VIT, "projection_dim": 8}, TEXT | IMAGE),
    "siglip_vision_model": ("", VIT, IMAGE),
    "whisper": (
        "SpeechSeq2Seq",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10},
        {"input_features": f32["b", 8, 20], "decoder_input_ids": i64["b", "u"]},
    ),
    "wav2vec2": ("CTC", WAVE, {"input_values": f32["b", "samples"]}),
    "hubert": ("", WAVE, SOUND),
    "wavlm": ("", WAVE, SOUND),
    "audio-spectrogram-transformer": (
        "AudioClassification",
        VIT | {"max_length": 24, "num_mel_bins": 16},
        {"input_values": f32["b", 24, 16]},
    ),
}

ONE_EACH = {"depths": (1, 1, 1, 1)}
PATCHES = {"img_size": 64, "embed_dim": 32, "depth": 1, "num_heads": 2}
TIMM = {
    "resnet10t": {"channels": (8, 8, 16, 16)},
    "test_resnet": {},
    "test_efficientnet": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_convnext": {},
    "test_mambaout": {},
    "vgg11": {"features_only": True, "out_indices": (0, 1)},
    "densenet121": {"block_config": (1, 2), "growth_rate": 4},
    "tf_mobilenetv3_small_minimal_100": {"features_only": True, "out_indices": (2,)},
    "regnety_002": {"features_only": True, "out_indices": (2,)},
    "resnetv2_18d": {"channels": (8, 8, 16, 16)},
    "vit_tiny_patch16_224": PATCHES,
    "eva02_tiny_patch14_224": PATCHES | {"img_size": 64, "patch_size": 16},
    "cait_xxs24_224": PATCHES,
    "xcit_nano_12_p16_224": PATCHES,
    "beit_base_patch16_224": PATCHES,
    "swinv2_tiny_window8_256": {"img_size": 64, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2)},
    "poolformer_s12": {"features_only": True, "out_indices": (0,)},
    "pvt_v2_b0": ONE_EACH,
    "focalnet_tiny_srf": {"features_only": True, "out_indices": (0,)},
    "edgenext_xx_small": ONE_EACH,
}


PHOTO = f32["b", 3, 224, 224]
PUBLISHED = {
    "timm/resnet18.a1_in1k": (None, {"x": PHOTO}),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", {"pixel_values": PHOTO}),
    "facebook/dinov2-small": ("AutoModel", {"pixel_values": PHOTO}),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        {"input_features": f32["b", 80, 3000], "decoder_input_ids": i64["b", "u"]},
    ),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", PAIR),
}


def import_timm():
    """The stand-in leaves again, so that transformers does not take it for the real one."""
    if "timm" not in sys.modules:
        with mock.patch.object(sys, "path", [*sys.path, str(STAND_INS)]):
            import timm
        if str(STAND_INS) in sys.modules["torchvision"].__file__:
            for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
                del sys.modules[name]
    import timm

    return timm


def built(name):
    """The module, and the types of its inputs by name."""
    torch.manual_seed(0)
    if name in PUBLISHED:
        kind, types = PUBLISHED[name]
        if kind is None:
            return import_timm().create_model(f"hf-hub:{name}", pretrained=True).eval(), types
        return getattr(import_module("transformers"), kind).from_pretrained(name).eval(), types
    if name in TIMM:
        module, types = import_timm().create_model(name, **TIMM[name]), {"x": f32["b", 3, 64, 64]}
    else:
        transformers, (head, options, types) = import_module("transformers"), TRANSFORMERS[name]
        config = transformers.AutoConfig.for_model(name, **options)
        module = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config)
    with torch.no_grad():  # Many start at 0 or 1, which would hide a branch or a mistake.
        for path, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.nn.Parameter) or ".running_" in path:
                tensor += 0.1 * (
                    torch.rand_like(tensor) if "running_var" in path else torch.randn_like(tensor)
                )
    return module.eval(), types


def examples(types, **sizes):
    random, found = np.random.default_rng(0), {}
    for name, type in types.items():
        shape = [substitute(size, sizes) for size in type.shape]
        found[name] = (
            random.normal(size=shape).astype("f4") if type.dtype is f32 else random.integers(3, 60, shape)
        )
        if name == "attention_mask":
            found[name] = np.ones(shape, np.int64)
            found[name][0, shape[1] // 2 + 1 :] = 0
    return found


def leaves(value):
    """The tensors in nested results. A cache is no tensor."""
    if isinstance(value, dict):
        return leaves([value[name] for name in sorted(value)])
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in leaves(part)]
    if isinstance(value, torch.Tensor):
        return [value.detach().numpy()]
    return [value] if isinstance(value, np.ndarray | np.generic) else []


def assert_same(ours, theirs, tolerance=2e-4):
    for a, b in zip(leaves(ours), leaves(theirs), strict=True):
        scale = np.abs(b[np.isfinite(b)]).max(initial=0) if b.dtype.kind == "f" else 0
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale, strict=True)


def compare(module, types, compiles=True):
    diagram, params = cs.from_torch(module, **types)
    runs = [
        lambda *args: diagram(*args, params=params),
        *([diagram.compile(params=params)] if compiles else []),
    ]
    for sizes in ({"b": 2, "t": 9, "u": 5}, {"b": 1, "t": 3, "u": 1}):
        inputs = examples(types, **sizes, h=40, w=33, samples=300)
        with torch.no_grad():
            wanted = module(**{name: torch.from_numpy(x) for name, x in inputs.items()})
        for run in runs:
            assert_same(run(*inputs.values()), wanted)
    cs.to_torch(diagram, params=params).load_state_dict(module.state_dict())
    return diagram, params


def main(names):
    """A refusal counts against the share that must match. A wrong result fails at once."""
    refused = 0
    for name in names:
        started = time.process_time()
        try:
            diagram, _ = compare(*built(name))
            outcome = f"matches  {', '.join(map(str, diagram.check().conditions))}"
        except cs.CospanError as error:
            refused, outcome = refused + 1, f"refused  {error.cause}"
        print(f"{name:34} {time.process_time() - started:5.1f} s  {outcome}", flush=True)
    print(f"{len(names) - refused} of {len(names)} match torch, interpreted and compiled")
    return refused > len(names) / 10


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*TRANSFORMERS, *TIMM, *PUBLISHED]))
