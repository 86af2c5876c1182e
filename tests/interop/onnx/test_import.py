"""Imported models are ordinary diagrams, and bad files are refused."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import cospan as cs
from cospan import f32, nn
from cospan.cli import app
from tests.interop.onnx.models import assert_same, floats, parsed, runtime

HEADS = """g (float[batch, n_plus_1, 8] x) => (float[?, ?, ?] y) {
    shape = Shape<end = 2>(x)
    tail = Constant<value_ints = [2, -1]>()
    target = Concat<axis = 0>(shape, tail)
    ["/block/fc/MatMul"] product = MatMul(x, weight)
    ["/block/Reshape"] heads = Reshape(product, target)
    ["/block/Softmax"] shares = Softmax(heads)
    y = Flatten<axis = 2>(shares)
}"""


@pytest.fixture
def heads():
    return parsed(HEADS.replace("weight", '"block.fc.weight"'), **{"block.fc.weight": floats(8, 6)})


def test_dims_layers_and_weights_keep_their_names(heads):
    diagram, params = cs.from_onnx(heads)
    assert str(diagram.check()) == "f32[batch, n_1, 8] -> f32[batch*n_1, 6]"
    assert list(params) == list(diagram.check().params) == ["block.fc.weight"]
    assert [box.name for box in diagram.boxes[0]["body"].labels if box.inputs][::3] == ["fc", "reshape"]
    for shape in [(1, 1, 8), (3, 5, 8)]:
        assert_same(diagram(floats(*shape), params=params), runtime(heads)(floats(*shape)))


def test_layers_are_also_read_from_the_name_scopes_of_pytorch(heads):
    wanted = cs.from_onnx(heads)[0]
    for node in heads.graph.node:
        scopes = ["", "block", "block.fc"] if "fc" in node.name else ["", "block"] if node.name else [""]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str([*scopes, "op"]))
        node.name = ""
    assert cs.from_onnx(heads)[0] == wanted


def test_shape_arithmetic_is_on_nat_wires(heads):
    text = cs.from_onnx(heads)[0].to_text()
    assert "size_of(" in text and "concatenate" not in text and "stack" not in text


def test_an_import_is_an_ordinary_diagram(heads, tmp_path):
    (diagram, params), x = cs.from_onnx(heads), floats(2, 3, 8)
    wanted = runtime(heads)(x)[0]
    assert_same(diagram.compile(params=params)(x), wanted)
    assert_same((diagram @ diagram)(x, x[:1, :2], params=params), [wanted, wanted[:2]])
    cs.save(diagram, tmp_path / "model.safetensors", params=params)
    assert cs.load(tmp_path / "model.safetensors")[0] == diagram
    assert ">block<" in diagram.draw()._repr_svg_()
    loss, weight = diagram >> cs.square >> cs.sum, params["block.fc.weight"]
    step = 1e-2 * floats(8, 6, seed=1)
    above, below = (loss(x, params={"block.fc.weight": weight + sign * step}) for sign in (1, -1))
    slope = (cs.grad(loss, wrt="params")(x, params=params)["block.fc.weight"] * step).sum()
    assert slope == pytest.approx((above - below) / 2, rel=0.02)


def test_dims_that_a_node_needs_equal_become_one():
    model = parsed("""g (float[b, past] kept, float[?, new] x, float[b, past_plus_1] mask) => (float[?,?] y) {
        keys = Concat<axis = 1>(kept, x)
        y = Add(keys, mask)
    }""")
    diagram, _ = cs.from_onnx(model)
    assert diagram.check().inputs == (f32["b", "past"], f32["b", "new"], f32["b", "past + new"])
    args = floats(2, 3), floats(2, 4), floats(2, 7)
    assert_same(diagram(*args), runtime(model)(*args))
    with pytest.raises(cs.Undecidable, match="the Add node 'y' cannot broadcast"):
        cs.from_onnx(model, f32["b", "m"], f32["b", "n"], f32["b", "k"])
    assert cs.from_onnx(model, f32[2, "m"], f32[2, 1], f32[1, 1])[0].check().outputs == (f32[2, "m + 1"],)


def test_sizes_that_pass_through_floats():
    model = parsed("""g (float[n] x) => (float[?] y, float[n] z) <float half = {0.5}, int64[1] zero = {0}> {
        shape = Shape(x)
        length = Cast<to = 1>(shape)
        scaled = Mul(length, half)
        rounded = Ceil(scaled)
        stop = Cast<to = 7>(rounded)
        y = Slice(x, zero, stop)
        root = Sqrt(scaled)
        z = Div(x, root)
    }""")
    for length in (1, 4, 7):
        assert_same(cs.from_onnx(model)[0](floats(length)), runtime(model)(floats(length)))


def test_same_padding_that_is_worked_out_in_floats():
    model = parsed("""g (float[n] x) => (float[?] y) <float stride = {3}, float none = {0}, float two = {2}> {
        shape = Shape(x)
        length = Cast<to = 1>(shape)
        ratio = Div(length, stride)
        windows = Ceil(ratio)
        reach = Mul(windows, stride)
        lack = Sub(reach, length)
        total = Clip(lack, none)
        half = Div(total, two)
        ends = Concat<axis = 0>(half, total)
        pads = Cast<to = 7>(ends)
        y = Pad(x, pads)
    }""")
    for length in (3, 4, 5):
        assert_same(cs.from_onnx(model)[0](floats(length)), runtime(model)(floats(length)))


def test_a_shape_that_depends_on_an_input_needs_its_value():
    model = parsed("g (float[n] x, int64[2] s) => (float[?, ?] y) { t = Identity(s)\n y = Reshape(x, t) }")
    with pytest.raises(cs.FormatError, match="depends on the values of 's'"):
        cs.from_onnx(model)
    assert str(cs.from_onnx(model, constants={"s": [-1, 2]})[0].check()).startswith(
        "f32[n] -> f32[n // 2, 2]"
    )
    with pytest.raises(cs.CheckError, match="no input 'z'"):
        cs.from_onnx(model, constants={"z": 1})


LOOPS = {
    "counted": ("n, yes", "more = Identity(go)\n next = Add(v, x)"),
    "stopping": (
        "n, yes",
        "next = Add(v, v)\n top = ReduceMax<keepdims = 0>(next)\n more = Less(top, limit)",
    ),
    "growing": ("n, yes", "more = Identity(go)\n next = Concat<axis = 0>(v, x)"),
    "endless": (
        '"", yes',
        "next = Add(v, v)\n top = ReduceMax<keepdims = 0>(next)\n more = Less(top, limit)",
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name):
    given, body = LOOPS[name]
    model = parsed(f"""g (float[k] x) => (float[?] y)
    <int64 n = {{5}}, bool yes = {{1}}, float limit = {{9}}> {{
        y = Loop({given}, x) <
            body = b (int64 i, bool go, float[?] v) => (bool more, float[?] next) {{ {body} }}
        >
    }}""")
    for x in (np.float32([1, 2]), np.float32([0.01])):
        assert_same(cs.from_onnx(model)[0](x), runtime(model)(x))


def test_functions_become_boxes_and_sequences_vanish():
    model = parsed("""g (float[n, 3] x) => (float[?, ?] y) <int64 last = {-1}> {
        parts = SplitToSequence<axis = 1, keepdims = 0>(x)
        third = SequenceAt(parts, last)
        scaled = local.Squash<slope = 0.5>(third)
        fewer = SequenceErase(parts)
        all = SequenceInsert(fewer, scaled, last)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
    }
    <domain: "local", opset_import: ["": 21]>
    Squash <slope> (a) => (c) { b = LeakyRelu<alpha: float = @slope>(a)\n c = Tanh(b) }""")
    diagram, _ = cs.from_onnx(model)
    assert "Squash" in [box.name for box in diagram.boxes]
    assert_same(diagram(floats(4, 3)), runtime(model)(floats(4, 3)))


def test_all_that_is_missing_is_listed():
    model = parsed("""g (float[3] x, string[1] s, bool c) => (float[3] y) {
        a = Unique(x)
        b = local.Fused(a)
        d = Relu<slope = 2>(b)
        e = Pad<mode = "mirror">(d, d)
        y = If(c) <then_branch = t () => (float[3] z) { z = Unique(e) },
                   else_branch = f () => (float[3] w) { w = Cast<to = 17>(e) }>
    }""")
    with pytest.raises(cs.FormatError) as caught:
        cs.from_onnx(model)
    assert [line[4:] for line in str(caught.value).splitlines() if line.startswith("  - ")] == [
        "mode='mirror' in Pad",
        "the attribute slope of Relu",
        "the element type FLOAT8E4M3FN",
        "the element type STRING",
        "the operator Unique (2 times)",
        "the operator local.Fused",
    ]
    assert "test_import.py" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Add(x, x)", 6, "Add of opset 6"),
        ("y = Add(x, x)", 99, "opset 99"),
        ("y = Add(x, z)", 21, "uses the value 'z'"),
        ("y = Add(x)", 21, "cannot have 1 inputs"),
        ("y = Add(x, i)", 21, "needs inputs of one type"),
        ("y = Not(x)", 21, "cannot have f32"),
        ("y = Concat(x, x)", 21, "lacks the attribute axis"),
        ("y = Softmax<axis = 0.5>(x)", 21, "wrong type"),
        ("y = Softmax<axis = 4>(x)", 21, "has no axis 4"),
        ("y = Identity(i)", 21, "declared as f32"),
        ("y, z = Relu(x)", 21, "has 2 outputs"),
        ("y = Expand(x, i)", 21, "depends on the values of 'i'"),
        (
            'y = local.F(x) }\n<domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a)',
            21,
            "nest",
        ),
    ],
)
def test_an_invalid_model_is_refused(body, opset, message):
    with pytest.raises(cs.CospanError, match=message):
        cs.from_onnx(parsed(f"g (float[3] x, int64[3] i) => (float[3] y) {{ {body} }}", opset))


def test_a_damaged_file_is_refused_or_is_another_model(heads, tmp_path):
    data, path, random = heads.SerializeToString(), tmp_path / "model.onnx", np.random.default_rng(0)
    for content in (b"", b"hello\r\n", data[:-40], b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(content)
        with pytest.raises(cs.FormatError, match=r"model\.onnx is"):
            cs.from_onnx(path)
    refused = 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.integers(256)
        path.write_bytes(damaged)
        try:
            cs.from_onnx(path)[0].check()
        except cs.CospanError:
            refused += 1
    assert 100 < refused < 300


@pytest.fixture
def external(heads, tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(heads, path, save_as_external_data=True, location="weights.bin", size_threshold=64)
    return path


def relocated(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_external_data_is_read_from_the_folder_and_through_a_download_cache(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    for path in (external, tmp_path / "snapshot" / "model.onnx"):
        assert_same(cs.from_onnx(path)[1]["block.fc.weight"], floats(8, 6))
    with pytest.raises(cs.FormatError, match="give the model by its path"):
        cs.from_onnx(onnx.load(external, load_external_data=False))


def test_external_data_elsewhere_is_refused(external, tmp_path):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(external.with_name("weights.bin").read_bytes())
    external.with_name("link.bin").symlink_to(outside)
    for location in ("../outside.bin", str(outside), "link.bin", "absent.bin"):
        relocated(external, location=location)
        with pytest.raises(cs.FormatError, match="the model's folder"):
            cs.from_onnx(external)
    relocated(external, location="weights.bin", offset="8")
    with pytest.raises(cs.FormatError, match="does not hold its 192 bytes"):
        cs.from_onnx(external)


def test_the_commands_take_onnx_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(3, 2, name="fc") >> cs.relu
    params = model.init(seed=0)
    onnx.save(cs.to_onnx(model, f32["b", 3], params=params), "model.onnx")
    np.save("x.npy", floats(4, 3))
    for command in ("check model.onnx", "draw model.onnx -o model.svg", "run model.onnx x.npy -o y.npy"):
        assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    assert ">fc<" in (tmp_path / "model.svg").read_text()
    assert_same(np.load("y.npy"), model(floats(4, 3), params=params))


def test_without_onnx_the_error_names_the_extra():
    code = "import sys; sys.modules['onnx'] = None; import cospan as cs; load = cs.from_onnx; load('a.onnx')"
    assert (
        'pip install "onnx'
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.models
def test_minilm_matches_onnxruntime():
    from benchmarks.workloads.onnx_import import MODEL, sentences

    path = pytest.importorskip("huggingface_hub").hf_hub_download(*MODEL)
    diagram, params = cs.from_onnx(path)
    fast, theirs = diagram.compile(params=params), runtime(path)
    for batch, length in [(1, 1), (1, 9), (3, 40), (8, 17), (1, 512)]:
        assert_same(fast(*sentences(batch, length)), theirs(*sentences(batch, length)), 1e-4)
    assert_same(diagram(*sentences(2, 5), params=params), theirs(*sentences(2, 5)), 1e-4)
