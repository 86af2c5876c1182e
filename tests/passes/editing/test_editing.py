"""Finding, replacing, tapping, patching and cutting layers by their paths."""

import numpy as np
import pytest

import cospan as cs
from cospan import Id, f32, f64, nn
from cospan.check.check import check
from cospan.models.gpt2 import gpt2
from cospan.pipeline import opened

MARKS = ("query", "key", "value", "scores", "pattern", "heads")
IDS = np.array([[3, 1, 4, 1, 5], [2, 7, 1, 8, 2]])
X = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")
GPT = gpt2(11, 8, 8, 2, 3)
PARAMS = {path: value * 10 if value.ndim > 1 else value for path, value in GPT.init(0).items()}
LOGITS = GPT(IDS, params=PARAMS)
double = cs.trace(lambda x: 2 * x)


def close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def mlp():
    return nn.Linear(4, 4) >> cs.tanh >> nn.Linear(4, 4) >> cs.mark("hidden") >> nn.Linear(4, 2)


def dense(x, params, path):
    return x @ params[f"{path}.weight"].T + params[f"{path}.bias"]


def test_paths_are_the_outermost_matches_in_order():
    assert GPT.paths() == ["wte", "wpe", "h.0", "h.1", "h.2", "ln_f", "lm_head"]
    assert GPT.paths("h.*.attn") == GPT.paths("attn") == [f"h.{n}.attn" for n in range(3)]
    assert set(GPT.paths("h.1.attn.*")) == {f"h.1.attn.{name}" for name in ("c_attn", *MARKS, "c_proj")}
    assert GPT.paths("h.1 / mlp / gelu") == ["h.1.mlp.gelu"]
    nested = nn.Linear(4, 4) >> nn.Linear(4, 4).named("inner")
    assert nested.paths("linear_0") == ["linear_0"]


@pytest.mark.parametrize("method", ["paths", "__getitem__", "tap", "patch", "split"])
def test_a_pattern_that_matches_nothing_is_refused_with_the_nearest(method):
    with pytest.raises(cs.CheckError, match=r"no box has the path 'h.1.mpl'; did you mean 'h.1.mlp'"):
        getattr(GPT, method)("h.1.mpl")
    with pytest.raises(cs.CheckError, match="a path is a string"):
        getattr(GPT, method)(3)


def test_a_layer_runs_with_the_parameters_of_the_whole():
    _, seen = GPT.tap("h.1.ln_2", "h.1.mlp", "h.2", "h.1", "ln_f")(IDS, params=PARAMS)
    close(GPT["h.1.mlp"](seen["h.1.ln_2"], params=PARAMS), seen["h.1.mlp"])
    close(GPT["h.2"](seen["h.1"], params=PARAMS), seen["h.2"])
    close(GPT["lm_head"](seen["ln_f"], params=PARAMS), LOGITS)
    net = mlp()
    params = {path: value.copy() for path, value in mlp().init(1).items()}
    close(net["linear_1"](X, params=params), dense(X, params, "linear_1"))
    both = cs.Copy() >> net @ net["linear_2"] >> cs.subtract
    close(both(X, params=params), net(X, params=params) - dense(X, params, "linear_2"))
    with pytest.raises(cs.CheckError, match="matches 3 paths"):
        GPT["h.*"]


def test_replacing_one_layer_leaves_the_others_shared():
    edited = GPT.replace({"h.1.mlp": lambda old: old >> double})
    bodies = [op["body"] for op in edited.boxes if op.name.startswith("h.")]
    assert bodies[0] is bodies[2] is not bodies[1]
    twice = {p: 2 * x if p.startswith("h.1.mlp.c_proj") else x for p, x in PARAMS.items()}
    close(edited(IDS, params=PARAMS), GPT(IDS, params=twice))
    assert cs.from_text(edited.to_text()) == edited
    assert GPT.replace({"h.*.mlp": lambda old: old}) == GPT


def test_a_layer_from_elsewhere_brings_its_parameters():
    edited = GPT.replace({"h.0.mlp": GPT["h.2.mlp"], "h.0.ln_1": GPT["ln_f"]})
    moved = {p.replace("h.2", "h.0"): x for p, x in PARAMS.items() if p.startswith("h.2.mlp")}
    moved["h.0.ln_1.weight"] = weight = np.linspace(0, 1, 8, dtype="f4")
    params = PARAMS | {"ln_f.weight": weight}
    close(edited(IDS, params=params), GPT(IDS, params=params | moved))


