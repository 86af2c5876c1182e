"""Random convolutional networks on the frameworks' own kernels, against NumPy and the interpreter."""

import numpy as np
import pytest

import cospan as cs
from tests.random_programs.pass_windows import NUMPY, OURS, Network

pytestmark = pytest.mark.frameworks


def _case(seed):
    """In f64, since rounding may break the ties of maxima."""
    net = Network(seed)
    net.dtype = "f8"
    args = [array.astype("f8") for array in (net.input, *net.weights)]
    loss = cs.trace(lambda *args: np.sin(net(OURS, *args)).sum(), *net.types())
    return net, args, loss, cs.grad(loss, wrt=tuple(range(len(args))))


@pytest.mark.parametrize("seed", range(16))
def test_on_torch_tensors(seed):
    torch = pytest.importorskip("torch")
    net, args, loss, gradient = _case(seed)
    tensors = [torch.from_numpy(x).requires_grad_() for x in args]
    (value := loss(*tensors)).backward()
    assert value.item() == pytest.approx(np.sin(net(NUMPY, *args)).sum())
    for tensor, ours, expected in zip(tensors, gradient(*map(torch.from_numpy, args)), gradient(*args)):
        net.assert_close(tensor.grad.numpy(), expected)
        net.assert_close(ours.numpy(), expected)


@pytest.mark.parametrize("seed", range(4))
def test_compiled_by_jax(seed):
    pytest.importorskip("jax")
    net, args, loss, gradient = _case(seed)
    fast = gradient.compile(*loss.check().inputs, device="jax:cpu")
    for ours, expected in zip(fast(*args), gradient(*args)):
        net.assert_close(ours, expected)


def test_the_frameworks_see_convolutions_and_no_patches():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    net = cs.nn.Conv2d(2, 3, 3, padding=1) >> cs.nn.MaxPool2d(2)
    x, params = np.ones((1, 2, 4, 4), "f4"), net.init(0)
    for text, names in [
        (torch.export.export(cs.to_torch(net), (torch.from_numpy(x),)), ("aten.convolution", "max_pool2d")),
        (jax.make_jaxpr(cs.to_jax(net))(x, params=params), ("conv_general_dilated", "reduce_window_max")),
    ]:
        assert all(name in str(text) for name in names) and "slice" not in str(text)
