"""Whether a fixed-point dtype is enough for a diagram: by proof, and by trial."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import cospan.pipeline as pipeline
from cospan.api.diagram import declared_types
from cospan.api.tracing import as_diagram
from cospan.check.arguments import type_of
from cospan.check.check import check
from cospan.check.parameters import flatten, loads
from cospan.dialects.dialect import Source
from cospan.dialects.secure.calling import private_as_arrays
from cospan.dialects.secure.comparison import Comparison, compare_wires
from cospan.dialects.secure.flow import places_named
from cospan.dialects.secure.lowering.program import keeps
from cospan.dialects.secure.proving import Precision, prove_ranges
from cospan.mpc.protecting import Params, bound_params, checked_format, protect, waiting_types
from cospan.support.errors import CheckError
from cospan.types.fixed import Fixed
from cospan.types.placements import Replicated


def precision(
    diagram: Any,
    *types: Any,
    inputs: Sequence[Any],
    params: Params = None,
    dtype: Fixed | None = None,
    fractional: int = 16,
) -> Precision:
    """Proves that no wire overflows for inputs in these ranges, or names the box that may.

    Each of `inputs` is `(low, high)`, or an array whose range is meant. `params` has the same by path, where
    an array is the parameter itself. `dtype` is what floats are computed in, if not what the diagram says.
    The suggested dtype has room for products, and at least `fractional` fractional bits.
    """
    subject = as_diagram(diagram, "precision")
    if type(fractional) is not int or not 1 <= fractional <= 60:
        raise CheckError(f"fractional= is a count of bits from 1 to 60, not {fractional!r:.80}")
    if not isinstance(inputs, list | tuple):
        raise CheckError(f"inputs= takes a list with a range for each input, not {inputs!r:.80}")
    given = flatten(bound_params(subject, params, types) or {})
    arrays = {path: value for path, value in given.items() if isinstance(value, np.ndarray)}
    known = {**subject.check(*types).params, **arrays} if arrays else None
    program = pipeline.opened(
        check(subject.graph, declared_types(subject, types) if types else (), known), keeps
    )
    return prove_ranges(program, inputs, given, None if dtype is None else checked_format(dtype), fractional)


def compare(diagram: Any, *args: Any, params: Params = None, dtype: Fixed | None = None) -> Comparison:
    """Each fixed-point wire against the same wire in f64. This shows every value, so use trial data.

    A diagram that is not placed runs in the clear, or with `dtype` on shares, as `protect` would run it.
    """
    subject = as_diagram(diagram, "compare")
    if dtype is not None:
        if places_named(subject.graph):
            raise CheckError("this diagram is placed, so it has its dtype already: leave out dtype=")
        trio, owner = Replicated("a", "b", "c"), "a" if params or loads(subject.graph) else None
        subject = protect(
            subject, inputs=[trio] * subject.inputs, output=trio, on=trio, dtype=dtype, owner=owner
        )
    values = bound_params(subject, params, waiting_types(subject, args)) or {}
    args = (*private_as_arrays(subject.graph, args[: subject.inputs]), *args[subject.inputs :])
    types, is_placed = list(map(type_of, args)), bool(places_named(subject.graph))
    source = Source(subject.graph, types, values)
    program = pipeline.lowered(source) if is_placed else pipeline.opened(source.checked, keeps)
    return compare_wires(program, args, values, is_placed)
