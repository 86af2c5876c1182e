"""A model's files in the hub's cache, with the client's downloads replaced."""

import os
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub as hub
import pytest
from huggingface_hub import constants, errors

import cospan as cs
from cospan.models.checkpoint import Checkpoint

COMMIT = "c" * 40


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A model of which only the config has been downloaded."""
    root = tmp_path / "models--some--model"
    (root / "snapshots" / COMMIT).mkdir(parents=True)
    (root / "snapshots" / COMMIT / "config.json").write_text("{}")
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return root


def test_a_file_that_cannot_be_asked_for_is_not_absent(cached):
    with pytest.raises(cs.CospanError, match=r"cannot be reached.*modules\.json"):
        Checkpoint("some/model").find("modules.json")


def test_the_client_is_first_needed_after_the_cache_has_answered(cached):
    """It imports its parts lazily, and this process has them all."""
    code = "from cospan.models.checkpoint import Checkpoint; Checkpoint('some/model').find('modules.json')"
    settings = os.environ | {"HF_HUB_CACHE": str(cached.parent), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True, text=True)
    assert "CospanError: the hub cannot be reached" in done.stderr


def test_every_file_comes_from_the_commit_of_the_config(cached, monkeypatch):
    checkpoint, newer = Checkpoint("some/model"), cached / "snapshots" / ("d" * 40)
    newer.mkdir()
    (newer / "tokenizer.json").write_text("{}")
    (cached / "refs" / "main").write_text(newer.name)
    monkeypatch.setattr(hub, "hf_hub_download", lambda name, file, revision: f"{revision}/{file}")
    assert checkpoint.path("tokenizer.json").parent.name == COMMIT


def test_what_a_mirror_lacks_is_known_offline(cached, monkeypatch):
    def not_found(*args, **options):
        answer = OSError()
        answer.response = SimpleNamespace(status_code=404)
        raise errors.LocalEntryNotFoundError("no file") from answer

    with monkeypatch.context() as online:
        online.setattr(hub, "hf_hub_download", not_found)
        online.setattr(hub, "get_hf_file_metadata", not_found)  # It lacks the whole commit.
        with pytest.raises(cs.CospanError, match="cannot be reached"):
            Checkpoint("some/model").find("modules.json")
        online.setattr(hub, "get_hf_file_metadata", lambda url: "metadata")
        assert Checkpoint("some/model").find("modules.json") is None
    assert Checkpoint("some/model").find("modules.json") is None


def test_a_broken_link_is_not_absent(cached):
    folder = cached / "snapshots" / COMMIT
    (folder / "modules.json").symlink_to("lost")
    with pytest.raises(cs.CospanError, match=r"modules\.json .* cannot be read"):
        Checkpoint(folder).json("modules.json", [])
