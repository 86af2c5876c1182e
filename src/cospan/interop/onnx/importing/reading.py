"""Reading a model's file, and its tensors from it or from the files beside it."""

import math
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from numpy.typing import NDArray

from cospan.backends.onnx.boundary import DTYPE_OF_CODE
from cospan.support.errors import FormatError

_LFS_POINTER = b"version https://git-lfs"
_UNREAD = ("doc_string", "metadata_props", "value_info")


def read_model(source: object) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and its file if it has one."""
    if isinstance(source, onnx.ModelProto):
        model, path = source, None
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        data = path.read_bytes()
        if data.startswith(_LFS_POINTER):
            raise FormatError(f"{path.name} is a Git LFS pointer: fetch the model with git lfs pull")
        try:
            model = onnx.ModelProto.FromString(data)
        except DecodeError:
            raise FormatError(f"{path.name} is not an ONNX model, or is cut short") from None
    else:
        raise FormatError(f"from_onnx needs a path or an onnx.ModelProto, not {type(source).__name__}")
    if not model.HasField("graph") or not model.opset_import:
        lacks = "opset" if model.HasField("graph") else "graph"
        raise FormatError(f"{path.name if path else 'this'} is not an ONNX model: it has no {lacks}")
    if not _has_valid_text(model):
        raise FormatError(f"{path.name if path else 'the model'} is damaged: a name is not UTF-8")
    return model, path


@cache
def _fields(descriptor: Any) -> tuple[list[str], list[str]]:
    """The names of the fields that hold text, and of those that hold messages."""
    fields = [field for field in descriptor.fields if field.name not in _UNREAD]
    texts = [field.name for field in fields if field.type == field.TYPE_STRING]
    return texts, [field.name for field in fields if field.type == field.TYPE_MESSAGE]


def _has_valid_text(model: onnx.ModelProto) -> bool:
    """protobuf gives bytes for text that it cannot decode."""
    pending = [model]
    while pending:
        message = pending.pop()
        texts, parts = _fields(message.DESCRIPTOR)
        for name in texts:
            value = getattr(message, name)
            if not isinstance(value, str) and not all(isinstance(each, str) for each in value):
                return False
        for name in parts:
            value = getattr(message, name)
            pending += [value] * message.HasField(name) if isinstance(value, Message) else value
    return True


def read_tensor(tensor: onnx.TensorProto, model_path: Path | None) -> NDArray[Any]:
    if any(size < 0 for size in tensor.dims):
        raise FormatError(f"the tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _external(tensor, model_path)
        array: NDArray[Any] = onnx.numpy_helper.to_array(tensor)
    except (ValueError, OSError) as error:
        raise FormatError(f"the tensor {tensor.name!r} cannot be read: {error}") from None
    return array


def _external(tensor: onnx.TensorProto, model_path: Path | None) -> NDArray[Any]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model_path is None:
        raise ValueError(f"it is in the file {location!r}, so give the model by its path")
    path = (model_path.parent / location).resolve()
    # In a download cache the model and its data are both links into one other folder.
    inside = path.is_relative_to(model_path.parent.resolve()) or path.parent == model_path.resolve().parent
    if Path(location).is_absolute() or ".." in Path(location).parts or not inside:
        raise ValueError(f"its file {location!r} is outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its file {location!r} is not in the model's folder")
    dtype, count = DTYPE_OF_CODE[tensor.data_type].numpy, math.prod(tensor.dims)
    offset, length = int(entries.get("offset", 0)), count * dtype.itemsize
    if int(entries.get("length", length)) != length or not 0 <= offset <= path.stat().st_size - length:
        raise ValueError(f"{location!r} does not hold its {length} bytes from {offset} on")
    return np.fromfile(path, np.uint8, length, offset=offset).view(dtype).reshape(tensor.dims)
