"""An exported program as the importer reads it, whether it came from a module or from a file."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, TypeAlias

import torch
from torch._guards import detect_fake_mode
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from cospan.interop.pytorch.expressions import assume
from cospan.interop.pytorch.sizes import Sizes, is_about_one
from cospan.support.errors import FormatError

Tree: TypeAlias = "int | list[Tree] | dict[str, Tree] | None"
"""Nested arguments or results. A number is a tensor's place among the flat ones, and None is left out."""

Port: TypeAlias = "int | dict[str, Port]"
"""What one wire carries: a tensor, or a record."""


@dataclass
class Program:
    """Each placeholder of the graph has a fake tensor or a constant as its `val`."""

    name: str | None
    graph: torch.fx.Graph
    stored: dict[str, str]
    """For the placeholders that are not the user's inputs, their paths in `state` or in `constants`."""
    state: dict[str, torch.Tensor]
    constants: dict[str, torch.Tensor]
    buffers: Collection[str]
    inputs: dict[str, Tree]
    results: list[int]
    """The places of the user's outputs among those of the graph."""
    outputs: Tree
    written: list[str] = field(default_factory=list)
    """The buffers and parameters to which the graph gives new values."""
    prefix: str = ""
    """What the paths of modules start with, and the user's do not."""
    cumulative: Collection[str] = ()
    """The batch norms with no momentum. Their graph has a 0 for it."""

    @property
    def placeholders(self) -> list[torch.fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def arguments(self) -> list[Any]:
        """The values of the user's inputs, flat."""
        return [node.meta.get("val") for node in self.placeholders if node.name not in self.stored]

    @property
    def environment(self) -> Any:
        mode = detect_fake_mode(self.arguments)
        return mode and mode.shape_env

    def guards(self) -> set[str]:
        """What the module's own code took for granted of the sizes."""
        sizes = Sizes(self.environment, getattr(self.environment, "backed_var_to_val", {}))
        return {str(claim) for claim, is_torchs in sizes.guards() if not (is_torchs or is_about_one(claim))}

    def assume(self, guards: Sequence[str]) -> None:
        """Takes on guards, which torch writes as Python on the arguments by name."""
        flat = self.arguments
        named = mapped(self.inputs, flat.__getitem__)
        starred = [value for name, value in named.items() if re.fullmatch(r"args_\d+", name)]
        for guard in guards:
            assume(guard, {"flat_args": flat, "args": starred, "kwargs": named} | named)


def tree_of(value: Any, leaf: Callable[[Any], int | None]) -> Tree:
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(name): tree_of(part, leaf) for name, part in value.items()}
    return [tree_of(part, leaf) for part in value] if isinstance(value, tuple | list) else leaf(value)


def mapped(tree: Tree | Port, function: Callable[[int], Any]) -> Any:
    if isinstance(tree, dict):
        return {name: mapped(part, function) for name, part in tree.items()}
    if isinstance(tree, list):
        return [mapped(part, function) for part in tree]
    return None if tree is None else function(tree)


def ports(name: str, tree: Tree) -> Iterator[tuple[str, Port]]:
    """A tuple is a wire for each part. Inside a dict, it is a record whose fields are 0, 1 and so on."""
    if isinstance(tree, list):
        for place, part in enumerate(tree):
            yield from ports(f"{name}_{place}", part)
    elif (port := _port(tree)) is not None:
        yield name, port


def _port(tree: Tree) -> Port | None:
    if tree is None or isinstance(tree, int):
        return tree
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {str(name): port for name, part in parts if (port := _port(part)) is not None} or None


def by_name(names: Sequence[str], args: Sequence[Tree], keywords: Mapping[str, Tree]) -> dict[str, Tree]:
    spare = (f"input_{place}" for place in count(len(names)))
    return dict(zip(chain(names, spare), args)) | dict(keywords)


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def of_exported(exported: torch.export.ExportedProgram) -> Program:
    signature, stored = exported.graph_signature, {}
    for spec in signature.input_specs:
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            stored[spec.arg.name] = spec.target
        elif spec.kind != InputKind.USER_INPUT:
            raise FormatError(f"the program has the input {spec.arg.name!r}, which is not a tensor")
    call = exported.module_call_graph[0].signature
    args, keywords = _numbered(call.in_spec)
    kinds = [spec.kind for spec in signature.output_specs]
    changes = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    return Program(
        name=None,
        graph=exported.graph,
        stored=stored,
        state=dict(exported.state_dict),
        constants=dict(exported.constants),
        buffers=signature.buffers,
        inputs=by_name(call.forward_arg_names or (), args, keywords),
        results=[place for place, kind in enumerate(kinds) if kind == OutputKind.USER_OUTPUT],
        outputs=_numbered(call.out_spec),
        written=[spec.target for spec in signature.output_specs if spec.kind in changes],
    )


def _numbered(spec: Any) -> Any:
    return tree_of(pytree.tree_unflatten(range(spec.num_leaves), spec), lambda place: place)
