"""`cospan check`, `draw` and `run`."""

import subprocess
import sys

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn
from cospan.cli import main

MODEL = nn.Linear(3, 2, name="fc") >> cs.relu
PARAMS = MODEL.init(seed=0)
X = np.float32([[1, -2, 3], [4, 5, 6]])

MODULE = """
import numpy as np, cospan as cs

def spread(x, scale):
    low, high = x.min() * scale, x.max() * scale
    return low, high

@cs.trace({"w": cs.f32[2, 3]})
def doubled(p):
    return {"w": 2 * p["w"]}

@cs.primitive(lambda x: x)
def cli_flip(x):
    return x[::-1]

rows = cs.exp.typed(cs.f32["b", cs.RaggedDim("j")])
pair = cs.Load("w"), {"w": np.float32(7)}
number = 3
"""


@pytest.fixture
def cospan(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder of examples, and gives what it printed or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    cs.save(MODEL, "model.safetensors", params=PARAMS)
    cs.save(MODEL, "model.cospan")
    np.save("x.npy", X)
    (tmp_path / "examples.py").write_text(MODULE)

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["cospan", *line.split(), *more])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or capsys.readouterr().out

    yield run
    sys.modules.pop("examples", None)


def test_check(cospan):
    lines = ["f32[2*n, 3] -> f32[2*n, 2]", "  fc.weight: f32[2, 3]", "  fc.bias: f32[2]"]
    assert cospan("check model.cospan", "f32[2*n, 3]").splitlines() == lines
    assert cospan("check model.safetensors").startswith("f32[..., 3] -> f32[..., 2]")
    assert cospan("check examples.py:doubled") == "{w: f32[2, 3]} -> {w: f32[2, 3]}\n"
    assert cospan("check examples:spread f64[3] float") == "f64[3], float -> f64[()], f64[()]\n"


def test_draw(cospan, tmp_path):
    assert cospan("draw model.cospan") == "model.svg\n"
    assert ">fc<" in (tmp_path / "model.svg").read_text()
    cospan("draw model.safetensors f32[batch,3] --depth 1 -o open.dot")
    assert "batch" in (tmp_path / "open.dot").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "model.safetensors x.npy",
        "model.safetensors x.npy --native",
        "model.cospan x.npy --seed 0",
        "model.cospan x.npy --params model.safetensors",
        "model.cospan one.npz --params params.npz",
    ],
)
def test_run(cospan, line):
    np.savez("params.npz", **PARAMS)
    np.savez("one.npz", anything=X)
    assert cospan(f"run {line} -o y.npy") == ""
    np.testing.assert_allclose(
        np.load("y.npy"), np.maximum(X @ PARAMS["fc.weight"].T + PARAMS["fc.bias"], 0), 1e-5
    )


def test_inputs_and_results_go_by_name(cospan):
    np.savez("both.npz", scale=np.float32(10), x=X)
    cospan("run examples:spread both.npz -o out.npz")
    assert dict(np.load("out.npz")) == {"low": -20, "high": 60}
    assert cospan("run examples:spread x.npy -0.5") == "low: f32[()]\n1.0\nhigh: f32[()]\n-3.0\n"
    assert cospan("run examples:pair") == "7.0\n"


def test_records_and_ragged_arrays_are_npz_files(cospan):
    np.savez("p.npz", w=X)
    cospan("run examples:doubled p.npz -o out.npz")
    np.testing.assert_equal(dict(np.load("out.npz")), {"w": 2 * X})
    np.savez("rows.npz", values=np.zeros(3, "f4"), offsets=[0, 1, 3])
    assert cospan("run examples:rows rows.npz") == "[1.]\n[1. 1.]\n"
    cospan("run examples:rows rows.npz -o out.npz")
    np.testing.assert_equal(dict(np.load("out.npz")), {"values": [1, 1, 1], "offsets": [0, 1, 3]})


def test_a_file_with_a_primitive_needs_its_module(cospan, tmp_path):
    (tmp_path / "flip.cospan").write_text("cospan 1\nprogram(x) { return cli_flip(x) }")
    assert cospan("run flip.cospan x.npy --import examples") == f"{X[::-1]}\n"


def test_a_message_quotes_no_line_of_the_command_itself(cospan):
    assert len(cospan("draw model.cospan -o picture.xyz").splitlines()) == 1


def test_an_onnx_file(cospan):
    onnx = pytest.importorskip("onnx")
    onnx.save(cs.to_onnx(MODEL, f32["b", 3], params=PARAMS), "model.onnx")
    assert cospan("check model.onnx").startswith("f32[b, 3] -> f32[b, 2]")
    cospan("run model.onnx x.npy -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), MODEL(X, params=PARAMS), 1e-5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check nothing.cospan", "there is no file nothing.cospan"),
        ("check nothing:model", "there is no module nothing"),
        ("check examples:sprad", "did you mean 'spread'"),
        ("check examples:number", "of type int, not a diagram"),
        ("check x.npy", "not a cospan program"),
        ("check model.cospan f32[b,4]", "needs a last axis of 3"),
        ("check model.cospan f33[b]", "type 1, line 1, column 1"),
        ("draw model.cospan out.svg", "say -o out.svg"),
        ("run model.cospan x.npy", "--params"),
        ("run model.safetensors", "takes 1 input, but is given 0"),
        ("run model.safetensors x.npy --nativ", "there is no option --nativ"),
        ("run model.safetensors y.npy", "y.npy"),
        ("run model.safetensors objects.npy", "not a whole .npy or .npz file of numbers"),
        ("run model.safetensors x.npy --params x.npy", "parameters come by name"),
        ("run model.safetensors x.npy -o y.txt", "must end in .npy or .npz"),
        ("run examples:spread x.npy 2 -o y.npy", "has 2 results"),
        ("run examples:spread wrong.npz", "the inputs are x, scale, but wrong.npz has a, b"),
    ],
)
def test_mistakes_get_a_message(cospan, line, message):
    np.save("objects.npy", np.array([{}]))
    np.savez("wrong.npz", a=X, b=X)
    assert message in cospan(line)


def test_a_checkpoint_gives_its_parameters(cospan):
    run = cs.optim.fit(MODEL >> cs.sum, X, cs.optim.AdamW(0.1), checkpoint="run.safetensors", progress=False)
    cospan("run model.safetensors x.npy --params run.safetensors -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), MODEL(X, params=run.params), 1e-5)


@pytest.mark.parametrize("command", ["run model.safetensors x.npy", "check model.safetensors"])
def test_parameters_of_other_names_are_refused(cospan, command):
    np.savez("typo.npz", **{"fc.weight": PARAMS["fc.weight"], "fc.bais": PARAMS["fc.bias"]})
    np.savez("more.npz", **PARAMS, count=3)
    np.savez("some.npz", **{"fc.bias": PARAMS["fc.bias"]})
    assert "does not use; did you mean 'fc.bias'" in cospan(f"{command} --params typo.npz")
    assert cospan(f"{command} --params more.npz") == cospan(f"{command} --params some.npz") == cospan(command)


@pytest.mark.emulated
def test_any_letter_can_be_printed_to_a_pipe(tmp_path):
    cs.save(cs.tanh.typed(f32["λ"]), tmp_path / "m.cospan")
    command = [sys.executable, "-c", "from cospan.cli import main; main()", "check", tmp_path / "m.cospan"]
    assert "f32[λ]" in subprocess.check_output(command, encoding="utf-8")
