"""The commands on a pretrained model's folder."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import cospan as cs
from cospan.cli import app, targets
from tests.models.test_language import GPT2, write_model

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny-0.5").mkdir()
    return write_model(tmp_path / "tiny-0.5", GPT2 | {"n_layer": 1, "n_positions": 48})


def command(*words, input=None):
    return CliRunner().invoke(app, list(map(str, words)), input=input, catch_exceptions=False)


def test_a_chat_keeps_the_turns_that_fit(folder):
    with pytest.raises(cs.CospanError, match="no chat template"):
        command("chat", folder, input="")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    done = command("chat", folder, "--tokens", 3, "--system", "be", input=f"hi\n\nmore\n{'x' * 30}\n")
    model = cs.models.load(folder)
    first = model.generate("s:be;u:hi;a:", 3)
    second, third = model.generate([f"s:be;u:hi;a:{first};u:more;a:", f"s:be;u:{'x' * 30};a:"], 3)
    assert done.stdout_bytes.decode() == f"{first}\n{second}\n{third}\n"
    assert "forgotten" in done.stderr


def test_check_draw_and_run_take_a_folder(folder):
    assert command("check", folder).stdout.startswith("i64[b, t] -> f32[b, t, 256]  where t <= 48")
    assert command("draw", folder).stdout == "tiny-0.5.svg\n"
    np.save("ids.npy", ids := np.array([[1, 2]]))
    command("run", folder, "ids.npy", "-o", "logits.npy")
    model = cs.models.load(folder)
    np.testing.assert_allclose(np.load("logits.npy"), model.diagram(ids, params=model.params))


def test_only_what_is_no_file_goes_to_the_hub(folder):
    assert all(map(targets.is_model, ["gpt2", "Qwen/Qwen2.5-0.5B"]))
    assert not any(map(targets.is_model, ["lost.onnx", "a/lost.gguf", "./lost", "a/b/c", "module:name"]))
