"""The stored gallery is what its script draws today, and is fit to print."""

from pathlib import Path

import matplotlib
import pytest

from diagrams import gallery
from tests.draw import geometry

FOLDER = Path(gallery.__file__).parent
STORED = sorted(FOLDER.glob("*.svg"))


def test_the_gallery_is_up_to_date():
    drawn = {name: picture.svg for name, picture in gallery.pictures()}
    stored = {path.stem: path.read_text("utf-8") for path in STORED}
    stale = [name for name in drawn | stored if drawn.get(name) != stored.get(name)]
    if matplotlib.__version_info__ < (3, 10):  # Older releases typeset mathematics a little differently.
        stale = [name for name in stale if not name.startswith("autoencoder")]
    assert not stale, "run `python diagrams/gallery.py`, and look at the pictures that changed"


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_no_label_overlaps(path):
    assert geometry.overlaps(path.read_text("utf-8")) == []
    assert f"({path.name})" in (FOLDER / "README.md").read_text("utf-8")


@pytest.mark.parametrize("depth", [0, 1])
def test_gpt2_fits_one_screen(depth):
    svg = (FOLDER / f"gpt2-depth-{depth}.svg").read_text("utf-8")
    width, height = geometry.size(svg)
    assert width <= 1600 and height <= 800
    assert sum("×12" in text for text in geometry.texts(svg)) == 1
