"""A SmolLM checkpoint as a GGUF file."""

import ctypes

import numpy as np


def gguf_path(name, format):
    """The file is written on first use, into `gguf/` in the user's cache folder."""
    from platformdirs import user_cache_path

    path = user_cache_path("cospan") / "gguf" / f"{name.split('/')[-1]}-{format}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_gguf(name, partly := path.with_suffix(".part"), format)
        partly.replace(path)
    return path


def write_gguf(name, path, format):
    """llama.cpp's own quantiser writes the `format`, such as F16 or Q4_0, from a file in f32."""
    import llama_cpp as llama

    _write_f32(name, whole := path.with_suffix(".f32"))
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{format}")
    assert llama.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(options)) == 0
    whole.unlink()


def _write_f32(name, path):
    import gguf

    from cospan.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(name)
    config = checkpoint.config.options
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary = checkpoint.json("tokenizer.json")["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_merges(vocabulary["merges"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, array in checkpoint.weights.items():
        heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}.get(key.split(".")[-2])
        if heads:  # llama.cpp rotates neighbouring features, where transformers pairs the halves of a head.
            array = array.reshape(config[heads], 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
