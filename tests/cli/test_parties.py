"""`cospan party-setup`, and then `cospan party` three times."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import cospan as cs
from cospan import datasets
from cospan.cli import app
from tests.dialects.secure.cases import protected

NAMES = ("alice", "bob", "carol")


@pytest.mark.slow
def test_three_processes_classify_alices_digits_with_bobs_network(tmp_path):
    trial = tmp_path / "trial"
    assert "cospan party --config" in CliRunner().invoke(app, ["party-setup", str(trial)]).output
    for name in NAMES:  # Each gets the public files and its own folder, and nobody else's.
        shutil.copytree(trial, tmp_path / name, ignore=shutil.ignore_patterns(*set(NAMES) - {name}))
    command = [sys.executable, "-m", "cospan", "party", "--config", "config.toml", "--name"]
    processes = [
        subprocess.Popen([*command, name], cwd=tmp_path / name, stderr=subprocess.PIPE, text=True)
        for name in NAMES
    ]
    reports = [process.communicate(timeout=100)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0], reports
    (results,) = tmp_path.glob("*/*/results.npz")
    assert results.parent.name == "alice"

    digits, params = np.load(trial / "alice/input-0.npy"), np.load(trial / "bob/params.npz")
    hidden = np.maximum(digits @ params["fc1.weight"].T + params["fc1.bias"], 0)
    plain, secret = (
        (hidden @ params["fc2.weight"].T + params["fc2.bias"]).argmax(1),
        np.load(results)["arr_0"],
    )
    assert np.mean(secret == plain) >= 0.99
    assert np.mean(secret == datasets.digits()[1][-len(secret) :]) > 0.85


def test_setup_for_a_program_says_which_files_to_write(tmp_path):
    cs.save(protected(cs.add), tmp_path / "sum.cospan")
    arguments = ["party-setup", str(tmp_path / "run"), "--program", str(tmp_path / "sum.cospan")]
    assert f"Write {tmp_path / 'run/bob/input-1.npy'}" in CliRunner().invoke(app, arguments).output
    assert "is not empty" in str(CliRunner().invoke(app, arguments).exception)


def test_a_party_makes_its_own_key(tmp_path):
    assert CliRunner().invoke(app, ["party-key", "dave", "--folder", str(tmp_path)]).exit_code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dave.crt", "dave.key"]
