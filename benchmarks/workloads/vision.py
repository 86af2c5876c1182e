"""Image and speech models at batch 1, each from one ONNX file, beside onnxruntime and OpenVINO in f32.

The files are exported on first use, into `onnx/` in the user's cache folder. Weights do not change the times,
so a model with no name on the hub here has random ones.
"""

import os
import sys
from functools import cache, partial

import numpy as np

from benchmarks.harness import OURS, Workload, measure

IMAGE = (1, 3, 224, 224)


def _published(kind, name):
    import transformers

    return getattr(transformers, kind).from_pretrained(name)


def _untrained(family, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    for _ in range(20):  # Running statistics that fit keep the activations in range, as trained ones do.
        model(torch.randn(2, 3, 64, 64))
    return model


MODELS = {
    "resnet50": (lambda: _published("ResNetForImageClassification", "microsoft/resnet-50"), IMAGE),
    "convnext": (lambda: _untrained("ConvNext", layer_scale_init_value=0.5), IMAGE),
    "mobilenet": (lambda: _untrained("MobileNetV2", tf_padding=False), IMAGE),
    "vit": (lambda: _published("ViTForImageClassification", "google/vit-base-patch16-224"), IMAGE),
    "whisper_encoder": (lambda: _published("WhisperModel", "openai/whisper-tiny").encoder, (1, 80, 3000)),
    "wav2vec2": (lambda: _published("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"), (1, 80_000)),
}


def exported(name):
    """The path of the model's file."""
    from platformdirs import user_cache_path

    path = user_cache_path("cospan") / "onnx" / f"{name}.onnx"
    if not path.exists():
        import torch

        build, shape = MODELS[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        partly = path.with_suffix(".part")
        with torch.no_grad():
            torch.onnx.export(build().eval(), (torch.zeros(shape),), partly, opset_version=20, dynamo=False)
        partly.replace(path)
    return str(path)


def _threads():
    return int(os.environ.get("COSPAN_THREADS") or 0)  # 0 leaves the choice to the peer.


def in_onnxruntime(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def in_openvino(path):
    sys.modules["openvino_telemetry"] = None  # It would report each use to its makers.
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": _threads()}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]


def in_cospan(path):
    import cospan as cs

    diagram, params = cs.from_onnx(path)
    return diagram.compile(params=params)


LOADERS = {OURS: in_cospan, "onnxruntime": in_onnxruntime, "openvino": in_openvino}


def model(name, peer):
    path, x = exported(name), np.random.default_rng(0).standard_normal(MODELS[name][1], "float32")
    loaded = cache(partial(LOADERS[peer], path))
    figures = measure(lambda: loaded()(x))
    if peer != "onnxruntime":
        wanted = in_onnxruntime(path)(x)
        figures["largest relative error"] = float(np.abs(loaded()(x) - wanted).max() / np.abs(wanted).max())
        assert figures["largest relative error"] < 1e-3
    return figures


WORKLOADS = {f"onnx_{name}": Workload(partial(model, name), ["onnxruntime", "openvino"]) for name in MODELS}
