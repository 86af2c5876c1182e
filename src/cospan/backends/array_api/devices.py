"""Finding the framework whose compiler serves a device such as "cuda"."""

import importlib.util
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from cospan.backends.array_api.library import Library, NoDevice
from cospan.ir.program import Program
from cospan.support.errors import CospanError

_NAME = re.compile(r"(?:(?P<framework>jax|torch):(?P<any>[a-z]+)|cuda)(?::(?P<index>\d{1,4}))?")
_INSTALL = {"jax": 'pip install "jax[cuda12]"', "torch": "pip install torch array-api-compat"}


class Compiler(Protocol):
    """A framework's compiler, for one device."""

    library: Library

    def scope(self) -> AbstractContextManager[Any]:
        """Arrays are made, and compiled functions called, in this."""

    def compiled(self, function: Callable[..., Any], program: Program) -> Callable[..., Any]:
        """`function(state, params, inputs, sizes)`. It may write over the state, and `sizes` is a tuple."""


def _compiler(framework: str, kind: str, index: int) -> Compiler:
    """Importing a framework takes seconds, so only the one that is asked for is imported."""
    if framework == "jax":
        from cospan.backends.array_api.jax_compiler import JaxCompiler

        return JaxCompiler(kind, index)
    from cospan.backends.array_api.torch_compiler import TorchCompiler

    return TorchCompiler(kind, index)


def compiler_for(device: object) -> Compiler:
    """JAX is asked first: it compiles sooner, stages loops, and writes the state in place."""
    parts = _NAME.fullmatch(str(device))  # A `torch.device` prints as its name.
    if parts is None:
        examples = '"cpu", "cuda", "cuda:1", or a framework and its device, as in "torch:cuda" or "jax:cpu"'
        raise CospanError(f"a device is {examples}; not {device!r:.80}")
    kind, index, reasons = parts["any"] or "cuda", int(parts["index"] or 0), []
    for framework in [parts["framework"]] if parts["framework"] else ["jax", "torch"]:
        if importlib.util.find_spec(framework) is None:
            reasons.append(f"{framework} is not installed ({_INSTALL[framework]})")
            continue
        try:
            return _compiler(framework, kind, index)
        except NoDevice as reason:
            reasons.append(str(reason))
    missing = "no GPU" if kind == "cuda" else "no device"
    raise CospanError(f"{missing} was found for {device!r}: {', and '.join(reasons)}")
