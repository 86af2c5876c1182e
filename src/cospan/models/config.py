"""A model's `config.json`, read so that no option is ignored without our knowing that it is harmless."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar, cast, overload

from cospan import CospanError, FormatError

T = TypeVar("T")
D = TypeVar("D")

_NEEDED: Any = object()

_BOOKKEEPING = """
    model_type architectures transformers_version transformers.js_config torch_dtype dtype
    id2label label2id num_labels name_or_path max_sequence_length
    finetuning_task problem_type task_specific_params tokenizer_class prefix use_cache gradient_checkpointing
    return_dict output_attentions output_hidden_states output_past output_scores torchscript use_bfloat16
    tf_legacy_loss chunk_size_feed_forward initializer_range attn_implementation unsloth_version unsloth_fixed
"""
_GENERATION_DEFAULTS = """
    bos_token_id eos_token_id pad_token_id sep_token_id decoder_start_token_id max_length min_length do_sample
    early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p typical_p
    repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size num_return_sequences
    return_dict_in_generate remove_invalid_values
"""
_HARMLESS = frozenset((_BOOKKEEPING + _GENERATION_DEFAULTS).split())
_OFF_UNLESS_SET = (
    "add_cross_attention",
    "is_encoder_decoder",
    "tie_encoder_decoder",
    "is_decoder",
    "pruned_heads",
)


class Config:
    """Remembers which options were asked for, so that `refuse_the_rest` can name the others."""

    def __init__(self, options: Any, source: str = "config.json") -> None:
        if not isinstance(options, Mapping):
            raise FormatError(f"{source} must hold an object, not {options!r:.80}")
        self.options, self.source = options, source
        self._seen: set[str] = set()
        self._assumed: dict[str, object] = {}

    def assume(self, **defaults: object) -> None:
        """Values for the options that the file leaves out. One that it sets to null stays unset."""
        self._assumed |= defaults

    def ignore(self, *names: str) -> None:
        """For options that change nothing at inference."""
        self._seen.update(names)

    def _value(self, name: str) -> Any:
        self._seen.add(name)
        return self.options.get(name, self._assumed.get(name))

    @overload
    def get(self, name: str, kind: type[T]) -> T: ...
    @overload
    def get(self, name: str, kind: type[T], default: D) -> T | D: ...
    def get(self, name: str, kind: type, default: object = _NEEDED) -> object:
        """An option. A count must be positive, and null means the default."""
        value = self._value(name)
        if value is None:
            if default is _NEEDED:
                raise FormatError(f"{self.source} has no {name!r}")
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if (type(value) in (int, float) and not 0 < value < math.inf) or type(value) is not kind:
            wanted = {int: "a positive integer", float: "a positive number"}.get(kind, f"a {kind.__name__}")
            raise FormatError(f"{name} in {self.source} must be {wanted}, not {value!r:.80}")
        return value

    def index(self, name: str, default: int) -> int:
        """An integer that may be 0."""
        return 0 if self._value(name) == 0 else int(self.get(name, int, default))

    def each(
        self, name: str, count: int, kind: type | tuple[object, ...], default: Any = _NEEDED
    ) -> list[Any]:
        """A list of `count` values, each of a type or one of some choices."""
        values = self.get(name, list, default)
        if len(values) != count:
            raise FormatError(f"{name} in {self.source} must have {count} entries, not {len(values)}")
        entries = (Config({name: "null" if value is None else value}, self.source) for value in values)
        return [e.get(name, kind) if isinstance(kind, type) else e.choose(name, *kind) for e in entries]

    def choose(self, name: str, *implemented: T) -> T:
        """An option of which only some values are implemented. The first is its default."""
        value = self._value(name)
        if value is not None and value not in implemented:
            choices = ", ".join(map(repr, implemented))
            raise CospanError(
                f"{name}={value!r:.80} in {self.source} is not implemented; cospan has {choices}"
            )
        return implemented[0] if value is None else cast(T, value)

    def refuse_the_rest(self, harmless: str = "") -> None:
        """`harmless` names the architecture's options that change nothing at inference."""
        for name in _OFF_UNLESS_SET:
            if name not in self._seen:
                self.choose(name, False, {})
        self.ignore(*harmless.split())
        known = self._seen | _HARMLESS
        given = (name for name, value in self.options.items() if value not in (None, {}, []))
        unknown = [name for name in given if name not in known and not name.startswith("_")]
        if unknown:
            raise CospanError(f"{self.source} sets {', '.join(unknown)}, which cospan does not implement")
