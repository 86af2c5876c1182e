"""The interactive page, driven in a real browser."""

import base64
import io
from functools import cache
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import cospan as cs
from cospan import f32, i64, nn
from cospan.draw.tensors import described, statistics
from cospan.models.gpt2 import gpt2

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_tab(browser):
    return browser.new_page(has_touch=True)


@pytest.fixture
def visit(shared_tab, tmp_path):
    """Opens HTML from a file, and fails the test on a script error or a request for anything else."""
    tab, file, faults = shared_tab, tmp_path / "page.html", []

    def requested(request):
        if not request.url.startswith((file.as_uri(), "data:", "blob:")):
            faults.append(request.url)

    def failed(error):
        faults.append(error)

    def visit(html, width=1280, height=800, motion="reduce"):
        file.write_text(html, "utf-8")
        tab.set_viewport_size({"width": width, "height": height})
        tab.emulate_media(reduced_motion=motion)
        tab.goto(file.as_uri())
        return tab

    tab.on("pageerror", failed)
    tab.on("request", requested)
    yield visit
    tab.remove_listener("pageerror", failed)
    tab.remove_listener("request", requested)
    assert faults == []


def model():
    block = nn.Linear(8, 16, name="up") >> cs.relu >> nn.Linear(16, 8, name="down")
    return (block.named("block") >> nn.Linear(8, 2, name="head")).typed(f32["b", 8])


def name_of(tab, box):
    return tab.locator(f'[data-name="{box}"] > .look > text').first


def names(tab):
    return tab.locator(".box").evaluate_all("boxes => boxes.map(box => box.dataset.name)")


def test_clicks_open_and_close_a_block(visit):
    tab = visit(model().explore().html)
    assert names(tab) == ["block", "head"]
    name_of(tab, "block").click()
    assert names(tab) == ["block", "up", "relu", "down", "head"]
    frame, head = (tab.locator(f'[data-name="{name}"]').bounding_box() for name in ("block", "head"))
    assert frame["x"] + frame["width"] < head["x"]
    name_of(tab, "block").click()
    assert names(tab) == ["block", "head"]


def test_dragging_pans_and_the_wheel_zooms(visit):
    tab = visit(model().explore().html)
    before = name_of(tab, "block").bounding_box()
    tab.mouse.move(before["x"] + 5, before["y"] + 5)
    tab.mouse.down()
    tab.mouse.move(before["x"] + 105, before["y"] + 45, steps=3)
    tab.mouse.up()
    after = name_of(tab, "block").bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((100, 40), abs=1)
    assert names(tab) == ["block", "head"]
    with tab.expect_console_message():
        tab.evaluate("addEventListener('wheel', () => console.log('turned'))")
        tab.mouse.wheel(0, -300)
    assert name_of(tab, "block").bounding_box()["width"] > 1.5 * before["width"]


def test_search_finds_a_box_inside_a_closed_block(visit):
    tab = visit(model().explore().html)
    tab.fill("#search", "DOWN")
    assert tab.locator(".holds-match").get_attribute("data-name") == "block"
    tab.press("#search", "Enter")
    assert tab.locator(".match").first.get_attribute("data-name") == "down"


def test_hovering_shows_type_cost_and_source_line(visit):
    tab = visit(model().explore().html)
    name_of(tab, "head").hover()
    tip = tab.inner_text("#tip")
    for fact in ("f32[b, 8]", "f32[b, 2]", "18", "*b", "test_explorer.py:", 'name="head"'):
        assert fact in tip


def test_values_and_the_first_nan(visit):
    root = cs.trace(lambda x: np.sqrt(x - 1)).named("root")
    diagram = cs.absolute >> root >> cs.tanh >> cs.log
    tab = visit(diagram.explore(np.array([0, 2, 5, -10], np.float32)).html)
    assert tab.inner_text("#nan") == "First NaN: root / sqrt"
    tab.click("#nan")
    marked = tab.locator(".first-nan").evaluate_all("boxes => boxes.map(box => box.dataset.name)")
    assert marked == ["root", "sqrt"]
    name_of(tab, "sqrt").hover()
    assert "1 to 3" in tab.inner_text("#tip") and "25% (1 of 4)" in tab.inner_text("#tip")
    assert tab.locator("#tip .histogram i").count() > 1


def test_values_of_a_ragged_batch(visit):
    rows = cs.Ragged.from_rows([np.array([1.0, 4.0]), np.array([-1.0]), np.array([9.0])])
    tab = visit((cs.sqrt >> cs.sum(axis=1)).explore(rows).html)
    assert tab.inner_text("#nan") == "First NaN: sqrt"
    name_of(tab, "sqrt").hover()
    assert "1 to 3" in tab.inner_text("#tip") and "25% (1 of 4)" in tab.inner_text("#tip")


