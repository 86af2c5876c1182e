"""Diagrams on torch tensors, and as modules."""

import copy
import io
import itertools

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn
from cospan.types.tensors import DTYPES
from tests.backends.array_api.cases import SLOPES, assert_agrees, steered

pytestmark = pytest.mark.frameworks

MODEL = (
    nn.Embedding(7, 4, name="embed")
    >> nn.LayerNorm(4, name="norm")
    >> cs.gelu
    >> nn.Linear(4, 3, name="head")
)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("shape", [(4,), (2, 4), (3, 2, 4)])
def test_a_product_and_its_bias_are_one_operation_unless_the_product_is_read(torch, shape):
    x, w, b = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (shape, (4, 4), (4,)))
    cases = (
        lambda x, w, b: b + x @ w.T,
        lambda x, w, b: (y := x @ w.T) * (y + b),
        lambda x, w, b: b @ w.T + b,
    )
    for function in cases:
        got, wanted = cs.trace(function)(x, w, b), function(x, w, b)
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (w, b)) for y in (got, wanted)))
    if len(shape) == 2:
        assert cs.trace(cases[0])(x, w, b).grad_fn.name() == "AddmmBackward0"


def twin(torch, module):
    """The same model from torch's own layers, with the module's weights."""
    layers = {
        "embed": torch.nn.Embedding(7, 4),
        "norm": torch.nn.LayerNorm(4),
        "gelu": torch.nn.GELU(),
        "head": torch.nn.Linear(4, 3),
    }
    theirs = torch.nn.Sequential()
    for name, layer in layers.items():
        theirs.add_module(name, layer)
    theirs.load_state_dict(module.state_dict())
    return theirs


