import numpy as np
import pytest

import cospan as cs
from cospan import f64

pytestmark = pytest.mark.frameworks
rng = np.random.default_rng(0)


def agrees(name, arrays, **options):
    """In values, in gradients, and in shape for all sizes."""
    import torch

    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    wanted = getattr(torch.nn.functional, name)(*tensors, **options)
    cotangent = rng.normal(size=wanted.shape)
    wanted.backward(torch.tensor(cotangent))
    diagram = getattr(cs, name)(**options, inputs=len(arrays))
    got, *gradients = cs.vjp(diagram)(*arrays, cotangent)
    np.testing.assert_allclose(got, wanted.detach(), atol=1e-12)
    for gradient, tensor in zip(gradients, tensors):
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-12)
    general = f64[("b", arrays[0].shape[1], *"hwd"[: arrays[0].ndim - 2])]
    np.testing.assert_allclose(diagram.typed(general, *arrays[1:])(*arrays), got, atol=1e-12)
    diagram.check(general, *arrays[1:])


@pytest.mark.parametrize(
    "lengths, kernel, options",
    [
        ((5,), (3,), {}),
        ((4,), (1,), {"stride": 3, "output_padding": 2}),
        ((3, 4), (2, 2), {"stride": 2}),
        ((3, 4), (4, 3), {"stride": (2, 3), "padding": 1, "output_padding": (1, 2), "groups": 2}),
        ((2, 3, 2), (2, 3, 1), {"stride": 2, "dilation": (3, 2, 1), "padding": (1, 2, 0)}),
    ],
)
def test_transposed_convolution(lengths, kernel, options):
    shapes = (2, 4, *lengths), (4, 3, *kernel), (3 * options.get("groups", 1),)
    agrees(f"conv_transpose{len(kernel)}d", [rng.normal(size=shape) for shape in shapes], **options)


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize("lengths, size", [((7,), 3), ((6, 5), (2, None)), ((3, 4, 2), (1, 3, 5))])
def test_adaptive_pooling(kind, lengths, size):
    agrees(f"adaptive_{kind}_pool{len(lengths)}d", [rng.normal(size=(2, 3, *lengths))], output_size=size)


@pytest.mark.parametrize(
    "lengths, options",
    [
        ((3, 4), {"scale_factor": 2}),
        ((5, 4), {"size": (7, 3)}),
        ((5,), {"scale_factor": 1.5, "mode": "nearest-exact"}),
        ((5,), {"scale_factor": 1.7, "mode": "linear"}),
        ((3, 4), {"size": (1, 9), "mode": "bilinear", "align_corners": True}),
        ((3, 4), {"scale_factor": 2, "mode": "bicubic"}),
        ((2, 3, 4), {"size": 3, "mode": "trilinear"}),
    ],
)
def test_interpolation(lengths, options):
    agrees("interpolate", [rng.normal(size=(2, 3, *lengths))], **options)
