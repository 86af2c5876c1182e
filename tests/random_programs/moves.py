"""The statements that a random program is made of. Each move adds a few to a scope, or raises."""

import itertools
import math

import numpy as np

from tests.random_programs.reference import BF16, DTYPES, NAMES, is_float

UNARY = [
    "negative",
    "absolute",
    "sign",
    "floor",
    "ceil",
    "rint",
    "trunc",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "tanh",
    "sin",
    "cos",
    "invert",
    "erf",
]
BINARY = [
    "add",
    "add",
    "add",
    "subtract",
    "subtract",
    "multiply",
    "multiply",
    "multiply",
    "divide",
    "floor_divide",
    "remainder",
    "power",
    "maximum",
    "minimum",
    "arctan2",
    "nextafter",
    "gcd",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "left_shift",
    "right_shift",
    "equal",
    "not_equal",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
]
SMOOTH_UNARY = [
    *(f"np.{name}({{0}})" for name in ("negative", "exp", "expm1", "tanh", "sin", "cos")),
    *(f"np.{name}(np.add(np.multiply({{0}}, {{0}}), 0.5))" for name in ("sqrt", "log", "log1p", "absolute")),
    "emit('erf', {0})",
]
SMOOTH_BINARY = [
    *(f"np.{name}({{0}}, {{1}})" for name in ("add", "subtract", "multiply", "multiply")),
    "np.divide({0}, np.add(np.cos({1}), 2))",
    "np.power(np.add(np.sin({0}), 2), {1})",
    "np.arctan2({0}, np.add(np.cos({1}), 2))",
]


def _is_fixed(sizes):
    return len(set(sizes)) == 1


def _tuple(parts):
    return f"({''.join(f'{part}, ' for part in parts).rstrip()})"


def _axis(scope, x):
    return scope.random.randrange(-x.ndim, x.ndim)


def _with_axes(scope):
    return scope.pick(lambda x: x.ndim)


def _dtype(scope):
    return scope.random.choice(
        scope.generator.palette if scope.random.random() < 0.5 else scope.generator.allowed
    )


def _number(scope):
    if scope.smooth:
        return scope.random.choice(["2", "-1", "0.5", "-0.75"])
    return scope.random.choice(
        ["0", "1", "1", "2", "3", "-1", "7", "0.0", "-0.0", "1.0", "0.5", "-2.5", "0.1", "inf"]
    )


def _partner(scope, x):
    """Something that may broadcast against `x`."""
    draw = scope.random.random()
    if draw < 0.2:
        return _number(scope)
    if draw < 0.25 and x.ndim and x.dtype.itemsize > 1:
        return f"{x}.shape[{_axis(scope, x)}]"
    if draw < 0.5:
        shape = [s[0] if _is_fixed(s) and scope.random.random() < 0.8 else 1 for s in x.sizes]
        dtype = x.dtype if scope.random.random() < 0.8 else DTYPES[_dtype(scope)]
        return scope.array(dtype, shape[scope.random.randint(0, x.ndim) :])
    return scope.pick()


def _require_broadcast(*operands, skip=0):
    """NumPy also stretches a dim at the sizes where it happens to be 1, which no type can promise."""
    shapes = [x.sizes[::-1][skip:] for x in operands if hasattr(x, "sizes")]
    for axes in itertools.zip_longest(*shapes, fillvalue=(1,)):
        if len({sizes for sizes in axes if set(sizes) != {1}}) > 1:
            raise ValueError("these broadcast at some sizes only")


def _like(scope, x):
    """A variable with the dtype and the shape of `x`."""
    y = scope.pick(lambda y: y.sizes == x.sizes)
    return y if y.dtype == x.dtype else _cast(scope, y, NAMES[x.dtype])


def _cast(scope, x, name):
    if is_float(x.dtype) and DTYPES[name].kind in "iu":
        x = scope.assign(f"np.where(np.less(np.absolute({x}), 100), {x}, 0)")
        x = scope.assign(f"np.absolute({x})") if name[0] == "u" else x
    elif name == "bf16" and x.dtype.itemsize >= 4:  # Whether it rounds once or twice is left open.
        x = scope.assign(f"np.astype({x}, f32)")
    return scope.assign(f"np.astype({x}, {name})")


def _flag(scope):
    """A scalar bool. In a smooth program no input has a say in it."""
    if scope.smooth:
        return scope.array(DTYPES["bool"], (), scope.random.random() < 0.5)
    return scope.assign(f"np.greater(np.sum({scope.pick()}), {scope.random.choice([0, 1, 4])})")


