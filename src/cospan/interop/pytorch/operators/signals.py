"""Fourier transforms and linear algebra."""

from collections.abc import Sequence
from functools import partial

from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire
from cospan.interop.pytorch.table import rule
from cospan.library.basics import reshape, shape_of
from cospan.types.tensors import TensorType


def _transform(name: str, x: Wire, dim: Sequence[int], normalization: int, **options: object) -> Wire:
    """torch's `normalization` divides by nothing, by the root of the length, or by the length."""
    norms = ("forward", "ortho", "backward") if name.startswith("i") else ("backward", "ortho", "forward")
    result: Wire = forward(f"fft.{name}", x, axes=dim, norm=norms[normalization], **options)
    return result


@rule("_fft_c2c")
def _complex(x: Wire, dim: Sequence[int], normalization: int, forward: bool) -> Wire:
    return _transform("fftn" if forward else "ifftn", x, dim, normalization)


@rule("_fft_r2c")
def _from_real(x: Wire, dim: Sequence[int], normalization: int, onesided: bool) -> Wire:
    return _transform("rfftn" if onesided else "fftn", x, dim, normalization)


@rule("_fft_c2r")
def _to_real(x: Wire, out: TensorType, dim: Sequence[int], normalization: int, **_: object) -> Wire:
    return _transform("irfftn", x, dim, normalization, s=tuple(out.shape[axis] for axis in dim))


@rule("linalg_solve")
def _solve(a: Wire, out: TensorType, B: Wire) -> Wire:
    """torch also takes a batch of vectors, where NumPy would see one matrix."""
    is_vectors = len(out.shape) < len(shape_of(a))
    return reshape(forward("linalg.solve", a, B[..., None] if is_vectors else B), out.shape)


for _name, _aliases in {"inv": "inverse", "det": "det", "cholesky": "", "svdvals": ""}.items():
    rule(f"linalg_{_name} {_aliases}")(partial(lambda name, a: forward(f"linalg.{name}", a), _name))
