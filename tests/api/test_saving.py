"""Files and pickles."""

import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import cospan as cs
from cospan import nn
from cospan.types.tensors import DTYPES

pytestmark = pytest.mark.emulated

MODEL = nn.Linear(3, 4, name="fc") >> cs.relu >> nn.Linear(4, 2)
X = np.float32([[1, -2, 3]])


@pytest.fixture(params=["model.cospan", "model.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_a_model_and_its_parameters(path):
    params = MODEL.init(seed=0)
    cs.save(MODEL, str(path), params=params)
    model, loaded = cs.load(str(path))
    assert model == MODEL
    np.testing.assert_equal(loaded, params)
    np.testing.assert_equal(model.init(seed=0), params)
    np.testing.assert_array_equal(model(X, params=loaded), MODEL(X, params=params))
    assert list(path.parent.iterdir()) == [path]


def test_awkward_constants_and_a_three_way_copy(path):
    awkward = np.array([np.nan, np.inf, -0.0])
    diagram = cs.trace(lambda x: (x + np.nan, x * np.inf, x * -0.0, x * awkward)) @ cs.Spider(1, 3)
    cs.save(diagram, path)
    assert cs.load(path) == (diagram, {})


def test_parameters_of_every_dtype_and_layout(path):
    base = np.arange(6).reshape(2, 3)
    params = {str(dtype): base.astype(dtype.numpy).T for dtype in DTYPES}
    params |= {"scalar": np.float32(2), "empty": np.ones((0, 2)), "swapped": base.astype(">i4"), "é \n": base}
    cs.save(cs.Id(), path, params={"nested": params})
    loaded = cs.load(path)[1]
    assert len(loaded) == len(params)
    for name, array in params.items():
        found = loaded[f"nested.{name}"]
        assert (found.dtype.name, found.shape, found.tolist()) == (
            array.dtype.name,
            array.shape,
            array.tolist(),
        )
        assert found.flags.writeable


def test_loaded_parameters_outlive_their_file(path):
    cs.save(MODEL, path, params=MODEL.init(0))
    model, params = cs.load(path)
    cs.save(model, path, params=params)
    path.write_bytes(b"")
    np.testing.assert_equal(params, MODEL.init(0))


def test_a_loaded_model_composes_as_one_layer_object_does(path):
    cs.save(MODEL, path)
    first, second = cs.load(path)[0], cs.load(path)[0]
    assert (first @ first).init(0).keys() == MODEL.init(0).keys()
    assert (first >> nn.Linear(2, 5)).init(0)["linear_1.weight"].shape == (5, 2)
    with pytest.raises(cs.CheckError, match="two different layers"):
        cs.save(first @ second, path)


def test_other_tools_read_the_tensors(tmp_path):
    params = MODEL.init(0) | {"half": np.ones(2, ml_dtypes.bfloat16)}
    cs.save(MODEL, tmp_path / "m.safetensors", params=params)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "m.safetensors"), params)
    with safetensors.safe_open(tmp_path / "m.safetensors", "numpy") as file:
        assert file.metadata() == {"cospan": MODEL.to_text()}


def test_a_file_has_the_usual_permissions(path):
    cs.save(MODEL, path)
    (path.parent / "plain").touch()
    assert path.stat().st_mode == (path.parent / "plain").stat().st_mode


@pytest.mark.parametrize(
    ("params", "message"), [({"w": ["a"]}, "no array of numbers"), ({1: X}, "is a string"), ([X], "a dict")]
)
def test_a_refused_save_leaves_the_old_file(path, params, message):
    cs.save(MODEL, path)
    with pytest.raises(cs.CospanError, match=message):
        cs.save(cs.exp, path, params=params)
    assert cs.load(path)[0] == MODEL


