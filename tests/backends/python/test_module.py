"""Generated modules: they run without cospan, agree with NumPy, and keep the user's words."""

import ast
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64, i64, nn, optim
from cospan.backends.python.functions import KINDS
from cospan.ops import PRIMITIVES
from tests.random_programs.passes import all_passes

RANDOM = np.random.default_rng(0)
MLP = (nn.Linear(6, 8, name="hidden") >> cs.gelu >> nn.LayerNorm(8) >> nn.Linear(8, 3, name="head")).named(
    "mlp"
)

WITHOUT_COSPAN = """
import pickle, sys

class OnlyNumPy:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "model", "step"}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, OnlyNumPy())
from model import mlp
from step import training_step

params, state, batches = pickle.load(sys.stdin.buffer)
logits = [mlp(x) for x, _ in batches]
for batch in batches:
    params, state, loss = training_step(params, state, *batch)
assert "cospan" not in sys.modules
pickle.dump((logits, params, loss), sys.stdout.buffer)
"""


def function_of(source):
    names = {}
    exec(source, names)
    return names[ast.parse(source).body[-1].name]


@pytest.mark.parametrize("dtype", [cs.f16, f32, f64, cs.i8], ids=str)
def test_relu_keeps_nan_and_has_one_zero(dtype):
    x = np.array([-0.0, -2, 3, np.nan if dtype.kind == "f" else 0]).astype(dtype.numpy)
    assert function_of(cs.to_python(cs.relu, dtype["n"]))(x).tobytes() == cs.relu(x).tobytes()


def test_every_primitive_can_be_written():
    assert set(PRIMITIVES) <= KINDS


def test_random_programs():
    each = all_passes()["generated_python"]
    for program in map(each.program, range(100, 200)):
        assert each.disagreement(program) is None, each.report(program)


def test_a_model_and_a_training_step_run_without_cospan(tmp_path):
    params, optimizer = MLP.init(0), optim.AdamW(optim.cosine_decay(0.05, 10), clip_norm=1.0)
    state, step = optimizer.init(params), optim.training_step(MLP @ cs.Id() >> nn.cross_entropy, optimizer)
    (tmp_path / "model.py").write_text(cs.to_python(MLP, f32["b", 6], params=params), "utf-8")
    (tmp_path / "step.py").write_text(cs.to_python(step, params, state, f32["b", 6], i64["b"]), "utf-8")
    batches = [(RANDOM.normal(size=(b, 6)).astype("f4"), RANDOM.integers(0, 3, b)) for b in (5, 1, 9)]
    given = pickle.dumps((params, state, batches))
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_COSPAN], cwd=tmp_path, input=given, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    logits, trained, last_loss = pickle.loads(done.stdout)
    for (x, _), got in zip(batches, logits):
        np.testing.assert_allclose(got, MLP(x, params=params), atol=1e-5, strict=True)
    for batch in batches:
        params, state, loss = step(params, state, *batch)
    np.testing.assert_allclose(last_loss, loss, rtol=1e-4)
    for path, expected in params.items():
        np.testing.assert_allclose(trained[path], expected, atol=1e-4, strict=True)


def test_it_reads_as_it_was_written():
    @cs.trace(f32["batch", "2*width"])
    def pairs(scores):
        shifted = scores - scores.max(axis=-1, keepdims=True)
        return cs.relu(shifted).reshape(scores.shape[0], -1, 2) * 0.1

    source = cs.to_python(pairs)
    assert "def pairs(scores):" in source
    assert "    shifted = scores - scores.max(axis=-1, keepdims=True)\n" in source
    assert "    return np.maximum(shifted, 0).reshape(batch, width, 2) * 0.1\n" in source


def test_equal_blocks_are_one_function():
    def block():
        return nn.LayerNorm(4) >> nn.Linear(4, 8) >> cs.relu >> nn.Linear(8, 4)

    model = block().named("block.0") >> block().named("block.1") >> block().named("block.2")
    source, params, x = cs.to_python(model, f32["b", 4]), model.init(0), np.ones((2, 4), "f4").cumsum(1)
    titles = [tree.name for tree in ast.parse(source).body if isinstance(tree, ast.FunctionDef)]
    assert (titles.count("block"), titles.count("linear"), "block_2" in titles) == (1, 1, False)
    assert "block(h, under(params, 'block.1'))" in source
    np.testing.assert_allclose(function_of(source)(x, params), model(x, params=params), rtol=1e-5)


def test_a_negative_base_keeps_its_brackets():
    assert function_of(cs.to_python(lambda x: (-2) ** x, i64[()]))(np.int64(2)) == 4
    assert function_of(cs.to_python(lambda x: (-2.0) ** x, f32[()]))(np.float32(2)) == 4


AWKWARD = [
    "np", "max", "len", "isinstance", "checked", "class", "<lambda>", "a::b", "\\", "1", "x", "params", "ﬁt",
    "'''\nimport os\n\"\"\"", "__debug__", "value",
]  # fmt: skip