def unary(scope):
    x = scope.pick()
    if scope.smooth:
        return scope.assign(scope.random.choice(SMOOTH_UNARY).format(x))
    name = scope.random.choice(UNARY)
    return scope.assign(f"emit('erf', {x})" if name == "erf" else f"np.{name}({x})")


def binary(scope):
    x = scope.pick()
    pair = [x, _partner(scope, x)]
    _require_broadcast(*pair)
    if scope.smooth:
        name = scope.random.choice(SMOOTH_BINARY if hasattr(pair[1], "dtype") else SMOOTH_BINARY[:4])
        return scope.assign(name.format(*scope.random.sample(pair, 2)))
    name = scope.random.choice(BINARY)
    scope.random.shuffle(pair)
    if name == "power" and pair[1] == "0.5":  # NumPy takes a square root here, which differs at -inf and -0.
        pair[1] = "2"
    return scope.assign(f"np.{name}({pair[0]}, {pair[1]})")


def where(scope):
    x = scope.pick()
    if scope.smooth:
        flags = scope.array(DTYPES["bool"], [s[0] if _is_fixed(s) else 1 for s in x.sizes], None)
    else:
        name, other = scope.random.choice(["less", "not_equal"]), _partner(scope, x)
        _require_broadcast(x, other)
        flags = scope.assign(f"np.{name}({x}, {other})")
    first, second = scope.random.sample([x, _partner(scope, x)], 2)
    _require_broadcast(flags, first, second)
    if x.dtype.kind == "u" and "-1" in (first, second):
        raise OverflowError("np.where wraps a Python int that every ufunc refuses")
    return scope.assign(f"np.where({flags}, {first}, {second})")


def cast(scope):
    return _cast(scope, scope.pick(), _dtype(scope))


def bitcast(scope):
    x = scope.pick()
    names = [name for name in scope.generator.allowed if DTYPES[name].itemsize == x.dtype.itemsize]
    name = scope.random.choice([name for name in names if name != "bool"])
    return scope.assign(f"emit('bitcast', {x}, dtype={name})")


def multiply_high(scope):
    x = _cast(scope, scope.pick(lambda x: "u64" in scope.generator.allowed), "u64")
    return scope.assign(f"emit('multiply_high', np.multiply({x}, {0x9E3779B97F4A7C15}), {_like(scope, x)})")


def dequantize(scope):
    blocks = scope.generator.numbers.integers(0, 256, (3, 2, 34), "u1")
    blocks[..., :2] = scope.generator.numbers.normal(size=(3, 2, 1)).astype("f2").view("u1")
    packed = scope.array(DTYPES["u8"], (3, 68), blocks.reshape(3, 68))
    return scope.assign(f"emit('dequantize', {packed}, format='q8_0')")


def fresh(scope):
    return scope.array(DTYPES[_dtype(scope)], scope.generator.shape(scope.generator.sizes))


def sizes(scope):
    x = _with_axes(scope)
    size = scope.random.choice(["{}", "{} + 1", "2 * {}", "{} // 2"]).format(f"{x}.shape[{_axis(scope, x)}]")
    made = scope.assign(scope.random.choice([f"emit('arange', size={size})", f"emit('size', value={size})"]))
    return _cast(scope, made, "f64") if scope.smooth else made


def reshape(scope):
    x = scope.pick()
    shape = [x.size(axis) for axis in range(x.ndim)]
    at, draw = scope.random.randint(0, x.ndim), scope.random.random()
    if draw < 0.25:
        shape.insert(at, "1")
    elif draw < 0.5:
        shape[at : at + 2] = ["-1" if draw < 0.35 else " * ".join(shape[at : at + 2]) or "1"]
    elif draw < 0.75:
        factor = scope.random.choice([2, 3])
        shape[at : at + 1] = scope.random.sample([str(factor), f"{shape[at]} // {factor}"], 2)
    else:
        scope.random.shuffle(shape)
    return scope.assign(f"np.reshape({x}, shape={_tuple(shape)})")


def transpose(scope):
    x = scope.pick(lambda x: x.ndim > 1)
    return scope.assign(f"np.transpose({x}, axes={_tuple(scope.random.sample(range(x.ndim), x.ndim))})")


def broadcast_to(scope):
    x, other = scope.pick(), _with_axes(scope)
    extra = other.size(_axis(scope, other))
    shape = [extra if x.size(axis) == "1" else x.size(axis) for axis in range(x.ndim)]
    return scope.assign(
        f"np.broadcast_to({x}, shape={_tuple([extra][: scope.random.randint(0, 1)] + shape)})"
    )


