"""Reverse mode: run a program forwards onto wires, then take cotangents back through it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from cospan.frontend import control
from cospan.frontend.tracer import current, inline
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire
from cospan.ir.dce import live_steps
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.structure import call_op
from cospan.ir.traits import Trait
from cospan.ir.type_rules import refusal
from cospan.library.basics import cast, dtype_of, moved, positions, shape_of, widened
from cospan.passes.derivatives.activity import active_in_body, flags_of, loop_activity, maskable, maskable_in
from cospan.passes.derivatives.checkpoint import CHECKPOINT, pulled_anew
from cospan.passes.derivatives.custom import apply_rule
from cospan.passes.derivatives.halves import Halves, Pullback, pruned, split
from cospan.passes.derivatives.nodes import (
    definition_context,
    emit_again,
    graph_of,
    is_transparent,
    primitive_context,
    program_of,
    pushed_by_rule,
    rule_of,
    sources_of,
    stamp,
    tensor_ports,
    types_of,
)
from cospan.passes.derivatives.rules import (
    Flags,
    Tangents,
    Term,
    chosen,
    conformed,
    derivative_of,
    filled,
    spread,
    working_type,
    zeros,
)
from cospan.passes.derivatives.sums import Sums
from cospan.support.caches import memoized
from cospan.types.dims import Size

Linearised = tuple[Sequence[Wire], Pullback]
Terms = Iterable[tuple[int, Term]]
"""Cotangents, each with the port of the input that it is for. A port may have several."""
Recorded = tuple[Sequence[Wire], Callable[[Tangents], Terms]]


class Tape:
    """A forward pass of a program in the current trace. It remembers the way back from each active node.

    What is scattered into the cotangent of one of the `tables` stays apart, even across definitions.
    The `masked` wires are those that a `where` may leave out, which by default is one of this program's.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Wire],
        active: set[int],
        tables: Collection[int] = (),
        masked: Collection[int] | None = None,
    ) -> None:
        self.program, self.active, self.tables = program, active, tables
        self.masked = maskable(program) if masked is None else masked
        self.values: dict[int, Wire] = dict(zip(program.inputs, inputs))
        self.entries: list[tuple[Node, Callable[[Tangents], Terms] | None]] = []
        for node in live_steps(program):
            args = [self.values[wire] for wire in node.inputs]
            if not node.inputs or active.isdisjoint(node.outputs):
                results: Sequence[Wire] = emit_again(node, args)
            elif not node.bodies:
                results = emit_again(node, args)
                self.entries.append((node, None))
            else:
                since = len(current().steps)
                flags = flags_of(node.inputs, active), flags_of(node.outputs, active)
                is_masked = any(wire in self.masked for wire in node.outputs)
                if node.op.kind in _CONTROL:
                    results, pullback = _CONTROL[node.op.kind](node, args, *flags, is_masked)
                else:
                    ports = tuple([port for port, wire in enumerate(node.inputs) if wire in tables])
                    results, pullback = _definition(node, args, *flags, is_masked, ports)
                stamp(since, node)
                self.entries.append((node, pullback))
            self.values.update(zip(node.outputs, results))
        self.outputs = [self.values[wire] for wire in program.outputs]

    def pull(self, cotangents: Tangents, sources: Sequence[int]) -> list[Wire | None]:
        """The cotangents of some inputs or loads, given those of the outputs."""
        return list(map(self.sums(cotangents).take, sources))

    def sums(self, cotangents: Tangents) -> Sums:
        """All that reaches the inputs and loads."""
        sums, makers = Sums(self.program, self.active), sources_of(self.program)
        sums.add(zip(self.program.outputs, cotangents))
        for node, pullback in reversed(self.entries):
            since = len(current().steps)
            if node.op.kind == "reshape" and node.inputs[0] in self.tables:
                sums.add([(node.inputs[0], term) for term in sums.take_scattered(node.outputs[0])])
            rule = derivative_of(node.op)
            take = sums.take_unrounded if rule and rule.passes_on else sums.take
            arriving = [take(wire) for wire in node.outputs]
            if any(d is not None for d in arriving):
                terms = pullback(arriving) if pullback else enumerate(self._primitive(node, arriving, makers))
                sums.add([(node.inputs[port], term) for port, term in terms])
            stamp(since, node)
        return sums

    def _primitive(self, node: Node, arriving: Tangents, makers: dict[int, Op]) -> Sequence[Term]:
        args, y = [self.values[wire] for wire in node.inputs], self.values[node.outputs[0]]
        wanted = flags_of(node.inputs, self.active)
        if (pull := rule_of(node).pull) is None:
            return _transposed(node, [*args, *(self.values[wire] for wire in node.outputs)], wanted, arriving)
        ctx = primitive_context(node, args, y, wanted, makers)
        ctx.masked = node.outputs[0] in self.masked
        return pull(ctx, arriving[0])


