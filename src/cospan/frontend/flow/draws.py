"""Under `cs.jit`, draws from the generators of NumPy and Python, which the program makes as it runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cospan.frontend.aliasing import PlainWrite
from cospan.frontend.flow.effects import Function, Later, performed, running
from cospan.frontend.flow.session import this_session
from cospan.frontend.wire import Wire, emit, lift
from cospan.ir.type_rules import as_tensor
from cospan.support.errors import caller
from cospan.types.tensors import DType, as_dtype, f64, i64

_BY_PARAMETERS = (
    "random random_sample standard_normal standard_exponential standard_cauchy",
    "exponential poisson chisquare geometric rayleigh standard_gamma standard_t pareto weibull power zipf "
    "choice dirichlet",
    "normal uniform integers randint gamma beta binomial laplace logistic lognormal gumbel vonmises wald "
    "negative_binomial multivariate_normal multinomial",
    "triangular hypergeometric",
)
_SIZE_AT = {name: count for count, names in enumerate(_BY_PARAMETERS) for name in names.split()}
_INTEGERS = (
    "integers randint randrange poisson geometric zipf binomial negative_binomial hypergeometric multinomial"
)
_VECTORS = {"dirichlet": (0, "alpha"), "multivariate_normal": (0, "mean"), "multinomial": (1, "pvals")}
_PYTHONS = "random uniform gauss normalvariate expovariate gammavariate betavariate randint randrange choice"


def is_generator(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ in ("Generator", "RandomState", "Random") and "random" in kind.__module__.split(".")


def drawing(function: Any) -> Function | None:
    """What to call instead, if the function makes a generator, seeds one or draws from one."""
    session, owner = this_session(), getattr(function, "__self__", None)
    name, module = getattr(function, "__name__", None), str(getattr(function, "__module__", None))
    if is_generator(owner):
        session.draws.append(caller())
    elif module != "random" and not module.startswith("numpy.random"):
        return None
    if session.world is None or session.world.count is None:
        return None
    if name in ("default_rng", "RandomState", "Random"):
        return partial(_generator, function)
    if name == "seed":
        return partial(_seed, function)
    if type(owner).__module__ == "random":
        return partial(_of_python, function) if name in _PYTHONS.split() else None
    if name == "shuffle":
        return partial(_shuffle, owner)
    return partial(_of_numpy, function) if name in (*_SIZE_AT, "rand", "randn", "permutation") else None


def _generator(make: Function, *args: Any, **options: Any) -> Any:
    if any(map(is_generator, (*args, *options.values()))):
        return make(*args, **options)
    world = this_session().world
    performed(Later(_keep, (len(world.objects), Later(make, args, options)), {}))
    return world.stand_in(make(0))


def _keep(number: int, generator: object) -> None:
    running.get().objects[number] = generator


def _seed(seed: Function, *args: Any, **options: Any) -> None:
    performed(Later(seed, args, options))


def _shuffle(generator: Any, x: Any) -> None:
    if not isinstance(x, Wire):
        raise PlainWrite(x)
    x[...] = _of_numpy(generator.permutation, x)


def _like(value: Any) -> tuple[DType, tuple[Any, ...]]:
    return as_tensor((wire := lift(value)).type).dtype, wire.shape


def _drawn(call: Later, dtype: DType, shape: Sequence[Any], is_weak: bool) -> Wire:
    result = performed(call, dtype, shape, np.asarray)
    return emit("as_number", result) if is_weak and not shape else result


def _of_python(method: Function, *args: Any, **options: Any) -> Wire:
    name = method.__name__
    dtype = _like(args[0])[0] if name == "choice" else i64 if name in _INTEGERS.split() else f64
    return _drawn(Later(method, args, options), dtype, (), name != "choice" or np.ndim(args[0]) == 1)


def _of_numpy(method: Function, *args: Any, **options: Any) -> Wire:
    name, call = method.__name__, Later(method, args, options)

    def given(position: int, keyword: str) -> Any:
        return args[position] if position < len(args) else options.get(keyword)

    if name in ("rand", "randn"):
        return _drawn(call, f64, args, True)
    if name == "permutation":
        dtype, shape = _like(args[0])
        return _drawn(call, dtype, shape or args[:1], False)
    size = given(count := _SIZE_AT[name], "size")
    shape = () if size is None else tuple(size) if isinstance(size, tuple | list) else (size,)
    if name == "choice":
        dtype, items = _like(given(0, "a"))
        return _drawn(call, dtype, (*shape, *items[1:]), not items)
    if name in _VECTORS:
        shape += _like(given(*_VECTORS[name]))[1]
    elif size is None:
        arrays = (x for x in (*args[:count], *options.values()) if np.ndim(x))
        shape = sum(map(lift, arrays), lift(0.0)).shape
    kind = given(count + 1, "dtype") or (np.int64 if name in _INTEGERS.split() else np.float64)
    return _drawn(call, as_dtype(np.dtype(kind)), shape, name != "integers")
