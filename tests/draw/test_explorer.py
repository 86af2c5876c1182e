"""The interactive page, driven in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import cospan as cs
from cospan import f32, nn
from cospan.draw.tensors import statistics

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("no Chromium on PATH, so the explorer is not driven")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML from a file, and fails the test on a script error or a request for anything else."""
    tab = browser.new_page(viewport={"width": 1400, "height": 700})
    file, faults = tmp_path / "page.html", []
    tab.on("pageerror", faults.append)
    tab.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))

    def visit(html):
        file.write_text(html, "utf-8")
        tab.goto(file.as_uri())
        return tab

    yield visit
    tab.close()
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
