"""cospan: a compiler for string diagrams.

Each public name is imported on first use, so `import cospan` costs little more than `import numpy`.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "support.errors": "CospanError CheckError Undecidable TraceError FormatError",
    "types.fixed": "OutOfRange fixed64 fixed128",
    "types.dims": "Dim RaggedDim",
    "types.tensors": "DType DtypeVar bool_ i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64 c64 c128 "
    "TensorType NatType ShapeType DtypeType RecordType ShapeVar type_var",
    "dialects.ragged.values": "Ragged",
    "types.ragged_shapes": "strides",
    "ir.program": "Signature",
    "frontend.wire": "Wire",
    "api.diagram": "Diagram",
    "api.wiring": "Box Copy Discard Id Load Spider Swap mark",
    "api.tracing": "trace",
    "api.jit": "jit Jitted",
    "api.control": "cond scan while_loop",
    "api.compiling": "Compiled set_thread_count thread_count",
    "draw.picture": "Picture",
    "api.let": "Let",
    "api.saving": "from_text save load",
    "api.rules": "Rule draw_diff draw_equation",
    "api.functors": "Functor",
    "api.contracting": "contract",
    "api.categories": "Category",
    "api.hypergraphs": "from_arrays from_einsum",
    "interop.discopy": "from_discopy to_discopy",
    "api.laws": "laws",
    "api.proofs": "prove Proof ProofError",
    "api.optimizing": "optimize",
    "api.quantizing": "quantize",
    "api.primitives": "primitive",
    "api.derivatives": "grad value_and_grad vjp jvp vmap vjp_halves custom_vjp custom_jvp stop_gradient "
    "checkpoint",
    "interop.pytorch": "from_torch",
    "interop.torch_module": "to_torch",
    "interop.jax_function": "to_jax",
    "interop.python": "to_python",
    "types.placements": "Host Replicated Additive Mirrored",
    "interop.onnx": "from_onnx to_onnx",
}
_MODULES = ("datasets", "domains", "models", "mpc", "nn", "optim")
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}


def _imported(module: str) -> Any:
    from cospan.graph.collector import importing

    with importing():
        return importlib.import_module(f"cospan.{module}")


def _operations() -> Any:
    return _imported("api.operations")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value: Any = _imported(name)
    elif name in _HOMES:
        value = getattr(_imported(_HOMES[name]), name)
    elif name == "__all__":
        value = sorted([*_HOMES, *_MODULES, *_operations().__all__])
    elif not name.startswith("_") and name in _operations().__all__:
        value = getattr(_operations(), name)
    else:
        from cospan.support.errors import suggestion

        hint = "" if name.startswith("_") else suggestion(name, __dir__())
        raise AttributeError(f"cospan has no {name!r}{hint}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
