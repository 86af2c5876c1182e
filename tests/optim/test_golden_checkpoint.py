"""Checkpoints in version 1 of the format, which every later release must resume. None is made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import cospan as cs
from cospan import nn, optim


def fit(steps, checkpoint=None):
    x = np.linspace(-1, 1, 20, dtype="float32").reshape(10, 2)
    loss = nn.Linear(2, 2, name="fc") @ cs.Id() >> nn.mse_loss
    options = {"steps": steps, "batch_size": 4, "checkpoint": checkpoint, "progress": False}
    return optim.fit(loss, (x, x * x), optim.AdamW(0.1), **options)


@pytest.mark.parametrize("name", ["checkpoint-1", "checkpoint-1-with-checksums"])
def test_version_1_loads_and_resumes(tmp_path, name):
    golden = Path(__file__).with_name(f"{name}.safetensors")
    assert optim.Run.load(golden).steps == 4
    resumed = fit(8, shutil.copy(golden, tmp_path / "run.safetensors"))
    np.testing.assert_allclose(resumed.losses, fit(8).losses, rtol=1e-4)