def _transposed(node: Node, values: Sequence[Wire], wanted: Flags, arriving: Tangents) -> Tangents:
    """Reverse mode on the forward rule, which is linear, so any tangents will do to run it on."""
    count, types = len(wanted), [x.type for x in values]

    def linear(*wires: Wire) -> list[Wire]:
        results = wires[count : len(values)]
        ctx = primitive_context(node, wires[:count], results[0], wanted, {})
        pushed = zip(pushed_by_rule(node, ctx, results, spread(wires[len(values) :], wanted)), node.types)
        return [zeros(type) if d is None else conformed(d, type) for d, type in pushed]

    tangents = chosen(types, wanted)
    program = program_of(trace_graph(linear, [*types, *tangents], definition=True), [*types, *tangents])
    varied = (False,) * len(values) + (True,) * len(tangents)
    active = active_in_body(program, varied, tuple(d is not None for d in arriving))
    tape = Tape(program, [*values, *map(zeros, tangents)], active)
    return spread(tape.pull(arriving, program.inputs[len(values) :]), wanted)


@memoized
def halves_of(
    program: Program,
    inputs: Flags,
    outputs: Flags,
    masked: Collection[int],
    invariant: Collection[int] = (),
    tables: Collection[int] = (),
    unrounded: bool = False,
) -> Halves:
    """Equal layers share one program, so each is differentiated once. `tables` are positions of inputs.

    With `unrounded`, the cotangents of f16 and bf16 come and go in f32.
    """
    scatters: list[tuple[int, tuple[Size, ...], int]] = []

    def linearise(args: Sequence[Wire]) -> Linearised:
        active = active_in_body(program, inputs, outputs)
        tape = Tape(program, args, active, {program.inputs[port] for port in tables}, masked)

        def pullback(cotangents: Tangents) -> Tangents:
            sums, apart = tape.sums(cotangents), []
            for port in tables:
                for shape, axis, indices, values in sums.take_scattered(program.inputs[port]):
                    scatters.append((port, shape, axis))
                    apart += [indices, values]
            if not unrounded:
                return [*map(sums.take, program.inputs), *apart]
            wholes = map(sums.take_unrounded, program.inputs)
            return [*(None if d is None else widened(d) for d in wholes), *apart]

        return tape.outputs, pullback

    both = split(linearise, types_of(program, program.inputs), outputs, invariant, unrounded)
    return replace(both, gives=both.gives[: len(inputs)], scatters=tuple(scatters))


