"""Reading a .pt2 file, and running nothing that it holds.

`torch.export.load` unpickles, and evaluates and compiles text from the file. This reads only its JSON and its
raw tensors, and looks operators up in a table.
"""

from __future__ import annotations

import json
import operator
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._export.serde import schema, serialize
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from cospan.interop.pytorch.expressions import evaluated
from cospan.interop.pytorch.program import Program, Tree, by_name
from cospan.interop.pytorch.translation import ON_NUMBERS
from cospan.support.errors import CospanError, FormatError

Json = Any

_FUNCTIONS = {f"{function.__module__}.{function.__name__}": function for function in ON_NUMBERS}
_STORED = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_PLAIN = ("as_int", "as_ints", "as_bool", "as_bools", "as_string", "as_strings", "as_int_lists")
_LISTS = ("as_sym_ints", "as_sym_floats", "as_sym_bools", "as_optional_tensors")
_SINGLES = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")
_MALFORMED = (
    zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, AttributeError,
    RuntimeError, AssertionError, ArithmeticError,
)  # fmt: skip


def read_archive(path: str | os.PathLike[str]) -> Program:
    try:
        with zipfile.ZipFile(path) as archive:
            return _Reader(archive).program(Path(path).stem)
    except CospanError:
        raise
    except _MALFORMED as error:
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise FormatError(f"{path} is not a program that torch.export.save wrote", details=[cause]) from None


def _only(union: Json) -> tuple[str, Json]:
    ((kind, value),) = union.items()
    return kind, value


