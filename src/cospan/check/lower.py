"""From a checked graph to a program: definitions opened, casts made explicit, and only tensors on wires."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from cospan.check import scoping, unbinding
from cospan.check.checked import Checked, Typing
from cospan.check.checker import Checker
from cospan.check.control import row_type
from cospan.check.diagnostics import title
from cospan.check.statistics import running_statistics
from cospan.graph.collector import paused_collector
from cospan.ir.attributes import dims_of
from cospan.ir.builder import Builder, Value, op_of
from cospan.ir.op import Op, make_op
from cospan.ir.program import Program, Signature
from cospan.ir.structure import is_scope, joined_path, prefix_inside
from cospan.ir.traits import Trait
from cospan.ir.type_rules import size_of
from cospan.ops.assertions import guard
from cospan.support.errors import CheckError, CospanError
from cospan.types.claims import Condition, decide_at_most, simplify_conditions
from cospan.types.dims import Dim, Size, as_size, maximum, same
from cospan.types.feasibility import follows
from cospan.types.fresh import escaping, has_symbol, limit_of
from cospan.types.overflow import WORD, TooLarge, grows_fast
from cospan.types.patterns import is_generic, symbols_of
from cospan.types.polynomial import MAX, MIN, POWER, as_atom
from cospan.types.tensors import (
    DType,
    NatType,
    RecordType,
    ScalarType,
    TensorType,
    Type,
    WeakType,
    bf16,
    bool_,
    f16,
    f32,
    f64,
    i64,
    integer_limits,
    leaf_types,
    u64,
)

MAX_NODES = 10_000_000
"""The most boxes that a diagram may have once every definition in it is opened."""

Held = Any
"""What is on a wire: a `Value`, a dict for a record, or a type that says all about its value."""

Tensors = dict[str, int]
"""The program's wires for one of the graph's: those of a record by field, and a tensor's under no name."""

Keep = Callable[[Op], bool]
Watch = Callable[[tuple[int, ...], list[Tensors]], None]

UNMET = "an index or a size is out of bounds: this needs"
_TOO_LARGE = "an int that comes from sizes or from int() does not fit 64 bits"
_GROWING = ("multiply", "power", "left_shift")
_FACTORED = ("multiply", "power", "left_shift", "negative")
_IN_FLOATS = {POWER: "power", MIN: "minimum", MAX: "maximum"}


def lower(
    checked: Checked,
    keep: Keep | None = None,
    watch: Watch | None = None,
    nested: bool = False,
    pads: bool = False,
) -> Program:
    """The program of a checked graph.

    A definition that `keep` chooses stays one node, whose last inputs are its `bodies[0].signature.params`.
    `watch(box indices from the top, the tensors on each wire)` sees each graph that was opened.
    In a `nested` program, which is to be put back inside a diagram, absolute paths keep their `/`.
    Only a caller that `pads` is given results with fresh dims, as `check.scoping` describes.
    """
    if checked.size > MAX_NODES:
        raise CospanError(f"opened, this diagram has more than {MAX_NODES:,} boxes; loop with scan")
    for position, type in enumerate(checked.inputs):
        if is_generic(type):
            raise CheckError(f"input {position} is {type}: give its dtype and axes, as in f32['b', 64]")
    signature = checked.signature
    if nested:
        params = {path: load["type"] for path, load in checked.params.items()}
        signature = Signature(
            signature.inputs, signature.outputs, params, signature.conditions, fresh=signature.fresh
        )
    lowering = _Lowering(_Context(keep, None if nested else set(symbols_of(checked.inputs))), watch)
    with paused_collector(checked.size):
        lowering.statistics = running_statistics(checked)
        lowering.pads = pads
        return lowering.program(checked, checked.outputs, {}, signature)


def _leaves(value: Held) -> list[Value]:
    if isinstance(value, dict):
        return [leaf for name in sorted(value) for leaf in _leaves(value[name])]
    return [value] if isinstance(value, Value) else []