def test_weights_keep_their_paths_and_init_fills_in_the_rest():
    net = mlp()
    params = net.init(0)
    grown = net.replace({"linear_0": lambda old: nn.Linear(4, 4) >> old})
    filled = grown.init(1, params=params)
    assert all(filled[path] is value for path, value in params.items())
    assert filled.keys() - params.keys() == {"linear_3.weight", "linear_3.bias"}
    close(grown(X, params=filled), net(dense(X, filled, "linear_3"), params=params))
    shrunk = net.replace({"linear_0": Id()})
    close(shrunk(X, params=params), dense(dense(np.tanh(X), params, "linear_1"), params, "linear_2"))
    longer = nn.Linear(4, 4) >> net
    filled = longer.init(1, params=params)
    close(longer(X, params=filled), net(dense(X, filled, "linear_0"), params=params))
    with pytest.raises(cs.CheckError, match=r"'linear_0.bias' to be f32\[4\], but it is f32\[3\]"):
        net.init(0, params={"linear_0.bias": np.zeros(3, "f4")})


def test_an_edit_that_does_not_fit_is_refused_at_its_line():
    narrow = nn.Linear(8, 3)
    with pytest.raises(cs.CheckError, match=r"test_editing.py:\d+ +GPT.replace"):
        GPT.replace({"h.1.mlp": narrow})
    with pytest.raises(cs.CheckError, match="has 1 -> 1 wires, but what replaces it has 2 -> 1"):
        GPT.replace({"h.1.mlp": cs.add})
    with pytest.raises(cs.CheckError, match="function from the old diagram"):
        GPT.replace({"h.1.mlp": lambda old: None})


def test_the_marks_of_attention():
    logits, seen = GPT.tap("h.1.attn.*")(IDS, params=PARAMS)
    q, k, v, scores, pattern, heads = (seen[f"h.1.attn.{name}"] for name in MARKS)
    close(logits, LOGITS)
    close(scores, np.where(np.tri(5), q @ k.mT / 2, -np.inf))
    close(pattern, np.exp(scores) / np.exp(scores).sum(-1, keepdims=True))
    close(heads, pattern @ v)
    assert GPT.tap("h.*.attn.heads").to_text().count(" attention(") == 1
    first = cs.trace(lambda x: x * np.float32([1, 0])[:, None, None])
    weight = PARAMS["h.1.attn.c_proj.weight"] * np.repeat(np.float32([1, 0]), 4)[:, None]
    for name in ("value", "pattern", "heads"):
        ablated = GPT.replace({f"h.1.attn.{name}": lambda old: old >> first})
        close(ablated(IDS, params=PARAMS), GPT(IDS, params=PARAMS | {"h.1.attn.c_proj.weight": weight}))
        assert sorted(ablated.paths("h.1.attn.*")) == sorted(GPT.paths("h.1.attn.*"))


def test_a_mark_costs_nothing():
    marked = cs.trace(lambda x: np.tanh(cs.mark("inner")(x + 1)), f32[3, 4])
    programs = (opened(check(d.graph)) for d in (marked, cs.trace(lambda x: np.tanh(x + 1), f32[3, 4])))
    with_mark, without = ([node.op for node in program.steps] for program in programs)
    assert with_mark == without
    close(marked.tap("inner")(X)[1]["inner"], X + 1)


@pytest.mark.parametrize("path", ["h.1", "h.1.attn.pattern", "h.0.mlp.gelu", "wpe"])
def test_a_patch_stands_in_for_the_value(path):
    other = GPT.tap(path)(IDS[::-1], params=PARAMS)[1][path] * np.float32(0.5)
    patched = GPT.patch(path)
    before, after = GPT.split(path)
    between = before(IDS, params=PARAMS)
    between = between if isinstance(between, tuple) else (between,)
    close(after(*between, params=PARAMS), LOGITS)
    close((before >> after)(IDS, params=PARAMS), LOGITS)
    close(patched(IDS, {path: other}, params=PARAMS), after(other, *between[1:], params=PARAMS))
    for each in (patched, before, after):
        assert cs.from_text(each.to_text()) == each


