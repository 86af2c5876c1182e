"""Two explorers in one notebook, in a real JupyterLab on this machine."""

import os
import secrets
import socket
import subprocess
import sys
import time

import nbformat
import pytest

pytestmark = pytest.mark.frameworks

CELLS = [
    "import cospan as cs\n(cs.sin >> cs.cos).named('waves').explore(depth=0)",
    "import numpy as np\n((cs.log >> cs.sqrt).named('roots') >> cs.exp).explore(np.array([0.5, 2.0]))",
]
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    '--ServerApp.jpserver_extensions={"jupyter_lsp": False}',
]


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook that has not been run."""
    pytest.importorskip("jupyterlab")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, CELLS))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "two.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token, log = secrets.token_hex(), tmp_path / "lab.log"
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    env = os.environ | dict.fromkeys(folders, str(tmp_path / "home")) | {"JUPYTER_TOKEN": token}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"]
    command = [sys.executable, "-m", "jupyterlab", *options, *OFFLINE]
    with log.open("w") as file, subprocess.Popen(command, cwd=tmp_path, env=env, stderr=file) as server:
        try:
            deadline = time.monotonic() + 120
            while "is running at" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/lab/tree/two.ipynb?token={token}"
        finally:
            server.terminate()


def test_two_explorers_work_apart(browser, lab):
    tab = browser.new_page(viewport={"width": 1280, "height": 1700}, reduced_motion="reduce")
    tab.set_default_timeout(120_000)
    tab.goto(lab)
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    tab.wait_for_function(f"() => {kernel}?.connectionStatus === 'connected'")
    tab.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    first, second = (tab.locator(".jp-OutputArea iframe").nth(n).content_frame for n in range(2))

    first.locator('[data-name="waves"] text').click()
    first.locator('[data-name="sin"]').wait_for()
    assert second.locator("#nan").inner_text() == "First NaN: roots / sqrt"
    assert (first.locator(".box").count(), second.locator(".box").count()) == (3, 2)

    # In JupyterLab, `d d` deletes a cell.
    second.locator("#search").press_sequentially("dd")
    second.locator("#search").fill("roots.log")
    second.locator("#search").press("Enter")
    assert second.locator(".current").get_attribute("data-name") == "log"
    assert second.locator("#panel canvas").is_visible() and first.locator(".current").count() == 0
    assert tab.locator(".jp-OutputArea iframe").count() == 2

    with tab.expect_download() as download:
        first.locator("#save-svg").click()
    assert b">cos<" in download.value.path().read_bytes()
    tab.close()
