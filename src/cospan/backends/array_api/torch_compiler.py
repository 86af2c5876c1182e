"""Getting programs through `torch.compile`."""

import types
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cospan.backends.array_api.library import Library, NoDevice
from cospan.backends.array_api.torch_library import Torch, torch
from cospan.ir.program import Program

_STAGED: "weakref.WeakValueDictionary[str, Staged]" = weakref.WeakValueDictionary()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_staged(key: str, *args: Any) -> Any:
    return _STAGED[key].function(*args)


class Staged:
    """A function on tensors that `torch.compile` traces by running it, and not by reading its bytecode.

    One that `reads_values` to choose what to do cannot be traced, so it runs outside the compiled graph.
    """

    def __init__(self, function: Callable[..., Any], reads_values: bool) -> None:
        self.function = torch.compiler.disable(function)
        self.reads_values = reads_values
        self.key = uuid.uuid4().hex  # Compiled code is guarded by this, so no two functions share any.
        _STAGED[self.key] = self

    def __call__(self, *args: Any) -> Any:
        return self.function(*args) if self.reads_values else _call_staged(self.key, *args)


def _branches(program: Program) -> bool:
    nodes = (node for node in program.steps if node.bodies)
    return any(node.op.kind != "scan" or any(map(_branches, node.bodies)) for node in nodes)


class TorchCompiler:
    """`torch.compile`, which makes a size symbolic once it has seen that size change."""

    def __init__(self, kind: str, index: int) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        counts = {"cpu": 1} | ({accelerator.type: torch.accelerator.device_count()} if accelerator else {})
        if index >= counts.get(kind, 0):
            seen = (f"{name}:{number}" for name, count in counts.items() for number in range(count))
            raise NoDevice(f"torch {torch.__version__} sees only {', '.join(seen)}")
        self.library: Library = Torch(torch.device(kind, None if kind == "cpu" else index))

    @contextmanager
    def scope(self) -> Iterator[None]:
        with torch.no_grad(), self.library.scope():
            yield

    def compiled(self, function: Callable[..., Any], program: Program) -> Callable[..., Any]:
        if _branches(program):
            return function
        staged = Staged(function, reads_values=False)

        def call(*args: Any) -> Any:
            return staged(*args)

        # torch limits how often one code object is compiled, so each program gets its own.
        own = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        options = {"emulate_precision_casts": True}  # Halves are rounded after each operation.
        return torch.compile(own, options=options)  # type: ignore[no-any-return]
