"""What a picture of a diagram shows."""

from functools import reduce
from operator import matmul, rshift

import numpy as np
import pytest

import cospan as cs
from cospan import f32, i64, nn
from cospan.draw import style
from tests.draw import geometry
from tests.random_programs.generator import random_program


def chain(diagrams):
    return reduce(rshift, diagrams)


def texts(diagram, *types, **options):
    svg = diagram.draw(None, *types, **options).svg
    assert geometry.overlaps(svg) == []
    return geometry.texts(svg)


def mlp(inputs=128):
    return nn.Linear(64, 128, name="fc1") >> cs.relu >> nn.Linear(inputs, 10, name="fc2")


def tower(count=12):
    block = cs.Copy() >> cs.Id() @ (nn.Linear(8, 8, name="fc") >> cs.tanh) >> cs.add
    return chain(block.named(f"h.{i}") for i in range(count)).typed(f32["b", 8])


def test_boxes_run_left_to_right_or_downwards():
    for direction, edge in (("right", "left"), ("down", "top")):
        svg = mlp().draw(None, f32["b", 64], direction=direction).svg
        places = [getattr(geometry.label(svg, name), edge) for name in ("fc1", "relu", "fc2")]
        assert places == sorted(set(places))
        assert geometry.overlaps(svg) == []


def test_a_type_is_written_once_along_a_run():
    shown = texts(mlp(), f32["b", 64])
    assert [text for text in shown if "[" in text] == ["f32[b, 64]", "f32[b, 128]", "f32[b, 10]"]


def test_parameters_hang_off_their_box_with_their_size():
    svg = mlp().draw(None, f32["b", 64]).svg
    box, size = geometry.label(svg, "fc1"), geometry.label(svg, "8.32 k")
    assert size.top > box.bottom and size.left + size.right == pytest.approx(box.left + box.right, abs=1)


def test_a_layer_used_twice_is_marked_as_tied():
    layer = nn.Linear(4, 4, name="enc")
    shown = texts(layer @ layer, f32[4], f32[4])
    assert shown.count("20") == shown.count("tied") == 1


def test_a_swap_is_a_crossing_and_a_copy_is_a_dot():
    first, second = geometry.wires(cs.Swap().draw().svg)
    assert first[0, 1] < second[0, 1] and first[-1, 1] > second[-1, 1]
    assert len(geometry.elements(cs.Copy().draw().svg, "circle")) == 1


def test_constant_operands_are_written_in_the_box():
    shown = texts(cs.trace(lambda x: 1 - np.maximum(x * 0.5, 0)))
    assert {"× 0.5", "maximum(·, 0)", "1 − ·"} <= set(shown)


def test_wires_are_coloured_by_dtype():
    svg = cs.Id(2).draw(None, f32["n"], i64["n"]).svg
    assert len({path.get("stroke") for path in geometry.elements(svg, "path")}) == 2


def test_definitions_stay_closed_until_asked():
    assert "matmul" not in texts(mlp(), f32["b", 64])
    assert texts(mlp(), f32["b", 64], depth=1).count("matmul") == 2
    assert texts(mlp(), f32["b", 64], expand="fc2").count("matmul") == 1


def test_expanding_a_misspelt_name_suggests_the_right_one():
    with pytest.raises(cs.CospanError, match="did you mean 'relu'"):
        mlp().draw(None, f32["b", 64], expand="rellu")


def test_equal_layers_fold():
    assert {"h ×12", "h.0 … h.11", "12 × 72"} <= set(texts(tower()))
    assert texts(tower(), depth=1).count("tanh") == 1
    assert {f"h.{i}" for i in range(12)} <= set(texts(tower(), fold=False))


def test_a_path_to_expand_may_have_a_star():
    assert texts(tower(), expand="h.*.fc") == texts(tower(), expand="fc") != texts(tower())


def test_expanding_one_layer_splits_the_fold():
    shown = texts(tower(), expand="h.4.fc")
    assert {"h ×4", "h.4", "matmul", "h ×7"} <= set(shown)


def test_a_unit_of_several_boxes_folds():
    shown = texts(chain(nn.Linear(8, 8) >> cs.tanh for _ in range(5)), f32["b", 8])
    assert "×5" in shown and shown.count("tanh") == 1


def test_layers_that_differ_do_not_fold():
    widths = chain(nn.Linear(8 + i, 9 + i, name=f"fc{i}") for i in range(4))
    bodies = chain(f.named(f"h.{i}") for i, f in enumerate([cs.tanh, cs.exp, cs.tanh, cs.sin]))
    parallel = reduce(matmul, [nn.Linear(8, 8) for _ in range(4)])
    for diagram in (widths.typed(f32[8]), bodies, parallel, chain(cs.Box(f"f{i}", 1, 1) for i in range(9))):
        assert not any("×" in text for text in texts(diagram))