@pytest.mark.parametrize("name", AWKWARD)
def test_any_name_stays_a_name(name):
    layer = cs.Load(name, f64[2]) @ cs.Id() >> cs.add
    model = (layer.named(name) >> cs.trace(lambda x: {name: x[:3], "x": x}) >> cs.Id()).named(name)
    size = cs.Dim(name if name.isidentifier() else "n")
    params, x = model.init(0), RANDOM.normal(size=(5, 2))
    source = cs.to_python(model, f64[size, 2], params=params)
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import)]
    assert [alias.name for node in imports for alias in node.names] == ["numpy"]
    np.testing.assert_equal(function_of(source)(x), model(x, params=params))


def test_dims_are_solved_and_tested():
    def joined(a, b):
        return np.concatenate([a[1::2] + b[:-1], b[: b.shape[0] % 3] * 0])

    t = cs.Dim("t", max=9)
    diagram = cs.trace(joined, f64[2 * t + 1], f64[t + 1])
    function, a, b = function_of(cs.to_python(diagram)), np.arange(7.0), np.arange(4.0)
    np.testing.assert_array_equal(function(a, b), joined(a, b))
    np.testing.assert_array_equal(function([1, 2, 3], [4, 5]), [6, 0, 0])
    for args in [(a[:6], b), (a, b[:3]), (a[None], b), (np.ones(21), np.ones(11)), (a[:0], b[:0])]:
        with pytest.raises(ValueError, match="must have"):
            function(*args)
    with pytest.raises(TypeError, match="a must be float64, but is float32"):
        function(a.astype("f4"), b)


def test_numbers_and_shapes_cross_the_boundary():
    diagram = cs.trace(
        lambda x, n, scale: (x[:n] * scale, n + 1, scale * 2), f32[8], cs.Dim("n", max=8), float
    )
    values, size, doubled = function_of(cs.to_python(diagram))(np.ones(8, "f4"), 3, 0.25)
    np.testing.assert_array_equal(values, np.full(3, 0.25, "f4"), strict=True)
    assert (size, doubled) == (4, 0.5)


def test_results_share_no_memory():
    table = np.arange(4.0)
    function = function_of(cs.to_python(lambda x: (x, x[::-1], cs.constant(table), (y := x + 1), y), f64[4]))
    results = [x := np.ones(4), *function(x), *function(x)]
    assert not any(np.shares_memory(a, b) for k, a in enumerate(results) for b in results[:k])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("size", [5, 500])
def test_embedded_parameters_keep_their_bits(dtype, size):
    values = np.concatenate([[np.nan, -np.inf, -0.0, 0.1], RANDOM.normal(size=size)]).astype(dtype)
    got = function_of(cs.to_python(cs.Load("w", values), params={"w": values}))()
    assert (got.dtype, got.tobytes()) == (values.dtype, values.tobytes())


def test_large_parameters_are_passed_instead():
    layer = nn.Linear(1100, 1000)
    params, x = layer.init(0), np.ones((1, 1100), "f4")
    source = cs.to_python(layer, f32["b", 1100], params=params)
    assert len(source) < 3000
    np.testing.assert_allclose(function_of(source)(x, params), layer(x, params=params), atol=1e-5)
    with pytest.raises(KeyError, match=r"params lacks \['linear_0.bias'\]"):
        function_of(source)(x, {"linear_0.weight": params["linear_0.weight"]})


def test_indices_out_of_range_fail():
    function = function_of(cs.to_python(cs.gather, f32[3], cs.u64["n"]))
    for index in (3, 2**64 - 1):
        with pytest.raises(IndexError):
            function(np.ones(3, "f4"), np.array([index], "u8"))


def test_a_long_chain_needs_few_variables():
    chain = cs.Id()
    for _ in range(1500):
        chain = chain >> cs.sin >> cs.negative
    function, x = function_of(cs.to_python(chain, f64["n"])), np.ones(3)
    np.testing.assert_allclose(function(x), chain(x))
    assert function.__wrapped__.__code__.co_nlocals <= 3


def test_what_cannot_be_written_is_refused():
    @cs.primitive(f64["n"], results=f64["n"])
    def only_in_python(x):
        return x

    with pytest.raises(cs.CospanError, match="only_in_python has no form in plain NumPy"):
        cs.to_python(only_in_python, f64["n"])
    with pytest.raises(cs.CheckError, match="ragged"):
        cs.to_python(cs.tanh, f32["b", cs.RaggedDim("j")])
    with pytest.raises(cs.CheckError, match="give its dtype and axes"):
        cs.to_python(cs.tanh)


def test_fixed_point():
    dtype = cs.fixed128(24, 40)
    diagram = cs.trace(lambda x: cs.cast(cs.cast(x, dtype=dtype) * -1.5, dtype=cs.f64), cs.f64["n"])
    function = function_of(cs.to_python(diagram))
    np.testing.assert_array_equal(function(np.array([2.25, -4.0])), [-3.375, 6])
    with pytest.raises(ValueError, match="out of range"):
        function(np.array([1e30]))
