"""Execute notebooks and store their outputs: `python notebooks/refresh.py [NAME ...]`, or all of them."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
STAND_INS = FOLDER.resolve().parent / "tests" / "stand_ins"


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook after a run in an empty folder, without what differs from one machine to the next."""
    notebook = nbformat.read(path, as_version=4)
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STAND_INS)]))
    with tempfile.TemporaryDirectory() as folder:
        resources = {"metadata": {"path": folder}}
        NotebookClient(
            notebook,
            timeout=600,
            kernel_name="python3",
            record_timing=False,
            coalesce_streams=True,
            resources=resources,
        ).execute(env=os.environ | {"PYTHONPATH": search})
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    notebook.nbformat_minor = 5
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        if cell.cell_type == "code":  # Warnings and download bars depend on what is installed and cached.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def main(names: list[str]) -> None:
    paths = [FOLDER / f"{Path(name).stem}.ipynb" for name in names] or sorted(FOLDER.glob("*.ipynb"))
    if missing := [path.name for path in paths if not path.exists()]:
        sys.exit(f"no such notebook in {FOLDER}: {', '.join(missing)}")
    for path in paths:
        print(f"running {path.name}", flush=True)
        text = nbformat.writes(execute(path))
        draft = path.with_suffix(".tmp")
        draft.write_text(text + "\n", "utf-8")
        draft.replace(path)


if __name__ == "__main__":
    main(sys.argv[1:])
