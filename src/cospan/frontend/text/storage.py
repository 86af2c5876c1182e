"""A document in a file: plain text, or safetensors with the text in its metadata."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.frontend.text.arrays import TOO_LONG
from cospan.frontend.text.document import Document
from cospan.frontend.text.limits import MAX_CHARACTERS
from cospan.frontend.text.reader import read
from cospan.frontend.text.value_writer import CONSTANT_KEYS
from cospan.frontend.text.writer import write
from cospan.support.errors import CheckError, FormatError
from cospan.support.files import replacing, write_atomically
from cospan.types.tensors import as_dtype

TEXT, TENSORS = ".cospan", ".safetensors"

_TEXT_KEY = "cospan"
_COMPLEX_KEY = "cospan.complex:"
"""With the name of a tensor: safetensors lacks c128, so its last axis, of 2, holds the parts."""
_LENGTH_BYTES = 8


def store(document: Document, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == TEXT:
        write_atomically(path, write(document).encode())
    elif suffix == TENSORS:
        _store_tensors(document, path)
    else:
        raise FormatError(f"cannot save to {path}: the name must end in {TEXT} or {TENSORS}")


def fetch(path: Path) -> Document:
    return _fetch_tensors(path) if path.suffix.lower() == TENSORS else _fetch_text(path)


def _store_tensors(document: Document, path: Path) -> None:
    from safetensors import SafetensorError

    for name in document.params:
        if name.startswith(CONSTANT_KEYS) or name == "__metadata__":
            raise FormatError(f"cannot save the parameter {name!r}: the format keeps that path")
    constants: dict[str, NDArray[Any]] = {}
    text = write(Document(document.graph, document.name), constants)
    with replacing(path) as temporary:
        try:
            write_tensors(document.params | constants, temporary, {_TEXT_KEY: text})
        except (SafetensorError, UnicodeError) as error:
            raise FormatError(f"cannot save to {path}: {error}") from None


def _fetch_text(path: Path) -> Document:
    with path.open(encoding="utf-8") as file:
        try:
            text = file.read(MAX_CHARACTERS + 1)
        except UnicodeDecodeError as error:
            if error.reason == "unexpected end of data":
                raise FormatError(f"{path} is truncated: it ends inside a character") from None
            hint = "; read ONNX with cs.from_onnx" if path.suffix.lower() == ".onnx" else ""
            raise FormatError(f"{path} is not a cospan program: it is not UTF-8 text{hint}") from None
    if len(text) > MAX_CHARACTERS:
        raise FormatError(f"{path} is too long: {TOO_LONG}")
    return read(text, str(path))


def _fetch_tensors(path: Path) -> Document:
    tensors, metadata = read_tensors(path)
    if _TEXT_KEY not in metadata:
        raise FormatError(
            f"{path} is not a cospan program: it has tensors and no diagram;"
            " read weights alone with safetensors.numpy.load_file"
        )
    document = read(metadata[_TEXT_KEY], f"the text in {path}", tensors)
    params = {key: array for key, array in tensors.items() if not key.startswith(CONSTANT_KEYS)}
    return Document(document.graph, document.name, document.params | params)


def write_tensors(tensors: dict[str, NDArray[Any]], path: Path, metadata: dict[str, str]) -> None:
    from safetensors.numpy import save_file

    pairs = {key: np.stack([z.real, z.imag], -1) for key, z in tensors.items() if z.dtype.kind == "c"}
    marks = {_COMPLEX_KEY + key: "pairs" for key in pairs}
    save_file(tensors | {key: np.ascontiguousarray(x) for key, x in pairs.items()}, path, metadata | marks)


def read_tensors(path: Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    import ml_dtypes  # noqa: F401 (safetensors asks NumPy for bfloat16 by name)
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as raw:
        start = raw.read(_LENGTH_BYTES + 1)
    try:
        with safe_open(path, "numpy") as file:
            keys, metadata = file.keys(), file.metadata() or {}
            return {key: _tensor(file, key, path, _COMPLEX_KEY + key in metadata) for key in keys}, metadata
    except SafetensorError as error:
        if start[_LENGTH_BYTES:] not in (b"", b"{"):
            raise FormatError(f"{path} is not a safetensors file") from None
        raise FormatError(f"{path} is truncated or damaged: {error}") from None


def _tensor(file: Any, key: str, path: Path, is_complex: bool) -> NDArray[Any]:
    try:
        array: NDArray[Any] = file.get_tensor(key)
        as_dtype(array.dtype)
    except (TypeError, AttributeError, ValueError, CheckError):
        found = file.get_slice(key)
        kind = f"{found.get_dtype()}{found.get_shape()!s:.80}"
        raise FormatError(f"{path} has the tensor {key!r:.80} as {kind}, which cospan cannot hold") from None
    if is_complex and (array.shape[-1:] != (2,) or array.dtype not in (np.float32, np.float64)):
        raise FormatError(f"{path} marks the tensor {key!r:.80} as complex, but it is not pairs of floats")
    return array.view(np.result_type(array, np.complex64))[..., 0] if is_complex else array