def _ruled_halves(node: Node, inputs: Flags, outputs: Flags, masked: bool) -> Halves:
    def linearise(args: Sequence[Wire]) -> Linearised:
        results = emit_again(node, args)

        def pullback(cotangents: Tangents) -> Tangents:
            if node.op.has(Trait.CUSTOM_RULE):
                return apply_rule(node, "custom_vjp", [*args, *results], cotangents, inputs)
            ctx = definition_context(node, args, results[0], inputs)
            ctx.masked = masked
            pull: Any = rule_of(node).pull
            pulled = pull(ctx, cast(cotangents[0], dtype_of(ctx.y)))
            pairs = zip(chosen(pulled, tensor_ports(node)), args, inputs)
            return [conformed(d, x.type) if wanted and d is not None else None for d, x, wanted in pairs]

        return results, pullback

    program = node.bodies[0]
    if (key := (_ruled_halves, inputs, outputs, masked)) not in program.memo:
        program.memo[key] = split(linearise, types_of(program, program.inputs), outputs)
    halves: Halves = program.memo[key]
    return halves


def _definition(
    node: Node, args: Sequence[Wire], inputs: Flags, outputs: Flags, masked: bool, tables: tuple[int, ...]
) -> Recorded:
    """One box forwards, which gives its residuals as well, and one box backwards."""
    recomputes = node.op.operation is CHECKPOINT
    if is_transparent(node):
        (body,) = node.bodies
        halves = halves_of(body, inputs, outputs, maskable_in(node, body, masked), tables=tables)
        forward = call_op(halves.forward, name=node.op.name)
        results = emit_again(node, args) if recomputes else current().add(forward, args)
    else:
        halves = _ruled_halves(node, inputs, outputs, masked)
        results = emit_again(node, args)
    known = [*args, *results]

    def pullback(cotangents: Tangents) -> Terms:
        arriving = filled(cotangents, node.types, outputs)
        if recomputes:
            pulled = pulled_anew(halves, args, arriving)
        else:
            operands = [*(known[place] for place in halves.needs), *arriving]
            pulled = current().add(call_op(halves.backward, name=f"d_{node.op.name}"), operands)
        return [*enumerate(spread(pulled, halves.gives)), *halves.scattered(pulled)]

    return results[: len(node.outputs)], pullback


def _cond(node: Node, args: Sequence[Wire], inputs: Flags, outputs: Flags, masked: bool) -> Recorded:
    """The backward branch runs its forward half again, so nothing is saved for the branch not taken.

    So does the body of a `with_size`, whose values may have sizes that mean nothing outside it.
    """
    pred, *operands = args

    def pullback(cotangents: Tangents) -> Terms:
        arriving = filled(cotangents, node.types, outputs)

        def branch(body: Program) -> list[Wire]:
            halves = halves_of(body, inputs[1:], outputs, maskable_in(node, body, masked))
            known = [*operands, *inline(halves.forward, operands)]
            results = inline(halves.backward, [*(known[place] for place in halves.needs), *arriving])
            return filled(spread(results, halves.gives), [x.type for x in operands], inputs[1:])

        if node.op.kind == "with_size":
            symbol, limit = node.op["symbol"], node.op["limit"]
            pulled = control.with_size(pred, lambda size: branch(node.bodies[0]), symbol, limit)
        else:
            pulled = control.cond(pred, lambda: branch(node.bodies[0]), lambda: branch(node.bodies[1]))
        return enumerate(spread(pulled, inputs))

    return emit_again(node, args), pullback


