"""`compile(device=)`: always on the frameworks' CPU devices, and on a GPU where there is one."""

import importlib.util
import sys

import numpy as np
import pytest

import cospan as cs
from cospan import f32, i64, nn, optim
from cospan.backends.array_api.devices import compiler_for
from cospan.cli import main
from cospan.types.tensors import DTYPES
from tests.backends.array_api.cases import assert_agrees
from tests.models.test_language import GPT2, LLAMA, assert_greedy, write_model
from tests.random_programs.passes import Pass

GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("jax:cuda", "torch:cuda")]


@pytest.fixture(params=["jax:cpu", "torch:cpu", *GPUS])
def device(request):
    framework = pytest.importorskip(request.param.partition(":")[0])
    if request.param.endswith("cuda"):
        try:
            compiler_for(request.param)
        except cs.CospanError as error:
            pytest.skip(str(error).splitlines()[0])
    if request.param == "torch:cpu":
        # This traces as usual, and leaves out the slow code generator, which the test of `to_torch` runs.
        dynamo = pytest.importorskip("torch._dynamo")
        with framework.compiler.set_stance(force_backend="eager"), dynamo.error_on_graph_break(True):
            yield request.param
    else:
        yield request.param


@pytest.mark.frameworks
def test_training_keeps_its_state_as_native_code_does(device):
    loss, optimizer = nn.Linear(3, 2) @ cs.Id() >> nn.cross_entropy, optim.SGD(0.5, momentum=0.5)
    start = {0: loss.init(0), 1: optimizer.init(loss.init(0))}
    step, types = optim.training_step(loss, optimizer), (*start.values(), f32["b", 3], i64["b"])
    native, fast = (step.compile(*types, state={0: 0, 1: 1}, device=where) for where in (None, device))
    random = np.random.default_rng(0)
    for each in (native, fast):
        each.set_state(start)
    before = fast.state
    for size in (4, 4, 7):
        batch = random.normal(size=(size, 3)).astype("f4"), random.integers(0, 2, size)
        np.testing.assert_allclose(fast(*batch), native(*batch), rtol=1e-5, strict=True)
    np.testing.assert_equal(before, start)
    assert fast.state[1]["step"] == 3
    np.testing.assert_allclose(
        fast.state[0]["linear_0.weight"], native.state[0]["linear_0.weight"], atol=1e-5
    )


@pytest.mark.frameworks
@pytest.mark.parametrize("dtype", [cs.bf16, f32], ids=str)
def test_arithmetic_is_rounded_as_written(device, dtype):
    def function(x, y):
        return x * x + y, x / 3, x / y[0] / y, (x + 1000) + 3, x + 0

    x, y = np.random.default_rng(0).normal(size=(2, 64)).astype(dtype.numpy)
    x[0] = -0.0
    for got, wanted in zip(cs.trace(function, x, y).compile(device=device)(x, y), function(x, y)):
        assert got.tobytes() == wanted.tobytes()


@pytest.mark.frameworks
def test_state_starts_at_zero_and_a_stray_index_spoils_it(device):
    diagram = cs.trace(lambda total, x, at: (total + x, (total + x)[at]), cs.u64["n"], cs.u64["n"], i64[()])
    fast, x = diagram.compile(state={0: 0}, device=device), np.array([1, 2**62], "u8")
    with pytest.raises(cs.CheckError, match="give it with set_state"):
        _ = fast.state
    assert [int(fast(x, 1)) for _ in range(3)] == [2**62, 2**63, 3 * 2**62]
    with pytest.raises(cs.CheckError, match="n is 2"):
        fast(x[:1], 0)
    with pytest.raises(IndexError, match=r"test_devices\.py"):
        fast(x, 2)
    with pytest.raises(cs.CospanError, match="use set_state or reset_state"):
        fast(x, 0)
    fast.reset_state()
    assert fast(x, 0) == 1


