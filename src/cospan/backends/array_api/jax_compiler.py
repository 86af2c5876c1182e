"""Getting programs through `jax.jit`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cospan.backends.array_api.jax_library import Jax, jax
from cospan.backends.array_api.library import Library, NoDevice
from cospan.ir.program import Program


class JaxCompiler:
    """`jax.jit`, with 64 bits switched on for the length of each call."""

    def __init__(self, kind: str, index: int) -> None:
        try:
            self.device = jax.devices(kind)[index]
        except (RuntimeError, IndexError):
            raise NoDevice(f"JAX sees only {', '.join(map(str, jax.devices()))}") from None
        self.library: Library = Jax(self.device)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with jax.enable_x64(True), jax.default_device(self.device):
            yield

    def compiled(self, function: Callable[..., Any], program: Program) -> Callable[..., Any]:
        options = {"xla_allow_excess_precision": False}  # Halves are rounded after each operation.
        jitted: Callable[..., Any] = jax.jit(
            function, donate_argnums=0, static_argnums=3, compiler_options=options
        )
        return jitted
