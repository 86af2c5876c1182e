"""Parameters by path: their types as a tree, the rule for a load, and their first values."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, distinct_ops
from cospan.ir.structure import joined_path, prefix_inside
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch
from cospan.support.caches import memoized
from cospan.support.errors import CheckError, suggestion
from cospan.types.patterns import Clash, match, symbols_of
from cospan.types.tensors import UNKNOWN, DtypeVar, TensorType, Type, as_type


def flatten(params: Any) -> dict[str, Any]:
    """Parameters by path, from a dict that may be nested."""
    if not isinstance(params, Mapping):
        raise CheckError(f"params is a dict of arrays by path, not {type(params).__name__}")
    found: dict[str, Any] = {}
    for name, value in params.items():
        if isinstance(value, np.ndarray) or not isinstance(value, Mapping):
            found[name] = value
        else:
            found.update((f"{name}.{path}", leaf) for path, leaf in flatten(value).items())
    return found


def param_type(value: Any) -> Type:
    return as_type(np.asarray(value) if isinstance(value, list | tuple | int | float) else value)


class ParamTree:
    """The types of the parameters under one prefix. Equal layers see equal trees, and share a check."""

    def __init__(self, params: Mapping[str, Any] | None = None) -> None:
        self.value: Any = None
        self.reader: Graph[Op] | None = None
        """At the root, the graph that is checked against it."""
        self.children: dict[str, ParamTree] = {}
        self.paths = [str(path) for path in params or ()]
        for path, value in (params or {}).items():
            node = self
            for part in str(path).split("."):
                node = node.children.get(part) or node.children.setdefault(part, ParamTree())
            node.value = value

    def under(self, prefix: str) -> ParamTree:
        node = self
        for part in prefix.split("."):
            node = node.children.get(part) or ParamTree()
        return node

    @cached_property
    def key(self) -> Any:
        """Parameters that nothing loads may be anything, so their types are not asked for here."""
        value = self.value
        own = (
            value if isinstance(value, Type) else (str(getattr(value, "dtype", type(value))), np.shape(value))
        )
        return own, frozenset((name, child.key) for name, child in self.children.items())


def load_type(op: Op, root: ParamTree | None, here: ParamTree | None, prefix: str) -> Type:
    """The type of a parameter: that of its value if there are values, which must fit the declared one."""
    path, declared = op["path"], op["type"] or UNKNOWN
    if root is None or here is None:
        return declared
    full = joined_path(prefix, path).removeprefix("/")
    value = (root.under(full) if path.startswith("/") else here.under(path)).value
    if value is None:
        spare = set(root.paths) - _by_full_path(loads(root.reader) if root.reader else {}).keys()
        hint = suggestion(full, spare) if root.paths else "; pass params=, such as params=model.init(seed=0)"
        raise Mismatch(f"needs the parameter {full!r}, which is missing{hint}", None, op["type"])
    actual = param_type(value)
    pattern = declared
    if op["any_float"] and isinstance(declared, TensorType):
        pattern = declared.with_dtype(DtypeVar("its dtype", floating=True))
    try:
        match([pattern], [actual])
    except Clash:
        raise Mismatch(f"needs the parameter {full!r} to be {declared}, but it is {actual}", None) from None
    owner = getattr(declared, "placement", None)
    return actual @ owner if owner and isinstance(actual, TensorType) else actual


@memoized
def loads(graph: Graph[Op]) -> dict[str, Op]:
    """Every load in a graph whose layers have their prefixes, by path."""
    found: dict[str, Op] = {}
    for op in distinct_ops(graph):
        for path, load in loads_of(op).items():
            if path not in found or _says_more(load, found[path]):
                found[path] = load
    return found


@memoized
def spare_of(graph: Graph[Op]) -> dict[str, str | TensorType]:
    """What the calls in a graph whose layers have their prefixes declare as `spare`, by path."""
    found: dict[str, str | TensorType] = {}
    for op in distinct_ops(graph):
        if op.kind == "call":
            for path, what in (*spare_of(op["body"]).items(), *(op["spare"] or ())):
                other = joined_path(op["prefix"], what) if isinstance(what, str) else what
                found[joined_path(op["prefix"], path)] = other
    return found


def tied_types(graph: Graph[Op]) -> ParamTree | None:
    """The declared types as parameters, if an absolute load with no type can learn one from another load."""
    found = loads(graph)
    if not any(path.startswith("/") and load["type"] is None for path, load in found.items()):
        return None
    return ParamTree({path: load["type"] or UNKNOWN for path, load in _by_full_path(found).items()})


def _by_full_path(found: Mapping[str, Op]) -> dict[str, Op]:
    chosen: dict[str, Op] = {}
    for marked, load in found.items():
        path = marked.removeprefix("/")
        if path not in chosen or _says_more(load, chosen[path]):
            chosen[path] = load
    return chosen


def _says_more(load: Op, other: Op) -> bool:
    return (load["init"] is not None, load["type"] is not None) > (
        other["init"] is not None,
        other["type"] is not None,
    )


def loads_of(op: Op) -> dict[str, Op]:
    if op.kind == "load":
        return {op["path"]: op}
    if not op.graphs or op.has(Trait.OWN_PARAMS):
        return {}
    prefix = prefix_inside(op, "")
    return {
        joined_path(prefix, path): load for body in op.graphs.values() for path, load in loads(body).items()
    }


def initial_values(
    found: Mapping[str, Op], seed: int, given: Mapping[str, Any] = MappingProxyType({})
) -> dict[str, NDArray[Any]]:
    """Each value depends only on the seed and its own path, so a new layer changes no other."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise CheckError(f"a seed is an integer from 0 up, not {seed!r:.80}")
    chosen = _by_full_path(found)
    for path, load in chosen.items():
        type = load["type"]
        if path in given:
            tree = ParamTree({path: given[path]})
            try:
                load_type(load.replace(path=path), tree, tree, "")
            except Mismatch as error:
                raise CheckError(f"{error.headline}: leave it out, to have it made anew") from None
        elif not isinstance(type, TensorType) or type.is_generic or symbols_of([type]):
            hint = suggestion(path, chosen.keys() - {path}) if type is None else f", not {type}"
            raise CheckError(f"cannot initialise {path!r}: its Load needs a type with known sizes{hint}")
    return {
        path: given[path] if path in given else _initial(path, load, int(seed))
        for path, load in chosen.items()
    }


def _initial(path: str, load: Op, seed: int) -> NDArray[Any]:
    import hashlib  # It loads OpenSSL, which most runs do not need.

    type = load["type"]
    shape: Any = type.shape
    fan_in = max(int(np.prod(shape[1:])), 1)
    is_drawn = type.dtype.has_nan
    kind, scale = load["init"] or (("normal", fan_in**-0.5) if is_drawn else ("constant", 0))
    random = np.random.default_rng([seed, *hashlib.sha256(path.encode()).digest()[:16]])
    if kind == "constant":
        return np.full(shape, scale, type.dtype.numpy)
    draws = (
        random.standard_normal(shape, np.float32)
        if kind == "normal"
        else 2 * random.random(shape, np.float32) - 1
    )
    return np.asarray(draws * scale, type.dtype.numpy)
