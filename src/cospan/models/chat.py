"""Laying out a conversation with a model's own chat template."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from cospan import CospanError
from cospan.models.checkpoint import Checkpoint
from cospan.models.config import Config
from cospan.models.tokenizer import Tokenizer
from cospan.support.extras import require

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
"""It marks the assistant's words for training, and changes no text."""


def _as_plain_block(tag: re.Match[str]) -> str:
    return f"{tag[1]}{tag[2] or ''}with{tag[3]}"


def _refuse(message: str) -> NoReturn:
    raise CospanError(f"the chat template refuses these messages: {message}")


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _template(checkpoint: Checkpoint, settings: Config) -> str:
    """The file wins over the settings."""
    template: object = checkpoint.text("chat_template.jinja")
    template = settings.options.get("chat_template") if template is None else template
    if isinstance(template, list):
        entries = (Config(entry, settings.source) for entry in template)
        template = {entry.get("name", str): entry.get("template", str) for entry in entries}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        raise CospanError(f"{checkpoint.name} has no chat template")
    return template


def chat_prompt(checkpoint: Checkpoint, tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]]) -> str:
    """The template comes with the model, so it runs in Jinja's sandbox."""
    jinja, sandbox = require("jinja2", extra="models"), require("jinja2.sandbox", extra="models")
    tokenizer.settings.choose("sanitize_control_tokens", False)
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
    source = _GENERATION_TAG.sub(_as_plain_block, _template(checkpoint, tokenizer.settings))
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return str(environment.from_string(source).render(tokenizer.special_tokens | given))
    except (jinja.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise CospanError(f"the chat template of {checkpoint.name} fails: {error}") from None