def _scan(node: Node, args: Sequence[Wire], inputs: Flags, outputs: Flags, masked: bool) -> Recorded:
    """A scan that stacks its residuals, and a scan the other way that reads them.

    The cotangents of rows that the body reads from a constant are stacked too, and scattered once.
    """
    carries, reverse = node.op["carries"], node.op["reverse"]
    stop, count = carries + node.op["sequences"], len(args)
    inputs, outputs = loop_activity(node, inputs, outputs)
    (body,), constants = node.bodies, range(stop, count)
    halves = halves_of(
        body, inputs, outputs, maskable_in(node, body, masked), constants, constants, unrounded=True
    )
    # The sequences and the stacked results are in memory already, and constants are the same in each round.
    rows_of_results = range(count + carries, count + len(node.outputs))
    extra = [
        place for place in halves.needs if place not in range(carries, count) and place not in rows_of_results
    ]

    def forward(carry: list[Wire], rows: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        operands = [*carry, *rows, *args[stop:]]
        known = [*operands, *inline(halves.forward, operands)]
        return known[count : count + carries], [known[place] for place in (*rows_of_results, *extra)]

    last, stacks = control.scan(forward, list(args[:carries]), list(args[carries:stop]), reverse)
    stacked = dict(zip((*range(carries, stop), *rows_of_results, *extra), (*args[carries:stop], *stacks)))
    read = [place for place in halves.needs if place in stacked]
    types = types_of(body, body.inputs)
    wide = list(map(working_type, types))

    def backward(carry: list[list[Wire]], rows: list[list[Wire]]) -> tuple[list[list[Wire]], list[Any]]:
        (carried, totals), (residuals, arriving, _) = carry, rows
        known = dict(enumerate(args)) | dict(zip(read, residuals))
        arriving = list(map(widened, arriving))
        results = inline(halves.backward, [*(known[place] for place in halves.needs), *carried, *arriving])
        pulled = spread(results, halves.gives)
        totals = [total + d for total, d in zip(totals, chosen(pulled[stop:], halves.gives[stop:]))]
        by_row = filled(pulled[carries:], types[carries:], halves.gives[carries:stop])
        by_row = list(map(conformed, by_row, chosen(types[carries:], halves.gives[carries:stop])))
        return [filled(pulled, wide, inputs[:carries]), totals], [by_row, results[sum(halves.gives) :]]

    def pullback(cotangents: Tangents) -> Terms:
        carried = list(map(widened, filled(cotangents, node.types, outputs[:carries])))
        totals = [zeros(type) for type in chosen(wide[stop:], halves.gives[stop:])]
        arriving = filled(cotangents[carries:], node.types[carries:], outputs[carries:])
        counter = [] if read or arriving else [positions(shape_of(args[carries])[0])]
        rows = [[stacked[place] for place in read], arriving, counter]
        (carried, totals), (by_rows, apart) = control.scan(backward, [carried, totals], rows, not reverse)
        whole = [*spread(carried, inputs[:carries]), *spread([*by_rows, *totals], halves.gives[carries:])]
        scattered = [
            (port, term._replace(values=moved(term.values, [0], [term.axis])))
            for port, term in halves.scattered(apart)
        ]
        return [*enumerate(whole), *scattered]

    return [*last, *stacks[: len(rows_of_results)]], pullback


def _while_loop(node: Node, args: Sequence[Wire], inputs: Flags, outputs: Flags, masked: bool) -> Recorded:
    """With a bound it is a scan, whose rounds do nothing once the test has failed."""
    if (steps := node.op["max_steps"]) is None:
        cause = "cannot go backwards through a while_loop, whose number of rounds is not known"
        bounded = "give cs.while_loop max_steps=, write a for loop with break, loop with cs.scan"
        raise refusal(f"{cause}: {bounded}, use cs.jvp, or give it a rule with cs.custom_vjp", node.origin)
    (test, body), carries = map(graph_of, node.bodies), node.op["carries"]

    def as_scan(*wires: Wire) -> list[Wire]:
        def step(carry: list[Wire], _: Wire) -> tuple[list[Wire], None]:
            operands = [*carry, *wires[carries:]]
            return control.cond(
                inline(test, operands)[0], lambda: inline(body, operands), lambda: carry
            ), None

        return list(control.scan(step, list(wires[:carries]), positions(steps))[0])

    types = [x.type for x in args]
    program = program_of(pruned(as_scan, types), types)
    tape = Tape(
        program, args, active_in_body(program, inputs, outputs), (), maskable_in(node, program, masked)
    )
    return tape.outputs, lambda cotangents: enumerate(tape.pull(cotangents, program.inputs))


_CONTROL = {"cond": _cond, "scan": _scan, "while_loop": _while_loop, "with_size": _cond}
