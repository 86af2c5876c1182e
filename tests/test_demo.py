"""The demo, and the data set that it learns."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

from cospan import datasets, demo

pytestmark = pytest.mark.emulated


def test_the_digits():
    images, labels = datasets.digits()
    assert (images.shape, images.dtype, images.min(), images.max()) == ((1797, 8, 8), np.float32, 0, 1)
    # The class sizes that the data set's own description gives for its test file.
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


def test_the_demo_reaches_96_percent(tmp_path, capsys):
    assert demo.run(tmp_path / "new") >= 0.96
    printed = capsys.readouterr().out
    assert "f32[b, 64] -> f32[b, 10]" in printed
    assert float(re.search(r"agree to within (\S+)", printed)[1]) < 1e-4
    for name, word in {"model": "fc1", "training-step": "adamw", "loss": "step"}.items():
        assert word in "".join(ElementTree.parse(tmp_path / "new" / f"{name}.svg").getroot().itertext())