def test_wires_that_each_layer_has_its_own_become_a_bundle():
    step = cs.trace(lambda x, cache: (np.tanh(x + cache), x * cache))

    def run(x, a, b, c, d):
        caches = []
        for i, cache in enumerate([a, b, c, d]):
            x, cache = step.named(f"h.{i}")(x, cache)
            caches.append(cache)
        return x, *caches

    shown = texts(cs.trace(run, *[f32["n"]] * 5))
    assert "h ×4" in shown and "4 × f32[n]" in shown


@pytest.mark.parametrize("depth", [0, 1])
def test_a_clash_is_red_and_shows_both_types(depth):
    svg = mlp(inputs=100).draw(None, f32["b", 64], depth=depth).svg
    red = " ".join(text.text for text in geometry.elements(svg, "text") if text.get("fill") == style.RED)
    assert "f32[b, 128]" in red and "100]" in red
    assert any(path.get("stroke") == style.RED for path in geometry.elements(svg, "path"))
    assert geometry.overlaps(svg) == []


def test_the_bodies_of_control_flow_are_open():
    @cs.trace(f32[()])
    def program(x):
        x = cs.cond(x > 0, np.exp, np.sin, x)
        return cs.while_loop(lambda y: y < 100, np.expm1, x)

    assert {"cond", "if true", "exp", "if false", "sin", "< 100", "expm1"} <= set(texts(program))


def test_diagrams_that_are_not_functions_draw():
    cup, cap, f = cs.Spider(0, 2), cs.Spider(2, 0), cs.Box("f", 2, 2)
    trace = cs.Id() @ cup >> f @ cs.Id() >> cs.Id() @ cap
    for diagram in (cup, cap, cup >> cap, cs.Spider(3, 2), cs.Id(0), trace, cs.tanh.dagger()):
        assert ("f" in texts(diagram)) == (diagram is trace)
    assert geometry.elements(trace.draw().svg, "circle") == []


def test_a_huge_diagram_is_summarised():
    shown = geometry.texts(chain([cs.tanh, cs.exp] * 15_000)._repr_svg_())
    assert "… 29,984 more boxes" in shown and len(shown) < 30


def test_a_wide_boundary_is_summarised():
    assert "19,992 more wires" in geometry.texts(cs.Id(20_000)._repr_svg_())


def test_nesting_that_doubles_stays_within_the_budget():
    diagram = cs.tanh
    for level in range(30):
        diagram = (diagram >> diagram).named(f"level{level}")
    assert len(geometry.texts(diagram.draw(depth=100, max_boxes=100).svg)) < 200


def test_pictures_on_one_page_share_nothing():
    svg = mlp()._repr_svg_()
    assert "<style" not in svg and " id=" not in svg and "class=" not in svg
    assert geometry.elements(svg, "rect")[0].get("fill") == style.PAPER


def test_an_equation_is_drawn_side_by_side_with_highlights():
    f, g, h = (cs.Box(name, 1, 1) for name in "fgh")
    svg = cs.draw_equation(f >> g, h, highlights=[{1}], reasons=["fusion"]).svg
    assert [label.text for label in sorted(geometry.labels(svg), key=lambda label: label.right)] == [
        *("f", "g", "=", "fusion", "h")
    ]
    (glow,) = [rect for rect in geometry.elements(svg, "rect") if rect.get("fill") == style.HIGHLIGHT]
    assert 0 < geometry.label(svg, "g").left - float(glow.get("x")) < float(glow.get("width"))