def test_each_equal_layer_has_its_own_values(visit):
    layers = [cs.log.named(f"h.{i}") for i in range(4)]
    tab = visit((layers[0] >> layers[1] >> layers[2] >> layers[3]).explore(np.array([2.0])).html)
    assert tab.inner_text("#nan") == "First NaN: h.2 / log"


def test_names_stay_text_in_a_notebook_frame(visit):
    name = "</script><b id='made'>\"&amp;"
    html = (cs.Box(name, 1, 1) >> cs.tanh).explore()._repr_html_()
    frame = visit(f"<meta charset='utf-8'>{html}{html}").frame_locator("iframe").last
    frame.locator(".box text").first.hover()
    assert frame.locator(".box text").first.text_content() == frame.locator("#tip b").inner_text() == name
    assert frame.locator("#made").count() == 0


@pytest.mark.parametrize(
    "values", [[], [np.nan] * 2, [1.0] * 3, [-1.7e308, 1.7e308, np.inf], [0, 5e-324], [3, 1, 2]]
)
def test_a_histogram_counts_every_finite_value(values):
    array = np.array(values, np.float64)
    assert sum(statistics(array).get("histogram") or []) == np.isfinite(array).sum()


def _with_an_unused_sum(x):
    np.cumsum(x, axis=0)
    return np.log(x)


@pytest.mark.parametrize(
    ("diagram", "culprit"),
    [
        (nn.Attention(4, 2) >> cs.mean(axis=1), "mean / ÷ j0"),
        (nn.GRU(4, 3), None),
        (cs.grad(cs.softmax(axis=1) >> cs.sin >> cs.sum()), None),
        (cs.trace(_with_an_unused_sum), "log"),
    ],
)
def test_a_ragged_program_runs_whatever_its_inner_wires_are(visit, diagram, culprit):
    rows = cs.Ragged.from_lengths(np.linspace(-1, 1, 20, dtype=np.float32).reshape(5, 4), [3, 0, 2])
    tab = visit(diagram.explore(rows, params=diagram.init()).html)
    assert names(tab)
    assert tab.inner_text("#nan") == (f"First NaN: {culprit}" if culprit else "")


def test_the_values_of_a_record_fit_on_the_screen(visit):
    fields = {f"w{n}": np.array([1.0, n, np.nan]) for n in range(6)}
    tab = visit(cs.trace(lambda x: (x, x), fields).named("twice").explore(fields, depth=0).html)
    name_of(tab, "twice").hover()
    tip = tab.locator("#tip")
    assert "1 to 5, NaN 33.3%" in tip.inner_text() and tip.bounding_box()["height"] < 600


GPT2 = gpt2()


@cache
def gpt2_page(**options):
    return GPT2.explore(i64[1, 128], **options).html


def box(tab, name):
    return tab.locator(f'[data-name="{name}"]').first


def marked(tab, mark):
    return tab.locator(f".box.{mark}").evaluate_all("boxes => boxes.map(box => box.dataset.name)")


IN_VIEW = """selector => {
  const a = document.querySelector(selector).getBoundingClientRect(), b = stage.getBoundingClientRect();
  return a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
}"""


def in_view(tab, selector):
    return tab.evaluate(IN_VIEW, selector)


def find(tab, query):
    tab.fill("#search", query)
    tab.press("#search", "Enter")
    return tab.inner_text("#found")


def centre(locator):
    bounds = locator.bounding_box()
    return bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2


@pytest.mark.parametrize(("direction", "width"), [("right", 1280), ("down", 390)])
def test_what_opens_or_closes_is_in_view(visit, direction, width):
    tab = visit(gpt2_page(direction=direction), width)
    (x0, y0), (x1, y1) = centre(box(tab, "wte")), centre(box(tab, "ln_f"))
    assert (y1 - y0 > x1 - x0) == (direction == "down")
    for name in ("h", "attn", "attention"):
        name_of(tab, name).tap()
        assert in_view(tab, f'.frame[data-name="{name}"]')
    assert tab.inner_text("#breadcrumb") == "gpt2 › h.0 › attn › attention" and tab.title() == "gpt2"
    find(tab, "softmax")
    tab.locator("#breadcrumb button").nth(1).click()
    name_of(tab, "h").click()
    assert "attn" not in names(tab) and in_view(tab, '[data-name="h"]')
    assert tab.evaluate("document.body.scrollWidth") == width


