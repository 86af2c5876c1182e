"""Writing a model's weights as a folder that transformers loads."""

import json
import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from cospan import CheckError, CospanError, Diagram, TensorType
from cospan.check.check import check
from cospan.ir.program import Node, Program
from cospan.models.checkpoint import Checkpoint
from cospan.models.config import Config
from cospan.models.pretrained import Weights
from cospan.models.registry import FAMILIES
from cospan.nn import merge_lora
from cospan.pipeline import opened
from cospan.support.files import replacing, write_atomically

_COMPANIONS = """
    generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    chat_template.jinja vocab.json merges.txt
"""


class Architecture(NamedTuple):
    """What a config can express: one diagram. `names` are those of its parameters in a checkpoint."""

    checkpoint: Checkpoint
    config: Config
    diagram: Diagram
    names: Mapping[str, str]


def save(
    architecture: Architecture,
    diagram: Diagram,
    params: Weights,
    types: Sequence[TensorType],
    folder: str | os.PathLike[str],
) -> None:
    checkpoint, config, original, names = architecture
    with suppress(CospanError):  # Most models have no adapter.
        diagram, params = merge_lora(diagram, params)
    if packed := [path for path, array in params.items() if array.dtype == np.uint8]:
        raise CospanError(f"transformers does not read quantised weights, as {packed[0]} is: use cs.save")
    ours = opened(check(diagram.graph, types, params))
    if len(_weights(ours)) == len(names) + 1:  # An adapter on a tied table or head has made them two.
        build = FAMILIES[config.get("model_type", str)]
        config = Config({**config.options, **build(config).untied}, config.source)
        original = build(config).diagram
    sources = _sources(config, original, ours, params, types)
    arrays = {names.get(path, path): np.asarray(params[own], order="C") for path, own in sources.items()}
    dtypes = {array.dtype.name for array in arrays.values()}
    options = {name: value for name, value in config.options.items() if name != "torch_dtype"}
    options["dtype"] = dtypes.pop() if len(dtypes) == 1 else "float32"  # transformers loads in this one.
    found = {name: checkpoint.find(name) for name in _COMPANIONS.split()}
    files = {name: path.read_bytes() for name, path in found.items() if path}
    files["config.json"] = json.dumps(options, indent=2).encode()

    target = Path(folder).expanduser()
    if stale := [name for name in found if name not in files and (target / name).exists()]:
        raise CospanError(f"{target} holds the {stale[0]} of another model: save to a new folder")
    target.mkdir(parents=True, exist_ok=True)
    with replacing(target / "model.safetensors") as temporary:
        safetensors.numpy.save_file(arrays, temporary, {"format": "pt"})
    for name, content in files.items():
        write_atomically(target / name, content)


def _weights(program: Program) -> list[str]:
    """The paths of its parameters, in the order of their first use."""
    paths = {node.outputs[0]: node.op["path"] for node in program.steps if node.op.kind == "load"}
    used = (paths[wire].removeprefix("/") for node in program.steps for wire in node.inputs if wire in paths)
    return list(dict.fromkeys(used))


def _sources(
    config: Config, original: Diagram, program: Program, params: Weights, types: Sequence[TensorType]
) -> dict[str, str]:
    """For each weight of the architecture, ours. An edit that leaves the same operations on them is none."""
    kind, hint = config.get("model_type", str), "cs.save keeps any diagram"
    wanted, given = _weights(opened(check(original.graph, types))), _weights(program)
    is_renamed = len(wanted) == len(given) and set(wanted) != set(given)
    sources = dict(zip(wanted, given if is_renamed else wanted))
    numbers: dict[Hashable, int] = {}
    try:
        weights = {path: params[own] for path, own in sources.items() if own in params}
        theirs = _numbered(opened(check(original.graph, types, weights)), numbers, sources)[0]
    except CheckError as error:
        raise CospanError(f"the {kind} architecture cannot hold these weights; {hint}\n{error}") from None
    ours, new = _numbered(program, numbers, {})
    if ours != theirs:
        where = f", which first differs at {' / '.join((*new.path, new.op.name))}" if new else ""
        raise CospanError(f"the {kind} architecture cannot express this edit{where}; {hint}")
    return sources


def _numbered(
    program: Program, numbers: dict[Hashable, int], renamed: Mapping[str, str]
) -> tuple[tuple[int, ...], Node | None]:
    """Value numbering: those of the outputs, and the first node that computes something new."""
    values, new = {wire: -1 - port for port, wire in enumerate(program.inputs)}, None
    for node in program.steps:
        bodies = tuple(_numbered(body, numbers, renamed)[0] for body in node.bodies)
        path = node.op["path"].removeprefix("/") if node.op.kind == "load" else None
        what = node.op if path is None else renamed.get(path, path)
        for port, wire in enumerate(node.outputs):
            key = what, bodies, port, *(values[operand] for operand in node.inputs)
            if new is None and key not in numbers and node.inputs:
                new = node
            values[wire] = numbers.setdefault(key, len(numbers))
    return tuple(values[wire] for wire in program.outputs), new
