"""Styles, mathematics, themes, layouts of networks, differences, and the Graphviz engine."""

import io
import re
import subprocess

import matplotlib.image
import numpy as np
import pytest
from matplotlib.image import imread

import cospan as cs
from cospan import Copy, Id, f32, i64, nn
from cospan.check.arguments import type_of
from cospan.draw import glyphs, style
from cospan.draw.unet import skips
from diagrams.gallery import conv, unet
from tests.draw import geometry
from tests.draw.test_formats import needs, pdf_text

CUP, CAP = cs.Spider(0, 2), cs.Spider(2, 0)
IMAGES = f32["b", 3, 32, 32]


def clean(picture):
    assert geometry.overlaps(picture.svg) == []
    return picture.svg


def texts(picture):
    return geometry.texts(clean(picture))


def on(svg, fill):
    """The texts over rectangles of a colour."""
    areas = [geometry._corners(rect) for rect in geometry.elements(svg, "rect") if rect.get("fill") == fill]
    return [each.text for each in geometry.labels(svg) if any(geometry._within(each[1:], a) for a in areas)]


def tower():
    return nn.stack((nn.Linear(8, 8, name="fc") >> cs.tanh).named(f"h.{i}") for i in range(8))


def test_a_style_reaches_one_layer_of_a_stack_and_a_pattern_all():
    one = clean(tower().draw(depth=1, style={"h.3.fc": {"color": "teal", "label": "<probe>"}}))
    assert on(one, "#008080") == ["<probe>"] and {"h ×3", "h.3", "h ×4"} <= set(geometry.texts(one))
    every = clean(tower().draw(depth=1, style={"h.*.fc": {"color": "#123456"}}))
    assert on(every, "#123456") == ["fc"] and "h ×8" in geometry.texts(every)


def test_a_closed_block_glows_for_what_is_highlighted_in_it():
    assert on(clean(tower().draw(highlight="h.3.fc")), style.HIGHLIGHT) == ["h.3"]
    assert on(clean(tower().draw(highlight="h.3.fc", depth=1)), style.HIGHLIGHT) == ["fc"]


