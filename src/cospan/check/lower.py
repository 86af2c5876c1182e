"""From a checked graph to a program: definitions opened, casts made explicit, and only tensors on wires."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from cospan.analysis.statistics import running_statistics
from cospan.check.checked import Checked, Typing
from cospan.check.checker import Checker
from cospan.check.control import row_type
from cospan.check.diagnostics import title
from cospan.graph.collector import paused_collector
from cospan.ir.attributes import dims_of
from cospan.ir.op import Constant, Op, make_op, registry
from cospan.ir.program import Node, Program, Signature
from cospan.ir.structure import is_scope, joined_path
from cospan.ir.traits import Trait
from cospan.ops.elementwise import COMPARISONS
from cospan.ops.numbers import size_of
from cospan.support.errors import CheckError, CospanError, Origin
from cospan.types.claims import Condition, decide_at_most
from cospan.types.dims import Dim, as_size, maximum, same, same_shape
from cospan.types.dtypes import DType, bf16, bool_, f16, f32, f64, i64, integer_limits, u64
from cospan.types.feasibility import follows
from cospan.types.overflow import WORD, grows_fast
from cospan.types.patterns import is_generic, symbols_of
from cospan.types.polynomial import MAX, MIN, POWER, as_atom
from cospan.types.tensors import NatType, RecordType, ScalarType, TensorType, Type, WeakType, leaf_types

MAX_NODES = 10_000_000
"""The most boxes that a diagram may have once every definition in it is opened."""

Value = Any
"""What is on a wire: the number of a tensor, a dict for a record, or a type that says all about its value."""

Keep = Callable[[Op], bool]
Watch = Callable[[tuple[int, ...], list[Value]], None]

_CONTROL = ("cond", "scan", "while_loop")
_GROWING = ("add", "subtract", "multiply", "power", "left_shift")
_FACTORED = ("multiply", "power", "left_shift", "negative")
_IN_FLOATS = {POWER: "power", MIN: "minimum", MAX: "maximum"}
_INTEGER, _FLOAT = TensorType(i64, ()), TensorType(f64, ())


def lower(
    checked: Checked, keep: Keep | None = None, watch: Watch | None = None, nested: bool = False
) -> Program:
    """The program of a checked graph.

    A definition that `keep` chooses stays one node, whose last inputs are its `bodies[0].signature.params`.
    `watch(box indices from the top, a value for each wire)` sees each graph that was opened.
    In a `nested` program, which is to be put back inside a diagram, absolute paths keep their `/`.
    """
    if checked.size > MAX_NODES:
        raise CospanError(f"opened, this diagram has more than {MAX_NODES:,} boxes; loop with scan")
    for position, type in enumerate(checked.inputs):
        if is_generic(type):
            raise CheckError(f"input {position} is {type}: give its dtype and axes, as in f32['b', 64]")
    signature = checked.signature
    if nested:
        params = {path: load["type"] for path, load in checked.params.items()}
        signature = Signature(signature.inputs, signature.outputs, params, signature.conditions)
    lowering = _Lowering(keep, watch, {}, None if nested else set(symbols_of(checked.inputs)))
    with paused_collector(checked.size):
        lowering.statistics = running_statistics(checked)
        return lowering.program(checked, checked.outputs, {}, signature)


def leaves(value: Value) -> list[int]:
    if isinstance(value, dict):
        return [leaf for name in sorted(value) for leaf in leaves(value[name])]
    return [value] if isinstance(value, int) else []


def assemble(type: Type, wires: Iterator[Any]) -> Value:
    """The value of a type, from its leaves."""
    if isinstance(type, RecordType):
        return {name: assemble(part, wires) for name, part in type.fields.items()}
    return next(wires) if leaf_types(type) else type


class _Lowering:
    """Writes one program. The bodies of its nodes are written by others, and shared through `bodies`."""

    def __init__(
        self, keep: Keep | None, watch: Watch | None, bodies: dict[Any, Any], dims: set[str] | None
    ) -> None:
        self.keep, self.watch, self.bodies, self.dims = keep, watch, bodies, dims
        self.steps: list[Node] = []
        self.types: list[TensorType] = []
        self.params: dict[str, int] = {}
        self.statistics: set[str] = set()
        self.made: dict[Any, int] = {}
        self.names: dict[int, str] = {}
        self.origin: Origin | None = None
        self.path: tuple[str, ...] = ()

    def program(
        self,
        checked: Checked,
        results: Sequence[Type],
        params: dict[str, Op],
        signature: Signature | None = None,
    ) -> Program:
        inputs = self.fresh([leaf for type in checked.inputs for leaf in leaf_types(type)])
        self.params = dict(zip(params, self.fresh([load["type"] for load in params.values()])))
        extra, wires = tuple(self.params.values()), iter(inputs)
        values = self.graph(checked, [assemble(type, wires) for type in checked.inputs], "", ())
        outputs = tuple(leaf for pair in zip(values, results) for leaf in leaves(self.coerce(*pair)))
        if signature is None:
            takes, gives = (tuple(self.types[wire] for wire in side) for side in (inputs + extra, outputs))
            loads = {path: load["type"] for path, load in params.items()}
            signature = Signature(takes, gives, loads, checked.conditions)
        program = Program(self.steps, inputs + extra, outputs, self.types, signature)
        program.memo["names"] = self.names  # What the user called some of the wires.
        return program

    def fresh(self, types: Sequence[TensorType]) -> tuple[int, ...]:
        self.types += types
        return tuple(range(len(self.types) - len(types), len(self.types)))

    def emit(
        self, op: Op, inputs: Sequence[int], types: Sequence[TensorType], bodies: Any = ()
    ) -> tuple[int, ...]:
        outputs = self.fresh(types)
        self.steps.append(Node(op, tuple(inputs), outputs, tuple(types), bodies, self.origin, self.path))
        return outputs

    def helper(self, kind: str, inputs: Sequence[int], type: TensorType, **attrs: Any) -> int:
        """A node that no box asked for. Equal ones are shared."""
        op = Op(registry[kind], len(inputs), 1, attrs)
        if (key := (op, *inputs)) not in self.made:
            (self.made[key],) = self.emit(op, inputs, [type])
        return self.made[key]

    def graph(
        self, checked: Checked, args: Sequence[Value], prefix: str, where: tuple[int, ...]
    ) -> list[Value]:
        graph, origin = checked.graph, self.origin
        values: list[Value] = [None] * graph.wire_count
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
            self.names |= {values[w]: name for w, name in graph.wire_names.items() if type(values[w]) is int}
        if self.watch:
            self.watch(where, values)
        return [values[wire] for wire in graph.outputs]

    def definition(
        self, typing: Typing, args: list[Value], prefix: str, where: tuple[int, ...]
    ) -> Sequence[Value]:
        op, body = typing.op, typing.inner[0]
        if op.kind == "call" and op["prefix"]:
            prefix = joined_path(prefix, op["prefix"])
        if op.kind in _CONTROL or (self.keep and not is_scope(op) and self.keep(op)):
            return self.closed(typing, args, prefix)
        path = self.path
        self.path = path if is_scope(op) else (*path, title(op))
        results = self.graph(body, args, prefix, where)
        self.path = path
        return results

    def closed(self, typing: Typing, args: list[Value], prefix: str) -> list[Value]:
        """One node with bodies. They take their parameters as further inputs."""
        op, first = typing.op, typing.inner[0]
        params = {path: load for body in typing.inner for path, load in body.params.items()}
        takes: list[Type | None] = list(first.inputs)
        gives = [typing.outputs] * len(typing.inner)
        if op.kind == "cond":
            takes.insert(0, None)
        elif op.kind in _CONTROL:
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
        inputs = [leaf for arg, type in zip(args, takes) for leaf in leaves(self.coerce(arg, type))]
        inputs += [self.param(load, joined_path(prefix, path)) for path, load in params.items()]
        inner = typing.inner
        if op.kind == "cond":
            inputs[0] = self.tested(inputs[0], typing.tests)
            # The tests, or the sizes, keep a branch that cannot run from being taken.
            inner = tuple(body if body.can_run else other for body, other in zip(inner, inner[::-1]))
        bodies = tuple(self.body(body, results, params) for body, results in zip(inner, gives))
        types = [leaf for type in typing.outputs for leaf in leaf_types(type)]
        wires = iter(self.emit(Op(op.operation, len(inputs), len(types), op.attrs), inputs, types, bodies))
        return [assemble(type, wires) for type in typing.outputs]

    def tested(self, flag: int, tests: Sequence[Sequence[Condition]]) -> int:
        """The predicate of a `cond`, in a program that stops if it picks a branch whose condition fails."""
        for side, conditions in enumerate(tests):
            for condition in conditions:
                excess = [self.tensor(NatType(size), i64) for size in (maximum(condition.excess, 0), 0)]
                failed = self.helper("where", [flag, excess[side], excess[1 - side]], _INTEGER)
                needs = f"needs {condition}" if condition.symbols else "cannot run at these sizes"
                flag = self.unless(
                    failed, flag, f"cond took its {('true', 'false')[side]} branch, which {needs}"
                )
        return flag

    def unless(self, failed: int, scalar: int, fault: str) -> int:
        """The scalar, if `failed` is 0. A gather is a test that every pass keeps and every back end makes."""
        row = self.reshape(scalar, (1,))
        return self.helper("gather", [row, failed], self.types[scalar], axis=0, batch=0, fault=fault)

    def body(self, checked: Checked, results: tuple[Type, ...], params: dict[str, Op]) -> Program:
        key = checked, results, tuple(params)
        if key not in self.bodies:
            lowering = _Lowering(self.keep, None, self.bodies, self.dims)
            lowering.origin = self.origin
            self.bodies[key] = lowering.program(checked, results, params)
            self.bodies[key].memo["checked"] = checked
        program: Program = self.bodies[key]
        return program

    def param(self, load: Op, path: str) -> int:
        if path not in self.params and self.dims is not None:
            path = path.removeprefix("/")
        if path not in self.params:
            if is_generic(load["type"]):
                raise CheckError(
                    f"the type of the parameter {path!r} is not known: pass params=", self.origin
                )
            (self.params[path],) = self.emit(load.replace(path=path), (), [load["type"]])
            if path.removeprefix("/") in self.statistics:
                self.params[path] = self.without_gradient(self.params[path])
        return self.params[path]

    def without_gradient(self, wire: int) -> int:
        """`stop_gradient` is a definition that does nothing, so it is a node only for those who keep it."""
        op = make_op("stop_gradient", 1)
        if not self.keep or not self.keep(op):
            return wire
        return int(self.closed(Checker().typing(op, (self.types[wire],)), [wire], "")[0])

    def primitive(self, typing: Typing, args: list[Value], prefix: str) -> Sequence[Value]:
        op, kind = typing.op, typing.op.kind
        if kind == "load":
            return [self.param(op, joined_path(prefix, op["path"]))]
        if kind == "box":
            cause = f"the box {op.name!r} is free, so it cannot run: give it a meaning with cs.Functor"
            raise CheckError(cause, self.origin)
        if op.has(Trait.TRANSFER):
            return [self.moved(op, args[0], typing.outputs[0]) if self.keep and self.keep(op) else args[0]]
        if kind == "record":
            return [dict(zip(op["names"], args))]
        if kind in ("field", "with_field"):
            return [args[0][op["name"]] if kind == "field" else args[0] | {op["name"]: args[1]}]
        if op.attrs and self.dims is not None and (unbound := _unbound(op, self.dims)):
            raise CheckError(f"{kind} uses the dim {unbound}, which no input has", self.origin)
        types: Any = typing.outputs
        if len(types) != 1 or type(types[0]) is not TensorType:
            if any(map(is_generic, types)):
                raise CheckError(f"the types of {op.name} are not known", self.origin)
            types = [leaf for type in types for leaf in leaf_types(type)]
            if not types:
                return typing.outputs
        operands = list(map(self.tensor, args, typing.operands or [None] * len(args)))
        if kind == "whole":
            return [self.whole(op["rounding"], operands[0], isinstance(typing.outputs[0], WeakType))]
        if kind in _GROWING and typing.outputs[0] == WeakType(i64):
            return [self.unwrapped(self.emit(op, operands, types)[0], self.estimate(kind, operands))]
        if typing.ones:
            kept = 2 if kind == "matmul" else 0
            operands = [self.with_ones(wire, typing, types[0], kept) for wire in operands]
        if kind == "cast" and self.types[operands[0]] == types[0]:
            return operands
        if kind == "matmul":
            return [self.matmul(op, operands[0], operands[1], types[0])]
        if kind == "scatter" and op["mode"] == "add" and types[0].dtype in (f16, bf16):
            return [self.add_halves_at(op, operands, types[0])]
        if kind in COMPARISONS and typing.operands[0] != typing.operands[1]:
            return [self.compare_signed_with_unsigned(op, operands, types[0])]
        return self.emit(op, operands, types)

    def moved(self, op: Op, value: Value, type: Type) -> Value:
        if isinstance(type, RecordType):
            return {name: self.moved(op, value[name], part) for name, part in type.fields.items()}
        return self.emit(op, [value], [type])[0] if isinstance(type, TensorType) else value

    def matmul(self, op: Op, a: int, b: int, result: TensorType) -> int:
        """A vector becomes a row or a column, and the result loses that axis again."""
        left, right, shape = self.types[a], self.types[b], result.shape
        if len(right.shape) == 1:
            b, shape = self.reshape(b, (*right.shape, 1)), (*shape, 1)
        if len(left.shape) == 1:
            a, shape = self.reshape(a, (1, *left.shape)), (*shape[:-1], 1, shape[-1])
        (wire,) = self.emit(op, (a, b), [result.with_shape(shape)])
        return wire if len(shape) == len(result.shape) else self.reshape(wire, result.shape)

    def add_halves_at(self, op: Op, operands: list[int], result: TensorType) -> int:
        """Where an index may repeat, halves add up in f32 and are rounded once."""
        x, indices, updates = operands
        if all(same(size, 1) for size in self.types[indices].shape[op["batch"] :]):
            return self.emit(op, operands, [result])[0]
        wide = self.tensor(x, f32), indices, self.tensor(updates, f32)
        return self.tensor(self.emit(op, wide, [result.with_dtype(f32)])[0], result.dtype)

    def with_ones(self, wire: int, typing: Typing, result: TensorType, kept: int) -> int:
        """Back ends broadcast only a plain 1. The last `kept` axes are not broadcast."""
        shape = list(self.types[wire].shape)
        for axis in range(-len(shape), -kept):
            size = shape[axis]
            if any(same(size, one) for one in typing.ones) and not same(size, result.shape[axis]):
                shape[axis] = 1
                if not follows(Condition.at_most(1, size), typing.conditions):
                    wire = self.filled(wire, len(shape) + axis)
        return wire if same_shape(shape, self.types[wire].shape) else self.reshape(wire, tuple(shape))

    def filled(self, wire: int, axis: int) -> int:
        """The tensor with an axis of 0 or 1 made 1, by adding zeros where it is empty."""
        type = self.types[wire]
        missing, full = ((*type.shape[:axis], n, *type.shape[axis + 1 :]) for n in (1 - type.shape[axis], 1))
        zeros = self.coerce(NatType(0), TensorType(type.dtype, missing))
        return self.helper("concatenate", [wire, zeros], type.with_shape(full), axis=axis)

    def whole(self, rounding: str, wire: int, is_weak: bool) -> int:
        if not self.types[wire].dtype.is_real:
            return self.tensor(wire, i64)
        rounded = self.helper(rounding, [wire], self.types[wire])
        return self.unwrapped(self.tensor(rounded, i64), rounded) if is_weak else self.tensor(rounded, i64)

    def estimate(self, kind: str, operands: Sequence[Value]) -> int:
        """An operation on Python ints, in floats."""
        floats = [self.tensor(operand, f64) for operand in operands]
        if kind == "left_shift":
            kind, floats[1] = "multiply", self.helper("power", [self.constant(2, f64), floats[1]], _FLOAT)
        return self.helper(kind, floats, _FLOAT)

    def unwrapped(self, integer: int, estimate: int) -> int:
        """A Python int that is computed at run time, in a program that stops unless it fits."""
        sides = [self.helper("absolute", [estimate], _FLOAT), self.constant(2**63, f64)]
        fits = self.helper("less", sides, TensorType(bool_, ()))
        failed = self.helper("where", [fits, self.constant(0, i64), self.constant(1, i64)], _INTEGER)
        return self.unless(failed, integer, "an int that comes from sizes does not fit 64 bits")

    def narrowed(self, number: int, dtype: DType | None) -> int:
        """A Python int that is computed at run time, in a program that stops unless the dtype holds it."""
        if dtype is None or dtype is i64 or not dtype.is_integer or self.types[number].dtype is not i64:
            return number
        low, high = integer_limits(dtype)
        held = self.helper("maximum", [number, self.constant(low, i64)], _INTEGER)
        held = self.helper("minimum", [held, self.constant(min(high, WORD.stop - 1), i64)], _INTEGER)
        failed = self.tensor(self.helper("not_equal", [held, number], TensorType(bool_, ())), i64)
        return self.unless(failed, number, f"an int that comes from sizes does not fit {dtype}")

    def note_factors(self, kind: str, result: NatType, operands: Sequence[Type]) -> None:
        """Keeps a product as it was first written: multiplied out, its terms may cancel in floats."""
        if grows_fast(result.size) and result not in self.bodies:
            sizes = [NatType(size) for size in map(size_of, operands) if size is not None]
            for each in sizes:  # So that nothing comes to be written in terms of itself.
                self.bodies.setdefault(each, None)
            self.bodies.setdefault(result, (kind, sizes))

    def large(self, size: Dim) -> int:
        """A size that may not fit 64 bits, as a float. One whose terms might cancel goes through i64."""
        if written := self.bodies.get(NatType(size)):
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

    def reshape(self, wire: int, shape: tuple[Any, ...]) -> int:
        return self.helper("reshape", [wire], self.types[wire].with_shape(shape), shape=shape)

    def compare_signed_with_unsigned(self, op: Op, operands: list[int], result: TensorType) -> int:
        side = 0 if self.types[operands[0]].dtype is i64 else 1
        signed = operands[side]
        negative = self.helper("less", [signed, self.constant(0, i64)], self.types[signed].with_dtype(bool_))
        answer = self.constant(getattr(np, op.kind)(*((-1, 0) if side == 0 else (0, -1))), bool_)
        (otherwise,) = self.emit(op, [self.tensor(wire, u64) for wire in operands], [result])
        return self.helper("where", [negative, answer, otherwise], result)

    def constant(self, value: Any, dtype: DType) -> int:
        if (key := (repr(value), dtype)) not in self.made:
            with np.errstate(all="ignore"):
                array = np.asarray(float(value) if dtype.is_float else value).astype(dtype.numpy)
            self.made[key] = self.helper("constant", [], TensorType(dtype, ()), value=Constant(array))
        return self.made[key]

    def tensor(self, value: Value, dtype: DType | None) -> int:
        """The wire of an operand, in the dtype that its box computes in."""
        if isinstance(value, NatType) and not isinstance(value.size, int):
            is_large = dtype is not None and dtype.is_float and grows_fast(value.size)
            value = (
                self.large(value.size) if is_large else self.helper("size", [], _INTEGER, value=value.size)
            )
        elif isinstance(value, NatType | ScalarType):
            number, natural = (value.size, i64) if isinstance(value, NatType) else (value.value, f64)
            held = natural if dtype is None or dtype.is_fixed else dtype
            if isinstance(number, int) and not _can_become(number, held):
                cause = f"an int of {number.bit_length()} bits does not fit {held}"
                raise CheckError(cause, self.origin)
            value = self.constant(number, held)
        type = self.types[value]
        if dtype is None or type.dtype is dtype or type.dtype == dtype:
            return int(value)
        return self.helper("cast", [value], type.with_dtype(dtype), dtype=dtype)

    def coerce(self, value: Value, type: Type | None) -> Value:
        """Makes a Python number the tensor that it stands for, where it enters a scope or a loop."""
        if isinstance(type, RecordType):
            return {name: self.coerce(value[name], part) for name, part in type.fields.items()}
        for leaf in leaf_types(type) if type else ():
            value = self.tensor(value, leaf.dtype)
            if len(self.types[value].shape) < len(leaf.shape):
                value = self.helper("broadcast_to", [value], leaf, shape=leaf.shape)
        return value


def _can_become(number: int, dtype: DType) -> bool:
    """The type rules test narrower integers, where NumPy does."""
    if dtype.kind in "fb":
        return dtype.is_bool or abs(number) <= sys.float_info.max
    return number in WORD or (dtype is not i64 and 0 <= number < 2**64)


def _unbound(op: Op, dims: set[str]) -> str | None:
    return min((name for name in dims_of(op) - dims if name.isidentifier()), default=None)
