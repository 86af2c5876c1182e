"""One graph for what a module does as it evaluates and as it trains.

The two exports are aligned as `diff` would align them. A node of only one is marked with its mode, and where
a node of both reads different values, it reads `either` of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from cospan.interop.pytorch.program import Program
from cospan.interop.pytorch.table import named_arguments

MODE = "cospan_trains"
"""In a node's `meta`: True if it runs only in training, and False if only in evaluation."""

UPDATES = "cospan_updates"
"""In the `meta` of a batch norm: whether the module tells it to train."""

_ATTENTION = "scaled_dot_product_attention"
_FLAGS = dict.fromkeys(("dropout", "dropout_", "feature_dropout", "feature_dropout_"), "train")
_FLAGS |= dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "train")
_FLAGS |= {"batch_norm": "training", _ATTENTION: "dropout_p"}
"""The argument that tells an operator to train, where its box knows both modes."""


class TrainingRate(float):
    """The dropout of an attention that has none as it evaluates."""


def either(evaluating: object, training: object) -> None:
    """The target of the nodes that choose."""


def _arguments(node: Node) -> dict[str, Any]:
    if isinstance(node.target, torch._ops.OpOverload):
        return named_arguments(node.target, node.args, node.kwargs)
    return {**{str(place): value for place, value in enumerate(node.args)}, **node.kwargs}


def _flag(node: Node) -> str | None:
    return _FLAGS.get(getattr(node.target, "_opname", ""))


def _described(value: Any) -> str:
    """Both exports give a dim the same symbol."""
    value = value.meta.get("val") if isinstance(value, Node) else value
    shown = map_aggregate(value, lambda x: (x.dtype, x.shape) if isinstance(x, torch.Tensor) else x)
    return str(shown)


def _modules(node: Node) -> list[str]:
    return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def _key(node: Node) -> Hashable:
    given = [value for name, value in _arguments(node).items() if name != _flag(node)]
    return node.op, node.target, *_modules(node), str(map_arg(given, _described))


def _is_tensor(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, torch.Tensor)


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg(list(_arguments(node).values()), found.append)
    return found


class _Merger:
    def __init__(self, evaluating: Program, training: Program) -> None:
        self.graph = Graph(evaluating.graph.owning_module)
        self.new: dict[Node, Any] = {}
        self.choices: dict[tuple[Any, Any], Node] = {}
        inputs = iter([node for node in evaluating.placeholders if node.name not in evaluating.stored])
        stored = {evaluating.stored.get(node.name): node for node in evaluating.placeholders}
        for node in evaluating.placeholders:
            self.copy(node)
        for node in training.placeholders:
            path = training.stored.get(node.name)
            if path in training.constants:  # They are numbered in the order of use, so a path says little.
                own, other = training.constants[path], evaluating.constants.get(path)
                is_same = other is not None and own.dtype == other.dtype and own.equal(other)
                self.new[node] = self.new[stored[path]] if is_same else own
            else:
                self.new[node] = self.new[next(inputs) if path is None else stored[path]]

    def copy(self, node: Node, mode: bool | None = None) -> Node:
        self.new[node] = made = self.graph.node_copy(node, self.new.__getitem__)
        made.meta[MODE] = mode
        return made

    def training(self, node: Node) -> None:
        """Its fake tensors are of the other export, so they are made again. Its assertions are left out."""
        if node.op == "get_attr":
            self.new[node] = attrgetter(node.target)(node.graph.owning_module)
        elif node.op != "output" and (node.users or node.meta.get("val") is not None):
            (made := self.copy(node, True)).meta["val"] = None
            if flag := _flag(node):
                _set(made, flag, TrainingRate(_arguments(node)[flag]) if flag == "dropout_p" else False)

    def both(self, ours: Node, theirs: Node) -> None:
        operands = iter([self.chosen(*pair) for pair in zip(_operands(ours), _operands(theirs))])
        given = map_arg(_arguments(ours), lambda _: next(operands))
        self.new[theirs] = made = self.copy(ours)
        for name, value in given.items():
            _set(made, name, value)
        made.meta[UPDATES] = _flag(ours) == "training" and _arguments(theirs)["training"]
        if _flag(ours) == "dropout_p" and not given["dropout_p"]:
            _set(made, "dropout_p", TrainingRate(_arguments(theirs)["dropout_p"]))

    def chosen(self, ours: Node, theirs: Node) -> Any:
        pair = self.new[ours], self.new.get(theirs)
        if pair[0] is pair[1] or pair[1] is None or not _is_tensor(ours):
            return pair[0]
        if pair not in self.choices:
            self.choices[pair] = self.graph.call_function(either, pair)
            own = theirs if getattr(pair[1], "meta", {}).get(MODE) else ours
            self.choices[pair].meta.update({MODE: None, "nn_module_stack": own.meta.get("nn_module_stack")})
        return self.choices[pair]


def _set(node: Node, name: str, value: Any) -> None:
    if (place := list(_arguments(node)).index(name)) < len(node.args):
        node.update_arg(place, value)
    elif value != _arguments(node)[name]:
        node.update_kwarg(name, value)


def _blocks(evaluating: Program, training: Program) -> Iterator[tuple[bool, list[Node], list[Node]]]:
    """Runs of nodes of each, and whether they are equal."""
    ours, theirs = ([n for n in each.graph.nodes if n.op != "placeholder"] for each in (evaluating, training))
    keys = list(map(_key, ours)), list(map(_key, theirs))
    for tag, a, b, c, d in SequenceMatcher(None, *keys, autojunk=False).get_opcodes():
        yield tag == "equal", ours[a:b], theirs[c:d]


def reshaping(evaluating: Program, training: Program) -> str | None:
    """The module after which layers have other shapes in training, so that each would be there twice."""

    def products(program: Program, nodes: list[Node]) -> set[tuple[object, str]]:
        reads = ((n.target, program.stored.get(x.name, "")) for n in nodes for x in n.all_input_nodes)
        return {(target, path) for target, path in reads if path in program.state}

    for is_equal, ours, theirs in _blocks(evaluating, training):
        if not is_equal and products(evaluating, ours) & products(training, theirs):
            first = next(node for node in theirs if _is_tensor(node))
            return f"{['', *_modules(first)][-1]}.".removeprefix(training.prefix).strip(".")
    return None


def results_of(program: Program) -> Hashable:
    """Their structure and their types."""
    return str(program.outputs), _key(program.graph.output_node())


def merged(evaluating: Program, training: Program) -> Program:
    """The program that evaluates, with the nodes that make it train."""
    merger = _Merger(evaluating, training)
    for is_equal, ours, theirs in _blocks(evaluating, training):
        for pair in zip(ours, theirs) if is_equal else ():
            merger.both(*pair)
        for node in () if is_equal else theirs:
            merger.training(node)
        for node in () if is_equal else ours:
            merger.copy(node, False)
    return replace(evaluating, graph=merger.graph)
