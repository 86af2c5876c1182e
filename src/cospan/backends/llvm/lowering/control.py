"""How conditionals and loops become control flow around stages. Nothing is unrolled."""

from collections.abc import Sequence

from cospan.backends.llvm.kernel_ir import Formula, load
from cospan.backends.llvm.lowering import affine
from cospan.backends.llvm.lowering.demand import updated_operands
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.steps import Branch, Failure, LeaveUnless, Read, Repeat
from cospan.backends.llvm.views import Buffer, whole
from cospan.ir.program import Node, substituted
from cospan.ops.assertions import ERRORS
from cospan.types.dims import Size, as_poly, as_size, maximum
from cospan.types.polynomial import MAX, as_atom
from cospan.types.tensors import i64


def _loads(buffers: Sequence[Buffer]) -> list[Formula]:
    return [load(whole(buffer), buffer.shape) for buffer in buffers]


def _results(scope: Scope, node: Node) -> list[Buffer]:
    return [scope.temporary(result.dtype, result.shape) for result in node.types]


def _start(scope: Scope, initial: Sequence[Formula], carries: Sequence[Buffer]) -> None:
    for formula, carry in zip(initial, carries, strict=True):
        scope.store(formula.broadcast(carry.shape), whole(carry))


def _unless_known(
    results: list[Formula], firsts: Sequence[Formula], others: Sequence[Formula]
) -> list[Formula]:
    """A result is a literal if it is that on one way, and the same or unchanged on the other."""
    for port, (result, first, other) in enumerate(zip(results, firsts, others)):
        if first.code[-1].kind == "literal" and not result.shape and other.code in (first.code, result.code):
            results[port] = first
    return results


def _item(sequence: Formula, position: Size) -> Formula:
    return sequence.sliced(0, position, 1).picking(range(1, len(sequence.shape)), sequence.shape[1:])


def cond(scope: Scope, node: Node) -> list[Formula]:
    predicate, *args = (scope.wires[wire] for wire in node.inputs)
    symbol, results = scope.read(predicate), _results(scope, node)
    given = list(args)
    for result, port in zip(results, updated_operands(node)):
        # What a branch may update is carried through it, as through a loop, so that it stays in place.
        if (
            port
            and result.shape
            and args[port - 1] is given[port - 1]
            and args[port - 1].shape == result.shape
        ):
            _start(scope, [args[port - 1]], [result])
            (args[port - 1],) = _loads([result])
    branches, sides = [], []
    for body in node.bodies:
        inner = scope.inner()
        sides.append(inner.run(body, args))
        branches.append(inner.finish(sides[-1], results))
    scope.steps.append(Branch(symbol, *branches))
    return _unless_known(_loads(results), *sides)


def with_size(scope: Scope, node: Node) -> list[Formula]:
    """Each use of a body gets a symbol of its own, unless the value is a size already."""
    value, *args = (scope.wires[wire] for wire in node.inputs)
    size = value.affine.offset if value.affine else scope.bind(value, node.op["limit"])
    results = scope.run_inside(substituted(node.bodies[0], {node.op["symbol"]: size}), args)
    return [result._replace(shape=type.shape) for result, type in zip(results, node.types)]


def _unclamped(count: Size) -> Size:
    """Inside a loop, its `max(n, 0)` rounds are `n`."""
    atom = as_atom(as_poly(count))
    parts = [part for part in atom.operands if part] if atom and atom.kind == MAX else []
    return as_size(parts[0]) if len(parts) == 1 else count


def scan(scope: Scope, node: Node) -> list[Formula]:
    operands = [scope.wires[wire] for wire in node.inputs]
    carried = node.op["carries"]
    varying = carried + node.op["sequences"]
    results = _results(scope, node)
    carries, stacks = results[:carried], results[carried:]
    _start(scope, operands[:carried], carries)

    count = operands[carried].shape[0]
    counter = scope.lowering.size(_unclamped(count) - 1)
    position = count - 1 - counter if node.op["reverse"] else counter
    inner = scope.inner()
    inner.carries = carries
    items = [_item(sequence, position) for sequence in operands[carried:varying]]
    outputs = inner.run(node.bodies[0], [*_loads(carries), *items, *operands[varying:]])
    for output, stack in zip(outputs[carried:], _loads(stacks), strict=True):
        target = _item(stack, position).view
        assert target is not None
        inner.store(output, target)
    scope.steps.append(Repeat(counter, count, inner.finish(outputs[:carried], carries)))
    return _unless_known(_loads(results), operands[:carried], outputs)


def while_loop(scope: Scope, node: Node) -> list[Formula]:
    operands = [scope.wires[wire] for wire in node.inputs]
    carries = _results(scope, node)
    _start(scope, operands[: len(carries)], carries)
    args = [*_loads(carries), *operands[len(carries) :]]

    test, step = scope.inner(), scope.inner()
    step.carries = carries
    symbol = test.read(test.run(node.bodies[0], args)[0])
    asking, outputs = test.finish(), step.run(node.bodies[1], args)
    body = [*asking, LeaveUnless(symbol), *step.finish(outputs, carries)]
    scope.steps.append(Repeat(scope.lowering.symbol(), None, body))
    return _unless_known(_loads(carries), operands, outputs)


def guard(scope: Scope, node: Node) -> list[Formula]:
    """Passes a value on, and fails unless all of its flags are true."""
    value, fits = (scope.wires[wire] for wire in node.inputs)
    message = node.op["message"].replace("{", "{{").replace("}", "}}")
    failure = Failure(ERRORS[node.op["error"]], message, (), node.origin)
    if sizes := affine.ordered(fits):
        scope.require_of_sizes(*sizes, failure)
    elif fits.code[-1].kind != "literal" or not fits.code[-1].number:
        least, _, early = scope.extremes(fits.cast(i64))
        scope.require(1, least, failure, early)
    return [value]


def each_row(scope: Scope, node: Node) -> list[Formula]:
    """A loop over the rows of a ragged batch, which binds each row's lengths and offsets to symbols."""
    table, *args = (scope.wires[wire] for wire in node.inputs)
    results, counter, limits = _results(scope, node), scope.lowering.symbol(), scope.lowering.limits
    row = scope.in_memory(table).sliced(0, counter, 1)
    reads = []
    for column, (symbol, limit) in enumerate(zip(node.op["symbols"], node.op["limits"], strict=True)):
        limits[symbol.name] = maximum(limits.get(symbol.name, limit), limit)
        reads.append(Read(symbol, row.sliced(1, column, 1)))
    inner = scope.inner()
    outputs = inner.run(node.bodies[0], args)
    for output, result, start in zip(outputs, results, node.op["starts"], strict=True):
        inner.store(output, whole(result).sliced(0, start, output.shape[0]))
    scope.steps.append(Repeat(counter, table.shape[0], [*reads, *inner.finish()]))
    return _loads(results)
