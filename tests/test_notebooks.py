"""Every notebook runs, and is stored with its outputs and with no path of the machine that ran it."""

import re
from pathlib import Path

import nbformat
import pytest

from notebooks.refresh import FOLDER, execute

NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds_of_output(notebook):
    """For each cell, the kinds of rich output that it shows."""
    return [
        sorted({kind for output in cell.outputs for kind in output.get("data", ())})
        for cell in code_cells(notebook)
    ]


def marked(path):
    downloads = "models.load(" in path.read_text("utf-8")
    return pytest.param(path, id=path.stem, marks=pytest.mark.models if downloads else pytest.mark.slow)


@pytest.mark.parametrize("path", list(map(marked, NOTEBOOKS)))
def test_runs_and_shows_what_is_stored(path):
    assert kinds_of_output(execute(path)) == kinds_of_output(nbformat.read(path, as_version=4))


@each_notebook
def test_is_stored_with_its_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(cell.outputs for cell in cells)


@each_notebook
def test_holds_no_machine_paths(path):
    text = path.read_text("utf-8")
    assert not re.findall(r"(?<![\w.:/+])/(?:tmp|home|root|Users|work)/\S*", text)
    assert str(Path(__file__).parent.parent / "src") not in text