def assert_trains_alike(torch, ours, runner, batches):
    theirs = twin(torch, ours)
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.5) for module in (ours, theirs)]
    for size in batches:
        ids = torch.arange(size) % 7
        for module, optimizer in zip((runner, theirs), optimizers):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(ids), ids % 3).backward()
            optimizer.step()
    torch.testing.assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert not np.allclose(ours.head.weight.detach(), MODEL.init(0)["head.weight"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_awkward_values(torch, dtype):
    assert_agrees(dtype, torch.zeros(()))


def test_random_draws_are_numpys(torch):
    x = np.ones((5, 7), "f4")
    expected = cs.dropout(x, np.int64(3), rate=0.5)
    np.testing.assert_array_equal(cs.dropout(torch.from_numpy(x), np.int64(3), rate=0.5), expected)


def test_nothing_leaves_the_device(torch):
    """Meta tensors have no values, so any trip through NumPy would fail."""
    gradient = cs.grad(MODEL @ cs.Id() >> nn.cross_entropy, wrt="params")
    ids = torch.zeros(5, dtype=torch.int64, device="meta")
    grads = gradient(ids, ids, params=MODEL.init(0))
    assert (grads["embed.weight"].device.type, grads["embed.weight"].shape) == ("meta", (7, 4))
    assert cs.matmul(ids[None], ids[:, None]).shape == (1, 1)


def test_autograd_and_vmap_see_through_a_call(torch):
    diagram = cs.trace(lambda x, at: cs.scan(lambda c, y: (c * np.sin(y), c), x[0], x[at])[1].sum() * 0.3)
    x, at = torch.linspace(0.2, 1, 4, dtype=torch.float64, requires_grad=True), torch.tensor([1, -1, 1])
    with torch.inference_mode():
        diagram(x.detach(), at)
    assert torch.autograd.gradcheck(diagram, (x, at))
    batched = torch.vmap(diagram, (None, 0))(x, torch.stack([at, at.flip(0) - 1]))
    torch.testing.assert_close(batched[1], diagram(x, at.flip(0) - 1))
    with pytest.raises(IndexError):
        diagram(x, at + 3)


def test_autograd_follows_a_boxs_own_rule(torch):
    loss, x, k = (
        steered(),
        torch.tensor([0.7, -1.6], requires_grad=True),
        torch.tensor([2, 3], dtype=torch.int8),
    )
    expected = cs.grad(loss)(x.detach().numpy(), k.numpy())
    for function in (loss, torch.compile(cs.to_torch(loss), fullgraph=True, backend="aot_eager")):
        np.testing.assert_allclose(torch.autograd.grad(function(x, k), x)[0], expected, rtol=1e-6)


@pytest.mark.parametrize(("function", "place"), SLOPES.values(), ids=SLOPES)
def test_slopes_stay_finite(torch, function, place):
    diagram, x = cs.trace(lambda x: function(x).sum()), np.array(place, "f4")
    (value := diagram(tensor := torch.tensor(x, requires_grad=True))).backward()
    np.testing.assert_allclose(value.item(), diagram(x), rtol=1e-6)
    np.testing.assert_allclose(tensor.grad, cs.grad(diagram)(x), atol=1e-6, equal_nan=False)
    for derivative in (torch.func.grad, torch.func.jacfwd):
        np.testing.assert_allclose(derivative(diagram)(tensor.detach()), tensor.grad, atol=1e-6)


def test_second_derivatives_in_any_order(torch):
    diagram, x = cs.trace(lambda x: (np.sin(x) * cs.softmax(x)).sum()), torch.tensor([0.3, -1, 2])
    wanted = torch.func.hessian(lambda x: (x.sin() * x.softmax(0)).sum())(x)
    for outer, inner in itertools.product((torch.func.jacfwd, torch.func.jacrev), repeat=2):
        torch.testing.assert_close(outer(inner(diagram))(x), wanted, msg=f"{outer} of {inner}")
    torch.testing.assert_close(torch.autograd.functional.hessian(diagram, x), wanted)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("width", [0, 4])
def test_torchs_own_layers_keep_our_meaning(torch, rows, width):
    x = np.array([[-0.0, 1, -2, 3], [np.nan, 1, 2, -np.inf], [np.inf, 0, 1, 2]], "f4")[:rows, :width]
    v = np.arange(width, dtype="f4")
    calls = [(layer, x) for layer in (cs.relu, cs.sigmoid, cs.silu, cs.softmax, cs.log_softmax)]
    for layer, *args in [*calls, (cs.layer_norm, x, v, v), (cs.linear, x, np.outer(v, v) + 1, v)]:
        diagram = cs.trace(lambda *wires, layer=layer: layer(*wires), *args)
        got = diagram(*map(torch.tensor, args)).numpy()
        np.testing.assert_allclose(got, diagram(*args), rtol=1e-5, atol=1e-6, strict=True)
    assert not cs.relu(torch.tensor(-0.0)).signbit()


def test_a_module_trains_as_torchs_own(torch):
    module = cs.to_torch(MODEL)
    assert [name for name, _ in module.named_parameters()] == list(twin(torch, module).state_dict())
    assert_trains_alike(torch, module, module, [4, 9, 1])


def test_a_module_trains_under_compile(torch):
    module = cs.to_torch(MODEL, cs.i64["b"])
    assert_trains_alike(torch, module, torch.compile(module, fullgraph=True), [4, 4])


def test_one_graph_serves_every_batch_and_modules_stay_apart(torch):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter, module = CompileCounterWithBackend("aot_eager"), cs.to_torch(MODEL)
    assert_trains_alike(torch, module, torch.compile(module, fullgraph=True, backend=counter), [4, 9, 5, 6])
    assert counter.frame_count == 2  # The first size, and then any.
    x = torch.ones(2)
    for operation, expected in ((cs.sin, x.sin()), (cs.cos, x.cos())):
        torch.testing.assert_close(torch.compile(cs.to_torch(operation), backend="eager")(x), expected)
    halved = cs.to_torch(lambda x: cs.while_loop(lambda x: x.max() > 0.2, lambda x: x / 2, x))
    torch.testing.assert_close(torch.compile(halved, backend="eager")(x), x / 8)


def test_a_module_is_copied_saved_and_converted(torch):
    params = MODEL.init(1)
    module, ids, file = cs.to_torch(MODEL, params=params), torch.tensor([1, 6]), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    copies = [copy.deepcopy(module).double(), torch.load(file, weights_only=False)]
    with torch.no_grad():
        module.head.bias += 1
    for other in copies:
        np.testing.assert_allclose(other(ids).detach(), MODEL(ids.numpy(), params=params), atol=1e-6)
    assert copies[0](ids).dtype == torch.float64


def test_tied_weights_are_one_parameter_and_integers_are_buffers(torch):
    layer = nn.Linear(2, 2, bias=False)
    module = cs.to_torch(layer >> layer >> cs.Id() @ cs.Load("offsets", cs.i32[2]) >> cs.add)
    assert [name for name, _ in module.named_parameters()] == ["linear_0.weight"]
    assert [name for name, _ in module.named_buffers()] == ["offsets"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_modules_parameters_go_straight_back(torch, dtype):
    layer, x = nn.Linear(3, 2), np.ones((4, 3), "f4")
    params = dict(cs.to_torch(layer).to(getattr(torch, dtype)).named_parameters())
    fast = layer.compile(cs.f32["b", 3], params=params, device=torch.device("cpu"))
    np.testing.assert_allclose(fast(x), layer(x, params=params).detach(), atol=1e-6)


def test_a_diagram_called_in_compiled_code_runs_outside_the_graph(torch):
    layer, x = nn.Linear(3, 2), torch.ones(4, 3, requires_grad=True)
    params = layer.init(0)
    compiled = torch.compile(lambda x: 2 * cs.tanh(layer(x, params=params)), backend="eager")
    np.testing.assert_allclose(compiled(x).detach(), 2 * cs.tanh(layer(x, params=params)).detach())


def test_refusals_say_why(torch):
    with pytest.raises(cs.CheckError, match=r"cannot have a parameter at 'forward\.weight'"):
        cs.to_torch(nn.Linear(2, 2, name="forward"))
    with pytest.raises(cs.CheckError, match="missing"):
        cs.to_torch(MODEL, params={})
    with pytest.raises(cs.CheckError, match=r"f32\[2, 5\]"):
        cs.to_torch(nn.Linear(4, 2), f32["b", 4])(torch.ones(2, 5))
    with pytest.raises(cs.CheckError, match="mixes arrays of JAX and of torch"):
        cs.add(torch.ones(2), pytest.importorskip("jax.numpy").ones(2))


@pytest.mark.parametrize(
    "case",
    [
        "a root that is not taken",
        "nested branches",
        "a flag that reads the branch",
        "a flag with more axes",
        "missing targets",
        "a norm at the origin",
    ],
)
def test_an_exported_module_keeps_nan_out_of_branches_not_taken(torch, case):
    function, place = SLOPES[case]
    diagram, x = cs.trace(lambda x: function(x).sum()), np.array(place, "f4")
    exported = torch.export.export(cs.to_torch(diagram), (torch.tensor(x),)).module()
    (value := exported(tensor := torch.tensor(x, requires_grad=True))).backward()
    np.testing.assert_allclose(value.item(), diagram(x), rtol=1e-6)
    np.testing.assert_allclose(tensor.grad, cs.grad(diagram)(x), atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    "function",
    [
        np.exp,
        np.tanh,
        np.sin,
        np.square,
        cs.relu,
        cs.silu,
        cs.gelu,
        cs.gelu(approximate="tanh"),
        lambda x: x * x,
    ],
)
def test_torchs_own_derivative_serves_only_where_it_makes_no_nan(torch, function):
    diagram = cs.trace(lambda x: function(x))
    for stray in (2, -3e38, 3e38, -np.inf, np.inf, np.nan):
        y = diagram(x := torch.tensor([0.5, 0, stray], requires_grad=True))
        assert stray != 2 or "WithDerivative" not in y.grad_fn.name()
        y[:2].sum().backward()
        expected = cs.grad(lambda x: function(x)[:2].sum())(x.detach().numpy())
        np.testing.assert_allclose(x.grad, expected, atol=1e-6, equal_nan=False, err_msg=str(stray))