def test_edited_diagrams_check_compile_and_draw():
    patched = GPT.patch("h.*.mlp").tap("h.1.mlp")
    assert str(patched.check().inputs[1]["h.2.mlp"]) == "f32[b, t, 8]"
    assert "patch" in patched.draw(expand="h.1.mlp").svg
    net = mlp().typed(f32["b", 4])
    params = net.init(0)
    y, seen = net.patch("hidden").tap("linear_0").compile(params=params)(X, {"hidden": X})
    close(y, dense(X, params, "linear_2"))
    close(seen["linear_0"], dense(X, params, "linear_0"))
    with pytest.raises(cs.CheckError, match=r"needs f32\[3, 4\] for 'hidden', but gets f32\[3, 2\]"):
        net.patch("hidden")(X, {"hidden": X[:, :2]}, params=params)
    with pytest.raises(cs.CheckError, match="no value for 'hidden'; did you mean 'hiden'"):
        net.patch("hidden")(X, {"hiden": X}, params=params)


def test_gradients_and_batches_of_patches():
    net = mlp()
    params = net.init(0)
    patched = net.patch("linear_0")
    gradient = cs.grad(patched >> cs.sum, wrt=1)(X, {"linear_0": X}, params=params)["linear_0"]
    close(gradient, (1 - np.tanh(X) ** 2) * (params["linear_2.weight"].sum(0) @ params["linear_1.weight"]))
    many = np.stack([X, 2 * X, -X])
    results = cs.vmap(patched, in_axes=(None, 0))(X, {"linear_0": many}, params=params)
    close(results, [patched(X, {"linear_0": each}, params=params) for each in many])


def test_a_path_with_several_values_numbers_them():
    layer = nn.Linear(4, 4, name="fc")
    net, params = layer >> layer, layer.init(0)
    y, seen = net.tap("fc")(X, params=params)
    close(seen["fc#0"], dense(X, params, "fc"))
    close(seen["fc#1"], y)
    close(net.patch("fc#0")(0 * X, {"fc#0": X}, params=params), seen["fc#0"])
    with pytest.raises(cs.CheckError, match="fc has 2 values"):
        net.tap("fc#2")
    with pytest.raises(cs.CheckError, match="2 boxes have the path"):
        net.split("fc")


def test_a_scan_stacks_its_taps_and_takes_its_patches_by_step():
    @cs.trace(f32[3, 4])
    def total(rows):
        return cs.scan(lambda c, x: (c + cs.mark("term")(x * rows[0]), ()), np.zeros(4, "f4"), rows)[0]

    close(total.tap("term")(X)[1]["term"], X * X[0])
    close(total.patch("term")(X, {"term": X + 1}), (X + 1).sum(0))


MARK = cs.mark("m")
INNER = cs.trace(lambda x: np.sum(MARK(np.sin(x)) * x))


def test_a_branch_is_tapped_and_patched_where_it_is_taken():
    both = cs.trace(lambda x: cs.cond(x[0] > 0, lambda: MARK(x * 2) + 1, lambda: -MARK(x * 3)), f64[2])
    one = cs.trace(lambda x: cs.cond(x[0] > 0, lambda: x, lambda: -MARK(x)), f64[2])
    x, patch = np.array([1.0, 2.0]), {"m": np.array([5.0, 6.0])}
    close([both.tap("m")(each)[1]["m"] for each in (x, -x)], [x * 2, x * -3])
    close([both.patch("m")(each, patch) for each in (x, -x)], [[6, 7], [-5, -6]])
    close([one.patch("m")(each, patch) for each in (x, -x)], [x, [-5, -6]])
    with pytest.raises(cs.CheckError, match="only one branch inside cond"):
        one.tap("m")
    with pytest.raises(cs.CheckError, match="inside cond"):
        one.split("m")


@pytest.mark.parametrize("function", [np.tanh, lambda x: x * 2, lambda x: x.sum()])
def test_a_function_on_arrays_is_no_replacement(function):
    with pytest.raises(cs.CheckError, match=r"with cs\.trace"):
        INNER.replace({"m": function})


def test_a_while_loop_takes_one_patch_for_all_rounds():
    loop = cs.trace(lambda x: cs.while_loop(lambda y: y < 10, lambda y: y + MARK(y), x), f64[()])
    assert loop.patch("m")(1.0, {"m": 4.0}) == 13
    with pytest.raises(cs.CheckError, match="how many values it has is not known"):
        loop.tap("m")


def test_vmap_has_a_row_of_each_tap_and_patch():
    rows = cs.vmap(INNER, in_axes=1)
    close(rows.tap("m")(X)[1]["m"], np.sin(X.T))
    close(rows.patch("m")(X, {"m": X.T + 1}), ((X + 1) * X).sum(0))
    before, after = rows.split("m")
    close(before(X)[0], np.sin(X.T))
    close((before >> after)(X), rows(X))


