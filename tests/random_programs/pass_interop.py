"""Other libraries' arrays, their compilers, and generated Python."""

import numpy as np

import cospan as cs
from cospan.backends.array_api.finding import library_of
from cospan.types.tensors import as_dtype
from tests.random_programs.passes import NotApplicable, joins


def _on_arrays(program, example, function):
    """Runs the function on arrays of the example's library, and gives NumPy's."""
    library = library_of([example])

    def converted(array):
        native = array.astype(array.dtype.newbyteorder("="))
        return library.leaving(library.from_numpy(native), as_dtype(native.dtype))

    def run(*args):
        params = {path: converted(array) for path, array in program.params.items()}
        results = function(*map(converted, args), params=params)
        results = results if isinstance(results, tuple) else (results,)
        assert all(library_of([result]) is library for result in results)
        return tuple(map(library.to_numpy, results))

    return run


_STANDARD = ["bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f32", "f64"]


@joins(every=5, needs=["array_api_strict"], dtypes=_STANDARD)
def array_api_strict(program):
    import array_api_strict as xp

    run = _on_arrays(program, xp.asarray(0), program.diagram)
    for args in program.calls:  # A branch may need f16 in only some of them.
        try:
            run(*args)
        except cs.CospanError as error:
            if "has no dtype" in str(error):
                raise NotApplicable from None
    return run


@joins(every=5, needs=["torch"], inexact=("sqrt",))
def torch_tensors(program):
    import torch

    return _on_arrays(program, torch.zeros(()), program.diagram)


def _require_normal(program):
    """XLA flushes subnormals to zero."""
    for x in (x for args in program.calls for x in program.expected(args) if x.dtype.kind == "f"):
        if ((x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)).any():
            raise NotApplicable


@joins(every=150, needs=["jax"])
def jax_compiled(program):
    _require_normal(program)
    return program.diagram.compile(*program.types, params=program.params, device="jax:cpu")


@joins(every=150, needs=["jax"], inexact=("multiply", "divide", "added zeros"))
def jax_function(program):
    """With JAX's 64 bits off. Arguments that `jit` would narrow are closed over."""
    import jax

    _require_normal(program)
    function = cs.to_jax(program.diagram, params=program.params)

    def run(*args):
        narrow = {k: x.astype(x.dtype.newbyteorder("=")) for k, x in enumerate(args) if x.itemsize < 8}
        results = jax.jit(lambda narrow: function(*(narrow.get(k, x) for k, x in enumerate(args))))(narrow)
        # Positions come back in 32 bits.
        pairs = zip(map(np.asarray, jax.tree.leaves(results)), program.expected(args), strict=True)
        return tuple(x.astype("i8") if (x.dtype, y.dtype) == ("i4", "i8") else x for x, y in pairs)

    return run


@joins(every=10)
def generated_python(program):
    names = {}
    exec(cs.to_python(program.diagram, params=program.params), names)
    return names["program"]