@pytest.mark.parametrize(
    "option", [{"depth": -1}, {"depth": "2"}, {"direction": "up"}, {"width": 0}, {"expand": 3}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(cs.CospanError, match=next(iter(option))):
        cs.tanh.draw(**option)


def test_sizes_taken_from_a_shape_are_not_boxes():
    @cs.trace(f32["b", "t", 64])
    def heads(x):
        b, t, d = x.shape
        return x.reshape(b, t, 8, d // 8)[:, :1] / t

    assert [text for text in texts(heads) if "f32" not in text] == ["reshape", "[:, :1]", "÷ t"]


def test_a_size_that_leaves_or_enters_keeps_its_wires():
    assert {"size_of", "Nat(n)"} <= set(texts(cs.trace(lambda x: x.shape[0], f32["n"])))
    assert {"n: Nat(n)", "+ 1"} <= set(texts(cs.trace(lambda n: cs.arange(n + 1), cs.Dim("n"))))


def test_constants_and_parameters_follow_into_an_open_box():
    scale = cs.trace(lambda x, w, c: (x @ w * c, x)).named("scale")
    diagram = cs.trace(lambda x: scale(x, cs.Load("w", f32[4, 4])(), 0.5)[0], f32[4])
    assert {"scale", "w", "16", "(·, w, 0.5)"} <= set(texts(diagram))
    assert {"matmul", "w", "16", "× 0.5"} <= set(texts(diagram, depth=1))
    passed_on = cs.trace(lambda x: cs.Swap().named("swap")(x, 0.5), f32[4])
    assert texts(passed_on, depth=1).count("0.5") == 1


def test_depth_opens_blocks_before_basic_layers():
    model = mlp().named("block") >> nn.Linear(10, 2, name="head")
    assert {"fc1", "head"} <= set(shown := texts(model, f32[64], depth=1)) and "matmul" not in shown
    assert texts(model, f32[64], depth=2).count("matmul") == 3


def test_an_absolute_path_is_tied_at_every_depth():
    head = (cs.Id() @ cs.Load("/fc.weight", f32[4, 4]) >> cs.matmul >> cs.tanh).named("head")
    for depth in range(3):
        assert texts(nn.Linear(4, 4, name="fc") >> head, f32[4], depth=depth).count("tied") == 1


def test_ragged_wires_are_broken():
    svg = cs.sum(axis=1).draw(f32["b", cs.RaggedDim("j")]).svg
    assert [bool(path.get("stroke-dasharray")) for path in geometry.elements(svg, "path")] == [True, False]


def test_each_party_has_a_region_and_a_key():
    svg = (cs.tanh @ cs.exp).draw(f32["n"] @ cs.Host("alice"), f32["n"] @ cs.Host("bob")).svg
    tints = {path.get("stroke") for path in geometry.elements(svg, "path")} & set(style.REGIONS)
    assert len(tints) == 2 and geometry.overlaps(svg) == []
    assert {str(cs.Host("alice")), str(cs.Host("bob")), "f32[n]"} <= set(geometry.texts(svg))


def test_a_declaration_that_fails_is_shown():
    assert {"got f32[4]", "needs f32[3]", "exp"} <= set(texts(cs.tanh >> cs.exp.typed(f32[3]), f32[4]))


def test_declarations_that_double_stay_within_the_budget():
    diagram = cs.tanh
    for _ in range(30):
        diagram = (diagram >> diagram).typed(f32["n"])
    assert len(geometry.texts(diagram._repr_svg_())) < 1000


def test_a_gradient_is_drawn_as_its_expansion():
    shown = texts(cs.grad(cs.trace(lambda x: np.sin(x).sum())), f32["n"])
    assert "cos" in shown and "grad" not in shown


@pytest.mark.parametrize("depth", [0, 1])
def test_a_backward_pass_folds_like_its_forward_pass(depth):
    gradient = cs.grad(nn.Linear(8, 8, name="first") >> tower() >> cs.sum(), wrt="params")
    shown = texts(gradient, f32["b", 8], depth=depth)
    assert {"h ×12", "d_h ×12"} <= set(shown)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_draw_cleanly_and_run_in_the_explorer(seed):
    program = random_program(seed)
    assert geometry.overlaps(program.diagram.draw(depth=seed % 3).svg) == []
    assert '"rows"' in program.diagram.explore(*program.calls[0], params=program.params).html


def _in_a_branch(x):
    return cs.cond(x.sum() > 0, lambda y: np.cumsum(y, axis=0), np.exp, x)


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("mixing", [cs.softmax(axis=0), cs.sum(axis=0).named("pool"), cs.trace(_in_a_branch)])
def test_a_box_that_mixes_ragged_rows_is_red(mixing, depth):
    diagram, rows = cs.tanh >> mixing >> cs.relu, f32["b", cs.RaggedDim("j0")]
    with pytest.raises(cs.CheckError):
        diagram.check(rows)
    svg = diagram.draw(rows, depth=depth).svg
    red = " ".join(text.text for text in geometry.elements(svg, "text") if text.get("fill") == style.RED)
    assert "j0]" in red
    assert geometry.overlaps(svg) == []
    assert style.RED not in (cs.tanh >> cs.softmax(axis=1) >> cs.relu).draw(rows, depth=depth).svg


def test_a_ragged_value_is_drawn_with_a_plain_dim():
    svg = cs.relu.draw(inputs=(cs.Ragged.from_rows([[1.0, 2.0], []]),)).svg
    assert "f64[2, j0]" in geometry.texts(svg)


def test_a_setting_that_is_the_same_on_every_axis_is_one_number():
    conv = cs.conv2d(stride=(2, 2), padding=((1, 1), (1, 1)), dilation=(1, 1))
    assert "stride 2, padding 1" in texts(conv, f32[1, 3, 8, 8], f32[4, 3, 3, 3], f32[4])


def test_a_derivative_with_no_types_says_why_it_is_closed():
    assert texts(cs.grad(cs.tanh >> cs.sum())) == ["grad", "opens given input types"]
