"""Compiling a graph for a device, and remembering its source so that another machine can do the same."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

import cospan.pipeline as pipeline
from cospan.backends.backend import Options
from cospan.backends.executable import Compiled
from cospan.backends.llvm.compiled import NATIVE
from cospan.backends.llvm.lowering.weights import stretches
from cospan.backends.llvm.runtime.threads import set_thread_count, thread_count
from cospan.check.arguments import Array, Entry
from cospan.dialects.dialect import Source
from cospan.dialects.secure import SECURE
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.support.errors import CheckError
from cospan.types.tensors import Type

__all__ = ["Compiled", "set_thread_count", "thread_count"]


class Recipe(NamedTuple):
    """The parameters are not copied a second time: a checksum tells if they have changed since."""

    graph: Graph[Op]
    name: str | None
    types: Sequence[Type]
    params: dict[str, Array]
    checksums: dict[str, int]


_RECIPES: WeakKeyDictionary[Compiled, Recipe] = WeakKeyDictionary()


def compile_for(device: object, source: Source, name: str | None, options: Options) -> Compiled:
    if device is not None and str(device) != "cpu":
        from cospan.backends.array_api.compiled import backend_for

        return pipeline.compile(source, backend_for(device), options)
    with paused_collector():  # Between the stages, it would scan programs that are about to be dropped.
        compiled = pipeline.compile(source, NATIVE, options)
    if not options.state and not SECURE.applies(source):  # Secrets never travel.
        arrays = Entry(compiled.signature).bind_params(options.params)
        checksums = {path: checksum(array) for path, array in arrays.items()}
        _RECIPES[compiled] = Recipe(source.graph, name, source.types, arrays, checksums)
    return compiled


def checksum(array: Array) -> int:
    flat, value = np.ravel(array, "K").view(np.uint8), 0
    for part in stretches(flat):
        value = zlib.crc32(flat[part].data, value)
    return value


def recipe_of(compiled: Compiled) -> Recipe:
    if (recipe := _RECIPES.get(compiled)) is None:
        cause = "code that is placed, or compiled with state= or for a device, cannot travel"
        raise CheckError(f"{cause}: pass the diagram, and each worker compiles it")
    for path, before in recipe.checksums.items():
        if checksum(recipe.params[path]) != before:
            raise CheckError(f"the parameter {path!r} was written to after compiling: compile again")
    return recipe
