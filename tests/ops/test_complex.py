"""Complex numbers, against NumPy and finite differences, on each path."""

import cmath

import numpy as np
import pytest

import cospan as cs
from tests.ops.tools import assert_same, draw, generated, real_gradient

UFUNCS = (
    *(np.sqrt, np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh),
    *(np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh, np.log2, np.log10, np.exp2),
    *(np.abs, np.sign, np.conj, np.real, np.imag, np.angle, np.reciprocal, np.square),
)


def elementwise(z):
    return tuple(f(z) for f in UFUNCS)


def arithmetic(z, w):
    return z * w - 2j, z / w, z**w, z**3, z**-2, 2**z, z**0.5, np.where(z.real > 0, z, 1j), z == w, z.round(1)


def across(z, w):
    moved = np.concatenate([z, w.real])[::-2].T
    sums = z.sum(0), z.prod(1), z.cumsum(1), z.cumprod(0), z.mean(), z.var(1), np.linalg.norm(z)
    products = (
        z @ w.conj().T,
        z[0] @ w[:, :, None],
        np.einsum("ij,kj,kl->il", z, w, z),
        np.vdot(z, w),
        np.vecdot(z, w),
    )
    return (
        moved,
        z[:, [2, 0]],
        np.sort(z),
        z.max(0),
        z.argmin(1),
        np.cov(z),
        np.correlate(z[0], w[0], "full"),
        *sums,
        *products,
    )


@pytest.mark.parametrize("dtype", [cs.c64, cs.c128], ids=str)
@pytest.mark.parametrize("function", [elementwise, arithmetic, across])
def test_every_path_gives_what_numpy_does(function, dtype):
    args = [draw(4, 3, dtype=dtype.numpy) for _ in range(function.__code__.co_argcount)]
    types, wanted = [dtype[cs.Dim("n", min=2), 3]] * len(args), function(*args)
    diagram = cs.trace(function)
    assert_same(diagram(*args), wanted)
    assert_same(generated(diagram, *types)(*args), wanted)
    if (dtype is cs.c64) == (function is arithmetic):
        assert_same(diagram.compile(*types)(*args), wanted)


def test_native_code_keeps_to_the_cuts_and_the_range():
    def function(z):
        return np.sqrt(z), np.log(z), np.abs(z), 1 / z, np.tanh(z.real + 1j), np.arcsin(z / abs(z) * 2)

    z = np.array(
        [complex(-4, 0.0), complex(-4, -0.0), 1e300 - 1e300j, -1e-300 + 1e-300j, 1 + 1e-9j, -800 + 1j]
    )
    for ours, theirs in zip(cs.trace(function).compile(cs.c128["n"])(z), function(z), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-13)


@pytest.mark.parametrize("name", ["bool", "int16", "int64", "float16", "float32", "float64", "complex64"])
def test_promotion_is_numpys(name):
    def function(x, s):
        return x * 1j, x + np.complex64(1), x * (2j * s), x * np.exp(1j * s), x / (1j * x.shape[0])

    x = np.ones(3, name)
    assert_same(cs.trace(function)(x, 0.5), function(x, 0.5))
    assert_same(cs.trace(lambda x, s: x * s.conjugate())(x, 2j), x * -2j)


@pytest.mark.parametrize("function", [elementwise, arithmetic, across])
def test_derivatives_match_finite_differences(function):
    z, w, tangent = draw(3, 2, 3)

    def loss(z):
        results = function(*(z, w * z.conj())[: function.__code__.co_argcount])
        return sum(np.sum(y * np.exp(1j * k)).real for k, y in enumerate(results))

    wanted = real_gradient(loss, z)
    assert_same(cs.grad(cs.trace(loss))(z), wanted, 1e-5)
    np.testing.assert_allclose(cs.jvp(cs.trace(loss))(z, tangent)[1], (wanted * tangent).sum().real, 1e-5)


def test_a_real_input_has_a_real_gradient_and_a_complex_loss_is_refused():
    x = np.array([0.3, -1.2])
    assert_same(cs.grad(cs.trace(lambda x: np.exp(1j * x).imag.sum())).compile(cs.f64["n"])(x), np.cos(x))
    with pytest.raises(cs.CheckError, match="needs a real result"):
        cs.grad(cs.trace(lambda x: np.exp(1j * x).sum()))(x)


def test_loops_branches_parameters_and_state():
    def orbit(c, weights):
        def step(z, weight):
            z = cs.cond(abs(z).max() < 2, lambda: z * z + c * weight, lambda: z / 2j)
            return z, z.sum()

        last, sums = cs.scan(step, np.zeros_like(c), weights)
        return cs.while_loop(lambda z: abs(z).max() > 0.1, lambda z: z * 0.5j, last), sums

    diagram, c, weights = cs.trace(orbit), draw(5), draw(6)
    assert_same(diagram.compile(cs.c128["n"], cs.c128["t"])(c, weights), diagram(c, weights))
    scaled = cs.Load("w", cs.c128[5]) @ cs.Id() >> cs.multiply
    assert_same(scaled.compile(cs.c128[5], params={"w": c})(c), c * c)
    total = cs.trace(lambda held, z: (held + z, held + z)).compile(cs.c128[5], cs.c128[5], state={0: 0})
    total(c)
    assert_same(total(c), 2 * c)


