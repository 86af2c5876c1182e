"""The metadata and the tensors of a GGUF file, which stays mapped into memory."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan import CospanError, FormatError
from cospan.support.extras import require

_gguf = require("gguf", extra="models")
_Kind = _gguf.GGUFValueType
_LENGTH = struct.Struct("<Q")


class _Reader(_gguf.GGUFReader):  # type: ignore[misc, name-defined]
    """The package's reader makes two arrays for each word of a vocabulary, which takes many seconds and
    hundreds of megabytes, and it reads on past the end of a file. This one does neither."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: str | None = None) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends too soon")
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        return np.asarray(super()._get(offset, dtype, count, override_order))

    def _get_field_parts(self, start: int, raw_type: int) -> Any:
        if raw_type != _Kind.ARRAY:
            return super()._get_field_parts(start, raw_type)
        kind, count = _Kind(self._get(start, np.uint32)[0]), int(self._get(start + 4, np.uint64)[0])
        if kind != _Kind.STRING:
            items = self._get(start + 12, self.gguf_scalar_to_np[kind], count)
        else:
            content, size = self.data.data[start + 12 :], 0
            for _ in range(count):
                size += _LENGTH.size + _LENGTH.unpack_from(content, size)[0]
            items = self._get(start + 12, np.uint8, size)
        return 12 + items.nbytes, [items], [0], [_Kind.ARRAY, kind]


def _strings(items: NDArray[np.uint8]) -> list[str]:
    content, texts, end = items.tobytes(), [], 0
    while end < len(content):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(content, end)[0]
        texts.append(content[start:end].decode(errors="replace"))
    return texts


class File:
    """`tensors` has the name of each one's type, and its array, which is of bytes unless NumPy has that."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with np.errstate(all="raise"):
                reader = _Reader(path)
        except OSError as error:
            raise CospanError(f"{path} cannot be read: {error.strerror or error}") from None
        except (ValueError, LookupError, ArithmeticError, struct.error) as error:
            raise FormatError(f"{path} is truncated or is not GGUF: {error}") from None
        self._fields = reader.fields
        self.tensors = {tensor.name: (tensor.tensor_type.name, tensor.data) for tensor in reader.tensors}

    def section(self, prefix: str) -> dict[str, Any]:
        """The metadata whose keys start so, by the rest of their keys."""
        return {key.removeprefix(prefix): self.value(key) for key in self._fields if key.startswith(prefix)}

    def value(self, key: str) -> Any:
        if (field := self._fields.get(key)) is None:
            return None
        last = field.parts[-1]
        if field.types[0] == _Kind.ARRAY:
            return _strings(last) if field.types[1] == _Kind.STRING else last.tolist()
        return last.tobytes().decode(errors="replace") if field.types[0] == _Kind.STRING else last.item()

    def unpacked(self, name: str) -> NDArray[np.float32]:
        kind, array = self.tensors[name]
        try:
            return np.asarray(_gguf.dequantize(array, _gguf.GGMLQuantizationType[kind]))
        except NotImplementedError:
            raise CospanError(
                f"{name} in {self.path} is {kind}, which the gguf package cannot unpack"
            ) from None
