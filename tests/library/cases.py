"""NumPy expressions that must trace to what NumPy gives.

Each line is the shapes of the operands x, y, z, then the expression. In a shape, a letter is a size that is
drawn at random (a capital is not left symbolic), a digit is that size, and `_` is a scalar. A prefix limits
the dtype: `f:` floats, `i:` integers, `b:` bools, `w:` f64, and `k:` small indices of either sign, which
may be out of range.
"""

UNARY = """
negative positive absolute fabs sign floor ceil rint trunc fix sqrt cbrt square exp exp2 expm1 log log2
log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh deg2rad rad2deg degrees
radians invert isnan isinf isfinite isposinf isneginf signbit logical_not conjugate real copy modf round
nan_to_num
"""

BINARY = """
add subtract multiply divide floor_divide remainder fmod divmod power float_power maximum minimum fmax fmin
arctan2 hypot logaddexp logaddexp2 copysign heaviside equal not_equal less less_equal greater greater_equal
bitwise_and bitwise_or bitwise_xor left_shift right_shift logical_and logical_or logical_xor isclose
nextafter gcd lcm
"""

REDUCTIONS = """sum prod max min amax amin argmax argmin mean var std any all count_nonzero ptp median average
nansum nanprod nanmax nanmin nanmean nanvar nanstd linalg.norm linalg.vector_norm"""

