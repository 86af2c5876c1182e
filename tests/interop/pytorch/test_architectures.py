"""A dozen of the architectures, and one with its published weights."""

import pytest

from tests.interop.pytorch.architectures import built, compare

QUICK = (
    "distilbert gpt2 qwen3 mixtral vit dinov2 convnext hubert densenet121 regnety_002 poolformer_s12 "
    "vit_tiny_patch16_224"
)


@pytest.mark.frameworks
@pytest.mark.parametrize("name", QUICK.split())
def test_a_tiny_model_matches(name):
    pytest.importorskip("transformers")
    compare(*built(name), compiles=name in ("gpt2", "densenet121"))


@pytest.mark.models
def test_resnet18_matches():
    compare(*built("timm/resnet18.a1_in1k"))