def slicing(scope):
    x = _with_axes(scope)
    parts = []
    for size in x.sizes[: scope.random.randint(1, x.ndim)]:
        if _is_fixed(size):
            start, stop = (scope.random.choice(["", "", scope.random.randint(-3, 4)]) for _ in range(2))
            step = scope.random.choice(["", "", 2, 3, -1, -2])
            parts.append(scope.random.choice([f"{start}:{stop}:{step}"] * 4 + ["0", "-1"]))
        else:
            parts.append(scope.random.choice([":", "::-1", "1:", "::2"]))
    return scope.assign(f"{x}[{', '.join(parts)}, ...]")


def concatenate(scope):
    x = _with_axes(scope)
    axis = scope.random.randrange(x.ndim)

    def fits(y):
        return y.ndim == x.ndim and all(k == axis or y.sizes[k] == x.sizes[k] for k in range(x.ndim))

    parts = [x, *(scope.pick(fits) for _ in range(scope.random.randint(0, 2)))]
    return scope.assign(f"np.concatenate([{', '.join(map(str, parts))}], axis={axis})")


def _indices(scope, x):
    """Indices that are in range whatever the data are, and the attributes that go with them."""
    axis = scope.random.randrange(x.ndim)
    batch, least = scope.random.randint(0, axis), min(x.sizes[axis])
    if scope.smooth or scope.random.random() < 0.5:
        dtype = DTYPES[scope.random.choice(["i64", "i64", "i32", "i8", "u8", "u16", "u64"])]
        leading = [size[0] if _is_fixed(size) else 1 for size in x.sizes[:batch]]
        own = scope.random.choice([[], [1], [3], [5], [2, 2]])
        reach = min(least, 100)
        values = scope.generator.numbers.integers(-reach if dtype.kind == "i" else 0, reach, leading + own)
        indices = scope.array(dtype, None, values)
        if not all(map(_is_fixed, x.sizes[:batch])):
            indices = scope.assign(
                f"np.broadcast_to({indices}, shape={_tuple([*map(x.size, range(batch)), *own])})"
            )
    else:
        source = _cast(scope, scope.pick(lambda y: y.sizes[:batch] == x.sizes[:batch]), "i64")
        size = x.size(axis)
        indices = scope.assign(f"np.subtract(np.remainder({source}, 2 * {size}), {size})")
    count = math.prod(map(max, (*x.sizes[:axis], *indices.sizes[batch:], *x.sizes[axis + 1 :])))
    if not least or count > 600:
        raise IndexError("nothing to take, or too much for a Python loop")
    return indices, f"axis={axis}, batch={batch}"


def gather(scope):
    x = _with_axes(scope)
    indices, attrs = _indices(scope, x)
    return scope.assign(f"emit('gather', {x}, {indices}, {attrs})")


def scatter(scope):
    x = _with_axes(scope)
    indices, attrs = _indices(scope, x)
    updates = scope.assign(f"emit('gather', {_like(scope, x)}, {indices}, {attrs})")
    if all(map(_is_fixed, updates.sizes)):
        updates = scope.array(x.dtype, updates.values[0].shape) if scope.random.random() < 0.6 else updates
    mode = scope.random.choice(["add", "set"])
    return scope.assign(f"emit('scatter', {x}, {indices}, {updates}, {attrs}, mode={mode!r})")


def update_slice(scope):
    x = _with_axes(scope)
    axis = scope.random.randrange(x.ndim)
    length = scope.random.randint(0, min(x.sizes[axis]))
    update = scope.assign(f"{_like(scope, x)}[{':, ' * axis}::-1][{':, ' * axis}:{length}]")
    start = scope.array(DTYPES["i64"], (), scope.random.randint(0, 20))
    if not scope.smooth and scope.random.random() < 0.5:
        start = scope.assign(f"np.sum({_cast(scope, scope.pick(), 'i64')})")
    start = scope.assign(f"np.remainder({start}, {x.size(axis)} - {length - 1})")
    return scope.assign(f"emit('update_slice', {x}, {update}, {start}, axis={axis})")


def matmul(scope):
    x = _with_axes(scope)
    draw = scope.random.random()
    if draw < 0.4 and _is_fixed(x.sizes[-1]):
        y = scope.array(x.dtype, [x.sizes[-1][0], scope.random.choice([1, 2, 3, 7, 16, 19, 65])])
    elif draw < 0.7 and x.ndim > 1:
        y = scope.assign(f"np.transpose({_like(scope, x)}, axes={_tuple([*range(x.ndim - 2), -1, -2])})")
        x, y = scope.random.sample([x, y], 2)
    else:
        y = scope.pick(lambda y: y.ndim and y.sizes[max(y.ndim - 2, 0)] == x.sizes[-1])
    _require_broadcast(x, y, skip=2)
    return scope.assign(f"np.matmul({x}, {y})")


