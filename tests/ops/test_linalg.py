"""np.linalg and np.fft on wires, against NumPy, finite differences and JAX."""

import sys

import numpy as np
import pytest
from numpy import fft, linalg

import cospan as cs
from tests.ops.tools import assert_same, draw, generated, real_gradient

N, M = cs.Dim("n", min=2), cs.Dim("m", min=2)


def positive(a):
    """Its upper triangle is not that of a Hermitian matrix, and nothing may read it."""
    return a @ a.conj().mT + np.tril(np.ones_like(a)) * np.triu(np.ones_like(a)) + np.triu(a, 1)


def solvers(a):
    lower = positive(a)
    factors = linalg.cholesky(lower), linalg.cholesky(lower.mT, upper=True)
    return linalg.solve(a, a[0, 0]), linalg.inv(a), linalg.det(a), *linalg.slogdet(a), *factors


def spectra(a):
    (w, v), (roots, vectors) = linalg.eigh(positive(a)), linalg.eig(a + 0j)
    sizes = (
        np.sort(abs(linalg.eigvals(a))),
        linalg.eigvalsh(a, "U"),
        linalg.cond(a),
        linalg.matrix_power(a, -2),
    )
    return w, abs(v) ** 2, abs(vectors) ** 2 @ abs(roots)[..., None], *sizes


def factors(a):
    (u, s, vh), (q, r) = linalg.svd(a, full_matrices=False), linalg.qr(a)
    whole = abs(linalg.svd(a).U[..., :2]), abs(linalg.svd(a).Vh[..., :2, :]), linalg.qr(a, "complete").R
    norms = linalg.matrix_norm(a, ord="nuc"), linalg.norm(a, 2, (1, 2), True), linalg.matrix_rank(a)
    return u @ vh, s, abs(u), q, r, linalg.pinv(a), *whole, *norms


def fits(a):
    x, _, rank, s = linalg.lstsq(a[0], a[1])
    line = np.polyfit(a[0, :, 0], a[1], 1, w=abs(a[1, :, 0]))
    return x, rank, s, line, np.polyval(a[0, 0], a[1])


def transforms(a):
    real, n = a.real, a.shape[-1]
    ones = (
        fft.fft(a),
        fft.ifft(a, 4, 1, "ortho"),
        fft.rfft(real, norm="forward"),
        fft.irfft(a),
        fft.irfft(a, n),
    )
    many = fft.fft2(a), fft.ifftn(a), fft.irfftn(fft.rfftn(real), a.shape, (0, 1, 2)), fft.rfft2(real, (3, 6))
    return *ones, *many, fft.hfft(a, 5), fft.ihfft(real), fft.fftshift(a), fft.ifftshift(a, -1)


SQUARE, ANY = (solvers, spectra), (factors, fits, transforms)


@pytest.mark.parametrize("dtype", [cs.f64, cs.c64], ids=str)
@pytest.mark.parametrize("function", [*SQUARE, *ANY])
def test_one_program_serves_all_sizes(function, dtype):
    diagram, type = cs.trace(function), dtype[2, N if function in SQUARE else M, N]
    is_native = (dtype is cs.c64) == (function in (solvers, factors))  # Compiling takes longest.
    runs = [diagram, diagram.compile(type) if is_native else generated(diagram, type)]
    for shape in [(5, 5), (2, 2)] if function in SQUARE else [(6, 3), (3, 4)]:
        a = draw(2, *shape, dtype=dtype.numpy)
        for run in runs:
            assert_same(run(a), function(a), 2e-3 if dtype is cs.c64 else 1e-8)


@pytest.mark.parametrize(("dtype", "size"), [(cs.f32, 1), (cs.f64, 3), (cs.c128, 2)], ids=str)
def test_small_matrices_are_written_out(dtype, size):
    a, compiled = draw(9, size, size, dtype=dtype.numpy), cs.trace(solvers).compile(dtype[N, size, size])
    assert_same(compiled(a), solvers(a), 1e-5)
    assert not compiled._machine.plan.calls


def test_native_code_calls_no_python():
    compiled, called = cs.trace(lambda a: fft.rfft(linalg.svdvals(linalg.inv(a)))).compile(cs.f64[N, N]), []
    compiled(a := draw(6, 6, dtype=float))
    sys.setprofile(
        lambda frame, event, _: called.append(frame.f_code.co_filename) if event == "call" else None
    )
    try:
        compiled(a)
    finally:
        sys.setprofile(None)
    assert called and not [name for name in called if "numpy" in name or "external" in name]


def loss_of(function):
    def loss(a):
        return sum(np.sum(np.sin(y + k) if k % 2 else y * (k + 1j)).real for k, y in enumerate(function(a)))

    return loss


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (solvers, (3, 3)),
        (spectra, (3, 3)),
        (factors, (4, 2)),
        (factors, (2, 3)),
        (fits, (4, 2)),
        (transforms, (2, 4)),
    ],
)
def test_derivatives_match_finite_differences(function, shape, dtype):
    (a, tangent), loss = draw(2, 2, *shape, dtype=dtype), loss_of(function)
    wanted = real_gradient(loss, a)
    np.testing.assert_allclose(cs.grad(cs.trace(loss))(a), wanted, 1e-4, 1e-6 * abs(wanted).max())
    np.testing.assert_allclose(cs.jvp(cs.trace(loss))(a, tangent)[1], (wanted * tangent).sum().real, 1e-4)


