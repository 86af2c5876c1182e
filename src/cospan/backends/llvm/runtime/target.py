"""The machine that code is generated for: its instruction set, vector width and registers."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from cospan.support.errors import CospanError
from cospan.types.tensors import DType


@dataclass(frozen=True)
class Target:
    """An LLVM triple, CPU and feature string, and what kernels need to know of them."""

    name: str
    triple: str
    cpu: str
    features: str

    @functools.cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512bw") else 16

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def converts_f16(self) -> bool:
        return self.is_arm or self.has("f16c")

    def lanes(self, dtype: DType) -> int:
        """How many values fill one register. The 16-bit floats are held there as f32."""
        bits = max(dtype.bits, 32 if dtype.is_float else 8)
        return self.vector_bytes * 8 // bits


ARM64 = Target("arm64", "aarch64-unknown-linux-gnu", "generic", "+neon")

_X86_LEVELS = {
    "sse2": ("x86-64", "+sse2"),
    "avx2": ("x86-64-v3", "+sse4.1,+avx,+avx2,+fma,+f16c"),
    "avx512": ("x86-64-v4", "+sse4.1,+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl"),
}


@functools.cache
def named_target(name: str) -> Target:
    """The target called `name`, whether or not this machine can run its code."""
    triple = llvm.get_process_triple()
    if name == "host":
        return Target(name, triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    if name == ARM64.name:
        return ARM64
    if name not in _X86_LEVELS:
        raise CospanError(f"COSPAN_TARGET is {name!r}, but must be one of host, {', '.join(_X86_LEVELS)}")
    return Target(
        name, triple if triple.startswith("x86_64") else "x86_64-unknown-linux-gnu", *_X86_LEVELS[name]
    )


@functools.cache
def runs_here(target: Target) -> bool:
    host = named_target("host")
    return target.triple == host.triple and target._enabled <= host._enabled


def host_target() -> Target:
    """This machine's CPU, or the lesser instruction set that COSPAN_TARGET names."""
    target = named_target(os.environ.get("COSPAN_TARGET") or "host")
    if not runs_here(target):
        raise CospanError(f"COSPAN_TARGET is {target.name!r}, but this CPU cannot run such code")
    return target
