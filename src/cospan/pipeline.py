"""The order of it all: check, lower, decompose, simplify, the dialects, verify, and the back end.

Calling, compiling, exporting and running on shares differ only in the `Backend` that they come with.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from cospan.backends.array_api.finding import family_of, has_foreign, library_of
from cospan.backends.array_api.library import Library
from cospan.backends.backend import Backend, Options, Params, everything
from cospan.backends.numpy.executable import NUMPY, Interpreted
from cospan.check.arguments import converted, param_type_of, type_of
from cospan.check.checked import Checked
from cospan.check.lower import Keep, Watch, lower
from cospan.check.parameters import flatten
from cospan.check.unbinding import unrolled
from cospan.dialects.dialect import Dialect, Lower, Source
from cospan.dialects.fixed import FIXED
from cospan.dialects.ragged import RAGGED
from cospan.dialects.secure import SECURE
from cospan.dialects.secure.flow import is_placed
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Program, nodes_of, refuse_bound_sizes
from cospan.ir.type_rules import EmptyReshape
from cospan.ir.verify import verified
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, counted
from cospan.types.dims import Dim
from cospan.types.patterns import with_zero_as
from cospan.types.tensors import UNKNOWN, Type

if TYPE_CHECKING:
    from cospan.backends.array_api.calling import OnArrays

T = TypeVar("T")

DIALECTS: tuple[Dialect, ...] = (SECURE, FIXED, RAGGED)
"""In the order in which they lower."""

_MAX_CACHED = 128


def checked(source: Source) -> Checked:
    """The type of every wire, with what the dialects prove and infer besides."""
    for dialect in DIALECTS:
        source = dialect.check(source)
    return source.checked


def opened(
    checked: Checked, keeps: Keep | None = None, watch: Watch | None = None, nested: bool = False
) -> Program:
    """The program as it was written, for what analyses, rewrites or draws it and has no target."""
    return lower(checked, keeps, watch, nested, pads=nested or watch is not None)


def lowered(
    source: Source, backend: Backend[object] = NUMPY, dialects: Sequence[Dialect] | None = None
) -> Program:
    """The program for a target, before simplifying. The dialects are those that apply, unless given."""
    dialects = _dialects_of(source, backend) if dialects is None else dialects
    return _lowering(_wrapped(backend, dialects), dialects)(source)


def simplified(program: Program, options: Options) -> tuple[Program, Options]:
    """The program that does least, and the options with the rules that made it so."""
    from cospan.passes.simplify.optimize import optimize_program
    from cospan.passes.simplify.stats import RewriteStats

    stats = RewriteStats()
    program = optimize_program(program, reorder=options.reorder, fast_math=options.fast_math, stats=stats)
    return program, replace(options, fired=dict(stats.fired.most_common()))


def compile(source: Source, backend: Backend[T], options: Options) -> T:
    """The whole pipeline."""
    dialects = _dialects_of(source, backend)
    target = _wrapped(backend, dialects)
    program = _lowering(target, dialects)(source)
    if options.optimize and not any(dialect.is_final for dialect in dialects):
        program, options = simplified(program, options)
        if target.binds_sizes and not dialects and any(node.op.kind == "scan" for node in program.steps):
            from cospan.passes.batching.grouping import grouped

            program = grouped(program, target.keeps)
    if target.binds_sizes and any(node.op.kind == "with_size" for node in nodes_of(program)):
        from cospan.backends.room import growing

        target = growing(target, plans_memory=backend is not NUMPY)
    return target.compile(verified(program), options)


def _dialects_of(source: Source, backend: Backend[object]) -> list[Dialect]:
    found = []
    for dialect in DIALECTS:
        if dialect.applies(source):
            if dialect.name in backend.refusals:
                raise CheckError(backend.refusals[dialect.name])
            found.append(dialect)
            if dialect.is_final:
                break
    return found


def _wrapped(backend: Backend[T], dialects: Sequence[Dialect]) -> Backend[T]:
    """The back end gets only programs that verify, whatever the dialects around it have made."""
    if not dialects:
        return backend
    target = replace(backend, compile=lambda program, options: backend.compile(verified(program), options))
    for dialect in dialects:
        target = dialect.wrap(target)
    return target


def _lowering(target: Backend[object], dialects: Sequence[Dialect]) -> Lower:
    def plain(source: Source) -> Program:
        program = lower(source.checked, target.keeps, pads=True)
        if dialects or not target.binds_sizes:
            if program.signature.fresh:
                what = f"a {dialects[0].name} diagram" if dialects else target.name
                raise CheckError(
                    f"{what} has no fresh_size, by which values decide a size: {program.signature}"
                )
            program = unrolled(program)
            refuse_bound_sizes(program, f"a {dialects[0].name} diagram" if dialects else target.name)
        return _decomposed(program, target)

    lowering: Lower = plain
    for dialect in dialects:
        lowering = partial(dialect.lower, lower=lowering)
    if not dialects or dialects[-1].is_final:
        return lowering
    return lambda source: _decomposed(lowering(source), target)  # A dialect may write what the target lacks.


def _decomposed(program: Program, target: Backend[object]) -> Program:
    if target.supports is everything:
        return program
    from cospan.passes.decompose import decompose

    return verified(decompose(program, target.supports, target.keeps))


def cached(source: Source, backend: Backend[T]) -> T:
    """What a direct call runs. It is kept with the graph, for calls with the same types."""
    cache, params = _cache_of(source.graph), source.params or {}
    key = backend, tuple(source.types), *params, *map(_param_key, params.values())
    if (found := cache.get(key)) is None:
        try:
            found = compile(source, backend, Options(params))
        except EmptyReshape:
            # With a symbol in place of 0, the -1 of a reshape cancels it, as it does in compiled code.
            types = [with_zero_as(Dim("empty"), type) for type in source.types]
            found = compile(replace(source, types=types), backend, Options(params))
        cache[key] = found
    executable: T = found
    return executable


def _cache_of(graph: Graph[Op]) -> BoundedCache[Hashable, Any]:
    """The one cache of executables. It is not `memoized`, so that `call` can read it without a call."""
    return cast("BoundedCache[Hashable, Any]", graph.memo.setdefault(cached, BoundedCache(_MAX_CACHED)))


def _param_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape
    return value if value is None or isinstance(value, Type) else param_type_of(value)


def _key(value: Any) -> Hashable:
    """What decides the type of an argument, found without building that type."""
    if type(value) is np.ndarray:
        return value.dtype, value.shape
    if type(value) is dict:
        return *value, *map(_key, value.values())
    return family_of(value) or type_of(value)


def call(graph: Graph[Op], name: str | None, args: Sequence[Any], params: Params) -> Any:
    """Runs a graph on the library that its arguments belong to."""
    if len(args) != len(graph.inputs):
        raise _miscounted(graph, name, args)
    for arg in args:
        if type(arg) is not np.ndarray:
            if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(call)(graph, name, args, params)  # It cannot trace the checker.
            args = _as_declared(graph, args)
            break
    # An exact executable is also kept under a key that is quick to find, since most calls repeat one.
    cache: Any = graph.memo.get(cached) or _cache_of(graph)
    exact = cache.get(key := tuple(map(_key, args)))
    values: Any = {} if params is None else params
    if exact is not None and isinstance(values, dict) and exact.fits(values):
        return exact.repeat(args, values)
    values = flatten(values)
    if exact is not None and exact.fits(values):
        return exact.repeat(args, values)
    if has_foreign((*args, values)) and not is_placed(graph, ()):  # Parties take any array as NumPy's.
        return call_on(library_of((*args, values)), graph, name, args, values)
    source = Source(graph, tuple(map(type_of, args)), values)
    for dialect in DIALECTS:
        source, args = dialect.enter(source, args)
    executable = cached(source, NUMPY)
    if isinstance(executable, Interpreted) and executable.is_exact:
        cache[key] = executable
        return executable.first(args, values)
    return executable.apply(args, values)


def call_on(
    library: Library,
    graph: Graph[Op],
    name: str | None,
    args: Sequence[Any],
    params: Params,
    check_values: bool = True,
) -> Any:
    """The results, as the library's arrays. Without `check_values`, traced code ignores a stray index."""
    from cospan.backends.array_api import calling

    if len(args) != len(graph.inputs):
        raise _miscounted(graph, name, args)
    backend = _backend_for(library)

    def build(types: Sequence[Type], params: Mapping[str, Any]) -> OnArrays:
        return cached(Source(graph, types, params), backend)

    values = flatten({} if params is None else params)
    executable, sizes = calling.specialised(build, graph, args, values, library)
    return executable.run(args, values, sizes, check_values)


@cache
def _backend_for(library: Library) -> Backend[OnArrays]:
    from cospan.backends.array_api import calling
    from cospan.passes.derivatives.autograd import AUTOGRAD, stays_closed

    return calling.backend_for(library, stays_closed, AUTOGRAD)


def _miscounted(graph: Graph[Op], name: str | None, args: Sequence[Any]) -> CheckError:
    takes = f"{name or 'the diagram'} takes {counted(len(graph.inputs), 'argument')}"
    has_params = len(args) > len(graph.inputs) and any(isinstance(arg, Mapping) for arg in args)
    return CheckError(f"{takes}, but gets {len(args)}{'; write params=' if has_params else ''}")


def _as_declared(graph: Graph[Op], args: Sequence[Any]) -> Sequence[Any]:
    """Python's numbers and lists take the types that the whole diagram declares, as in compiled code."""
    if len(graph.boxes) != 1 or graph.boxes[0].inputs != graph.inputs:
        return args
    declared = graph.boxes[0].label.attrs.get("declared") or (UNKNOWN,) * len(args)
    return [arg if type.is_generic else converted(type, arg) for type, arg in zip(declared, args)]
