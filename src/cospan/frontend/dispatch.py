"""The NumPy functions that wires understand, by name. The library fills the table."""

from collections.abc import Callable
from typing import Any

from cospan.support.errors import TraceError

FUNCTIONS: dict[str, Callable[..., Any]] = {}


_LENGTH = "its length depends on the values"
_WRITES = "it writes into its argument"
_OBSTACLES = {
    "nonzero argwhere flatnonzero": f"{_LENGTH}; use np.where(mask, x, other), or np.argmax(mask)",
    "extract compress trim_zeros": f"{_LENGTH}; keep the shape with np.where(mask, x, other)",
    "unique unique_values unique_counts unique_all unique_inverse union1d intersect1d setdiff1d": (
        f"{_LENGTH}; use np.sort, and mark where neighbours differ with np.diff"
    ),
    "bincount histogram": f"{_LENGTH}; add into n bins with cs.scatter(cs.zeros(n), indices, weights)",
    "put put_along_axis add.at": f"{_WRITES}; cs.scatter gives the changed array",
    "copyto place putmask fill_diagonal": f"{_WRITES}; np.where(mask, values, x) gives the changed array",
    "apply_along_axis apply_over_axes": "it loops in Python; use cs.vmap, or functions that take axis=",
    "piecewise choose": "use np.select or np.where",
    "insert": "use slices and np.concatenate",
    "array2string array_str array_repr save savez savetxt": "a wire has no value yet; return it as a result",
}
_INSTEAD = {name: advice for names, advice in _OBSTACLES.items() for name in names.split()}


def forward(name: str, /, *args: Any, **options: Any) -> Any:
    """Calls what the library has for a NumPy function."""
    if name not in FUNCTIONS:
        advice = _INSTEAD.get(name, "write it with other NumPy functions, or declare it with cs.primitive")
        raise TraceError(f"np.{name} cannot be traced: {advice}")
    return FUNCTIONS[name](*args, **options)
