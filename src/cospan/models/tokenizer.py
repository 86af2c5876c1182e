"""A model's tokenizer, put together from its files as transformers does it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from cospan import CospanError, FormatError
from cospan.models.checkpoint import Checkpoint
from cospan.models.config import Config
from cospan.models.tokenizer_classes import ALWAYS_USUAL, AS_WRITTEN, CLASSES, USUAL, Stages, TokenizerClass
from cospan.support.extras import require

if TYPE_CHECKING:
    import tokenizers

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
"""In the order in which they get ids, if the vocabulary lacks them."""

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    """Each file is read when it is first needed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @cached_property
    def settings(self) -> Config:
        """`tokenizer_config.json`, under the older `special_tokens_map.json` unless it lists added tokens."""
        own = self._checkpoint.options("tokenizer_config.json", {})
        if "added_tokens_decoder" in own.options:
            return own
        older = self._checkpoint.options("special_tokens_map.json", {})
        return Config({**own.options, **older.options}, own.source)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of each by its role, such as `bos_token`."""
        return {role: self._content(token) for role, token in self._specials.items()}

    @cached_property
    def truncation_side(self) -> str:
        written = Config(self._file.get("truncation", dict, {}), self._file.source)
        usual = written.choose("direction", "Right", "Left").lower()
        return str(self.settings.choose("truncation_side", usual, "right", "left"))

    @cached_property
    def tidies_spaces(self) -> bool:
        """Whether decoding drops the space before punctuation."""
        forced = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
        return bool(self.settings.get("clean_up_tokenization_spaces", bool, False)) and (
            self._model_type != "BPE" or self.settings.get(forced, bool, False)
        )

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """With no padding and no truncation, whatever the file asks for."""
        library = require("tokenizers", extra="models")
        self.settings.choose("fix_mistral_regex", False)
        text = json.dumps({**self._file.options, **self._stages(), "padding": None, "truncation": None})
        try:
            backend: tokenizers.Tokenizer = library.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise FormatError(f"{self._file.source} cannot be read: {error}") from None
        unknown = getattr(backend.model, "unk_token", "")
        if isinstance(backend.model, library.models.WordPiece) and backend.token_to_id(unknown) is None:
            raise FormatError(f"{self._file.source} lacks {unknown}, the token for unknown words")
        self._add_tokens(backend)
        if self._class.around is not None:
            roles = self.special_tokens
            sides = (*self._class.around, self._class.between)
            before, after, between = ([roles[role] for role in side if role in roles] for side in sides)
            ids = [(token, backend.token_to_id(token)) for token in {*before, *after, *between}]
            pair = [*before, "$A", *between, *(f"{piece}:{self._class.second}" for piece in ("$B", *after))]
            backend.post_processor = library.processors.TemplateProcessing([*before, "$A", *after], pair, ids)
        backend.encode_special_tokens = self.settings.get("split_special_tokens", bool, False)
        del self._file  # As Python's objects, a large vocabulary takes hundreds of megabytes.
        return backend

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise CospanError(f"the prompt is not valid text: {error}") from None
        if (gap := self.special_tokens.get("fill_token")) and gap in text:
            raise CospanError(f"the prompt has {gap}, and cospan does not implement infilling")
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int]) -> str:
        text = str(self.backend.decode(list(map(int, ids)), skip_special_tokens=True))
        for spaced in _TIDIED if self.tidies_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    @cached_property
    def _file(self) -> Config:
        """`tokenizer.json`, or what it would hold, from the bare vocabulary that an older model has."""
        checkpoint, source = self._checkpoint, f"the vocabulary of {self._checkpoint.name}"
        if checkpoint.find("tokenizer.json") is None:
            if (words := checkpoint.text("vocab.txt")) is not None:
                vocabulary = {word: id for id, word in enumerate(words.removesuffix("\n").split("\n"))}
                return Config({"model": {"type": "WordPiece", "vocab": vocabulary}}, source)
            if (lines := checkpoint.text("merges.txt")) is not None:
                merges = [line for line in lines.split("\n") if line and not line.startswith("#version")]
                model = {"type": "BPE", "vocab": checkpoint.json("vocab.json"), "merges": merges}
                bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
                return Config({"model": model, "pre_tokenizer": bytewise, "decoder": bytewise}, source)
        return checkpoint.options("tokenizer.json")

    @cached_property
    def _model_type(self) -> str:
        model = Config(self._file.get("model", dict), self._file.source)
        implied = (
            "BPE" if "merges" in model.options else "Unigram" if "unk_id" in model.options else "WordPiece"
        )
        return str(model.get("type", str, implied))

    @cached_property
    def _class(self) -> TokenizerClass:
        config = self._checkpoint.config
        named = self.settings.get("tokenizer_class", str, config.get("tokenizer_class", str, None))
        kind = config.get("model_type", str, "")
        named = None if kind in ALWAYS_USUAL else named
        name = (named or USUAL.get(kind, "TokenizersBackend")).removesuffix("Fast")
        if name not in CLASSES:
            cause = f"{self._checkpoint.name} has a {named:.80}, which is not implemented"
            raise CospanError(f"{cause}; cospan has {', '.join(CLASSES)}")
        found = CLASSES[name]
        if found is AS_WRITTEN:
            return found
        stages = [self._file.options.get(stage) for stage in ("pre_tokenizer", "post_processor", "decoder")]
        on_bytes = '"ByteLevel"' in json.dumps(stages)
        if named is None:  # The architecture's usual class would make nonsense of another kind of file.
            is_usual = self._model_type == found.model and on_bytes == (
                found.model == "BPE" and name != "GemmaTokenizer"
            )
            return found if is_usual else AS_WRITTEN
        if name == "LlamaTokenizer" and on_bytes:
            return AS_WRITTEN
        if self._model_type != found.model:
            cause = f"{self._file.source} is {self._model_type:.80}, but a {named} needs {found.model}"
            raise FormatError(cause)
        return found

    def _stages(self) -> Stages:
        """A class keeps the file's vocabulary, and the character map of SentencePiece."""
        if self._class.stages is None:
            return {}
        written, stages = self._file.options["model"], self._class.stages(self.settings)
        model = {name: written[name] for name in ("vocab", "merges") if name in written}
        if self._class.model == "WordPiece" or self._class in (
            CLASSES["CodeLlamaTokenizer"],
            CLASSES["GemmaTokenizer"],
        ):
            model["unk_token"] = self.special_tokens.get("unk_token")
        normalizer = self._file.get("normalizer", dict, {})
        steps = [Config(step, self._file.source) for step in normalizer.get("normalizers", [normalizer])]
        maps = [step.options for step in steps if step.options.get("type") == "Precompiled"]
        options = Config(stages["model"]).options
        stages["model"] = {"type": self._class.model, **model, **options}
        return {"normalizer": maps[0] if maps else None, "added_tokens": [], **stages}

    @cached_property
    def _specials(self) -> dict[str, object]:
        options = {**dict.fromkeys(_ROLES), **self._class.specials, **self.settings.options}
        if isinstance(named := options.get("extra_special_tokens"), dict):
            options |= named
        else:
            named = {}
        return {
            role: token
            for role, token in options.items()
            if (role.endswith("_token") or role in named) and token and isinstance(token, str | dict)
        }

    def _content(self, token: object) -> str:
        return (
            token if isinstance(token, str) else str(Config(token, self.settings.source).get("content", str))
        )

    def _token(self, token: object, special: bool) -> tokenizers.AddedToken:
        given = Config({} if isinstance(token, str) else token, self.settings.source)
        flags = {flag: given.get(flag, bool) for flag in _FLAGS if given.options.get(flag) is not None}
        added: tokenizers.AddedToken = require("tokenizers", extra="models").AddedToken(
            self._content(token), **flags | ({"special": True} if special else {})
        )
        return added

    def _numbered(self, specials: Iterable[object]) -> Mapping[int, object]:
        """The added tokens by id."""
        if "added_tokens_decoder" in self.settings.options:
            listed = self.settings.get("added_tokens_decoder", dict, {})
        else:
            marked = set(map(self._content, specials))
            older = self._checkpoint.options("added_tokens.json", {}).options
            written = (Config(token, self._file.source) for token in self._file.get("added_tokens", list, []))
            listed = {
                **{str(id): {"content": text, "special": text in marked} for text, id in older.items()},
                **{str(token.options.get("id")): token.options for token in written},
            }
        for id in listed:
            if not id.isdecimal():
                raise FormatError(f"{self._checkpoint.name} has an added token with the id {id!r:.80}")
        return {int(id): listed[id] for id in sorted(listed, key=int)}

    def _add_tokens(self, backend: tokenizers.Tokenizer) -> None:
        lists = map(self.settings.options.get, ("extra_special_tokens", "additional_special_tokens"))
        extra = next((tokens for tokens in lists if tokens and isinstance(tokens, list)), [])
        if self._class is CLASSES["T5Tokenizer"] and not any("<extra_id_" in str(token) for token in extra):
            extra = [*extra, *(f"<extra_id_{id}>" for id in range(self.settings.index("extra_ids", 100)))]
        specials, roles = [*self._specials.values(), *extra], set(self.special_tokens.values())
        numbered = self._numbered(specials)
        tokens = [self._token(token, self._content(token) in roles) for token in numbered.values()]
        backend.add_tokens(tokens)
        for id, token in zip(numbered, tokens):
            if (actual := backend.token_to_id(token.content)) != id:
                cause = f"{self._checkpoint.name} gives the added token {token.content!r:.80} the id {id}"
                raise FormatError(f"{cause}, but its vocabulary makes that {actual}")
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_tokens(
            [self._token(token, True) for token in specials if self._content(token) not in known]
        )
        if self._class.resets_specials:
            backend.add_tokens([self._token(self._content(token), True) for token in specials])
