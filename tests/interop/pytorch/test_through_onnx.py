"""`from_onnx` on what torch's exporter writes."""

import numpy as np
import pytest
import torch
from torch import nn

import cospan as cs
from tests.interop.pytorch.architectures import assert_same

pytest.importorskip("onnxscript")

pytestmark = pytest.mark.frameworks


def test_layers_and_weights_have_the_names_of_the_module():
    def block():  # The exporter merges the weights of the two norms, which are equal.
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.GroupNorm(1, 3))

    module, x = nn.Sequential(block(), block()).eval(), torch.randn(2, 3, 4)
    nn.init.normal_(module[0][4].weight), nn.init.normal_(module[0][4].bias)
    del module[1][4]
    diagram, params = cs.from_onnx(torch.onnx.export(module, (x,), verbose=False).model_proto)
    assert diagram.paths("0.*") == ["0.0", "0.1", "0.2", "0.3", "0.4"]
    for path, tensor in module.state_dict().items():
        np.testing.assert_array_equal(params[path], tensor, strict=True)
    assert_same(diagram(x.numpy(), params=params), module(x))


def test_only_parameters_train():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.full((1,), 3.0) + self.table

    module = Scaled(2, 2).eval()
    module.register_buffer("table", torch.randn(3, 2))
    diagram, params = cs.from_onnx(torch.onnx.export(module, (torch.ones(3, 2),), verbose=False).model_proto)
    grads = cs.grad(diagram >> cs.sum, wrt="params")(np.ones((3, 2), "f4"), params=params)
    assert [path for path in grads if grads[path].any()] == ["bias", "weight"]
