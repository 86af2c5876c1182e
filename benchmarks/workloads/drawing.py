"""From a diagram to SVG text: GPT-2 with its blocks folded, and a thousand open boxes.

The peer is Graphviz's `dot`, in process, on the DOT that cospan writes for the same picture. It only lays
out and paints, while cospan's time also includes building, checking and reading the diagram.

`explorer-open` is the time in Chromium from a click on a block to the frame that shows it open, in a model of
5,000 boxes that are all different, and all open. It has no peer.
"""

import importlib
import random
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks.harness import Workload, measure

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-extensions",
]


def gpt2_picture():
    import cospan as cs
    from cospan.models.gpt2 import gpt2

    return gpt2().draw(cs.i64["b", "t"], depth=1)


def open_boxes_picture(count=1000):
    """A random program in which each box reads from the last few, so wires fork, cross and skip."""
    import cospan as cs

    def program(x):
        choices, values = random.Random(0), [x]
        for _ in range(count):
            if choices.random() < 0.5:
                values.append(choices.choice([cs.tanh, cs.exp, cs.sin])(choices.choice(values[-2:])))
            else:
                values.append(cs.maximum(choices.choice(values[-6:]), values[-1]))
        return values[-1]

    return cs.trace(program, cs.f32["n"]).draw(fold=False)


def run(picture, is_complete, peer):
    drawn = []
    if peer == "cospan":
        for module in ("draw.drawing", "models.gpt2"):  # Neither side's imports are timed.
            importlib.import_module(f"cospan.{module}")
        figures = measure(lambda: drawn.append(picture().svg))
    else:
        import pygraphviz

        text = picture().render("dot").decode()
        figures = measure(
            lambda: drawn.append(pygraphviz.AGraph(string=text).draw(format="svg", prog="dot").decode()),
            least=1,
        )
    assert is_complete(drawn[-1])
    return figures


def shows_every_box(svg):
    return sum(svg.count(f">{name}<") for name in ("tanh", "exp", "sin", "maximum")) == 1000


_TIME_CLICKS = """() => {
  window.times = [];
  // A stamp is from when the browser got the event. A task that a frame posts runs after its paint.
  addEventListener("pointerup", ({ timeStamp }) => requestAnimationFrame(() => {
    const channel = new MessageChannel();
    channel.port1.onmessage = () => times.push((performance.now() - timeStamp) / 1000);
    channel.port2.postMessage(null);
  }), true);
}"""


@contextmanager
def _chromium():
    """Its address. Playwright would start it in a session of its own, without this one's priority."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = ["--headless", "--no-sandbox", "--remote-debugging-port=0", f"--user-data-dir={profile}"]
        with subprocess.Popen(
            ["chromium", *options, *_OFFLINE], stderr=subprocess.PIPE, text=True
        ) as browser:
            try:
                yield next(line.split()[-1] for line in browser.stderr if "ws://" in line)
            finally:
                browser.terminate()


def _clicks(tab, is_open):
    """The times to open some blocks. Where all are open, each is closed first."""
    times = []
    for k in range(5, 100, 15):
        tab.fill("#search", f"h.{k}")
        tab.press("#search", "Enter")
        if is_open:
            tab.click("#panel > button")
        tab.wait_for_timeout(350)  # The view glides there.
        tab.evaluate("times = []")
        tab.click(f'[data-name="h.{k}"] .outline', force=True)
        times.append(tab.wait_for_function("times[0]").json_value())
        assert tab.get_attribute(f'[data-name="h.{k}"]', "aria-expanded") == "true"
    return times


def opening(peer):
    from playwright.sync_api import sync_playwright

    import cospan as cs
    from cospan import nn

    choices = random.Random(0)

    def block(x):
        values = [x]
        for _ in range(25):
            values.append(
                cs.maximum(choices.choice([cs.tanh, cs.sin])(values[-1]), choices.choice(values[-4:]))
            )
        return values[-1]

    model = nn.stack(cs.trace(block, cs.f32["n"]).named(f"h.{k}") for k in range(100))
    html = model.explore(depth=1).html
    with sync_playwright() as playwright, _chromium() as address:
        browser = playwright.chromium.connect_over_cdp(address)
        tab = browser.new_page(viewport={"width": 1280, "height": 800})
        tab.set_content(html)
        tab.evaluate(_TIME_CLICKS)
        times = _clicks(tab, True)
        tab.click("#close")
        alone = _clicks(tab, False)
    figures = {
        "slowest, in ms": 1000 * max(times + alone),
        "with the others closed, in ms": 1000 * median(alone),
    }
    return {"first": times[0], "steady": median(times), **figures}


WORKLOADS = {
    "explorer-open": Workload(opening),
    "draw-gpt2": Workload(partial(run, gpt2_picture, lambda svg: "×12" in svg), ("graphviz",)),
    "draw-1000": Workload(partial(run, open_boxes_picture, shows_every_box), ("graphviz",)),
}
