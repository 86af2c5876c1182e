"""What `from_torch` makes of a module: its layers, weights, dims, inputs and outputs, and its refusals."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cospan as cs
from cospan import f32, i64
from tests.interop.pytorch.architectures import assert_same

pytestmark = pytest.mark.frameworks


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.act = nn.LayerNorm(8), nn.Linear(8, 24), nn.GELU()

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return x + self.act(F.scaled_dot_product_attention(q, k, v, is_causal=True))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, 8, padding_idx=0), nn.ModuleList(Block() for _ in range(3))
        self.head, self.unused = nn.Linear(8, 11, bias=False), nn.Linear(2, 2)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.randn(16, 8))
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, ids, shift=None, hidden=False):
        states = [self.embed(ids) * self.scale + self.table[: ids.shape[1]] + shift]
        for block in self.blocks:
            states.append(block(states[-1]))
        return {"logits": self.head(states[-1]), "states": tuple(states) if hidden else None}


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def ids(*shape):
    return np.random.default_rng(0).integers(0, 11, shape)


def run(module, *args, **keywords):
    return module(*map(torch.tensor, args), **keywords)


@pytest.fixture(scope="module")
def language():
    torch.manual_seed(0)
    module = Language()
    return module, *cs.from_torch(module, i64["b", "t"], shift=f32[8], hidden=True)


def test_dims_stay_symbolic_and_results_keep_their_structure(language):
    module, diagram, params = language
    assert [str(each) for each in diagram.check().conditions] == ["t <= 16"]
    for shape in ((1, 1), (4, 16)):
        got = diagram(ids(*shape), shift=floats(8), params=params)
        assert list(got["states"]) == ["0", "1", "2", "3"]
        assert_same(got, run(module, ids(*shape), floats(8), hidden=True))
    with pytest.raises(cs.CheckError, match="16"):
        diagram(ids(1, 17), floats(8), params=params)
    with pytest.raises(cs.CheckError, match="did you mean 'shift'"):
        diagram(ids(1, 2), shif=floats(8), params=params)


def test_modules_are_layers_that_can_be_tapped_and_replaced(language):
    module, diagram, params = language
    assert diagram.paths("blocks.*") == ["blocks.0", "blocks.1", "blocks.2"]
    args = ids(2, 5), floats(8)
    got, seen = diagram.tap("blocks.1", "blocks.0.pattern")(*args, params=params)
    assert_same(seen["blocks.1"], got["states"]["2"])
    assert seen["blocks.0.pattern"].shape == (2, 5, 5)
    changed = diagram.replace({"blocks.*.act": cs.relu})
    for block in module.blocks:
        block.act = nn.ReLU()
    wanted = run(module, *args, hidden=True)
    for block in module.blocks:
        block.act = nn.GELU()
    assert_same(changed(*args, params=params), wanted)


def test_adapters_have_the_paths_of_their_modules(language):
    _, diagram, params = language
    adapted, args = cs.nn.lora(diagram, ["embed", "head"], rank=2), (ids(2, 5), floats(8))
    factors = {path: x + 0.1 for path, x in adapted.init().items() if "lora" in path}
    assert {"embed.lora_embedding_A", "head.lora_A.weight"} < factors.keys()
    plain, merged = cs.nn.merge_lora(adapted, params | factors)
    assert_same(plain(*args, params=merged), adapted(*args, params=params | factors))


def test_equal_blocks_fold_in_the_picture():
    diagram, _ = cs.from_torch(nn.Sequential(*(Block() for _ in range(3))), f32["b", "t", 8])
    assert "× 3" in diagram.draw()._repr_svg_().replace("×3", "× 3")
    assert all(f"{kind}(" in diagram.to_text() for kind in ("attention", "layer_norm", "linear", "gelu"))


def test_the_state_dict_goes_both_ways_even_through_a_file(language, tmp_path):
    module, diagram, params = language
    assert params.keys() == module.state_dict().keys() - {"head.weight"}
    cs.save(diagram, tmp_path / "model.safetensors", params=params)
    loaded, _ = cs.load(tmp_path / "model.safetensors")
    back = cs.to_torch(loaded)
    back.load_state_dict(module.state_dict())
    Language().load_state_dict(back.state_dict())
    assert back.head.weight is back.embed.weight and not back.table.requires_grad
    args = ids(2, 5), floats(8)
    assert_same(run(back, args[0], shift=torch.tensor(args[1])), run(module, *args, hidden=True))


def test_gradients_are_those_of_torch(language):
    module, diagram, params = language
    args, loss = (ids(2, 9), floats(8)), diagram >> cs.field(name="logits") >> cs.square >> cs.mean
    run(module, *args)["logits"].square().mean().backward()
    grads = cs.grad(loss, wrt="params")(*args, params=params)
    for path, tensor in module.named_parameters():
        if tensor.grad is not None:
            np.testing.assert_allclose(grads[path], tensor.grad, atol=1e-4, rtol=1e-3)
    assert "table" not in grads


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_and_dropout_train(momentum):
    module = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3, momentum=momentum), nn.Dropout(0.5))
    diagram, params = cs.from_torch(module, f32["b", 2, 50])
    assert module.training and module[1].num_batches_tracked == 0
    back, x = cs.to_torch(diagram, params=params), floats(4, 2, 50)
    assert_same(diagram(x, params=params), run(module.eval(), x))
    ours, _ = run(back.train(), x), run(module.train(), x)
    assert 0.4 < (ours == 0).float().mean() < 0.6
    assert_same(dict(back.state_dict()), dict(module.state_dict()))


def test_dicts_lists_and_numbers_go_in_and_out():
    module = Function(lambda pair, rest, factor: (pair["a"] - pair["b"] * factor, None, rest[0].shape[0]))
    diagram, _ = cs.from_torch(module, {"b": f32["n"], "a": f32["n"]}, [f32["2*m"]], 3)
    difference, length = diagram({"a": floats(1), "b": floats(1)}, floats(4))
    assert_same(difference, -2 * floats(1))
    assert length == 4


def test_a_branch_on_a_size_becomes_a_condition():
    diagram, _ = cs.from_torch(Function(lambda x: x + 1 if x.shape[0] > 1 else x - 1), f32["b", 2])
    assert [str(each) for each in diagram.check().conditions] == ["b >= 2"]
    with pytest.raises(cs.CheckError, match="b >= 2"):
        diagram(floats(1, 2))
    diagram, _ = cs.from_torch(Function(lambda x: x * 2 if x.shape[1] % 4 == 0 else x), f32["b", "t"])
    assert_same(diagram(floats(1, 8)), floats(1, 8) * 2)
    with pytest.raises(cs.CheckError):
        diagram(floats(1, 6))


def test_a_module_of_volumes_is_tried_on_small_ones():
    seen = []

    def doubled(x):
        seen.append(x.numel())
        return 2 * x

    cs.from_torch(Function(doubled), f32["b", 1, "d", "h", "w"])
    assert 0 < max(count for count in seen if isinstance(count, int)) < 1_000_000


def test_a_slice_that_nothing_uses_sets_no_limit():
    diagram, _ = cs.from_torch(Function(lambda x: (x[-100:], -x)[1]), f32["t"])
    assert not diagram.check().conditions
    diagram, _ = cs.from_torch(Function(lambda x: (x[-100:], -x if x.shape[0] < 200 else x)[1]), f32["t"])
    with pytest.raises(cs.CheckError):
        diagram(floats(300))


def test_a_dim_that_the_module_fixes_is_named():
    with pytest.raises(cs.CospanError, match=r"f32\[b, n\]"):
        cs.from_torch(nn.Linear(12, 2), f32["b", "n"])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (Function(torch.i0), r"aten\.i0\.default in the module '1\.0'"),
        (Function(torch.nonzero), r"aten\.nonzero\.default in the module '1\.0'.*depends on the values"),
        (Function(F.dropout), r"aten\.dropout\.default in the module '1\.0' draws random numbers"),
        (Function(lambda x: x if x.sum() > 0 else -x), r"torch\.export cannot follow Sequential"),
        (Counter(), r"in the module '1\.0' writes to '1\.0\.calls'"),
    ],
)
def test_refusals_name_the_operator_and_the_module(inner, message):
    with pytest.raises(cs.CospanError, match=message):
        cs.from_torch(nn.Sequential(nn.ReLU(), nn.Sequential(inner)), f32[3, 3])


def test_composing_with_a_module_points_to_from_torch():
    for compose in (lambda: cs.relu >> nn.ReLU(), lambda: nn.ReLU() >> cs.relu):
        with pytest.raises(cs.CheckError, match="from_torch"):
            compose()


@pytest.fixture(scope="module")
def saved(language, tmp_path_factory):
    path, free = tmp_path_factory.mktemp("programs") / "language.pt2", torch.export.Dim.AUTO
    program = torch.export.export(
        language[0],
        (torch.tensor(ids(2, 5)),),
        {"shift": torch.zeros(8), "hidden": True},
        dynamic_shapes=({0: free, 1: free}, None, None),
    )
    torch.export.save(program, path)
    return program, path


def test_a_program_and_its_file_give_the_same_diagram(language, saved):
    _, wanted, weights = language
    for source in saved:
        diagram, params = cs.from_torch(source, i64["b", "t"], shift=f32[8])
        assert diagram == wanted
        assert_same(params, weights)
    assert str(cs.from_torch(saved[1])[0].check().inputs[0]) == "i64[ids_0, ids_1]"


def test_a_file_keeps_its_guards(tmp_path):
    module = Function(lambda x: x * 2 if x.shape[0] % 3 == 0 else x)
    program = torch.export.export(module, (torch.ones(6),), dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    torch.export.save(program, tmp_path / "guarded.pt2")
    diagram, _ = cs.from_torch(tmp_path / "guarded.pt2")
    assert_same(diagram(floats(9)), floats(9) * 2)
    with pytest.raises(cs.CheckError):
        diagram(floats(4))


def test_a_file_gains_no_guard_from_the_choice_of_a_kernel(tmp_path):
    module, batch = nn.Conv2d(1, 2, 3), {0: torch.export.Dim("b")}
    program = torch.export.export(module, (torch.ones(3, 1, 4, 4),), dynamic_shapes=(batch,))
    torch.export.save(program, tmp_path / "conv.pt2")
    diagram, params = cs.from_torch(tmp_path / "conv.pt2")
    x = floats(20, 1, 4, 4)
    assert_same(diagram(x, params=params), run(module, x))


def test_edits_and_files_take_inputs_by_name(language, tmp_path):
    _, diagram, params = language
    given = {"shift": floats(8), "ids": ids(2, 5), "params": params}
    wanted = diagram(given["ids"], given["shift"], params=params)["logits"]
    cs.save(diagram, tmp_path / "model.cospan")
    result, seen = diagram.tap("embed")(**given)
    patched = diagram.patch("embed")(patches=seen, **given)
    fast = diagram.compile(params=params)(shift=given["shift"], ids=given["ids"])
    for got in (result, patched, fast, cs.load(tmp_path / "model.cospan")[0](**given)):
        assert_same(got["logits"], wanted)


def test_dropout_of_channels_trains():
    diagram, _ = cs.from_torch(nn.Dropout2d(0.5), f32["b", 8, 2, 2])
    x = np.ones((4, 8, 2, 2), np.float32)
    np.testing.assert_array_equal(diagram(x), x)
    y, _ = diagram.training()(x, 0, {})
    assert set(y.sum((2, 3)).flat) == {0, 8} and set(y.flat) == {0, 2}


def test_a_decoder_that_takes_a_mask_generates():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 9)

        def forward(self, input_ids, attention_mask):
            return self.table(input_ids) * attention_mask[..., None]

    module = Decoder()
    diagram, params = cs.from_torch(module, attention_mask=i64["b", "t"], input_ids=i64["b", "t"])
    following = module.table.weight.argmax(-1).tolist()
    written = cs.models.LanguageModel(diagram, params).tokens([1, 2], 2)
    assert list(written) == [following[2], following[following[2]]]


def test_buffers_are_not_quantised():
    module = Function(lambda x: x + module.mask)
    module.register_buffer("mask", torch.full((32, 32), -torch.inf).triu(1))
    small, packed = cs.quantize(*cs.from_torch(module, f32[32, 32]))
    np.testing.assert_array_equal(small(np.zeros((32, 32), np.float32), params=packed), module.mask)


def _rewritten(path, target, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, change(data.decode()) if name.endswith(".json") else data)
    return target


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"use_pickle": false', '"use_pickle": true'),
        ('"expr_str": "', '"expr_str": "{code} or '),
        ('"guards_code": [', '"guards_code": ["{code}"], "other": ['),
        ("torch.ops.aten.gelu.default", "torch.save"),
        ("torch.ops.aten.gelu.default", "torch.ops.aten.save.default"),
        ('"nodes"', '"knots"'),
    ],
)
def test_a_file_runs_no_code(saved, tmp_path, old, new):
    code = json.dumps(f"open({str(tmp_path / 'ran')!r}, 'w')")[1:-1]
    path = _rewritten(saved[1], tmp_path / "bad.pt2", lambda text: text.replace(old, new.format(code=code)))
    with pytest.raises(cs.FormatError):
        cs.from_torch(path)
    assert not (tmp_path / "ran").exists()


def test_a_truncated_file_is_a_format_error(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved[1].read_bytes()[:2000])
    with pytest.raises(cs.FormatError, match=r"cut\.pt2"):
        cs.from_torch(tmp_path / "cut.pt2")