@pytest.mark.frameworks
def test_the_frameworks_arrays_stay_there(device):
    library, layer = compiler_for(device).library, nn.Linear(2, 1)
    params, x = layer.init(0), np.ones((3, 2), "f4")
    fast, expected = layer.compile(f32["b", 2], params=params, device=device), layer(x, params=params)
    params["linear_0.bias"] += 1
    result = fast(library.from_numpy(x))
    assert not isinstance(result, np.ndarray) and result.device == library.from_numpy(x).device
    np.testing.assert_allclose(library.to_numpy(result), expected, rtol=1e-6)


@pytest.mark.frameworks
def test_generation(device, tmp_path):
    config = GPT2 | {"n_layer": 1} if device.startswith("torch") else LLAMA
    assert_greedy(cs.models.load(write_model(tmp_path, config), device=device), [3, 1, 4, 1, 5], 20)


@pytest.mark.frameworks
def test_a_convolutional_net_and_its_gradient(device):
    net = nn.Conv2d(2, 4, 3, padding=1) >> nn.BatchNorm2d(4) >> cs.relu >> nn.MaxPool2d(2) >> cs.sum
    gradient, params = cs.grad(net, wrt="params"), net.init(0)
    x = np.random.default_rng(0).standard_normal((3, 2, 6, 6), "f4")
    got = gradient.compile(f32["b", 2, 6, 6], params=params, device=device)(x)
    for path, expected in gradient(x, params=params).items():
        # Operands that were rounded to TF32 would miss this.
        np.testing.assert_allclose(got[path], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.frameworks
@pytest.mark.parametrize("device", GPUS, indirect=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_awkward_values_on_a_gpu(device, dtype):
    compiler = compiler_for(device)
    with compiler.scope():
        assert_agrees(dtype, compiler.library.from_numpy(np.zeros((), "f4")))


@pytest.mark.frameworks
@pytest.mark.parametrize("device", GPUS, indirect=True)
@pytest.mark.parametrize("seed", range(20))
def test_random_programs_on_a_gpu(device, seed):
    def compiled(program):
        return program.diagram.compile(*program.types, params=program.params, device=device)

    each = Pass(compiled, 1, (), {}, inexact=("sqrt",))
    program = each.program(seed)
    assert each.disagreement(program) is None, each.report(program)


@pytest.mark.frameworks
def test_the_command(tmp_path, capsys, monkeypatch):
    pytest.importorskip("jax")
    folder = str(write_model(tmp_path, GPT2))
    monkeypatch.setattr(
        sys, "argv", ["cospan", "generate", folder, "ab", "--tokens", "5", "--device", "jax:cpu"]
    )
    with pytest.raises(SystemExit) as exit:
        main()
    assert not exit.value.code
    assert capsys.readouterr().out == cs.models.load(folder).generate("ab", 5) + "\n"


@pytest.mark.frameworks
def test_a_missing_gpu_is_explained():
    pytest.importorskip("torch"), pytest.importorskip("jax")
    with pytest.raises(
        cs.CospanError, match=r"no GPU was found for 'cuda:99': JAX sees only .*torch .* sees only"
    ):
        cs.tanh.compile(f32["n"], device="cuda:99")


def test_missing_frameworks_are_explained(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(cs.CospanError, match=r"no GPU was found .* jax is not installed \(pip install"):
        cs.tanh.compile(f32["n"], device="cuda")


@pytest.mark.parametrize(
    ("type", "options", "cause"),
    [
        (f32["n"], {"device": "gpu"}, 'a device is "cpu", "cuda"'),
        (f32["n"], {"device": 0}, 'a device is "cpu", "cuda"'),
        (f32["n"], {"device": "cuda", "threads": 2}, "threads= is for native code"),
        (f32["b", cs.RaggedDim("j")], {"device": "cuda"}, "a ragged diagram"),
    ],
)
def test_refusals_say_why(type, options, cause):
    with pytest.raises(cs.CospanError, match=cause):
        cs.tanh.compile(type, **options)
