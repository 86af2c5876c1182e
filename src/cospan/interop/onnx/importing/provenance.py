"""What PyTorch's exporter notes of where each node came from: its modules, and the weights that it was given.

The exporter's optimiser stores weights transposed under new names, merges equal ones, and folds a batch norm
into the convolution before it. The notes say what the `state_dict` called them.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

import onnx

Form = Literal["same", "transposed", "flat"]
"""What to do to an initializer to get the weight."""


def _note(holder: Any, key: str) -> str:
    found = (entry.value for entry in holder.metadata_props if entry.key == f"pkg.torch.{key}")
    return next((value for value in found if isinstance(value, str)), "")


def _call(node: onnx.NodeProto) -> tuple[str, list[str]]:
    """The ATen operator, and the text of each argument."""
    found = re.search(
        r"target=torch\.ops\.aten\.(\w+)\.\w+\]\(args = \((.*)\), kwargs", _note(node, "onnx.fx_node")
    )
    return (found[1], found[2].rstrip(",").split(", ")) if found else ("", [])


def _is_folded(node: onnx.NodeProto) -> bool:
    return node.op_type in ("Conv", "ConvTranspose", "Gemm") and "batch_norm" in _call(node)[0]


class Provenance:
    def __init__(self, graph: onnx.GraphProto) -> None:
        signature = _note(graph, "export.ExportedProgram.graph_signature")
        self.targets = dict(
            re.findall(r"^(\w+): (?:PARAMETER|BUFFER) target='([^']+)'", signature, re.MULTILINE)
        )
        self.paths = set(self.targets.values())
        self.buffers = set(re.findall(r"^\w+: (?:BUFFER|CONSTANT_TENSOR) target='([^']+)'", signature, re.M))

    def modules(self, node: onnx.NodeProto) -> list[str] | None:
        """The names of the modules around a node, each as its parent knows it."""
        if not (scopes := _note(node, "onnx.name_scopes")):
            return None
        paths = re.findall(r"'([^']*)'", scopes)[:-1]
        if _is_folded(node) and node.input[1] in self.paths:
            owner = node.input[1].rpartition(".")[0]
            paths = [*(path for path in paths if owner.startswith(f"{path}.")), owner]
        return [path.removeprefix(f"{outer}.") for outer, path in zip(["", *paths], paths)]

    def weights(self, node: onnx.NodeProto) -> Iterator[tuple[int, str, Form]]:
        """The inputs that are weights if they are initializers: each port, with the weight's path."""
        kind, args = _call(node)
        given = [self.targets.get(arg.removeprefix("%")) for arg in args] + [None] * 4
        uses: list[tuple[int, str | None, Form]]
        if _is_folded(node):
            is_named = node.input[1] in self.paths and node.input[1].endswith("weight")
            uses = [(2, node.input[1].removesuffix("weight") + "bias", "same")] if is_named else []
        elif kind == "linear" and node.op_type in ("MatMul", "Gemm", "Add"):
            is_turned = not any(each.name == "transB" and each.i for each in node.attribute)
            weight: tuple[str | None, Form] = given[1], "transposed" if is_turned else "same"
            uses = [(1, given[2], "same")] if node.op_type == "Add" else [(1, *weight), (2, given[2], "same")]
        elif kind == "group_norm" and node.op_type in ("Mul", "Add"):
            uses = [(1, given[2 if node.op_type == "Mul" else 3], "flat")]
        else:
            ports, paths = (
                [k for k, name in enumerate(node.input) if name in self.paths],
                list(filter(None, given)),
            )
            uses = [(port, path, "same") for port, path in zip(ports, paths) if len(ports) == len(paths)]
        return ((port, path, form) for port, path, form in uses if path and port < len(node.input))
