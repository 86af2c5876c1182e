"""Chat templates, as transformers reads and renders them."""

import json

import pytest

import cospan as cs
from cospan.models.chat import chat_prompt
from cospan.models.checkpoint import Checkpoint
from cospan.models.tokenizer import Tokenizer

TURNS = "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}"


def prompt(folder, files, content="hi"):
    for name, text in {"config.json": {}, **files}.items():
        (folder / name).write_bytes(
            text
            if isinstance(text, bytes)
            else (text if isinstance(text, str) else json.dumps(text)).encode()
        )
    checkpoint = Checkpoint(folder)
    return chat_prompt(checkpoint, Tokenizer(checkpoint), [{"role": "user", "content": content}])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% if tools is not none %}tools{% endif %}" + TURNS, "user: hi"),
        ("a\n  {% generation %}\nb {%- endgeneration -%} c", "a\nbc"),
        ("\ufeff{% if true %}\r\na\r\n{% endif %}\r\nb\r\n", "a\nb"),
    ],
)
def test_a_template_file_wins_over_the_settings(tmp_path, template, expected):
    files = {"chat_template.jinja": template, "tokenizer_config.json": {"chat_template": "stale"}}
    assert prompt(tmp_path, files) == expected


def test_special_tokens_come_from_either_file(tmp_path):
    files = {
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}},
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": "{{ bos_token }}{{ eos_token }}"},
    }
    assert prompt(tmp_path, files) == "<s></s>"


def test_what_a_template_cannot_use_is_refused(tmp_path):
    with pytest.raises(cs.CospanError, match=r"chat template .* fails"):
        prompt(tmp_path, {"chat_template.jinja": TURNS}, content=None)
    with pytest.raises(cs.CospanError, match="must hold an object"):
        prompt(tmp_path, {"tokenizer_config.json": []})


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_template_that_is_not_utf8_is_refused(tmp_path, encoding):
    with pytest.raises(cs.FormatError, match=r"chat_template\.jinja .* not UTF-8"):
        prompt(tmp_path, {"chat_template.jinja": "café".encode(encoding)})


@pytest.mark.parametrize("templates", [{"default": "a"}, [{"name": "default", "template": "a"}]])
def test_the_default_of_several_templates(tmp_path, templates):
    assert prompt(tmp_path, {"tokenizer_config.json": {"chat_template": templates}}) == "a"