def _tensors(value: Held, path: str = "") -> Tensors:
    if isinstance(value, dict):
        parts = (_tensors(part, f"{path}.{name}" if path else name) for name, part in value.items())
        return {name: wire for part in parts for name, wire in part.items()}
    return {path: value.wire} if isinstance(value, Value) else {}


def assemble(type: Type, wires: Iterator[Any]) -> Held:
    """The value of a type, from its leaves."""
    if isinstance(type, RecordType):
        return {name: assemble(part, wires) for name, part in type.fields.items()}
    return next(wires) if leaf_types(type) else type


@dataclass
class _Context:
    """What the lowerings of a program and of its bodies share."""

    keep: Keep | None
    dims: set[str] | None
    """Those that the inputs bind, unless the program is nested."""
    bound: set[int] = field(default_factory=set)
    """The labels, by id, that use no other dim. Equal layers share theirs."""
    bodies: dict[Hashable, Program] = field(default_factory=dict)
    factors: dict[NatType, tuple[str, list[NatType]] | None] = field(default_factory=dict)
    """How each product of sizes that may not fit 64 bits was first written."""
    binds: bool = False


class _Lowering(Builder):
    """Writes one program. Each box stays a node of its own; only what no box asked for is shared."""

    def __init__(self, context: _Context, watch: Watch | None = None) -> None:
        super().__init__(folds=False)
        self.context, self.keep, self.dims, self.watch = context, context.keep, context.dims, watch
        self.params: dict[str, Value] = {}
        self.statistics: set[str] = set()
        self.names: dict[int, str] = {}
        self.pads = False
        self.binders: dict[Dim, scoping.Binder] = {}
        self.tests: list[tuple[scoping.Test, set[Dim]]] = []
        """The conditions on fresh dims, each with those that it waits for."""

    def program(
        self,
        checked: Checked,
        results: Sequence[Type],
        params: dict[str, Op],
        signature: Signature | None = None,
        tests: bool = False,
    ) -> Program:
        """With `tests`, the program tests its conditions itself."""
        inputs = iter([self.input(leaf) for type in checked.inputs for leaf in leaf_types(type)])
        self.params = {path: self.input(load["type"]) for path, load in params.items()}
        passed = self.passed(checked) if tests else None
        values = self.graph(checked, [assemble(type, inputs) for type in checked.inputs], "", ())
        outputs = [leaf for pair in zip(values, results) for leaf in _leaves(self.coerce(*pair))]
        if passed is not None:  # Only what a result depends on is run.
            outputs = [guard(x, passed, "a size is out of bounds", "IndexError") for x in outputs]
        if self.binders:
            outputs = self.scoped(outputs, results)
        program = self.finish(outputs, signature, keeps=lambda dead: True)
        if signature is None:
            loads = {path: load["type"] for path, load in params.items()}
            program.signature = replace(program.signature, params=loads, conditions=checked.conditions)
            program.unlowered = Signature(checked.inputs, checked.outputs)
        program.names = self.names
        self.params.clear()  # Values refer to their builder.
        self.binders.clear()
        return program

    def scoped(self, outputs: list[Value], results: Sequence[Type]) -> list[Value]:
        """The outputs, once each fresh dim lies in a body of its own."""
        binders, leaving = list(self.binders.values()), escaping(tuple(self.binders), results)
        limits = scoping.limits_of(binders, self.types, self.dims is not None)
        for dim in leaving:
            self.origin = self.binders[dim].origin
            if not self.pads or (self.dims is None and limits[str(dim)] is None):
                cause = f"only a call or compiled code can give a result whose size {dim} values decide"
                raise CheckError(f"{cause}: return a reduction, or keep the shape with np.where", self.origin)
        if leaving:
            outputs = [
                *(scoping.padded(x, limits) for x in outputs),
                *(self.binders[dim].value for dim in leaving),
            ]
        for binder in reversed(binders):
            scoping.close(self, binder, limits[str(binder.dim)], [x.wire for x in outputs])
        return outputs

    def bind(self, dim: Dim, count: Held) -> None:
        """Gives a fresh dim its value. Each condition is tested with the last of its fresh dims."""
        if dim in self.binders:
            return
        value = self.counted(count, str(dim), limit_of(dim))
        due = [test for test, waits in self.tests if waits.difference(self.binders) == {dim}]
        value = scoping.tested(value, dim, due)
        self.binders[dim] = scoping.Binder(dim, value, len(self.steps), self.origin)
        if self.dims is not None:
            self.dims.add(str(dim))

    def counted(self, count: Held, name: str, limit: Size | None) -> Value:
        """The value of a dim, in a program that stops unless it lies within its limits."""
        value = self.tensor(count, i64)
        value = guard(value, value.apply("greater_equal", 0), f"the size {name} is negative", "IndexError")
        if limit is None:
            return value
        fits = value.apply("less_equal", self.tensor(NatType(limit), i64))
        return guard(value, fits, f"the size {name} is more than {limit}", "IndexError")

    def graph(
        self, checked: Checked, args: Sequence[Held], prefix: str, where: tuple[int, ...]
    ) -> list[Held]:
        graph, origin = checked.graph, self.origin
        values: list[Held] = [None] * graph.wire_count
        if checked.tests:
            self.tests += [(t, {*checked.fresh} & t.condition.symbols) for t in scoping.tests_of(checked)]
        for wire, arg in zip(graph.inputs, args):
            values[wire] = self.coerce(arg, checked.types[wire])
        for index in graph.order:
            box, typing = graph.boxes[index], checked.typings[index]
            self.origin = box.origin or origin
            operands = [values[wire] for wire in box.inputs[: typing.op.inputs]]
            if typing.op.kind in _FACTORED and isinstance(typing.outputs[0], NatType):
                factors = [checked.types[wire] for wire in box.inputs]
                self.note_factors(typing.op.kind, typing.outputs[0], factors)
            for port, dtype in enumerate(typing.operands):
                if isinstance(checked.types[box.inputs[port]], WeakType):
                    operands[port] = self.narrowed(operands[port], dtype)
            if typing.inner:
                results = self.definition(typing, operands, prefix, (*where, index))
            else:
                results = self.primitive(typing, operands, prefix)
            for wire, result in zip(box.outputs, results):
                values[wire] = result
        self.origin = origin
        if graph.wire_names:
            named = ((values[wire], name) for wire, name in graph.wire_names.items())
            self.names |= {value.wire: name for value, name in named if isinstance(value, Value)}
        if self.watch:
            self.watch(where, list(map(_tensors, values)))
        return [values[wire] for wire in graph.outputs]

    def definition(
        self, typing: Typing, args: list[Held], prefix: str, where: tuple[int, ...]
    ) -> Sequence[Held]:
        op, body, prefix = typing.op, typing.inner[0], prefix_inside(typing.op, prefix)
        if op.kind == "with_size":
            return self.with_size(typing, args, prefix)
        # A subscript is opened inside a `with_size`, so that its index may become a tensor.
        is_open = is_scope(op) or (self.context.binds and op.kind in ("getitem", "setitem"))
        if typing.fresh and not op.has(Trait.CUSTOM_RULE):  # It would lose its rule.
            # A fresh dim cannot leave a node.
            is_open = is_open or any(has_symbol(t, str(dim)) for t in typing.outputs for dim in typing.fresh)
        if op.has(Trait.CONTROL) or (self.keep and not is_open and self.keep(op)):
            return self.closed(typing, args, prefix)
        path = self.path
        self.path = path if is_scope(op) else (*path, title(op))
        results = self.graph(body, args, prefix, where)
        self.path = path
        return results

    def closed(self, typing: Typing, args: list[Held], prefix: str) -> list[Held]:
        """One node with bodies. They take their parameters as further inputs."""
        op, first = typing.op, typing.inner[0]
        params = {path: load for body in typing.inner for path, load in body.params.items()}
        takes: list[Type | None] = list(first.inputs)
        gives = [typing.outputs] * len(typing.inner)
        if op.kind == "cond":
            takes.insert(0, None)
        elif op.has(Trait.CONTROL):
            carries = op["carries"]
            counts = {"carries": sum(len(leaf_types(type)) for type in first.inputs[:carries])}
            if op.kind == "scan":
                rows = first.inputs[carries : carries + op["sequences"]]
                counts["sequences"] = sum(len(leaf_types(type)) for type in rows)
                takes[carries : carries + len(rows)] = [None] * len(rows)
                gives = [(*typing.outputs[:carries], *map(row_type, typing.outputs[carries:]))]
            else:
                gives[0] = first.outputs
            op = op.replace(**counts)
        inputs = [leaf for arg, type in zip(args, takes) for leaf in _leaves(self.coerce(arg, type))]
        inputs += [self.param(load, joined_path(prefix, path)) for path, load in params.items()]
        inner = typing.inner
        if op.kind == "cond":
            inputs[0] = self.tested(inputs[0], typing.tests)
            # The tests, or the sizes, keep a branch that cannot run from being taken.
            inner = tuple(body if body.can_run else other for body, other in zip(inner, inner[::-1]))
        bodies = tuple(self.body(body, results, params) for body, results in zip(inner, gives))
        types = [leaf for type in typing.outputs for leaf in leaf_types(type)]
        wires = iter(self.append(op, inputs, types, bodies))
        return [assemble(type, wires) for type in typing.outputs]

    def with_size(self, typing: Typing, args: list[Held], prefix: str) -> list[Held]:
        op, (checked,) = typing.op, typing.inner
        name = op["symbol"]
        value = self.counted(args[0], name, op["limit"])
        inputs = [leaf for pair in zip(args[1:], checked.inputs) for leaf in _leaves(self.coerce(*pair))]
        inputs += [self.param(load, joined_path(prefix, path)) for path, load in checked.params.items()]
        inner = _Lowering(
            replace(self.context, dims=None if self.dims is None else self.dims | {name}, binds=True)
        )
        inner.origin = self.origin
        body = inner.program(checked, typing.outputs, checked.params, tests=True)
        if unbinding.can_open(body, name):
            results = unbinding.opened(self, body, inputs, name, value)
        else:
            types = [leaf for type in typing.outputs for leaf in leaf_types(type)]
            results = self.append(op, [value, *inputs], types, (body,))
        wires = iter(results)
        return [assemble(type, wires) for type in typing.outputs]

    def passed(self, checked: Checked) -> Value:
        """True, in a program that stops at the line of the first condition that fails."""
        flag, origin = self.scalar(True, bool_), self.origin
        for condition in checked.conditions:
            pairs = zip(checked.graph.boxes, checked.typings)
            asking = (box for box, typing in pairs if condition in simplify_conditions(typing.conditions))
            self.origin = next((box.origin for box in asking), None) or origin
            holds = self.tensor(NatType(condition.excess), i64).apply("less_equal", 0)
            cause = f"{UNMET} {condition}"
            flag = guard(flag, holds, cause, "IndexError")
        self.origin = origin
        return flag

    def tested(self, flag: Value, tests: Sequence[Sequence[Condition]]) -> Value:
        """The predicate of a `cond`, in a program that stops if it picks a branch whose condition fails."""
        for side, conditions in enumerate(tests):
            for condition in conditions:
                holds = self.tensor(NatType(maximum(condition.excess, 0)), i64).apply("less_equal", 0)
                needs = f"needs {condition}" if condition.symbols else "cannot run at these sizes"
                cause = f"cond took its {('true', 'false')[side]} branch, which {needs}"
                flag = guard(flag, holds | (flag if side else ~flag), cause, "IndexError")
        return flag

    def body(self, checked: Checked, results: tuple[Type, ...], params: dict[str, Op]) -> Program:
        key, bodies = (checked, results, tuple(params)), self.context.bodies
        if key not in bodies:
            lowering = _Lowering(self.context)
            lowering.origin = self.origin
            bodies[key] = lowering.program(checked, results, params)
        return bodies[key]

    def param(self, load: Op, path: str) -> Value:
        if path not in self.params and self.dims is not None:
            path = path.removeprefix("/")
        if path not in self.params:
            if is_generic(load["type"]):
                raise CheckError(
                    f"the type of the parameter {path!r} is not known: pass params=", self.origin
                )
            (self.params[path],) = self.append(load.replace(path=path), (), [load["type"]])
            if path.removeprefix("/") in self.statistics:
                self.params[path] = self.without_gradient(self.params[path])
        return self.params[path]

    def without_gradient(self, x: Value) -> Held:
        """`stop_gradient` is a definition that does nothing, so it is a node only for those who keep it."""
        op = make_op("stop_gradient", 1, statistic=True)
        if not self.keep or not self.keep(op):
            return x
        return self.closed(Checker().typing(op, (x.type,)), [x], "")[0]

    def primitive(self, typing: Typing, args: list[Held], prefix: str) -> Sequence[Held]:
        op, kind = typing.op, typing.op.kind
        if kind == "load":
            return [self.param(op, joined_path(prefix, op["path"]))]
        if kind == "box":
            cause = f"the box {op.name!r} is free, so it cannot run: give it a meaning with cs.Functor"
            raise CheckError(cause, self.origin)
        if kind == "fresh_size":
            self.bind(typing.fresh[0], args[0])
            return typing.outputs
        if op.has(Trait.TRANSFER):
            return [self.moved(op, args[0], typing.outputs[0]) if self.keep and self.keep(op) else args[0]]
        if kind == "record":
            return [dict(zip(op["names"], args))]
        if kind in ("field", "with_field"):
            return [args[0][op["name"]] if kind == "field" else args[0] | {op["name"]: args[1]}]
        if op.attrs and self.dims is not None and id(op) not in self.context.bound:
            if unbound := _unbound(op, self.dims):
                raise CheckError(f"{kind} uses the dim {unbound}, which no input has", self.origin)
            self.context.bound.add(id(op))
        types: Any = typing.outputs
        if len(types) != 1 or type(types[0]) is not TensorType:
            if any(map(is_generic, types)):
                raise CheckError(f"the types of {op.name} are not known", self.origin)
            types = [leaf for type in types for leaf in leaf_types(type)]
            if not types:
                return typing.outputs
        operands = list(map(self.tensor, args, typing.operands or [None] * len(args)))
        if kind == "as_number":
            return [self.tensor(operands[0], types[0].dtype)]
        if kind == "whole":
            return [self.whole(op["rounding"], operands[0], isinstance(typing.outputs[0], WeakType))]
        if kind in ("add", "subtract") and typing.outputs[0] == WeakType(i64):
            (a, b), (total,) = operands, self.append(op, operands, types)
            fits = (b < 0).apply("equal", total < a if kind == "add" else a < total)
            return [guard(total, fits, _TOO_LARGE, "IntOverflow")]
        if kind in _GROWING and typing.outputs[0] == WeakType(i64):
            return [self.unwrapped(self.append(op, operands, types)[0], self.estimate(kind, operands))]
        if typing.ones:
            kept = 2 if kind == "matmul" else 0
            operands = [self.with_ones(x, typing, types[0], kept) for x in operands]
        if kind == "cast" and operands[0].type == types[0]:
            return operands
        if kind == "matmul":
            return [self.matmul(op, operands[0], operands[1], types[0])]
        if kind == "scatter" and op["mode"] == "add" and types[0].dtype in (f16, bf16):
            return [self.add_halves_at(op, operands, types[0])]
        if op.has(Trait.COMPARISON) and typing.operands[0] != typing.operands[1]:
            return [self.compare_signed_with_unsigned(op, operands, types[0])]
        return self.append(op, operands, types)

    def moved(self, op: Op, value: Held, type: Type) -> Held:
        if isinstance(type, RecordType):
            return {name: self.moved(op, value[name], part) for name, part in type.fields.items()}
        return self.append(op, [value], [type])[0] if isinstance(type, TensorType) else value

    def matmul(self, op: Op, a: Value, b: Value, result: TensorType) -> Value:
        """A vector becomes a row or a column, and the result loses that axis again."""
        shape = result.shape
        if len(b.shape) == 1:
            b, shape = b.reshape((*b.shape, 1)), (*shape, 1)
        if len(a.shape) == 1:
            a, shape = a.reshape((1, *a.shape)), (*shape[:-1], 1, shape[-1])
        return self.append(op, (a, b), [result.with_shape(shape)])[0].reshape(result.shape)

    def add_halves_at(self, op: Op, operands: list[Value], result: TensorType) -> Value:
        """Where an index may repeat, halves add up in f32 and are rounded once."""
        x, indices, updates = operands
        if all(same(size, 1) for size in indices.shape[op["batch"] :]):
            return self.append(op, operands, [result])[0]
        wide = self.tensor(x, f32), indices, self.tensor(updates, f32)
        return self.tensor(self.append(op, wide, [result.with_dtype(f32)])[0], result.dtype)

    def with_ones(self, x: Value, typing: Typing, result: TensorType, kept: int) -> Value:
        """Back ends broadcast only a plain 1. The last `kept` axes are not broadcast."""
        shape = list(x.shape)
        for axis in range(-len(shape), -kept):
            size = shape[axis]
            if any(same(size, one) for one in typing.ones) and not same(size, result.shape[axis]):
                shape[axis] = 1
                if not follows(Condition.at_most(1, size), typing.conditions):
                    x = self.filled(x, len(shape) + axis)
        return x.reshape(shape)

    def filled(self, x: Value, axis: int) -> Value:
        """The tensor with an axis of 0 or 1 made 1, by adding zeros where it is empty."""
        missing, full = ((*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (1 - x.shape[axis], 1))
        zeros = self.coerce(NatType(0), TensorType(x.dtype, missing))
        return self.emit(op_of("concatenate", 2, axis=axis), [x, zeros], x.type.with_shape(full))

    def whole(self, rounding: str, x: Value, is_weak: bool) -> Value:
        if not x.dtype.is_real:
            return self.tensor(x, i64)
        rounded = x.shaped(rounding, x.shape)
        return self.unwrapped(self.tensor(rounded, i64), rounded) if is_weak else self.tensor(rounded, i64)

    def estimate(self, kind: str, operands: Sequence[Held]) -> Value:
        """An operation on Python ints, in floats."""
        x, *others = (self.tensor(operand, f64) for operand in operands)
        return x * x.like(2).apply("power", *others) if kind == "left_shift" else x.apply(kind, *others)

    def unwrapped(self, integer: Value, estimate: Value) -> Value:
        """A Python int that is computed at run time, in a program that stops unless it fits."""
        fits = estimate.apply("absolute") < 2**63
        return guard(integer, fits, _TOO_LARGE, "IntOverflow")

    def narrowed(self, number: Value, dtype: DType | None) -> Value:
        """A Python int that is computed at run time, in a program that stops unless the dtype holds it."""
        if dtype is None or dtype is i64 or not dtype.is_integer or number.dtype is not i64:
            return number
        low, high = integer_limits(dtype)
        held = number.apply("maximum", low).apply("minimum", min(high, WORD.stop - 1))
        cause = f"an int that comes from sizes does not fit {dtype}"
        return guard(number, held.apply("equal", number), cause, "IndexError")

    def note_factors(self, kind: str, result: NatType, operands: Sequence[Type]) -> None:
        """Keeps a product as it was first written: multiplied out, its terms may cancel in floats."""
        if grows_fast(result.size) and result not in self.context.factors:
            sizes = [NatType(size) for size in map(size_of, operands) if size is not None]
            for each in sizes:  # So that nothing comes to be written in terms of itself.
                self.context.factors.setdefault(each, None)
            self.context.factors.setdefault(result, (kind, sizes))

    def large(self, size: Dim) -> Value:
        """A size that may not fit 64 bits, as a float. One whose terms might cancel goes through i64."""
        if written := self.context.factors.get(NatType(size)):
            return self.estimate(*written)
        terms = [as_size((term,)) for term in size.poly if grows_fast(as_size((term,)))]
        if len(size.poly) > 1 and any(
            all(decide_at_most(0, sign * term) for term in terms) for sign in (1, -1)
        ):
            return self.estimate("add", [NatType(terms[0]), NatType(size - terms[0])])
        (monomial, coefficient), atom = size.poly[0], as_atom(size.poly)
        if len(size.poly) == 1 and atom is None:
            first = as_size(((monomial[:1], 1),))
            return self.estimate(
                "multiply", [NatType(first), NatType(as_size(((monomial[1:], coefficient),)))]
            )
        if atom is not None and atom.kind in _IN_FLOATS:
            head, *others = (NatType(as_size(operand)) for operand in atom.operands)
            return reduce(
                lambda a, b: self.estimate(_IN_FLOATS[atom.kind], [a, b]), others, self.tensor(head, f64)
            )
        return self.tensor(self.tensor(NatType(size), i64), f64)

    def compare_signed_with_unsigned(self, op: Op, operands: list[Value], result: TensorType) -> Value:
        side = 0 if operands[0].dtype is i64 else 1
        signed = operands[side]
        negative = self.emit(op_of("less", 2), [signed, signed.like(0)], signed.type.with_dtype(bool_))
        answer = self.scalar(getattr(np, op.kind)(*((-1, 0) if side == 0 else (0, -1))), bool_)
        (otherwise,) = self.append(op, [self.tensor(x, u64) for x in operands], [result])
        return self.emit(op_of("where", 3), [negative, answer, otherwise], result)

    def tensor(self, value: Held, dtype: DType | None) -> Value:
        """An operand, in the dtype that its box computes in."""
        if isinstance(value, NatType) and not isinstance(value.size, int):
            is_large = dtype is not None and dtype.is_float and grows_fast(value.size)
            x = self.large(value.size) if is_large else self.size(value.size)
        elif isinstance(value, NatType | ScalarType):
            number: Any = value.size if isinstance(value, NatType) else value.value
            natural = i64 if isinstance(value, NatType) else f64
            held = natural if dtype is None or dtype.is_fixed else dtype
            if isinstance(number, int) and not _can_become(number, held):
                cause = f"an int of {number.bit_length()} bits does not fit {held}"
                raise TooLarge(cause, self.origin)
            x = self.scalar(number, held)
        else:
            x = value
        if dtype is None or x.type.dtype is dtype or x.type.dtype == dtype:
            return x
        return self.emit(op_of("cast", 1, dtype=dtype), [x], x.type.with_dtype(dtype))

    def coerce(self, value: Held, type: Type | None) -> Held:
        """Makes a Python number the tensor that it stands for, where it enters a scope or a loop."""
        if isinstance(type, RecordType):
            return {name: self.coerce(value[name], part) for name, part in type.fields.items()}
        for leaf in leaf_types(type) if type else ():
            value = self.tensor(value, leaf.dtype)
            if len(value.shape) < len(leaf.shape):
                value = self.emit(op_of("broadcast_to", 1, shape=leaf.shape), [value], leaf)
        return value


def _can_become(number: int, dtype: DType) -> bool:
    """The type rules test narrower integers, where NumPy does."""
    if dtype.has_nan or dtype.is_bool:
        return dtype.is_bool or abs(number) <= sys.float_info.max
    return number in WORD or (dtype is not i64 and 0 <= number < 2**64)


def _unbound(op: Op, dims: set[str]) -> str | None:
    return min((name for name in dims_of(op) - dims if name.isidentifier()), default=None)