class _Missing:
    """An operator that is not known here, which is refused where its module can be named."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self) -> None:
        raise NotImplementedError


def _operator(name: str) -> Any:
    match name.split("."):
        case ["torch", "ops", "higher_order", kind] if kind in torch._ops._higher_order_ops:
            return torch._ops._higher_order_ops[kind]
        case ["torch", "ops", space, kind, overload]:
            found = getattr(getattr(getattr(torch.ops, space), kind, None), overload, None)
            if isinstance(found, torch._ops.OpOverload):
                return found
    return _FUNCTIONS.get(name) or _Missing(name.removeprefix("torch.ops.")[:200])


class _Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        models = [name for name in archive.namelist() if re.fullmatch(r"[^/]+/models/[^/]+\.json", name)]
        if len(models) != 1:
            raise ValueError(f"it has {len(models)} exported programs")
        self.folder, self.model = models[0].partition("/")[0], Path(models[0]).stem
        self.json = json.loads(archive.read(models[0]))
        self.mode = FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)
        self.symbols: dict[str, Any] = {}

    def program(self, name: str) -> Program:
        if (version := self.json["schema_version"]["major"]) != schema.SCHEMA_VERSION[0]:
            raise ValueError(f"it has version {version} of the format, not {schema.SCHEMA_VERSION[0]}")
        if self.archive.read(f"{self.folder}/byteorder") != b"little":
            raise ValueError("its tensors are big-endian")
        module = self.json["graph_module"]
        graph = self.graph(module["graph"])
        specs = [_only(spec) for spec in module["signature"]["input_specs"]]
        stored = {}
        for node, argument, (kind, spec) in zip(graph.nodes, module["graph"]["inputs"], specs):
            if kind in _STORED:
                stored[node.name] = spec[_STORED[kind]]
            if "as_tensor" in argument:
                node.meta["val"] = self.fake(module["graph"]["tensor_values"][argument["as_tensor"]["name"]])
            elif kind == "constant_input":
                node.meta["val"] = self.argument(argument, {})
            else:
                raise FormatError(f"the program has the input {node.name!r}, which is not a tensor")
        call = module["module_call_graph"][0]["signature"]
        args, keywords = _tree(json.loads(call["in_spec"])[1], count())  # type: ignore[misc]
        outputs = [_only(spec) for spec in module["signature"]["output_specs"]]
        state, constants = self.tensors("weights"), self.tensors("constants")
        program = Program(
            name=name,
            graph=graph,
            stored=stored,
            state=state,
            constants=constants,
            buffers={spec["buffer_name"] for kind, spec in specs if kind == "buffer"},
            inputs=by_name(call.get("forward_arg_names") or (), args, keywords),  # type: ignore[arg-type]
            results=[place for place, (kind, _) in enumerate(outputs) if kind == "user_output"],
            outputs=_tree(json.loads(call["out_spec"])[1], count()),
            written=[
                spec[_STORED[kind.removesuffix("_mutation")]]
                for kind, spec in outputs
                if kind in ("buffer_mutation", "parameter_mutation")
            ],
        )
        for node in program.placeholders:
            if node.name in stored and (constants | state)[stored[node.name]].shape != node.meta["val"].shape:
                raise ValueError(f"{stored[node.name]!r} has another shape than its graph says")
        program.assume(self.json.get("guards_code", ()))
        return program

    def size(self, size: Json) -> Any:
        kind, value = _only(size)
        if kind == "as_int":
            return operator.index(value)
        text, hint = value["expr_str"], value["hint"]["as_int"]

        def hint_of(name: str) -> int:
            """Where an axis is `2*n + 1`, the file has only that length."""
            at = [evaluated(text, {}, lambda _, n=n: n) for n in (0, 1)]  # type: ignore[misc]
            return int((hint - at[0]) // (at[1] - at[0]))

        return evaluated(text, {}, lambda name: self.symbol(name, hint_of))

    def symbol(self, name: str, hint_of: Any) -> Any:
        if name not in self.symbols:
            environment, hint = self.mode.shape_env, hint_of(name)
            symbol = environment.create_symbol(
                hint, ConstantSource(f"s{len(self.symbols)}"), DimDynamic.DYNAMIC
            )
            self.symbols[name] = size = environment.create_symintnode(symbol, hint=hint)
            bounds = self.json["range_constraints"].get(name, {})
            torch._check(size >= (bounds.get("min_val") or 0))
            if bounds.get("max_val") is not None:
                torch._check(size <= bounds["max_val"])
        return self.symbols[name]

    def fake(self, meta: Json) -> torch.Tensor:
        sizes, strides = ([self.size(each) for each in meta[key]] for key in ("sizes", "strides"))
        with self.mode:
            return torch.empty_strided(sizes, strides, dtype=serialize.deserialize_scalar_type(meta["dtype"]))

    def tensors(self, kind: str) -> dict[str, torch.Tensor]:
        """Tied weights are views of one record."""
        folder = f"{self.folder}/data/{kind}"
        records: dict[str, bytearray] = {}
        found = {}
        for path, entry in json.loads(self.archive.read(f"{folder}/{self.model}_{kind}_config.json"))[
            "config"
        ].items():
            if entry["use_pickle"]:
                raise FormatError(f"{path!r:.200} is stored as a pickle, and loading that could run code")
            meta, name = entry["tensor_meta"], entry["path_name"]
            if name not in records:
                records[name] = bytearray(self.archive.read(f"{folder}/{name}"))
            dtype = serialize.deserialize_scalar_type(meta["dtype"])
            sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
            flat = (
                torch.frombuffer(records[name], dtype=dtype) if records[name] else torch.empty(0, dtype=dtype)
            )
            found[path] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        return found

    def graph(self, source: Json) -> torch.fx.Graph:
        """Only a list of nodes: no module owns it, so no code is generated from it."""
        graph, values = torch.fx.Graph(), {}
        for place, argument in enumerate(source["inputs"]):
            values[_name(argument)] = graph.placeholder(f"input_{place}")
        for entry in source["nodes"]:
            target = _operator(entry["target"])
            given = [] if isinstance(target, _Missing) else entry["inputs"]
            named = [(each["name"], self.argument(each["arg"], values)) for each in given]
            if isinstance(target, torch._ops.OpOverload):
                args, keywords = _arranged(target, dict(named))
            else:
                args, keywords = [value for _, value in named], {}
            node = graph.create_node("call_function", target, tuple(args), keywords, name="node")
            stack = entry["metadata"].get("nn_module_stack", "")
            parts = [re.split(r",(?![^(\[]*[)\]])", each) for each in stack.split(";") if each]
            node.meta["nn_module_stack"] = {key: (path, None) for key, path, *_ in parts}
            is_tuple = isinstance(target, torch._ops.HigherOrderOperator) or len(entry["outputs"]) > 1
            _bind(graph, node, entry["outputs"], is_tuple, values)
        graph.output([self.argument(each, values) for each in source["outputs"]])
        return graph

    def argument(self, argument: Json, values: Mapping[str | None, Any]) -> Any:
        kind, value = _only(argument)
        if kind in _PLAIN:
            return value
        if kind in ("as_tensor", "as_name"):
            return values[_name(argument)]
        if kind in _LISTS:
            return [self.argument(each, values) for each in value]
        if kind in _SINGLES:
            return self.argument(value, values)
        readers: dict[str, Any] = {
            "as_none": lambda _: None,
            "as_float": float,
            "as_floats": lambda each: list(map(float, each)),
            "as_tensors": lambda each: [values[tensor["name"]] for tensor in each],
            "as_scalar_type": serialize.deserialize_scalar_type,
            "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT.__getitem__,
            "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT.__getitem__,
            "as_device": lambda _: torch.device("cpu"),
            "as_graph": lambda each: self.graph(each["graph"]),
        }
        if kind not in readers:
            raise FormatError(f"the program has an argument {kind!r:.80}, which cospan does not read")
        return readers[kind](value)


def _arranged(op: Any, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Decompositions name their parameters as they like, so all that can go by position does."""
    positional = [each for each in op._schema.arguments if not each.kwarg_only]
    while positional and positional[-1].name not in named:
        positional.pop()
    return [named.pop(each.name, each.default_value) for each in positional], named


def _name(argument: Json) -> str | None:
    kind, value = _only(argument)
    if kind in _SINGLES:
        return _name(value)
    return str(value["name"]) if kind == "as_tensor" else str(value) if kind == "as_name" else None


def _bind(graph: Any, node: Any, outputs: list[Json], is_tuple: bool, values: dict[str | None, Any]) -> None:
    for place, output in enumerate(outputs):
        part = graph.call_function(operator.getitem, (node, place)) if is_tuple else node
        if "as_tensors" in output:
            _bind(graph, part, [{"as_tensor": each} for each in output["as_tensors"]], True, values)
        else:
            values[_name(output)] = part


def _tree(spec: Json, places: Iterator[int]) -> Tree:
    """A dict, a dataclass or a model's output has the names of its fields as its context."""
    if spec["type"] is None:
        return next(places)
    parts = [_tree(child, places) for child in spec["children_spec"]]
    if spec["type"] in ("builtins.tuple", "builtins.list", "collections.namedtuple"):
        return parts
    names = json.loads(spec["context"])
    names = names[0] if names and isinstance(names[0], list) else names
    return dict(zip(map(str, names), parts, strict=True))