def test_the_view_glides(visit):
    tab = visit(gpt2_page(depth=1), motion="no-preference")
    moves = "new MutationObserver(() => window.moves++).observe(world, { attributeFilter: ['transform'] })"
    tab.evaluate(f"window.moves = 0, {moves}")
    name_of(tab, "attn").click()
    tab.wait_for_function("() => window.moves > 1 && camera.zoom === destination.zoom")
    assert in_view(tab, '[data-name="attn"]')


def test_a_click_in_an_open_block_selects_and_does_not_close(visit):
    tab = visit(model().explore(depth=1).html)
    frame, up = box(tab, "block").bounding_box(), box(tab, "up").locator("rect").bounding_box()
    tab.mouse.click(frame["x"] + frame["width"] - 20, frame["y"] + frame["height"] - 8)
    assert marked(tab, "selected") == marked(tab, "frame") == ["block"]
    tab.mouse.click(frame["x"] + frame["width"] - 6, up["y"] + up["height"] / 2)
    assert (marked(tab, "source"), marked(tab, "consumer")) == (["down"], ["head"])
    lit = tab.locator(".lit").evaluate_all("wires => wires.map(wire => wire.getBoundingClientRect().right)")
    assert min(lit) < frame["x"] + frame["width"] < max(lit) and marked(tab, "frame") == ["block"]
    tab.mouse.move(5, 5)
    assert "block.down" in tab.inner_text("#panel")


def test_a_wire_leaves_a_stack_from_its_last_copy(visit):
    tab = visit(gpt2_page(depth=1))
    for copy, source in ("h.0", "h ×12"), ("h.11", "h.11.add"):
        assert find(tab, copy) and find(tab, "ln_f")
        tab.locator("#panel .link").first.click()
        assert f"from\t\n{source}\n" in tab.inner_text("#panel")


def stages():
    def layer(name):
        return (nn.Linear(4, 4, name="conv") >> cs.relu).named(name)

    def stage(name):
        units = (layer(f"layers.{k}") >> nn.LayerNorm(4, name=f"norm{k}") for k in range(4))
        return nn.stack(units).named(name)

    return (nn.stack(stage(f"stages.{k}") for k in range(3)).named("encoder") >> cs.relu).typed(f32[2, 4])


@pytest.mark.parametrize(
    ("diagram", "patterns"),
    [
        (GPT2, ["h.3", "h.3.mlp", "h.*", "h.1*.attn", "*.c_proj", "mlp.c_fc", "/h.2.ln_1", "h.0.*", "*.*.*"]),
        (stages(), ["stages.2.layers.3", "*.layers.1.conv", "encoder.*.norm2", "*.bias", "*.relu", "*"]),
    ],
)
def test_search_finds_what_paths_does(visit, diagram, patterns):
    tab = visit(diagram.explore().html)
    for pattern in patterns:
        paths = tab.evaluate("text => (search(text), found.list.map(match => match.path))", pattern)
        assert set(paths) == set(diagram.paths(pattern)), pattern
    wanted = diagram.paths(patterns[0])[0]
    assert find(tab, patterns[0]) == f"1 of 1: {wanted}" and wanted in tab.inner_text("#panel")


def test_stepping_shows_one_match_and_closes_behind_it(visit):
    tab = visit(gpt2_page())
    assert find(tab, "c_proj") == "1 of 24: h.0.attn.c_proj"
    tab.press("#search", "Enter")
    assert marked(tab, "frame") == ["h", "mlp"] and marked(tab, "current") == ["c_proj"]
    for _ in range(2):
        tab.press("#search", "Shift+Enter")
    assert tab.inner_text("#found") == "24 of 24: h.11.mlp.c_proj" and in_view(tab, ".current")
    assert name_of(tab, "h").text_content() == "h ×12: h.11"


def test_the_view_outlasts_a_resize_and_a_reload(visit):
    tab = visit(gpt2_page())
    find(tab, "h.5.mlp.c_fc")
    tab.click("#theme")
    tab.press("#stage", "+")
    before = box(tab, "c_fc").bounding_box(), names(tab), tab.inner_text("body")
    tab.reload()
    assert box(tab, "c_fc").bounding_box() == pytest.approx(before[0], abs=0.1)
    assert (names(tab), tab.inner_text("body")) == before[1:]
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 22, 28)"
    tab.set_viewport_size({"width": 700, "height": 500})
    tab.wait_for_function("() => viewport.width < 700")
    assert centre(name_of(tab, "c_fc"))[0] == pytest.approx(centre(tab.locator("#stage"))[0], abs=60)
    assert box(tab, "c_fc").bounding_box()["width"] == pytest.approx(before[0]["width"], abs=0.1)
    tab.goto(tab.url.split("#")[0] + "#view=a_b&open=99.0._0._x&box=.&wire=7.7.7&copy=0.5&colour=no&match=3")
    tab.wait_for_function("() => opened.size < 2")
    assert in_view(tab, '[data-name="h"]')