def test_vmap_and_ragged_batches():
    rows, norm = [draw(3), draw(0), draw(2)], cs.trace(lambda z: (z * z.conj() * 1j).sum(-1))
    batch, wanted = cs.Ragged.from_rows(rows), np.array([1j * np.vdot(z, z) for z in rows])
    assert_same(norm(batch), wanted)
    assert_same(norm.compile(cs.c128["b", cs.RaggedDim("n")])(batch), wanted)
    z = draw(4, 3)
    assert_same(cs.vmap(norm)(z), norm(z))


@pytest.mark.parametrize("suffix", [".cospan", ".safetensors"])
def test_saving_and_drawing(tmp_path, suffix):
    table, z = draw(3, 40), draw(3, dtype=np.complex64)
    diagram = cs.trace(lambda z: (z * 1j).astype(np.complex128) @ table + np.complex64(2j), cs.c64[3])
    cs.save(diagram, tmp_path / f"d{suffix}", params={"w": z})
    loaded, params = cs.load(tmp_path / f"d{suffix}")
    assert loaded == diagram
    assert_same(params["w"], z)
    assert "c64" in loaded.draw().svg


@pytest.mark.parametrize("function", [lambda z: z < 0, np.median, np.floor, np.cbrt, cs.relu])
def test_what_needs_an_order_is_refused(function):
    with pytest.raises(cs.CheckError, match="needs real numbers, but gets c128"):
        cs.trace(lambda z: function(z))(draw(3))


def test_targets_without_complex_numbers_say_so():
    diagram = cs.trace(lambda x: abs(np.exp(1j * x) + 1), cs.f32[3])
    for target in (cs.to_onnx, cs.domains.intervals, cs.domains.formulas):
        with pytest.raises(cs.CheckError, match="has no complex numbers"):
            target(diagram)


@pytest.mark.frameworks
@pytest.mark.parametrize("function", [elementwise, arithmetic, across])
def test_torch_and_jax_differentiate_in_their_own_conventions(function):
    import jax
    import torch

    z, w = draw(2, 2, 3)

    @cs.trace
    def loss(z):
        results = function(*(z, w * z.conj())[: function.__code__.co_argcount])
        return sum(np.sum(y * np.exp(1j * k)).real for k, y in enumerate(results[:: 1 + len(results) // 12]))

    wanted, tensor = cs.grad(loss)(z), torch.tensor(z, requires_grad=True)
    loss(tensor).backward()
    assert_same(tensor.grad.numpy(), wanted.conj(), 1e-9)
    if function is not arithmetic:  # XLA takes long.
        return
    with jax.enable_x64(True):
        assert_same(np.asarray(jax.jit(jax.grad(loss))(z)), wanted, 1e-9)


def test_the_parts_are_assigned_and_never_silently_copied():
    def assigned(z):
        w = z * 1
        w.real, w.imag = z.imag, 2
        return w

    def through_a_view(z):
        w = z * 1
        w.imag[0] = 0
        return w

    assert_same(cs.trace(assigned)(z := draw(3)), assigned(z))
    with pytest.raises(cs.TraceError):
        cs.trace(through_a_view)(z)


def test_python_loops_on_complex_scalars():
    def orbit(angles):
        z = 0
        for angle in angles:
            z = cmath.sqrt(z * z + cmath.exp(1j * angle)) + cmath.log(complex(angle, 1), 2)
        return z, cmath.phase(z)

    angles, compiled = draw(50, dtype=float), cs.jit(orbit)
    np.testing.assert_allclose(compiled(angles), orbit(angles))
    assert not isinstance(compiled.diagram(angles).check().inputs[0].shape[0], int)


def with_vectors(z, u, v):
    matrices = z, z.conj()
    adjoints = z.mT, z.conj().mT, z.mT.conj()
    few = np.stack([u, 2j * u])
    return (
        *(product for m in matrices for product in (u @ m, m @ v, few @ m)),
        *(product for m in adjoints for product in (m @ u, v @ m)),
        few.conj() @ (z * z),
        np.stack([v, v * v]) @ z.conj().mT,
    )


@pytest.mark.parametrize("batch, dtype", [((), cs.c128), ((2,), cs.c64)], ids=str)
def test_products_with_vectors_however_the_matrix_lies(batch, dtype):
    def compiled(n, k):
        types = dtype[(*batch, n, k)], dtype[n], dtype[k]
        return cs.trace(with_vectors, *types).compile(*types)

    general = compiled("n", "k")
    for n, k in [(19, 37), (1, 1), (0, 3), (3, 0), (131, 130)]:
        args = [draw(*shape, dtype=dtype.numpy) for shape in ((*batch, n, k), (n,), (k,))]
        for fast in (general, compiled(n, k)) if n > 100 else (general,):
            for got, wanted in zip(fast(*args), with_vectors(*args), strict=True):
                np.testing.assert_allclose(got, wanted, 1e-3, 1e-3)