@pytest.mark.parametrize("direction", ["right", "down"])
@pytest.mark.parametrize(("shape", "corners"), [("triangle", 3), ("trapezium", 4), ("spider", None)])
def test_shapes(shape, corners, direction):
    svg = cs.Box("f", 2, 1).draw(style={"f": {"shape": shape, "color": "#ff0000"}}, direction=direction).svg
    (mark,) = [
        e for e in geometry.elements(svg, "path" if corners else "circle") if e.get("fill") == "#ff0000"
    ]
    assert corners is None or mark.get("d").count("L") == corners


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"style": {"h.3.fx": {}}}, "no box has that name"),
        ({"highlight": "tan"}, "did you mean 'tanh'"),
        ({"style": {"fc": {"colour": "red"}}}, "did you mean 'color'"),
        ({"style": {"fc": {"color": '"/><script>'}}}, "a color is"),
        ({"style": {"fc": {"shape": "star"}}}, "a shape is"),
        ({"latex": {"fc": "x}; {"}}, "balanced braces"),
        ({"latex": {"fc": r"\input{x}"}}, "one formula"),
        ({"latex": {"h.0": r"\mine"}}, "cannot typeset"),
        ({"group": ["tanh", "fc"]}, "no such boxes"),
        ({"theme": "pink"}, "theme= takes"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(cs.CospanError, match=message):
        tower().draw(**options).render("svg")


def test_switches_and_themes():
    layer = nn.Linear(8, 4, name="fc") >> cs.relu
    assert texts(layer.draw(f32[8], show_types=False, show_params=False)) == ["fc", "relu"]
    grey = layer.draw(f32[8], theme="grey", highlight="fc", style={"relu": {"color": "red"}}).svg
    assert all(code[:2] * 3 == code for code in re.findall(r"#(\w{6})", grey))
    dark = layer.draw(f32[8], theme="dark").svg
    assert all(style._luma(e.get("fill")) < 0.25 for e in geometry.elements(dark, "rect"))
    assert all(style._luma(e.get("fill")) > 0.55 for e in geometry.elements(dark, "text"))


def test_mathematics_is_typeset_and_a_name_stays_text():
    box = cs.Box("$a$", 1, 1) >> cs.Box("f", 1, 1, latex=r"\frac{\alpha}{2}")
    picture = cs.from_text(box.to_text()).draw()
    assert geometry.texts(picture.svg) == ["$a$"] and 'aria-label="f"' in picture.svg
    assert r"{$\frac{\alpha}{2}$}" in picture.render("tikz").decode()
    pixels = [matplotlib.image.imread(io.BytesIO(box.draw(latex={"f": x}).render("png"))) for x in "uv"]
    assert not np.array_equal(*pixels)
    assert r"$\mine$" in box.draw(latex={"f": r"\mine"}).render("tikz").decode()


@pytest.mark.parametrize("latex", [r"\mine", r"\text{\mine x}"])
def test_a_box_passes_no_unknown_command_to_tikz(latex):
    with pytest.raises(cs.CospanError, match="latex="):
        cs.Box("f", 1, 1, latex=latex).draw().render("tikz")


def test_a_character_that_dejavu_lacks_comes_from_an_installed_font():
    rare = next((c for c in "𝓐⟅中" if glyphs.family_with(c) not in (None, "DejaVu Sans")), None)
    if rare is None:
        pytest.skip("no other font is installed")
    assert len(set(re.findall(rb"/FontName /\S+", cs.Box(f"a{rare}", 1, 1).draw().render("pdf")))) == 2


@needs("pdftotext")
@pytest.mark.filterwarnings("error")  # That is how matplotlib tells of a missing glyph.
def test_chinese_japanese_and_korean_are_printed(tmp_path):
    if not all(map(glyphs.family_with, name := "编码器デコーダ한글")):
        pytest.skip("no such font is installed")
    picture = cs.Box(name, 1, 1).named("层").draw(tmp_path / "d.pdf", depth=1)
    assert name in pdf_text(tmp_path / "d.pdf")
    (left, top, right, bottom), *_ = geometry.outlines(picture.svg)[0]
    dark = imread(io.BytesIO(picture.render("png")))[int(2 * top) + 6 : int(2 * bottom) - 6, :, 2] < 0.3
    columns = np.flatnonzero(dark[:, int(2 * left) + 6 : int(2 * right) - 6].any(0))
    assert 0.9 * 13 * len(name) < np.ptp(columns) / 2 < right - left - 12


@needs("pdflatex", "pdftotext")
def test_tikz_has_named_nodes_that_wires_follow(tmp_path):
    diagram = cs.Box("f₁", 1, 1) >> cs.Box("g", 1, 1, latex=r"\mathbb{E}") >> cs.Box("Жx²", 1, 1)
    diagram.draw(tmp_path / "d.tex", style={"f₁": {"shape": "trapezium"}})
    source = (tmp_path / "d.tex").read_text()
    assert "U+" not in source and r"\path[cs wire] (f1.east) -- (g.west);" in source
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "d.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0
    assert "f1" in "".join(pdf_text(tmp_path / "d.pdf").split())


@pytest.mark.parametrize(
    "sides",
    [
        (Id() @ CUP >> CAP @ Id(), Id()),
        (Copy() >> Copy() @ Id(), Copy() >> Id() @ Copy()),
        (Copy() @ Id() >> Id() @ cs.Spider(2, 1), cs.Spider(2, 1) >> Copy()),
        (Copy() >> cs.Discard() @ Id(), Id()),
        (cs.Swap() >> cs.Swap(), Id(2)),
        (cs.exp @ Id() >> Id() @ cs.sin, Id() @ cs.sin >> cs.exp @ Id()),
    ],
)
def test_equal_diagrams_differ_as_written(sides):
    left, right = sides
    assert left == right
    assert clean(left.draw(as_written=True)) != clean(right.draw(as_written=True))
    assert clean(cs.draw_equation(*sides, as_written=True)) != cs.draw_equation(*sides).svg


def test_layers_show_their_settings_and_keep_their_state_out_of_the_way():
    model = conv(3, 8, stride=2) >> nn.MaxPool2d(2) >> nn.Dropout(0.25)
    assert {"3×3, stride 2", "2×2", "rate 0.25", "16"} <= set(shown := texts(model.draw(IMAGES)))
    kept = {path: type_of(x) for path, x in model.init().items() if "running" in path or "batches" in path}
    types = IMAGES, i64[()], kept
    assert texts(model.training().draw(*types))[:-1] == shown
    assert "i64[()]" in geometry.texts(model.training().draw(*types, show_seeds=True).svg)


@pytest.mark.parametrize("group", [True, ["Conv2d", "BatchNorm2d", "relu"]])
def test_runs_are_grouped(group):
    svg = clean((conv(3, 8) >> conv(8, 4)).draw(IMAGES, group=group))
    assert len(geometry.outlines(svg)[0]) == 2 and geometry.texts(svg).count("relu") == 2
    assert str(3 * 8 * 9 + 16) in geometry.texts(svg)


def nested_unet(levels, width=8):
    if not levels:
        return Id()
    below = nn.MaxPool2d(2) >> nested_unet(levels - 1, width) >> nn.Upsample(scale_factor=2)
    last = nn.Conv2d(2 * width, width, 1)
    return (cs.tanh >> nn.skip(below) >> last).named(f"level{levels}")


def two_part_unet():
    """Its joins read the skip last, and each arm is a block."""

    def encode(x):
        return (x := np.tanh(x)), (x := np.sin(nn.MaxPool2d(2)(x))), nn.MaxPool2d(2)(x)

    def decode(a, b, c):
        up = nn.Upsample(scale_factor=2)
        return np.concatenate([up(np.concatenate([up(c), b], axis=1)), a], axis=1)

    return cs.trace(encode).named("encoder") >> cs.trace(decode).named("decoder")


@pytest.mark.parametrize("model", [unet(3), nested_unet(3, 3), two_part_unet()])
def test_a_unet_is_a_u(model):
    svg = clean(model.draw(IMAGES))
    pools, joins = (
        [x for x in geometry.labels(svg) if x.text == name] for name in ("max_pool2d", "concatenate")
    )
    assert len(pools) == len(joins) > 1
    assert max(pool.right for pool in pools) < min(join.left for join in joins)
    assert sorted(pools, key=lambda x: x.top) == sorted(pools, key=lambda x: x.left)
    assert sorted(joins, key=lambda x: x.top) == sorted(joins, key=lambda x: -x.left)
    for fork in geometry.elements(svg, "circle"):
        start = float(fork.get("cx")), float(fork.get("cy"))
        skip = max(
            (w for w in geometry.wires(svg) if np.allclose(w[0], start)), key=lambda w: np.ptp(w[:, 0])
        )
        assert np.ptp(skip[:, 0]) > 300 and np.ptp(skip[:, 1]) < 21


def test_a_wire_that_the_levels_of_a_unet_share_is_tagged():
    def model(x, time):
        low = nn.MaxPool2d(2)(x := np.tanh(x)) + time
        return np.concatenate([nn.Upsample(scale_factor=2)(low), x], axis=1) * time

    assert texts(cs.trace(model, IMAGES, f32[()]).draw()).count("time") == 3


def test_a_cropped_skip_is_a_skip_but_attention_has_none():
    def cropped(x):
        low = nn.Upsample(scale_factor=2)(nn.MaxPool2d(3, 2)(x := np.tanh(x)))
        return np.concatenate([x[:, :, 1:-1, 1:-1], low], axis=1)

    def attention(x):
        v = np.tanh(x)
        return cs.softmax(np.sin(x) @ np.cos(x).mT) @ v

    assert [len(skips(cs.trace(f, f32[1, 2, 32, 16]).draw()._views[0])) for f in (cropped, attention)] == [
        1,
        0,
    ]


def test_a_gradient_has_two_halves():
    loss = nn.Linear(8, 4, name="fc") >> cs.tanh >> cs.sum()
    svg = clean(cs.value_and_grad(loss).draw(f32["b", 8]))
    forward, backward = (set(on(svg, tint)) for tint in style.HALVES.values())
    assert {"forward", "fc", "tanh"} <= forward and {"backward", "d_fc"} <= backward
    assert "fc" not in backward


def changes(before, after):
    svg = clean(cs.draw_diff(before, after))
    return [on(svg, colour) for colour in (style.REMOVED, style.ADDED, style.CHANGED)], geometry.texts(svg)


def test_a_diff_shows_what_changed_and_no_more():
    model = tower()
    assert changes(model, model.replace({"h.3.tanh": cs.relu}))[0] == [["tanh"], ["relu"], []]
    assert changes(cs.sum(axis=0), cs.sum(axis=1))[0] == [[], [], ["sum", "axis 0", "sum", "axis 1"]]
    assert "No change." in changes(cs.exp @ Id() >> Id() @ cs.sin, Id() @ cs.sin >> cs.exp @ Id())[1]
    assert "changed or rewired" in changes(cs.subtract, cs.Swap() >> cs.subtract)[1]
    assert "No change." not in changes(cs.trace(lambda x: x * 0.5), cs.trace(lambda x: x * 0.500001))[1]


def test_a_spider_shows_its_data():
    spiders = cs.Box("Z", 1, 2, data=0.5) >> cs.Box("X", 2, 1, data=0.25)
    looks = {"Z": {"shape": "spider", "label": ""}, "X": {"shape": "spider"}}
    assert texts(spiders.draw(style=looks)) == ["0.5", "X(0.25)"]


def test_numbered_layers_say_what_they_are_and_show_at_one_scale():
    unit = nn.Conv2d(3, 3, 1, name="0") >> nn.BatchNorm2d(3, name="1") >> nn.relu.named("2")
    assert {"batch_norm", "relu"} <= set(texts(unit.named("unit").draw(IMAGES, depth=1, group=True)))
    deep = nn.relu.named("act") >> (nn.Conv2d(3, 3, 1) >> nn.relu).named("0")
    assert "Conv2d, relu" in texts(deep.draw(IMAGES)) and "≤ 0" not in texts(deep.draw(IMAGES, depth=1))


def test_a_diff_shows_the_digits_that_differ():
    def scaled(by):
        return cs.trace(lambda x: np.exp(x * by))

    (removed, added, changed), _ = changes(scaled(0.333331), scaled(0.333339))
    assert not removed and not added and {"0.333331", "0.333339"} <= set(changed)
    assert texts(nn.stack(scaled(1 + k * 1e-6) for k in range(1, 9)).draw(f32[2])).count("exp") == 8


@pytest.mark.parametrize("direction", ["right", "down"])
def test_graphviz_typesets_mathematics_inside_its_box(direction):
    pytest.importorskip("pygraphviz")
    model = cs.Box("f", 1, 1, latex=r"\sum_i x_i").named("block") >> cs.Box("g", 1, 1)
    looks = {"f": {"color": "#ff0000"}, "block": {"latex": "B_8"}}
    picture = model.draw(depth=1, engine="graphviz", style=looks, direction=direction)
    assert geometry.texts(picture.svg) == ["g"] and ">block<" in picture.render("dot").decode()
    red, green, _ = np.moveaxis(imread(io.BytesIO(picture.render("png")))[..., :3], -1, 0)
    rows, columns = np.nonzero((red > 0.99) & (green < 0.01))
    ink = np.argwhere(green[rows.min() + 8 : rows.max() - 8, columns.min() + 8 : columns.max() - 8] > 0.9)
    assert len(ink) > 50 and np.allclose(ink.mean(0) + 8, [np.ptp(rows) / 2, np.ptp(columns) / 2], rtol=0.2)


def test_graphviz_keeps_ports_and_goes_round_a_box():
    pytest.importorskip("pygraphviz")
    picture = tower().draw(depth=1, engine="graphviz")
    assert 'class="cluster"' in picture.svg and picture.render("png").startswith(b"\x89PNG")
    assert picture.render("pdf").startswith(b"%PDF")
    svg = (
        (cs.Box("f", 0, 1) @ cs.Box("g", 0, 1) >> cs.Swap() >> cs.Box("h", 2, 0)).draw(engine="graphviz").svg
    )
    heights = {text.text: float(text.get("y")) for text in geometry.elements(svg, "text")}
    assert heights["g"] < heights["f"]
    svg = (CUP >> cs.Box("f", 1, 1) @ Id() >> CAP).draw(engine="graphviz").svg
    box, loop = (
        np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", group.find(geometry.SVG + "path").get("d")), float)
        for group in geometry.elements(svg, "g")
        if group.get("class") in ("node", "edge")
    )
    assert loop[:, 0].min() < box[:, 0].min() and loop[:, 0].max() > box[:, 0].max()
    assert loop[:, 1].min() < box[:, 1].min()