def test_keys_and_fingers(visit):
    tab = visit(gpt2_page(), 390, 700)
    start = box(tab, "h").bounding_box()
    for key in ("ArrowRight", "ArrowDown"):
        tab.press("#stage", key)
    moved = box(tab, "h").bounding_box()
    assert moved["x"] < start["x"] - 30 and moved["y"] < start["y"] - 30
    tab.keyboard.press("-")
    assert box(tab, "h").bounding_box()["width"] == pytest.approx(0.8 * start["width"], rel=0.02)
    touch = tab.context.new_cdp_session(tab)
    for kind, reach in (("touchStart", 20), ("touchMove", 40), ("touchMove", 100), ("touchEnd", 0)):
        points = [{"x": 195 + side * reach, "y": 200, "id": side + 1} for side in (-1, 1) if reach]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert box(tab, "h").bounding_box()["width"] == pytest.approx(4 * start["width"], rel=0.02)
    for _ in range(5):
        tab.keyboard.press("Tab")
        assert in_view(tab, ".box:focus")
    tab.keyboard.press("Enter")
    assert marked(tab, "frame") == ["h"]
    name_of(tab, "ln_1").tap()
    assert "h.0.ln_1" in tab.inner_text("#panel") and tab.locator("#panel").is_visible()


def _nan_cases():
    x, params = np.ones((2, 8), np.float32), model().init()
    spoilt = {**params, "block.down.weight": np.full((8, 16), np.nan, np.float32)}
    yield model(), (x,), spoilt, "parameter block.down.weight"
    yield model(), (x * np.nan,), params, "input 0"
    fields = {f"f{n}": np.array([1.0, np.nan if n == 6 else n]) for n in range(8)}
    yield cs.trace(lambda r: sum(r.values()), fields), (fields,), None, "input r, field f6"
    yield cs.trace(lambda x: {f"f{n}": np.sqrt(x - (n == 6)) for n in range(8)}), (x / 2,), None, "sqrt"
    yield cs.trace(lambda x: np.log(np.nan_to_num(x) - 2)), (x * np.nan,), None, "log"


@pytest.mark.parametrize(("diagram", "args", "params", "source"), list(_nan_cases()))
def test_the_source_of_a_nan_is_named(visit, diagram, args, params, source):
    tab = visit(diagram.explore(*args, params=params).html)
    assert tab.inner_text("#nan") == f"First NaN: {source}"
    tab.click("#nan")
    assert "first NaN" in tab.inner_text("#panel")


def test_figures_are_labelled_rounded_or_exact(visit):
    tab = visit(gpt2_page())
    name_of(tab, "h").hover()
    assert "each: 7.09 M\ntotal of 12: 85.1 M" in tab.inner_text("#tip")
    assert find(tab, "h.0.mlp.c_fc") and "604 M" in tab.inner_text("#panel")  # 2 × 128 × 768 × 3072
    assert ("range", f"100000 to {2**62 + 1}") in statistics(np.array([100000, 2**62 + 1]))["rows"]


def test_the_panel_has_the_totals_of_a_model_and_counts_no_statistics(visit):
    net = nn.Conv2d(1, 100, 1) >> nn.BatchNorm2d(100, name="norm")
    tab = visit(net.explore(f32[1, 1, 4, 4], color="cost").html)
    assert "parameters\t400" in tab.inner_text("#panel") and "a norm" not in tab.inner_text("#panel")
    assert find(tab, "norm") and "parameters\t200" in tab.inner_text("#panel")


@pytest.mark.parametrize(("query", "masks"), [("softmax", []), ("pattern", [np.ones((9, 9), bool)])])
def test_an_attention_pattern_can_be_read(visit, query, masks):
    x = np.random.default_rng(0).normal(size=(2, 3, 9, 4)).astype(np.float32)
    scores = np.exp(x @ x.mT / 2)
    tab = visit(cs.trace(lambda x: cs.attention(x, x, x, *masks)).explore(x).html)
    find(tab, query)
    for slider, value in zip(tab.locator("#panel [type=range]").all(), "12", strict=True):
        slider.fill(value)
    cell = tab.locator("#panel canvas").bounding_box()["width"] / 9
    tab.locator("#panel canvas").hover(position={"x": 7.5 * cell, "y": 4.5 * cell})
    index, value = tab.inner_text(".reading").split(" = ")
    assert index == "[1, 2, 4, 7]"
    assert float(value) == pytest.approx(scores[1, 2, 4, 7] / scores[1, 2, 4].sum(), rel=0.01)