def test_mistaken_calls(tmp_path):
    with pytest.raises(cs.FormatError, match=r"must end in \.cospan or \.safetensors"):
        cs.save(MODEL, tmp_path / "model.pt")
    with pytest.raises(cs.FormatError, match="keeps that path"):
        cs.save(MODEL, tmp_path / "m.safetensors", params={"cospan/constant/0": X})
    with pytest.raises(cs.CheckError, match="a diagram and then a path"):
        cs.save(tmp_path / "m.cospan", MODEL)
    with pytest.raises(cs.CheckError, match=r"use cs\.load"):
        cs.from_text(tmp_path / "m.cospan")
    for name in ("missing.cospan", "missing.safetensors"):
        with pytest.raises(FileNotFoundError):
            cs.load(tmp_path / name)


def test_a_truncated_file_says_so(path):
    cs.save(MODEL.named("modèle"), path, params=MODEL.init(0))
    whole = path.read_bytes()
    for length in (*range(12), *range(12, len(whole) - 2, 29), whole.index("è".encode()) + 1):
        path.write_bytes(whole[:length])
        with pytest.raises(cs.FormatError, match="truncated"):
            cs.load(path)


def test_a_newer_file_says_so(path):
    cs.save(MODEL, path)
    path.write_bytes(path.read_bytes().replace(b"cospan 1", b"cospan 7"))
    with pytest.raises(cs.FormatError, match="version 7 of the format, newer"):
        cs.load(path)


@pytest.mark.parametrize("data", [pickle.dumps(MODEL), b"name,value\n1,2\n", "cospan 1".encode("utf-16")])
def test_a_foreign_file_says_so(path, data):
    path.write_bytes(data)
    with pytest.raises(cs.FormatError, match=r"not a (cospan program|safetensors file)"):
        cs.load(path)


def test_weights_alone_are_no_program(tmp_path):
    safetensors.numpy.save_file({"w": X}, tmp_path / "w.safetensors")
    with pytest.raises(cs.FormatError, match="tensors and no diagram"):
        cs.load(tmp_path / "w.safetensors")


def test_a_pickle_keeps_which_layers_are_one():
    first, second = pickle.loads(pickle.dumps((MODEL, cs.relu >> MODEL)))
    assert first == MODEL
    assert (first @ second @ MODEL).init(0).keys() == MODEL.init(0).keys()


def test_a_fresh_process_finds_every_operation():
    package = Path(cs.__file__).parent
    declaring = [
        ".".join(["cospan", *file.relative_to(package).with_suffix("").parts])
        for file in package.rglob("[a-z]*.py")
        if file.parent != package / "frontend" and _declares(file.read_text("utf-8"))
    ]
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(0.0))\n"
    code += "print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(cs.grad(cs.sin)), capture_output=True
    )
    slope, *modules = done.stdout.decode().split() or [done.stderr]
    assert slope == "1.0"
    assert len(declaring) > 20 and set(declaring) - set(modules) <= {"cospan.api.primitives"}


def _declares(source):
    lines = [
        line for line in source.splitlines() if line.startswith(("from cospan.ir", "from cospan.frontend"))
    ]
    imported = {word.strip(",") for line in lines for word in line.split()[3:]}
    return not imported.isdisjoint({"declare", "definition", "primitive"})


@pytest.mark.heavy
@pytest.mark.slow
def test_a_chain_of_100_000_boxes(tmp_path):
    chain = cs.Id()
    for _ in range(50_000):
        chain = chain >> cs.negative >> cs.tanh
    assert pickle.loads(pickle.dumps(chain)) == chain
    cs.save(chain, tmp_path / "chain.cospan")
    assert cs.load(tmp_path / "chain.cospan")[0] == chain


@pytest.mark.parametrize("dtype", [cs.f16, cs.bf16, cs.f32, cs.f64])
def test_text_keeps_the_bits_of_a_nan(dtype):
    bits = np.array([np.inf, -np.inf, np.nan, -np.nan], dtype.numpy).view(f"u{dtype.bits // 8}")
    values = np.concatenate([bits, bits + 1]).view(dtype.numpy)
    again = cs.from_text(cs.trace(lambda: cs.constant(values)).to_text())
    assert again().tobytes() == values.tobytes()
