"""The arguments and results of a command, in NumPy's files."""

import contextlib
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cospan import CospanError, Diagram, FormatError, Ragged, RecordType, bf16
from cospan.api.diagram import declared_types
from cospan.check.arguments import type_of
from cospan.check.check import check, has_deferred
from cospan.check.parameters import flatten, loads
from cospan.frontend.text.document import Definition
from cospan.frontend.text.storage import TENSORS, read_tensors
from cospan.frontend.text.value_writer import CONSTANT_KEYS
from cospan.optim.runs import Run, is_checkpoint
from cospan.support.errors import suggestion
from cospan.support.files import replacing
from cospan.types.tensors import Type


def read_named(path: Path) -> dict[str, Any]:
    """The parameters in a .npz or .safetensors file, which may be a saved program or a checkpoint."""
    if path.suffix.lower() == TENSORS:
        tensors, metadata = read_tensors(path)
        if is_checkpoint(metadata):
            return Run.load(path).params
        return {key: array for key, array in tensors.items() if not key.startswith(CONSTANT_KEYS)}
    if not isinstance(found := read_file(path), dict):
        raise FormatError(f"{path} is one array; parameters come by name, in a .npz or {TENSORS} file")
    return found


def read_params(
    path: Path | None, diagram: Diagram, types: Sequence[Type], own: Mapping[str, Any]
) -> dict[str, Any]:
    """The file after `--params`. A name that is not the program's would leave other values in use."""
    if path is None:
        return {}
    found = read_named(path)
    graph = check(
        diagram.graph, declared_types(diagram, types) if types else (), {**own, **found}, tolerant=True
    ).graph
    used = {name.removeprefix("/") for name in loads(graph)}
    if not found:
        raise CospanError(f"{path} has no parameters")
    # A file that has every parameter may hold more, as PyTorch's do.
    unknown = [name for name in found if name not in used and name not in own]
    if unknown and not has_deferred(graph) and not (used and used <= found.keys()):
        more = f" and {len(unknown) - 1} more" if unknown[1:] else ""
        hint = suggestion(unknown[0], used - found.keys())
        raise CospanError(
            f"{path} has the parameter {unknown[0]!r}{more}, which the program does not use{hint}"
        )
    return found


def read_file(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            found = np.load(file, allow_pickle=False)
            return dict(found) if isinstance(found, Mapping) else found
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise FormatError(f"{path} is not a whole .npy or .npz file of numbers") from None


def _argument(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    if text.startswith("-"):
        raise CospanError(f"there is no option {text}")
    return read_file(Path(text))


def _boundary(diagram: Diagram) -> tuple[list[str | None], list[str | None]]:
    """The user's names of the inputs and of the outputs."""
    graph = Definition.meaning(diagram.graph).body
    name = graph.wire_names.get
    return list(map(name, graph.inputs)), list(map(name, graph.outputs))


def _is_ragged(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"values", "offsets"}


def read_arguments(diagram: Diagram, texts: list[str]) -> list[Any]:
    args = list(map(_argument, texts))
    if len(args) == 1 and isinstance(args[0], dict) and not _is_one_argument(diagram, args[0]):
        args = _spread(args[0], _boundary(diagram)[0], texts[0])
    if len(args) != diagram.inputs:
        count = f"{diagram.inputs} input{'s' * (diagram.inputs != 1)}"
        raise CospanError(f"the program takes {count}, but is given {len(args)}")
    return [Ragged(arg["values"], arg["offsets"]) if _is_ragged(arg) else arg for arg in args]


def _is_one_argument(diagram: Diagram, arrays: dict[str, Any]) -> bool:
    """Whether a lone .npz file is a record or a ragged array, and not a list of arguments."""
    declared = Definition.meaning(diagram.graph).declared or [None]
    return diagram.inputs == 1 and (len(arrays) != 1 or isinstance(declared[0], RecordType))


def _spread(arrays: dict[str, Any], names: list[str | None], source: str) -> list[Any]:
    for keys in (names, [f"arr_{position}" for position in range(len(names))]):
        if arrays.keys() == set(keys):
            return [arrays[str(key)] for key in keys]
    if len(names) > 1 and all(names):
        wanted = ", ".join(map(str, names))
        raise CospanError(f"the inputs are {wanted}, but {source} has {', '.join(arrays) or 'no arrays'}")
    return list(arrays.values())


def named_results(diagram: Diagram, results: Any) -> dict[str, Any]:
    """By the names of the outputs if each has its own, and else numbered as `np.savez` numbers them."""
    names = _boundary(diagram)[1]
    if not all(names) or len(set(names)) < len(names):
        names = [f"arr_{position}" for position in range(len(names))]
    if diagram.outputs != 1:
        return flatten(dict(zip(names, results)))
    return flatten(results if isinstance(results, dict) else {names[0]: results})


def show(results: dict[str, Any]) -> None:
    for name, value in results.items():
        is_ragged = isinstance(value, Ragged)
        if len(results) > 1:
            print(f"{name}: {f'{len(value.offsets) - 1} rows' if is_ragged else type_of(value)}")
        print(*(value.rows() if is_ragged else [value]), sep="\n")


def require_room(path: Path, diagram: Diagram) -> None:
    """Refuses, before the work is done, a file that cannot hold the results."""
    if path.suffix not in (".npy", ".npz"):
        raise CospanError(f"cannot write results to {path}: the name must end in .npy or .npz")
    if path.suffix == ".npy" and diagram.outputs != 1:
        raise CospanError(f"the program has {diagram.outputs} results, and {path} holds one: use .npz")


def write(path: Path, results: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    for name, value in results.items():
        if isinstance(value, Ragged):
            prefix = f"{name}." if len(results) > 1 else ""
            arrays |= {f"{prefix}values": _storable(value.values), f"{prefix}offsets": value.offsets}
        else:
            arrays[name] = _storable(value)
    if path.suffix == ".npy" and len(arrays) != 1:
        raise CospanError(f"the result has {len(arrays)} arrays, and {path} holds one: use .npz")
    with replacing(path) as temporary:
        if path.suffix == ".npy":
            np.save(temporary, *arrays.values())
        else:
            with zipfile.ZipFile(temporary, "w") as archive:  # np.savez refuses a result named "file".
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)


def _storable(value: Any) -> Any:
    """NumPy's files have no bf16, and every such value is an f32."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == bf16.numpy else array
