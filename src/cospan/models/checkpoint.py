"""The files of a pretrained model, in a folder or on the hub."""

import contextlib
import json
import mmap
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import ml_dtypes  # noqa: F401 (safetensors asks NumPy for bfloat16 by name)
import numpy as np
import safetensors
from numpy.typing import NDArray

from cospan import CospanError, FormatError, TensorType
from cospan.graph.collector import paused_collector
from cospan.models.config import Config
from cospan.support.extras import require
from cospan.types.tensors import as_dtype

_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


class Checkpoint:
    """Files are fetched when they are first asked for, and weights are mapped, not read.

    All the files of a model on the hub come from one commit: that of its `config.json`.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.folder = Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        if not self.is_local and (not isinstance(name, str) or name.startswith((".", "/", "~"))):
            raise CospanError(f"there is no folder {self.name}")
        self._revision: str | None = None
        if not self.is_local:
            self.folder = self.path("config.json").parent
            self._revision = self.folder.name
        self.config = self.options("config.json")

    @property
    def title(self) -> str:
        """The model's name, without its owner or the folders around it."""
        return os.path.basename(os.path.abspath(self.name))

    def find(self, filename: str) -> Path | None:
        """Where a file of the model is on this machine, if the model has it."""
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise FormatError(f"{self.name} refers to {filename!r}, which is outside its folder")
        if not self.is_local:
            return self._from_hub(filename)
        return self.folder / filename if os.path.lexists(self.folder / filename) else None

    def _from_hub(self, filename: str) -> Path | None:
        hub = require("huggingface_hub", extra="models")
        # The client's own look in its cache would import an HTTP library, which takes as long as loading.
        cache = Path(require("huggingface_hub.constants", extra="models").HF_HUB_CACHE)
        store = cache / f"models--{self.name.replace('/', '--')}"
        with contextlib.suppress(OSError, ValueError):
            commit = self._revision or (store / "refs" / "main").read_text()
            if (store / ".no_exist" / commit / filename).is_file():
                return None
            if (path := store / "snapshots" / commit / filename).is_file():
                return path
        errors = require("huggingface_hub.errors", extra="models")
        try:
            if self._revision and self._is_unlisted(filename, hub, errors):
                return None
            return Path(hub.hf_hub_download(self.name, filename, revision=self._revision))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            if self._revision is None:
                cause = f"{self.name} is not a folder, and the hub gives no {filename} for it: {cause}"
            elif isinstance(error, errors.LocalEntryNotFoundError) and not self._is_absent(error):
                cause = (
                    f"the hub cannot be reached, and its cache does not say whether {self.name} has a "
                    f"{filename}: use the model once online, or if no file is missing load {self.folder}"
                )
            elif isinstance(error, errors.EntryNotFoundError):
                self._note_absent(filename)
                return None
            else:
                cause = f"the hub gives no {filename} for {self.name}: {cause}"
            raise CospanError(cause) from None

    def _is_unlisted(self, filename: str, hub: ModuleType, errors: ModuleType) -> bool:
        """Newer clients keep the list of a commit's files when they download all of it."""
        with contextlib.suppress(AttributeError, getattr(errors, "CachedRepoTreeNotFoundError", OSError)):
            return all(
                file.path != filename for file in hub.get_cached_repo_tree(self.name, revision=self._revision)
            )
        return False

    def _is_absent(self, error: Exception) -> bool:
        """A mirror's plain 404 reaches us as the cause of a failure to connect."""
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        return status == 404 and self._is_served

    @cached_property
    def _is_served(self) -> bool:
        """A mirror gives a 404 for every file of a commit that it does not have."""
        hub = require("huggingface_hub", extra="models")
        with contextlib.suppress(OSError):
            return bool(
                hub.get_hf_file_metadata(hub.hf_hub_url(self.name, "config.json", revision=self._revision))
            )
        return False

    def _note_absent(self, filename: str) -> None:
        """As the client does for the hub's own answer, but not for a mirror's. Offline use depends on it."""
        mark = self.folder.parents[1] / ".no_exist" / self.folder.name / filename
        with contextlib.suppress(OSError):  # The cache may be read-only.
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def path(self, filename: str) -> Path:
        found = self.find(filename)
        if found is None:
            raise FormatError(f"{self.name} has no {filename}")
        return found

    def text(self, filename: str) -> str | None:
        """The content of a text file, if the model has it."""
        path = self.find(filename)
        try:
            return None if path is None else path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise FormatError(f"the {filename} of {self.name} is not UTF-8: {error}") from None
        except OSError as error:
            raise self._unreadable(filename, error) from None

    def json(self, filename: str, default: Any = None) -> Any:
        """The content of a JSON file. With a `default`, the file may be absent."""
        path = self.path(filename) if default is None else self.find(filename)
        try:
            with paused_collector():  # A vocabulary has many lists, and no garbage.
                return default if path is None else json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"the {filename} of {self.name} is not JSON: {error}") from None
        except OSError as error:
            raise self._unreadable(filename, error) from None

    def options(self, filename: str, default: Mapping[str, object] | None = None) -> Config:
        return Config(self.json(filename, default), f"the {filename} of {self.name}")

    def _unreadable(self, filename: str, error: OSError) -> CospanError:
        return CospanError(f"the {filename} of {self.name} cannot be read: {error.strerror or error}")

    @cached_property
    def weights(self) -> dict[str, NDArray[Any]]:
        """Read-only views of the files by name. Making them reads the headers alone."""
        if self.find(_WEIGHTS) is not None:
            return self._tensors(_WEIGHTS)
        if self.find(_SHARD_INDEX) is None:
            raise FormatError(f"{self.name} has no {_WEIGHTS}; pickled weights are never loaded")
        homes = self.options(_SHARD_INDEX).get("weight_map", dict)
        arrays: dict[str, NDArray[Any]] = {}
        for shard in sorted({*map(str, homes.values())}):
            tensors = self._tensors(shard)
            for name in arrays.keys() & tensors.keys():
                if not np.array_equal(arrays[name], tensors[name]):
                    raise FormatError(f"{self.name} has two different {name}, one in {shard}")
            arrays |= tensors
        return arrays

    def _tensors(self, filename: str) -> dict[str, NDArray[Any]]:
        try:
            return _mapped(self.path(filename))
        except OSError as error:
            raise self._unreadable(filename, error) from None

    @property
    def types(self) -> dict[str, TensorType]:
        return {name: TensorType(as_dtype(array.dtype), array.shape) for name, array in self.weights.items()}


def _mapped(path: Path) -> dict[str, NDArray[Any]]:
    """The library checks the header, but would copy each tensor, which doubles a model's memory."""
    try:
        with safetensors.safe_open(path, "np"):
            pass
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path.name} is truncated or is not safetensors: {error}") from None
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(content[:8], "little")
    arrays = {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            dtype, (first, stop) = as_dtype(entry["dtype"].lower()).numpy, entry["data_offsets"]
            flat = np.frombuffer(content, dtype, (stop - first) // dtype.itemsize, start + first)
            arrays[name] = flat.reshape(entry["shape"])
    return arrays