EXPRESSIONS = """
f:ab      | np.reciprocal(x)
w:ab      | np.sinc(x)
a         | 1 - x, 2.5 * x, x / 2, 7 // x, x % 3, x ** 3, abs(x)
i:a       | x << 1, 1 | x, ~x, x ^ x, x + 200
a         | x < 300, x >= -1, x == 0.5, divmod(x, 2)[1]
a         | np.hypot(x, 2), np.logaddexp(1.5, x), np.fmod(x, 2), np.copysign(2, x)
ab        | np.round(x, 1), np.round(x * 7, -1)
ab        | np.clip(x, -1, 2), x.clip(min=0), x.clip(max=1.5)
i:ab      | np.clip(x, -300, 300)
ab b ab   | np.clip(x, y, z)
ab b a1   | np.where(x, y, z)
ab        | np.where(x > 0, x, 0), np.where(x > 0, 1.0, 2), np.where(x > 0, 0.5, x)
ab b      | np.select([x > 1, x < 0], [x, y], 5)
f:ab      | np.nan_to_num(x, nan=1, posinf=2, neginf=-3)
ab b      | np.isclose(x, y, atol=1, equal_nan=True), np.allclose(x, y, atol=2)
ab ab     | np.array_equal(x, y), np.array_equal(x, x, equal_nan=True)
i:ab      | x.astype(np.float32), x.astype("int8"), x.astype(bool), np.astype(x, float)
f:ab ab   | y.astype(x.dtype)
i:ab i:b  | np.add(x, y, dtype=np.float32), np.sqrt(x, dtype=np.float64)
i:ab      | x.sum(0, np.int8), x.mean(dtype=np.float32), x.cumsum(1, np.int16), x.prod(dtype=float)
ab        | x.sum(1, where=x > 0), x.sum(initial=3), x.prod(0, where=x < 2)
ab        | x.max(1, initial=1), x.min(0, where=x > 0, initial=3)
ab        | x.mean(1, where=x > 0), x.std(0, where=x != 1), x.any(0, where=x < 1), x.all(where=x > 1)
ab        | np.cumulative_sum(x, axis=1, include_initial=True)
ab        | np.cumulative_prod(x.ravel(), include_initial=True)
ab b      | np.add(x, y, dtype=np.int16), x.astype(np.uint8, casting="same_kind"), x.real, x.imag
ab b      | np.arctan2(x, 2)
abc       | x.sum((0, 2)), x.mean((-1, 0), keepdims=True), x.var((1, 2)), x.sum(())
a3c       | np.median(x[:, None], (2, 0, 3))
abc       | x.max((2, 0)), x.any((0, 1))
ab        | x.var(0, ddof=1), np.std(x, correction=1), np.nanvar(x, 1, ddof=1)
ab        | x.sum(2)
ab        | x.sum((0, 0))
_         | x.sum(), x.max(), x.mean(), x.argmax(), x.cumsum(), x.T, x.ravel(), x.squeeze(), np.median(x)
ab        | x.cumsum(), x.cumsum(0), np.cumprod(x, -1), np.cumulative_sum(x, axis=1)
w:ab w:b  | np.average(x, 1, abs(y) + 1)
i:ab i:ab | np.average(x, weights=y * 0 + 2), np.average(x, 0, y * 0 + 2, keepdims=True)
w:ab      | np.linalg.norm(x, 1, 0), np.linalg.norm(x, 0, 1), np.linalg.norm(x, 3, 1)
w:ab      | np.linalg.norm(x, "fro")
w:ab      | np.linalg.norm(x, np.inf, 1), np.linalg.norm(x, 1), np.linalg.norm(x, np.inf, keepdims=True)
w:ab      | np.linalg.norm(x, -np.inf, 1), np.linalg.norm(x, -1)
w:a3      | np.quantile(x, 0.3, 1), np.percentile(x, [0, 40, 100], -1, keepdims=True)
i:243     | np.quantile(x, [0.5, 0.75], (0, 2))
ab        | np.add.reduce(x), np.multiply.reduce(x, 1, keepdims=True), np.logical_or.reduce(x, None)
ab        | np.maximum.reduce(x, 1), np.fmin.reduce(x)
f:ab      | np.logaddexp.reduce(x, 1)
ab        | np.add.accumulate(x), np.multiply.accumulate(x, 1)
ab        | np.maximum.accumulate(x, 1), np.minimum.accumulate(x), np.logical_or.accumulate(x)
ab c      | np.multiply.outer(x, y), np.less.outer(y, x), np.maximum.outer(y, y)
ab        | x.reshape(-1), x.ravel(), x.flatten(), x.reshape(x.shape[1], x.shape[0])
ab        | np.reshape(x, x.shape[::-1])
a6        | x.reshape(-1, 2, 3), x.reshape((-1, 4))
AB        | x.reshape(2, 3)
abc       | x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, 0, -2)), x.swapaxes(0, -1)
abc       | np.permute_dims(x, (0, 2, 1))
abc       | np.moveaxis(x, 0, -1), np.moveaxis(x, [0, 1], [2, 0]), np.matrix_transpose(x)
a         | x.mT
ab        | np.expand_dims(x, 1), np.expand_dims(x, (0, -1)), np.expand_dims(x, -1).squeeze(2)
Ab        | x.squeeze(0)
1312      | x.squeeze(), x.squeeze((0, 2))
a1 bac    | np.broadcast_to(x, y.shape), *np.broadcast_arrays(x, y)
a _ ab    | np.atleast_1d(y), np.atleast_2d(x), *np.atleast_3d(x, y, z)
ab        | x * x.size, x * np.size(x, 1), x * np.ndim(x), x * np.shape(x)[0]
abc       | np.flip(x), np.flip(x, 1), np.flip(x, (0, -1)), np.flipud(x), np.fliplr(x)
abc       | np.rot90(x), np.rot90(x, 2), np.rot90(x, -1, (2, 0))
ab cb     | np.concatenate([x, y]), np.concatenate((x, y, x), None), np.append(x, y), np.vstack([x, y])
ab ac     | np.concatenate([x, y], axis=-1), np.hstack([x, y]), np.append(x, y, 1), np.column_stack([x, y])
ab ab     | np.stack([x, y]), np.stack([x, y, x], -1), np.stack((x,), 1), np.dstack([x, y])
a a       | np.hstack([x, y, 1]), np.vstack([x, y]), np.column_stack([x, y]), np.dstack([x, y])
a a       | np.concatenate([x, y], dtype=np.float64), np.stack([x, y], dtype=np.float64)
ab        | *np.split(x, 2, axis=1), *np.vsplit(x, 1)
ab        | *np.split(x, [1, 3]), *np.split(x, [-2, 1], 1), *np.array_split(x, 3), *np.hsplit(x, [2])
a3        | np.unstack(x, axis=1)
ab        | np.tile(x, 2), np.tile(x, (2, 1, 3)), np.tile(x, (0, x.shape[0]))
ab        | x.repeat(2), x.repeat(3, 0), np.repeat(x, x.shape[0], -1), x.repeat(0, 1)
a3        | x.repeat([2, 0, 1], 1)
ab        | np.roll(x, 1), np.roll(x, -7, 1), np.roll(x, (1, 2), (0, 1)), np.roll(x, 2, (0, 1))
ab        | np.roll(x, (1, 2), 0)
ab        | np.pad(x, 1), np.pad(x, (1, 2), constant_values=3)
ab        | np.pad(x, ((0, 1), (2, 0)), constant_values=((1, 2), (3, 4)))
ab        | np.pad(x, ((0, 0), (0, x.shape[0])))
ab        | np.pad(x, (2, 1), "edge"), np.pad(x, (7, 4), "reflect"), np.pad(x, (4, 7), "symmetric")
ab        | np.pad(x, 6, "wrap")
ab        | np.pad(x, 1, "maximum"), np.pad(x, (0, 2), mode="minimum"), np.pad(x, ((0, 0), (1, 1)), "mean")
ab        | np.diff(x), np.diff(x, 2, 0), np.diff(x, 0), np.diff(x, prepend=0), np.diff(x, axis=0, append=x)
ab        | x[1:], x[:-1], x[:, ::2], x[::-1, -3:], x[1:-1, 4:0:-2], x[-2::-1], x[..., :100], x[3:1], x[()]
ab        | x[...]
ab        | x[0], x[-1, None], x[None, ..., 1], x[1, -2]
ab        | x[0, 0, 0]
ab c      | x[: y.shape[0]], x[y.shape[0] :], x[:, : y.shape[0] // 2], x[y.shape[0] :: -1]
ab c      | x[y.shape[0]]
ab k:c    | x[y], x[:, y], x[y, None], x[y, 1:]
ab k:_    | x[y], x[..., y]
abc k:d k:d   | x[y, z], x[y, :, z], x[:, y, z], x[y[:, None], z], x[y, ..., z], x[:, y, None, z]
abc k:d   | x[0, :, y], x[:, 0, y], x[y, :, -1], x[None, 0, y]
ab        | x[[0, -1]], x[np.array([[1], [0]]), [0, 1]], x[[]]
a3        | x[:, np.array([True, False, True])], x[:, [True, True, False]]
23b       | x[np.eye(2, 3, dtype=bool)]
Ab        | x[np.array([True, False])]
ab k:a    | x[np.arange(x.shape[0], like=x), y]
ab k:cd   | np.take(x, y), x.take(y, 1), np.take(x, y, axis=-2)
a3 k:c    | np.take(x, y, 1, mode="wrap"), np.take(x, y, 1, mode="clip")
ab k:ac   | np.take_along_axis(x, y, 1)
abc k:1dc | np.take_along_axis(x, y, 1)
ab k:c    | np.take_along_axis(x, y, None)
abc       | x.diagonal(), np.diagonal(x, 1, 2, 0), np.diagonal(x, -2, 1, 2), x.trace(), np.linalg.trace(x)
abc       | np.linalg.diagonal(x)
a ab      | np.diag(x), np.diag(x, 2), np.diag(x, -1), np.diag(y, 1)
cab a     | np.tril(x), np.triu(x, 1), np.tril(x, -1), np.triu(y)
ab        | np.sort(x), np.sort(x, 0), np.sort(x, None), np.argsort(x, kind="stable")
ab        | x.argsort(0, stable=True)
ab        | np.partition(x, 1)[:, 1], np.take_along_axis(x, np.argpartition(x, -1, 0), 0)[-1]
a bc      | np.searchsorted(np.sort(x), y), np.searchsorted(np.sort(x), y, "right")
a bc      | np.sort(x).searchsorted(1)
ab c      | np.isin(x, y), np.isin(x, [1, 2], invert=True)
ab w:3    | np.interp(x, [-1, 0, 2], np.nan_to_num(y, posinf=1, neginf=2))
ab w:3    | np.interp(x, [0, 1], [3, 5], -1, 9)
ab bc     | x @ y, np.matmul(x, y), x.dot(y), np.tensordot(x, y, 1)
i:ab i:bc | np.linalg.multi_dot([x, y, y.T])
dab b     | x @ y, np.dot(x, y), y @ y, np.inner(x, y), np.vecdot(x, y), np.matvec(x, y), np.vecmat(y, x.mT)
dab cbe   | np.dot(x, y), np.tensordot(x, y, ([2], [1])), np.tensordot(x, y, 0), np.dot(x, 2)
abc cbd   | np.tensordot(x, y, ([1, 2], [1, 0]))
ab ba     | np.vdot(x, y), np.outer(x, y), np.kron(x, y), np.kron(x, y.ravel())
a3 3      | np.cross(x * 1, y * 1), np.cross(x.T * 1, y * 1, axis=0)
baa       | np.linalg.matrix_power(x, 0), np.linalg.matrix_power(x, 5)
ab bc     | np.einsum("ij,jk->ik", x, y), np.einsum("ij,jk", x, y), np.einsum("kj, ji", x, y)
ab bc     | np.einsum("ij,jk->", x, y)
ab bc     | np.einsum("ij,jk->kji", x, y), np.einsum("ij,kl->il", x, y)
ab bc     | np.einsum(x, [0, 1], y, [1, 2], [2, 0])
aab       | np.einsum("iij->ji", x), np.einsum("iij", x), np.einsum("ijk->kji", x)
aab       | np.einsum("ii...->...i", x)
deab ebc  | np.einsum("...ij,...jk->...ik", x, y), np.einsum("...ij,...jk", x, y)
deab ebc  | np.einsum("bhtd,hdk->bthk", x, y)
ab 1c     | np.einsum("ij,jk->ik", x, y)
ab bc cd  | np.einsum("ij,jk,kl->il", x, y, z, optimize=True), np.einsum("ij,jk,kl->j", x, y, z)
a _       | np.einsum("i,->i", x, y), np.einsum("i,i", x, x)
ab bc     | np.einsum("ij,jk->iz", x, y)
ab bc     | np.einsum("i,jk", x, y)
abc       | np.einsum("...i->i", x)
5 a       | np.convolve(x, y), np.convolve(x, y, "same"), np.convolve(x, y, "valid")
5 a       | np.correlate(x, y, "full")
2 5       | np.convolve(x, y, "same"), np.correlate(x, y), np.correlate(x, y, "same")
2 5       | np.correlate(y, x, "same")
ab        | np.lib.stride_tricks.sliding_window_view(x, (2, 1))
ab        | np.lib.stride_tricks.sliding_window_view(x, 2, 1)
ab        | np.zeros_like(x), np.ones_like(x, float), np.full_like(x, 2.5)
ab        | np.zeros_like(x, shape=(2, x.shape[0]))
ab        | np.ones(x.shape, like=x), np.zeros((3, 2), np.int8, like=x), np.full(x.shape[0], 1.5, like=x)
ab        | np.arange(x.shape[0], like=x), np.arange(2, x.shape[1], like=x)
ab        | np.arange(x.shape[0], -1, -2, like=x)
ab        | np.arange(0, x.shape[0], 2, np.float32, like=x), np.arange(0.5, 2, 0.4, like=x)
ab        | np.arange(-3, like=x)
ab        | np.eye(x.shape[0], like=x), np.eye(*x.shape, k=1, dtype=bool, like=x), np.identity(2, like=x)
ab        | np.tri(3, 4, -1, like=x)
i:a i:_ b | np.linspace(x, y, z.shape[0]), np.linspace(y, 9, 4, endpoint=False)
i:a i:_ b | np.linspace(y, 9, 4, dtype=int)
a b c     | *np.meshgrid(x, y), *np.meshgrid(x, y, z, indexing="ij"), *np.meshgrid(x, y, z, sparse=True)
3b b      | np.cov(x, y), np.cov(y, bias=True), np.cov(x.T, rowvar=False, ddof=0)
3b b      | np.corrcoef(x), np.corrcoef(x, y), np.corrcoef(y)
w:ab      | *np.gradient(x), np.gradient(x, 0.5, axis=1), *np.gradient(x, 2, 3)
i:ab      | np.gradient(x, axis=0)
f:ab f:b  | np.trapezoid(x), np.trapezoid(x, y), np.trapezoid(x, dx=0.5, axis=0), np.trapezoid(x, x)
ab 3      | np.polyval(y, x), np.polyval([1, -2, 0.5], x), np.polyval(y, 2)
w:a       | np.vander(x, 3), np.vander(x, increasing=True)
ab        | np.nancumsum(x), np.nancumprod(x, 1), np.diagflat(x), np.diagflat(x, -1)
w:cab     | np.linalg.matrix_norm(x), np.linalg.matrix_norm(x, ord=1, keepdims=True)
ab        | np.digitize(x, [-1, 0, 2]), np.digitize(x, [2, 0, -1]), np.digitize(x, [1, 0], right=True)
ab k:c    | *np.unravel_index(y, x.shape), *np.unravel_index(x.argmax(), x.shape)
ab a1 b   | np.block([[x, y], [z, 1]]), np.block([z, z]), np.block([x, y])
ab        | np.delete(x, 1, 0), np.delete(x, -1, 1), np.delete(x, [1, 0, 1]), np.delete(x, [], 0)
AB        | np.delete(x, [0, -1], 1)
w:ab      | round(x.sum(), 1), x * x.nbytes, x.flat[1:], x * np.iscomplexobj(x)
_ _       | np.array([x, y], like=x), np.asarray([[x, x], [y, y]], float, like=x), np.asarray(x, like=x)
"""


def _lines():
    yield from (f"ab | np.{name}(x)" for name in UNARY.split())
    yield from (f"ab b | np.{name}(x, y)" for name in BINARY.split())
    for name in REDUCTIONS.split():
        yield f"ab | np.{name}(x), np.{name}(x, keepdims=True)"
        yield f"abc | np.{name}(x, axis=1), np.{name}(x, axis=-1, keepdims=True)"
    yield from EXPRESSIONS.strip().splitlines()


CASES = [(shapes.split(), source) for shapes, _, source in (line.partition("| ") for line in _lines())]