@pytest.mark.parametrize(
    ("outer", "more"),
    [(cs.grad, ()), (cs.value_and_grad, ()), (cs.vjp, (2.0,)), (cs.jvp, (X + 1,)), (cs.checkpoint, ())],
)
def test_a_derivative_is_tapped_and_patched_in_its_forward_pass(outer, more):
    def same(ours, theirs):
        for pair in zip(ours, theirs if isinstance(theirs, tuple) else [theirs], strict=True):
            close(*pair)

    *results, seen = cs.from_text(outer(INNER).tap("m").to_text())(X, *more)
    close(seen["m"], np.sin(X))
    same(results, outer(INNER)(X, *more))
    *results, _ = outer(INNER).patch("m").tap("m")(X, *more, {"m": X + 2})
    same(results, outer(cs.trace(lambda x: np.sum((X + 2) * x)))(X, *more))


def test_a_model_is_tapped_as_it_trains_and_with_its_parameters_open():
    net = nn.Linear(4, 4, name="fc") >> nn.Dropout(0.5, name="drop") >> cs.negative
    params = net.init(0)
    y, _, seen = net.training().tap("drop")(X, 1, {}, params=params)
    assert (y == 0).any()
    close(seen["drop"], -y)
    close(net.training().patch("drop")(X, 1, {}, {"drop": X}, params=params)[0], -X)
    close(net.open_params().tap("fc")(params, X)[1]["fc"], -net(X, params=params))
    close(net.open_params().patch("fc")(params, X, {"fc": X}), -X)


def test_a_diagram_that_waits_for_its_types_is_edited_when_it_has_them():
    hidden = nn.Linear(4, 4)

    @cs.trace
    def waiting(x):
        return cs.mark("m")(hidden(x) * (x.ndim - 1))

    net = nn.Linear(4, 4, name="a") >> waiting >> nn.Linear(4, 2, name="b")
    params = net.init(0, f32[3, 4])
    inner = dense(dense(X, params, "a"), params, "linear_0")
    close(net.tap("m")(X, params=params)[1]["m"], inner)
    close(net.patch("m").tap("b")(X, {"m": X}, params=params)[1]["b"], dense(X, params, "b"))
    edited = net.replace({"linear_0": lambda old: old >> double})
    close(edited(X, params=params), dense(2 * inner, params, "b"))
    assert edited.init(0).keys() == net.init(0).keys()
    close(edited["b"](X, params=params), dense(X, params, "b"))
    assert net.paths() == ["a", "linear_0", "m", "b"]
    with pytest.raises(cs.CheckError, match="declare the types"):
        (waiting >> nn.Linear(4, 4))["linear_0"]
    plain = nn.Linear(4, 4) >> cs.trace(lambda x: x * x.ndim) >> nn.Linear(4, 2)
    close(plain["linear_1"](X, params=plain.init(0)), dense(X, plain.init(0), "linear_1"))
    before, after = net.split("a")
    close((before >> after)(X, params=params), net(X, params=params))
    with pytest.raises(cs.CheckError, match="declare the types"):
        net["m"]
    with pytest.raises(cs.CheckError, match="no box has the path 'n'"):
        net.tap("n")(X, params=params)


def test_parts_keep_the_dims_that_they_mention():
    ramp = (cs.Id() @ cs.arange(stop="n") >> cs.add).named("ramp")
    net = (cs.tanh >> cs.mark("m") >> ramp).typed(f64["n"])
    x = np.linspace(0, 1, 4)
    close(net["ramp"](x), x + np.arange(4))
    close(net.split("m")[1](x), x + np.arange(4))


def test_an_imported_attention_has_its_marks():
    imported, params = cs.from_onnx(cs.to_onnx(GPT, params=PARAMS))
    paths = [f"h.1.attn.{name}" for name in MARKS[2:]]
    ours, theirs = GPT.tap(*paths)(IDS, params=PARAMS)[1], imported.tap(*paths)(IDS, params=params)[1]
    for path in paths:
        close(theirs[path], ours[path])
    edit = {"h.1.attn.pattern": lambda old: old >> double}
    close(imported.replace(edit)(IDS, params=params), GPT.replace(edit)(IDS, params=PARAMS))


def test_a_tap_inside_a_layer_does_not_count_among_its_results():
    _, inner, outer = GPT.tap("h.0.mlp").tap("h.0")(IDS, params=PARAMS)
    logits, seen = GPT.tap("h.0.mlp").patch("h.0")(IDS[::-1], outer, params=PARAMS)
    close(logits, LOGITS)
    close(seen["h.0.mlp"], inner["h.0.mlp"][::-1])
