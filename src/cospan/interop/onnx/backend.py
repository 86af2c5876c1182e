"""The onnx package's backend interface, through which its test suite runs models."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from cospan.check.arguments import as_array, type_of
from cospan.interop.onnx.importing.model import Importer, NeedsValues
from cospan.interop.onnx.importing.table import NEWEST_OPSET
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, CospanError

_MAX_VERSIONS = 16


class Prepared(base.BackendRep):  # type: ignore[misc]
    """A model that is imported for each set of argument types that it meets.

    An input that decides a shape is taken as a constant, so each of its values has a diagram of its own.
    """

    def __init__(self, model: onnx.ModelProto, compile: bool) -> None:
        self._importer, self._compile = Importer(model), compile
        self._names = [value.name for value in self._importer.inputs]
        self._outputs = base.namedtupledict("Outputs", [value.name for value in self._importer.graph.output])
        self._static: set[str] = set()
        self._versions: BoundedCache[Hashable, Callable[..., Any]] = BoundedCache(_MAX_VERSIONS)

    def run(self, inputs: Any, **options: object) -> tuple[Any, ...]:
        """The outputs, by position and by name, for inputs in a list or a dict."""
        arrays = self._named(inputs)
        while True:
            constants = {
                name: x for name, x in arrays.items() if name in self._static or name not in self._names
            }
            args = [arrays[name] for name in self._names if name not in constants]
            try:
                results = self._version(args, constants)(*args)
            except NeedsValues as error:
                if self._static.issuperset(error.inputs):
                    raise
                self._static.update(error.inputs)
            else:
                outputs: tuple[Any, ...] = self._outputs(
                    *(results if isinstance(results, tuple) else [results])
                )
                return outputs

    def _named(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(inputs) != len(self._names):
                raise CheckError(f"the model has the inputs {self._names}, but gets {len(inputs)}")
            inputs = dict(zip(self._names, inputs))
        for name in self._names:
            if name not in inputs:
                raise CheckError(f"the input {name!r} is missing")
        return {name: as_array(value) for name, value in inputs.items()}

    def _version(self, args: list[Any], constants: dict[str, Any]) -> Any:
        types = tuple(map(type_of, args))
        key = types, *((name, type_of(x), x.tobytes()) for name, x in constants.items())
        if key not in self._versions:
            diagram, params = self._importer.diagram(types, constants)
            self._versions[key] = (
                diagram.compile(params=params) if self._compile else lambda *xs: diagram(*xs, params=params)
            )
        return self._versions[key]


class Backend(base.Backend):  # type: ignore[misc]
    """Runs models in the interpreter, or with `compile=True` as native code."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: object) -> bool:
        """Whether cospan has each of the model's operators, attributes and element types."""
        try:
            cls.prepare(model, device)
        except CospanError:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto, device: str = "CPU", compile: bool = False, **options: object
    ) -> Prepared:
        if not cls.supports_device(device):
            raise CospanError(f"this backend runs on the device 'CPU', not {device!r}")
        return Prepared(model, compile)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: object,
    ) -> tuple[Any, ...]:
        """`inputs` has a value for each input of the node that has a name."""
        names = [name for name in node.input if name]
        arrays = dict(inputs if isinstance(inputs, Mapping) else zip(names, map(np.asarray, inputs)))
        helper = onnx.helper
        takes = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        gives = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = options.pop("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, takes, gives)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.prepare(model, device, bool(options.get("compile"))).run(arrays)