def reduce(scope):
    x = scope.pick()
    name = scope.random.choice(["sum", "sum", "prod", *([] if scope.smooth else ["max", "max", "min"])])
    axes = scope.random.sample(range(x.ndim), scope.random.randint(0, x.ndim))
    axis = scope.random.choice([None, _tuple(axes), *([-1, _axis(scope, x)] if x.ndim else [])])
    return scope.assign(f"np.{name}({x}, axis={axis}, keepdims={scope.random.random() < 0.5})")


def along(scope):
    x = _with_axes(scope)
    name = scope.random.choice(
        ["cumsum", "cumprod", *([] if scope.smooth else ["argmax", "argmin", "argsort"])]
    )
    keep = f", keepdims={scope.random.random() < 0.5}"
    extra = {"argsort": ", kind='stable'", "argmax": keep, "argmin": keep}.get(name, "")
    return scope.assign(f"np.{name}({x}, axis={_axis(scope, x)}{extra})")


def _body(scope, *arguments, closed=False):
    """A grown scope, and its parameters, which start as these values."""
    inner = scope.inner(closed)
    parameters = [inner.bind(scope.generator.name("a"), values) for values in arguments]
    inner.grow(scope.random.randint(1, 4))
    return inner, parameters


def _next_carry(inner, carry):
    """A value of the carry's type that depends on the carry."""
    if carry.dtype == BF16 or inner.random.random() < 0.3:
        return _like(inner, carry)
    result = inner.assign(f"np.add({carry}, {_like(inner, carry)})")
    return inner.assign(f"np.tanh({result})") if inner.smooth else result


def cond(scope):
    flag, x, names, lines = _flag(scope), scope.pick(), [], []
    for _ in range(2):
        inner, [a] = _body(scope, x.values)
        names.append(scope.generator.name("fn"))
        lines += inner.definition(names[-1], a, _next_carry(inner, a))
    return scope.assign(f"cs.cond({flag}, {', '.join(names)}, {x})", definitions=lines)


def scan(scope):
    init, xs = scope.pick(), scope.pick(lambda x: x.ndim and max(x.sizes[0]) < 20)
    rows = [value[0] if len(value) else np.ones(value.shape[1:], value.dtype) for value in xs.values]
    inner, (carry, row) = _body(scope, init.values, rows)
    name = scope.generator.name("fn")
    lines = inner.definition(name, f"{carry}, {row}", f"{_next_carry(inner, carry)}, {inner.pick()}")
    return scope.assign(f"cs.scan({name}, {init}, {xs}, reverse={scope.random.random() < 0.3})", 2, lines)


def while_loop(scope):
    init, zero = scope.pick(), scope.array(DTYPES["i32"], (), 0)
    limit = scope.assign(f"np.remainder(np.sum({_cast(scope, scope.pick(), 'i64')}), 4)")
    inner, (count, carry) = _body(scope, zero.values, init.values)
    test, step = scope.generator.name("fn"), scope.generator.name("fn")
    result = f"np.add({count}, 1), {_next_carry(inner, carry)}"
    lines = [f"def {test}(state):", f"    return np.less(state[0], {limit})"]
    lines += inner.definition(step, "state", result, [f"{count}, {carry} = state"])
    return scope.assign(f"cs.while_loop({test}, {step}, ({zero}, {init}))", 2, lines)


def call(scope):
    args = [scope.pick() for _ in range(scope.random.randint(1, 2))]
    inner, parameters = _body(scope, *(x.values for x in args), closed=True)
    name = scope.generator.name("fn")
    lines = inner.definition(name, ", ".join(map(str, parameters)), inner.pick())
    return scope.assign(f"named({name})({', '.join(map(str, args))})", definitions=lines)


def table(smooth, control, calls):
    """The moves to draw from. A common one is there several times."""
    weights = {unary: 8, binary: 16, where: 2, fresh: 1, sizes: 1, reshape: 3, transpose: 3, broadcast_to: 2}
    weights |= {
        slicing: 3,
        concatenate: 2,
        gather: 3,
        scatter: 3,
        update_slice: 2,
        matmul: 4,
        reduce: 5,
        along: 4,
    }
    weights |= {} if smooth else {cast: 4, bitcast: 1, multiply_high: 1, while_loop: int(control)}
    weights |= {cond: int(control), scan: 2 * int(control), call: int(calls)}
    return [move for move, weight in weights.items() for _ in range(weight)]
