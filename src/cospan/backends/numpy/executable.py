"""The interpreter as a back end."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cospan.backends.backend import Backend, Options, Params
from cospan.backends.executable import Executable, Sizes
from cospan.check.arguments import Array, flat_arguments
from cospan.ir.program import Program
from cospan.types.tensors import TensorType


class Interpreted(Executable):
    """It takes its parameters with each call. A program with no dims is planned once."""

    def __init__(self, program: Program, options: Options) -> None:
        from cospan.backends.numpy.interpreter import Interpreter

        super().__init__(signature := program.signature, options.state)
        self.is_exact = not self._entry.dims
        self._planned = partial(Interpreter, program)
        self._plan = self._planned() if self.is_exact else None
        self._paths = frozenset(options.params or ())  # Among other paths, its layers may lie elsewhere.
        self._params = [(path, type.dtype.numpy, type.shape) for path, type in signature.params.items()]
        self._gives_tensors = not signature.fresh and all(
            isinstance(type, TensorType) for type in signature.outputs
        )

    def execute(self, inputs: Sequence[Array], sizes: Sizes, params: Params) -> list[Array]:
        return (self._plan or self._planned(sizes))(inputs, self._entry.bind_params(params))

    def first(self, args: Sequence[Any], params: Params) -> Any:
        """As `apply`, if it is exact, for the arguments whose types it was made for."""
        return self.repeat(args, self._entry.bind_params(params))

    def fits(self, params: Mapping[str, Any]) -> bool:
        for path, dtype, shape in self._params:
            value = params.get(path)
            if type(value) is not np.ndarray or value.dtype != dtype or value.shape != shape:
                return False
        return params.keys() == self._paths

    def repeat(self, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """As `first`, with parameters that it `fits`."""
        for arg in args:
            if type(arg) is not np.ndarray or not arg.dtype.isnative:
                args = flat_arguments(self.signature.inputs, args)
                break
        results = self._plan(args, params)  # type: ignore[misc]
        if not self._gives_tensors:
            return self._entry.results(results, {})
        return results[0] if len(results) == 1 else tuple(results)


NUMPY = Backend("NumPy", Interpreted, binds_sizes=True)