@pytest.mark.parametrize("function", [solvers, factors, transforms])
def test_a_gradient_compiles_for_all_sizes(function):
    gradient, a = cs.grad(cs.trace(loss_of(function))), draw(2, 3, 3, dtype=float)
    assert_same(generated(gradient, cs.f64[2, N if function in SQUARE else M, N])(a), gradient(a), 1e-7)


def test_gradients_where_the_factors_have_none():
    singular = np.array([[1.0, 2], [2, 4]])
    assert_same(cs.grad(cs.trace(linalg.det))(singular), np.array([[4.0, -2], [-2, 1]]))
    assert_same(cs.grad(cs.trace(lambda a: linalg.eigh(a)[0].sum()))(np.eye(3)), np.eye(3))
    assert_same(cs.grad(cs.trace(lambda a: linalg.pinv(a).sum()))(np.eye(3)), -np.ones((3, 3)))


@pytest.mark.parametrize("size", [2, 6])
@pytest.mark.parametrize(
    ("function", "fill"), [("inv", 1), ("cholesky", 0), ("eigvals", np.nan), ("svdvals", np.nan)]
)
def test_numpys_errors_quote_the_line(function, fill, size):
    diagram, a = cs.trace(lambda a: getattr(linalg, function)(a)), np.full((size, size), fill, float)
    with pytest.raises(linalg.LinAlgError) as wanted:
        getattr(linalg, function)(a)
    for run in (diagram, diagram.compile(cs.f64[size, size])):
        with pytest.raises(linalg.LinAlgError, match=f"(?s){wanted.value}.*test_linalg.py"):
            run(a)


def test_shapes_that_numpy_refuses_and_empty_ones():
    with pytest.raises(linalg.LinAlgError, match="needs a square matrix"):
        cs.trace(lambda a: linalg.inv(a))(np.ones((2, 3)))
    compiled = cs.trace(lambda a: (linalg.det(a), linalg.inv(a))).compile(cs.f64["b", "n", "n"])
    for a in (np.ones((0, 2, 2)), np.ones((2, 0, 0))):
        assert_same(compiled(a), (linalg.det(a), linalg.inv(a)))
    for a in (draw(5, 2), draw(2, 2)):
        assert_same(cs.trace(lambda a: linalg.lstsq(a, a[:, 0] ** 2)[1])(a), linalg.lstsq(a, a[:, 0] ** 2)[1])


def test_vmap_and_ragged_batches():
    a = draw(3, 2, 3, 3)
    assert_same(cs.vmap(cs.trace(factors))(a), tuple(map(np.stack, zip(*map(factors, a)))), 1e-9)
    rows = [draw(2, 3, 3), draw(1, 3, 3)]
    logs = cs.trace(lambda a: (linalg.slogdet(a)[1] + linalg.det(a)).sum(-1))(cs.Ragged.from_rows(rows))
    assert_same(logs, np.array([(linalg.slogdet(a)[1] + linalg.det(a)).sum() for a in rows]))
    signals = [draw(4), draw(3)]
    peaks = cs.trace(lambda x: abs(fft.fft(x)).max(-1))(cs.Ragged.from_rows(signals))
    assert_same(peaks, np.array([abs(fft.fft(x)).max() for x in signals]))


@pytest.mark.frameworks
@pytest.mark.parametrize("function", [*SQUARE, *ANY])
def test_torch_runs_its_own_routines(function):
    import torch

    a, loss = draw(2, 3, 3), cs.trace(loss_of(function))
    loss(tensor := torch.tensor(a, requires_grad=True)).backward()
    assert_same(tensor.grad.numpy(), cs.grad(loss)(a).conj(), 1e-6)


@pytest.mark.frameworks
def test_jax_agrees_and_raises_numpys_error():
    import jax

    def loss(a):
        xp = a.__array_namespace__()
        solved = xp.linalg.solve(xp.linalg.cholesky(a @ xp.conj(a.mT)), xp.fft.fft(a))
        return xp.real(xp.sum(xp.linalg.qr(solved)[1] * xp.linalg.svdvals(a)) * xp.linalg.det(a))

    a = draw(3, 3)
    with jax.enable_x64(True):
        wanted = np.asarray(jax.jit(jax.grad(loss))(a))
        assert_same(cs.grad(cs.trace(loss))(a), wanted, 1e-8)
        assert_same(np.asarray(cs.trace(loss)(jax.numpy.asarray(a))), cs.trace(loss)(a), 1e-8)
    with pytest.raises(linalg.LinAlgError, match="Singular"):
        cs.trace(lambda a: linalg.inv(a))(jax.numpy.ones((2, 2)))