@pytest.mark.parametrize("shape", [(300_000,), (3, 700, 500), (40, 50, 20, 20), (300_000, 1)])
def test_a_large_tensor_keeps_true_elements(shape):
    array = np.random.default_rng(0).uniform(-1e30, 1e30, shape).astype(np.float32)
    elements = next(described([array]))["elements"]
    kept = np.frombuffer(base64.b64decode(elements["data"]), "<f2").reshape(elements["kept"])
    rows, columns = elements["steps"]
    wanted = np.atleast_2d(array)[(*map(slice, kept.shape[:-2]),)][..., ::rows, ::columns]
    assert kept.size < array.size
    np.testing.assert_allclose(kept.astype(float) * 2.0 ** elements["exponent"], wanted, 1e-3, 1e20)


def darkest_first(tab):
    fills = (
        "boxes => boxes.map(box => [box.querySelector('.outline').getAttribute('fill'), box.dataset.name])"
    )
    found = tab.locator(".box:not(.frame)").evaluate_all(fills)
    return [name for fill, name in sorted(found, key=lambda pair: pair[0].split(",")[1:2] or ["255"])]


@pytest.mark.parametrize(
    ("color", "order"),
    [("cost", ["up", "down"]), ({"head.bias": 9, "block.*": -1, "block.down": 2.5}, ["head", "down", "up"])],
)
def test_boxes_are_coloured_by_a_number(visit, color, order):
    assert darkest_first(visit(model().explore(depth=1, color=color).html))[: len(order)] == order


def test_each_box_gets_the_time_of_its_own_work(visit, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("cospan.draw.values.perf_counter", lambda: float(next(ticks)))
    diagram = (cs.sin >> cs.cos >> cs.exp).named("three") >> cs.tanh
    tab = visit(diagram.explore(np.ones(3), color="time").html)
    for name, seconds in (("three", 3), ("tanh", 1)):
        name_of(tab, name).hover()
        assert f"time\t{seconds} s" in tab.inner_text("#tip")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"color": "flop"}, "did you mean 'flops'"),
        ({"color": "time"}, "needs arrays"),
        ({"color": {"haed": 1}}, "no box has the path 'haed'"),
        ({"color": {"head": "red"}}, "one number for each path"),
        ({"color": {"head": np.nan}}, "finite numbers"),
        ({"theme": "black"}, "theme= takes"),
        ({"title": 3}, "title= takes"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(cs.CospanError, match=cause):
        model().explore(**options)


def saved(tab, button):
    with tab.expect_download() as download:
        tab.click(button)
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_the_view_is_saved(visit):
    tab = visit(model().explore(theme="dark", title="<net> $x").html)
    assert tab.title() == tab.inner_text("h1") == "<net> $x"
    name_of(tab, "block").click()
    picture = ElementTree.fromstring(saved(tab, "#save-svg")[1])
    assert {"up", "down", "head"} <= set(picture.itertext())
    name, data = saved(tab, "#save-png")
    image = Image.open(io.BytesIO(data)).convert("RGB")
    assert name.endswith(".png") and image.width == 2 * int(picture.get("width"))
    assert image.getpixel((1, 1)) == (20, 22, 28) and len(image.getcolors(1 << 20)) > 20


def test_of_a_large_model_only_what_is_near_is_painted(visit):
    layer = cs.sin >> cs.cos
    tab = visit(nn.stack(layer.named(f"h.{k}") for k in range(600)).explore(fold=False).html)
    assert find(tab, "h.400.cos") == "1 of 1: h.400.cos" and in_view(tab, ".current")
    assert len(names(tab)) < 60
    tab.click("#fit")
    assert tab.locator("#world *").count() < 10
    tab.click("#stage")
    assert in_view(tab, ".selected") and marked(tab, "selected")[0].startswith(("h.29", "h.30"))


def test_a_dark_styled_picture_gives_a_dark_page_whose_boxes_can_be_found(visit):
    tab = visit(model().draw(theme="dark", style={"head": {"shape": "triangle"}}).page().html)
    assert tab.inner_text("#theme") == "Light" and find(tab, "head") == "1 of 1: head"
    assert tab.locator(".current .outline").count() > 0
