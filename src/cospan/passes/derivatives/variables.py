"""What a derivative is taken with respect to: inputs, fields and parameters, as wires of a program."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cospan.check.checker import active
from cospan.check.paths import is_named_as_statistic, is_under
from cospan.frontend.wire import Wire, lift
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Program
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.library.basics import agree, cast, shape_of
from cospan.ops.rules import summed
from cospan.passes.derivatives.factors import factored
from cospan.passes.derivatives.nodes import program_of
from cospan.passes.derivatives.rules import is_real, or_zeros
from cospan.support.errors import suggestion
from cospan.types.tensors import (
    DtypeVar,
    NatType,
    RecordType,
    ScalarType,
    TensorType,
    Type,
    leaf_types,
    map_parts,
)

PARAMS = "params"

Variable = list[int] | dict[str, Any]
"""The wires that hold one tensor, which are several for a tied weight, or a dict of variables."""


def wrt_problem(wrt: Any, inputs: int) -> str | None:
    """Why this cannot say what to differentiate by, if it cannot."""
    if not isinstance(wrt, tuple) or not wrt:
        return f'needs an input position, "params" or a tuple of these as wrt, not {wrt!r:.80}'
    for target in wrt:
        if type(target) is not int and not (isinstance(target, str) and target == PARAMS):
            return f'needs an input position, "params" or a tuple of these as wrt, not {target!r:.80}'
        if type(target) is int and not 0 <= target < inputs:
            return f"cannot differentiate with respect to input {target} of a diagram with {inputs} inputs"
    return f"is given an input twice in wrt={wrt}" if len(set(wrt)) < len(wrt) else None


def _variable_type(type: Type) -> Type:
    """A Python float that is differentiated by must not be folded into the program."""
    return map_parts(lambda part: ScalarType() if isinstance(part, ScalarType) else part, type)


def tensors(wire: Wire, type: Type) -> list[Wire]:
    """The tensors that a program with an input of this type takes from the wire."""
    if isinstance(type, RecordType):
        return [leaf for name, part in type.fields.items() for leaf in tensors(wire[name], part)]
    return [cast(wire, leaf.dtype) for leaf in leaf_types(type)]


def matching(wire: Wire, type: Type, port: int, what: str) -> list[Wire]:
    """The tensors of a tangent or a cotangent, which must have the shapes of the value that it goes with."""
    given, cause = wire.type, f"needs a {what} like {type}, but gets {wire.type}"
    if not leaf_types(type):
        return []
    if isinstance(given, TensorType) and given.is_generic:
        if not isinstance(type, TensorType):
            raise NeedsRank(pair=(given, type))
        open_dtype = isinstance(given.dtype, DtypeVar)
        raise NeedsRank(pair=(given.dtype, type.dtype) if open_dtype else (given.shape, type.shape))
    if isinstance(type, RecordType):
        if not isinstance(given, RecordType) or list(given.fields) != list(type.fields):
            raise Mismatch(cause, port, type)
        return [leaf for name, part in type.fields.items() for leaf in matching(wire[name], part, port, what)]
    (leaf,) = leaf_types(type)
    if not isinstance(given, TensorType | NatType | ScalarType) or len(shape_of(wire)) != len(leaf.shape):
        raise Mismatch(cause, port, type)
    try:
        for size, wanted in zip(shape_of(wire), leaf.shape):
            agree(size, wanted, "a size of", port)
    except Mismatch as error:
        error.cause, error.needs = cause, type
        raise
    return [cast(wire, leaf.dtype) if is_real(leaf) else wire]


class Variables:
    """The program of a derivative box's body at given types, and the variables that its `wrt` chooses."""

    def __init__(self, op: Op, body: Graph[Op], types: Sequence[Type]) -> None:
        if problem := wrt_problem(op["wrt"], len(types)):
            raise Mismatch(problem, None)
        self.frozen = op["frozen"]
        if not isinstance(self.frozen, tuple) or not all(isinstance(pattern, str) for pattern in self.frozen):
            raise Mismatch(f"needs paths as frozen, not {self.frozen!r:.80}", None)
        self.types = [_variable_type(type) if port in op["wrt"] else type for port, type in enumerate(types)]
        self.program: Program = factored(program_of(body, self.types))
        self.paths: list[str] = []
        wires = iter(self.program.inputs)
        inputs = [self._variable(type, wires, "", port in op["wrt"]) for port, type in enumerate(self.types)]
        self.chosen = [self._params() if target == PARAMS else inputs[target] for target in op["wrt"]]
        for pattern in self.frozen:
            if not any(is_under(path, pattern) for path in self.paths):
                raise Mismatch(
                    f"finds no parameter {pattern!r} to freeze{suggestion(pattern, self.paths)}", None
                )
        for target, variable in zip(op["wrt"], self.chosen):
            if not variable:
                raise self._nothing_varies(target)
        self.wires = [wire for variable in self.chosen for wire in _wires(variable)]

    def _is_free(self, path: str) -> bool:
        self.paths.append(path)
        return not any(is_under(path, pattern) for pattern in self.frozen)

    def _variable(self, type: Type, wires: Iterator[int], path: str, wanted: bool) -> Variable:
        if isinstance(type, RecordType):
            prefix = f"{path}." if path else ""
            parts = {
                name: self._variable(part, wires, prefix + name, wanted) for name, part in type.fields.items()
            }
            return {name: part for name, part in parts.items() if part}
        found = [(next(wires), leaf) for leaf in leaf_types(type)]
        return [
            wire for wire, leaf in found if wanted and (not path or self._is_free(path)) and is_real(leaf)
        ]

    def _params(self) -> Variable:
        """Outside any prefix, `/wte.weight` and `wte.weight` are one parameter."""
        found: dict[str, list[int]] = {}
        for node in self.program.steps:
            path = node.op["path"].removeprefix("/") if node.op.kind == "load" else None
            if path is not None and self._is_free(path) and is_real(node.types[0]):
                found.setdefault(path, []).append(node.outputs[0])
                checker = active.get()
                if len(found[path]) > 1 and checker is not None and checker.prefix:
                    cause = (
                        f"cannot give gradients for both {path!r} and {'/' + path!r} under {checker.prefix!r}"
                    )
                    raise Mismatch(f"{cause}: take the derivative of the named diagram", None)
        return dict(sorted(found.items()))

    def _nothing_varies(self, target: Any) -> Mismatch:
        if target == PARAMS:
            return Mismatch("finds no float parameters that are not frozen", None)
        type = self.types[target]
        cause = f"cannot differentiate with respect to input {target}, which is {type}"
        if isinstance(type, RecordType):
            return Mismatch(f"{cause}: it has no float fields that are not frozen", target)
        hint = f"write {type.size}.0" if isinstance(type, NatType) else "cast it to floats"
        return Mismatch(f"{cause}: {hint}, or choose other inputs with wrt=", target)

    def leaves(self, inputs: Sequence[Wire]) -> list[Wire]:
        return [leaf for pair in zip(inputs, self.types) for leaf in tensors(*pair)]

    def gradients(self, cotangents: Sequence[Wire | None], skip_unused: bool = False) -> list[Wire]:
        """One wire for each variable, from a cotangent for each of `wires`.

        With `skip_unused`, a field that no cotangent reaches is left out, where it would be zeros.
        So is a running statistic that an optimiser could not tell by its name, and would decay.
        """
        by_wire = dict(zip(self.wires, cotangents))

        stops = (node for node in self.program.steps if node.op.kind == "stop_gradient")
        statistics = {wire for node in stops if node.op["statistic"] for wire in node.inputs}

        def is_kept(name: str, variable: Variable) -> bool:
            if any(by_wire[wire] is not None for wire in _wires(variable)):
                return True
            is_statistic = isinstance(variable, list) and not statistics.isdisjoint(variable)
            return not skip_unused and (not is_statistic or is_named_as_statistic(name))

        def gradient(variable: Variable) -> Any:
            if isinstance(variable, dict):
                return {name: gradient(part) for name, part in variable.items() if is_kept(name, part)}
            return or_zeros(summed(by_wire[wire] for wire in variable), self.program.types[variable[0]])

        return [lift(gradient(variable)) for variable in self.chosen]

    def seeds(self, tangents: Sequence[Wire], first_port: int) -> Mapping[int, Wire]:
        """A tangent for each of `wires`, from one wire for each variable."""
        found = {}
        for port, (variable, tangent) in enumerate(zip(self.chosen, tangents), first_port):
            for wires, leaf in zip(
                _tensors(variable), matching(tangent, self._type(variable), port, "tangent")
            ):
                found.update(dict.fromkeys(wires, leaf))
        return found

    def _type(self, variable: Variable) -> Type:
        if isinstance(variable, dict):
            return RecordType({name: self._type(part) for name, part in variable.items()})
        return self.program.types[variable[0]]


def _tensors(variable: Variable) -> list[list[int]]:
    return (
        [each for part in variable.values() for each in _tensors(part)]
        if isinstance(variable, dict)
        else [variable]
    )


def _wires(variable: Variable) -> list[int]:
    return [wire for wires in _tensors(variable) for wire in wires]
