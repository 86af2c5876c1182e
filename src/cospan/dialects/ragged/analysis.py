"""Finds which values of a program vary by row, and where their batch axis is.

A ragged program means a loop over rows. A value that varies by row usually has a batch axis, as
`[b, j0, d]` does, but need not: `arange(j0)` is `[j0]`, and is each row's own. Summing the batch axis
away leaves each row with a *share* of a sum, which is added up once no ragged axis is left. That is
what the gradient of such a value looks like. Anything else that mixes rows is refused here.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cospan.analysis.axes import adds_up, gives_zeros, is_linear, labels_of
from cospan.ir.dce import live_steps
from cospan.ir.program import Node, Program
from cospan.ir.rules import Labels
from cospan.ir.traits import Trait
from cospan.ops.reductions import reduced_axes
from cospan.support.errors import CheckError
from cospan.types.dims import Size, is_ragged, same, symbols
from cospan.types.patterns import parts
from cospan.types.ragged_shapes import Shape, has_ragged
from cospan.types.tensors import NatType, ShapeType

Role = Literal["value", "share", "mask"]
"""A mask comes from testing shares against zero, and may only steer them."""


class Rows(NamedTuple):
    """How a value varies by row."""

    batch: Size
    axis: int | None
    role: Role = "value"
    guesses: frozenset[int] = frozenset()
    """The nodes, by id, at which the axis was taken for the batch because of its size. Empty if certain."""


class Step(NamedTuple):
    node: Node
    how: Literal["dense", "rows", "merge", "split", "control", "scan_rows"] = "dense"
    batch: Size = 0
    axes: tuple[int | None, ...] = ()
    """For each operand, the axis that meets the batch."""
    results: tuple[Rows | None, ...] = ()
    bodies: "tuple[Analysis, ...]" = ()


class Conflict(CheckError):
    """The batch axis cannot be followed. If some of the evidence was a guess, the analysis starts again."""

    node: Node
    guesses: frozenset[int]


@dataclass
class Analysis:
    program: Program
    batches: Mapping[str, Size]
    """The batch that each ragged symbol belongs to."""
    wrong_guesses: set[int]
    is_trial: bool
    """Whether this only asks if the program has a meaning, and not if packing can serve it."""
    rows: dict[int, Rows] = field(default_factory=dict)
    """The wires that vary by row. A pooled `[b, d]` is an ordinary tensor again, unless `one_row`."""
    one_row: bool = False
    """Whether this is a body that runs on one row at a time."""
    zeros: set[int] = field(default_factory=set)
    steps: list[Step] = field(default_factory=list)
    pooled_axes: dict[int, int] = field(default_factory=dict)
    learned: set[int] = field(default_factory=set)
    """The wires that a gradient could flow back through."""

    def shape(self, wire: int) -> Shape:
        return self.program.types[wire].shape

    def run(self) -> "Analysis":
        self.learned.update(wire for wire in self.program.inputs if self._is_smooth(wire))
        for node in live_steps(self.program):
            if node.op.kind == "load" or not self.learned.isdisjoint(node.inputs):
                self.learned.update(filter(self._is_smooth, node.outputs))
            if gives_zeros(node.op, self.zeros.issuperset(node.inputs)):
                self.zeros.update(node.outputs)
            step = _control_step(self, node) if node.op.has(Trait.CONTROL) else self._primitive(node)
            for wire, rows in zip(node.outputs, step.results):
                if rows is not None:
                    self._note(node, wire, rows)
            self.steps.append(step)
        return self

    def has_guesses(self) -> bool:
        """Whether some axis was taken for the batch because of its size."""
        return any(rows and rows.guesses for step in self.steps for rows in step.results) or any(
            body.has_guesses() for step in self.steps for body in step.bodies
        )

    def _is_smooth(self, wire: int) -> bool:
        return self.program.types[wire].dtype.has_nan

    def _note(self, node: Node, wire: int, rows: Rows) -> None:
        if self.one_row or has_ragged(self.shape(wire)):
            self.rows[wire] = rows
        elif rows.axis is not None:
            self.pooled_axes[wire] = rows.axis
        elif rows.role != "share" and not same(rows.batch, 1):
            # Its gradient would be summed over the rows too early, and its type would hide that.
            if wire in self.learned and not self.is_trial:
                raise self.refusal(
                    node,
                    "gives a different value for each row, but its result has no batch axis to hold them",
                )
            self.rows[wire] = rows

    def refusal(self, node: Node, cause: str, guesses: frozenset[int] = frozenset()) -> Conflict:
        error = Conflict(f"{node.op.name} {cause}", node.origin, node.details(self.program.types))
        error.node, error.guesses = node, guesses
        return error

    def batch_of(self, node: Node) -> Size | None:
        """The batch whose rows the node works on, or None for an ordinary node."""
        found = {self.rows[wire].batch for wire in node.inputs if wire in self.rows}
        for size in filter(is_ragged, node.sizes()):
            found.update(self.batches[str(symbol)] for symbol in symbols(size) if is_ragged(symbol))
        if len(found) > 1:
            raise self.refusal(
                node, f"mixes rows of different batches, {' and '.join(sorted(map(str, found)))}"
            )
        return found.pop() if found else None

    def _primitive(self, node: Node) -> Step:
        batch = self.batch_of(node)
        if batch is None:
            return Step(node)
        operands, result = [self.shape(wire) for wire in node.inputs], node.types[0].shape
        if (labels := labels_of(node.op, operands, result)) is None:
            raise self.refusal(node, "has no rule for ragged operands")
        if node.op.kind == "reshape" and has_ragged(operands[0]) != has_ragged(result):
            return self._regrouping(node, batch)
        count = len(node.outputs)  # Several results have one shape.
        if same(batch, 1):
            return Step(node, "rows", batch, (None,) * len(node.inputs), (Rows(batch, None),) * count)
        role = self._role(node)
        label, guesses = self._batch_label(node, labels)
        if label is None and role == "value" and id(node) not in self.wrong_guesses:
            label, guesses = self._guess(node, labels, batch), frozenset((id(node),))
        axes = tuple(
            own.index(label)
            if label is not None and label in own and not same(shape[own.index(label)], 1)
            else None
            for own, shape in zip(labels, operands)
        )
        if label is None:
            return Step(node, "rows", batch, axes, (Rows(batch, None, role),) * count)
        if role != "value":
            raise self.refusal(node, _NO_SUM_OF_ROWS, guesses)
        if isinstance(label, int):
            return Step(node, "rows", batch, axes, (Rows(batch, label, role, guesses),) * count)
        self._check_combines_rows(node, guesses)
        return Step(node, "rows", batch, axes, (Rows(batch, None, "share"),))

    def _batch_label(self, node: Node, labels: Sequence[Labels]) -> tuple[object, frozenset[int]]:
        known = [(own, self.rows.get(wire)) for own, wire in zip(labels, node.inputs)]
        claims = [(own[rows.axis], rows.guesses) for own, rows in known if rows and rows.axis is not None]
        if not claims:
            return None, frozenset()
        for label, guesses in claims:
            if label is None:
                raise self.refusal(node, "cannot work along the batch axis of a ragged tensor", guesses)
        # Trust what is certain, and then what lies further left.
        claims.sort(key=lambda claim: (bool(claim[1]), str(claim[0])))
        for label, guesses in claims:
            if label != claims[0][0]:
                raise self.refusal(node, "has operands whose batch axes do not line up", guesses)
        label, is_guess = claims[0][0], bool(claims[0][1])
        return label, frozenset().union(*(guesses for _, guesses in claims if is_guess))

    def _guess(self, node: Node, labels: Sequence[Labels], batch: Size) -> int | None:
        """The batch axis of a result that inherits none: the first of that size, before any ragged one."""
        shape = node.types[0].shape
        for own, wire in zip(labels, node.inputs):
            label = own[self.pooled_axes[wire]] if wire in self.pooled_axes else None
            if isinstance(label, int):
                return label
        taken = {
            label
            for own, wire in zip(labels, node.inputs)
            for label, size in zip(own, self.shape(wire))
            if wire in self.rows and not same(size, 1)
        }
        reachable = {label for own in labels for label in own}
        for axis, size in enumerate(shape):
            if is_ragged(size):
                break
            if (
                same(size, batch)
                and axis not in taken
                and (axis in reachable or node.op.kind == "broadcast_to")
            ):
                return axis
        return None

    def _role(self, node: Node) -> Role:
        roles = [self.rows[wire].role if wire in self.rows else "value" for wire in node.inputs]
        shares = [port for port, role in enumerate(roles) if role == "share"]
        if not shares:
            return "mask" if "mask" in roles else "value"
        # The chain rule asks whether a cotangent is 0, and whether it equals itself.
        if node.op.kind in ("equal", "not_equal") and len(set(node.inputs) - self.zeros) == 1:
            return "mask"
        zeros = [port for port, wire in enumerate(node.inputs) if wire in self.zeros]
        adds_tokens = shares == [2] and self.scatters_tokens(node) and node.op["mode"] == "add"
        if adds_tokens or is_linear(node.op, shares, zeros):
            return "share"
        raise self.refusal(node, _NO_SUM_OF_ROWS)

    def scatters_tokens(self, node: Node) -> bool:
        """Whether the node scatters every token of the batch into one ordinary tensor."""
        if node.op.kind != "scatter" or node.op["batch"] or node.inputs[0] in self.rows or self.one_row:
            return False
        return sum(map(is_ragged, self.shape(node.inputs[1]))) == 1

    def _check_combines_rows(self, node: Node, guesses: frozenset[int]) -> None:
        if adds_up(node.op):
            return
        if node.op.has(Trait.REDUCTION) and not has_ragged(node.types[0].shape) and not self.one_row:
            return
        if node.op.kind == "scatter":
            adds, indices = node.op["mode"] == "add", self.rows.get(node.inputs[1])
            # The last write wins, so the packed order must be that of the indices.
            in_order = (
                indices is not None and indices.axis == 0 and has_ragged(self.shape(node.inputs[1])[1:2])
            )
            if (adds and node.inputs[0] in self.zeros) or (self.scatters_tokens(node) and (adds or in_order)):
                return
        axes = f" (axes {reduced_axes(node.op)})" if node.op.has(Trait.REDUCTION) else ""
        raise self.refusal(node, f"over the batch{axes} has no meaning while rows differ in length", guesses)

    def _regrouping(self, node: Node, batch: Size) -> Step:
        """A reshape that merges the batch with its ragged axes, or splits them again."""
        merges, rows = has_ragged(self.shape(node.inputs[0])), self.rows.get(node.inputs[0])
        shape = self.shape(node.inputs[0]) if merges else node.types[0].shape
        axes = [is_ragged(size) for size in shape[1:] if not same(size, 1)]
        packed_order = same(shape[0], batch) and axes == sorted(axes, reverse=True)
        axis = None if same(batch, 1) else 0
        if self.one_row or not packed_order or (rows is not None and rows[1:3] != (axis, "value")):
            raise self.refusal(
                node,
                "can merge or split the batch axis only when it is first, with the ragged axes next",
                rows.guesses if rows else frozenset(),
            )
        return Step(
            node, "merge" if merges else "split", batch, (axis,), (None if merges else Rows(batch, axis),)
        )


_NO_SUM_OF_ROWS = (
    "uses a sum over the batch of rows that differ in length, which has no meaning; "
    "reduce the ragged axis too"
)


def analyse(program: Program) -> Analysis:
    """Raises CheckError when the program has no meaning as a loop over rows."""
    try:
        return follow_rows(program)
    except Conflict as conflict:
        raise CheckError(str(conflict)) from None


def follow_rows(program: Program, without: Collection[int] = ()) -> Analysis:
    """Like `analyse`, but where one node is to blame the error is a Conflict, which has it.

    `without` makes it a trial of whether the program has a meaning if those guesses are wrong.
    """
    batches: dict[str, Size] = {}
    inputs: dict[int, Rows] = {}
    for wire in program.inputs:
        type_ = program.types[wire]
        if has_ragged(type_.shape):
            batch = type_.shape[0]
            if is_ragged(batch):
                raise CheckError(f"a ragged dim needs its batch as the first axis, but {type_} has none")
            inputs[wire] = Rows(batch, None if same(batch, 1) else 0)
            for symbol in (symbol for size in type_.shape for symbol in symbols(size) if is_ragged(symbol)):
                if not same(owner := batches.setdefault(str(symbol), batch), batch):
                    raise CheckError(f"{symbol} belongs to the batch {owner}, so {type_} cannot have it")
    for given in program.signature.inputs:
        if isinstance(given, NatType | ShapeType) and has_ragged(list(parts(given))):
            raise CheckError(f"{given} varies by row, so it cannot be an input; pass a ragged tensor")
    wrong_guesses = set(without)
    while True:
        try:
            analysis = Analysis(program, _Batches(batches), wrong_guesses, bool(without), dict(inputs)).run()
        except Conflict as conflict:
            if conflict.guesses <= wrong_guesses:
                raise
            wrong_guesses |= conflict.guesses
        else:
            _check_results(analysis)
            return analysis


class _Batches(dict[str, Size]):
    def __missing__(self, name: str) -> Size:
        raise CheckError(f"the ragged dim {name} is not an axis of any input, so it has no rows")


def _check_results(analysis: Analysis) -> None:
    producers = {wire: step.node for step in analysis.steps for wire in step.node.outputs}
    for wire in analysis.program.outputs:
        rows, type_ = analysis.rows.get(wire), analysis.program.types[wire]
        if rows is None or rows.axis == 0 or same(rows.batch, 1):
            continue
        if rows.role == "value":
            cause = f"gives the result {type_}, which varies by row, so it needs the batch as its first axis"
        else:
            cause = f"gives {type_}, a sum over rows that differ in length; reduce the ragged axis too"
        raise analysis.refusal(producers[wire], cause)


def _control_step(outer: Analysis, node: Node) -> Step:
    given = [outer.rows.get(wire) for wire in node.inputs]
    kind = node.op.kind
    if kind == "scan" and has_ragged(outer.shape(node.inputs[node.op["carries"]])[:1]):
        return _scan_along_rows(outer, node)
    carries = 0 if kind == "cond" else node.op["carries"]
    if kind == "scan":
        for port in range(carries, carries + node.op["sequences"]):
            given[port] = _item(outer, node, given[port])
    bodies = tuple(_body(outer, body, given[kind == "cond" :]) for body in node.bodies)
    if not any(given) and all(step.how == "dense" for body in bodies for step in body.steps):
        return Step(node)
    if outer.one_row:
        raise outer.refusal(node, "inside a scan along a ragged axis is not supported")
    *others, results = ([body.rows.get(wire) for wire in body.program.outputs] for body in bodies)
    if (kind == "cond" and given[0]) or (kind == "while_loop" and others[0][0]):
        raise outer.refusal(node, "needs one predicate for the whole batch; use where to choose row by row")
    for first, second in zip(others[0] if kind == "cond" else given[:carries], results):
        if (first and first[:3]) != (second and second[:3]):
            raise outer.refusal(
                node, "must keep each ragged value's batch axis in one place", _guesses(first, second)
            )
    if kind == "scan":
        results[carries:] = map(_stacked, results[carries:])
    return Step(node, "control", results=tuple(results), bodies=bodies)


def _body(
    outer: Analysis, program: Program, inputs: Sequence[Rows | None], one_row: bool = False
) -> Analysis:
    rows = {wire: rows for wire, rows in zip(program.inputs, inputs, strict=True) if rows}
    body = Analysis(program, outer.batches, outer.wrong_guesses, outer.is_trial, rows, one_row)
    return body if one_row else body.run()


def _guesses(*values: Rows | None) -> frozenset[int]:
    return frozenset().union(*(rows.guesses for rows in values if rows))


def _item(outer: Analysis, node: Node, sequence: Rows | None) -> Rows | None:
    if sequence is None or sequence.axis is None:
        return sequence
    if sequence.axis == 0:
        cause = "cannot step through a ragged batch: its rows have different shapes"
        raise outer.refusal(node, cause, sequence.guesses)
    return sequence._replace(axis=sequence.axis - 1)


def _stacked(item: Rows | None) -> Rows | None:
    return item if item is None or item.axis is None else item._replace(axis=item.axis + 1)


def _by_size(outer: Analysis, scan: Node, shape: Shape, batch: Size) -> Rows:
    axes = [axis for axis, size in enumerate(shape) if same(size, batch) and not same(batch, 1)]
    if not axes or id(scan) in outer.wrong_guesses:
        return Rows(batch, None)
    return Rows(batch, axes[0], guesses=frozenset((id(scan),)))


def _scan_along_rows(outer: Analysis, node: Node) -> Step:
    """A recurrence over each row's own items. Every row has a carry of its own."""
    batch, (program,), carries = outer.batch_of(node), node.bodies, node.op["carries"]
    assert batch is not None
    if outer.one_row:
        raise outer.refusal(node, "inside a scan along a ragged axis is not supported")
    given = [outer.rows.get(wire) for wire in node.inputs]
    given[:carries] = (
        rows or _by_size(outer, node, outer.shape(wire), batch)
        for rows, wire in zip(given[:carries], node.inputs)
    )
    inputs = list(given)
    for port in range(carries, carries + node.op["sequences"]):
        inputs[port] = _item(outer, node, given[port])

    # A carry with no batch axis that starts at zero may be gathering shares, as a weight's gradient does.
    sums = [
        port
        for port, rows in enumerate(given[:carries])
        if rows and rows.axis is None and node.inputs[port] in outer.zeros
    ]
    trial = _body(outer, program, inputs, one_row=True)
    trial.zeros.update(program.inputs[port] for port in sums)
    trial.run()
    for port in sums:
        if (rows := trial.rows.get(program.outputs[port])) and rows.role == "share":
            inputs[port] = rows
    body = _body(outer, program, inputs, one_row=True).run()

    results = inputs[:carries]
    for port, (carry, wire) in enumerate(zip(inputs[:carries], program.outputs)):
        if carry and (rows := body.rows.get(wire)):
            if rows.role != carry.role or rows.axis not in (None, carry.axis):
                raise outer.refusal(node, "along a ragged axis needs a carry for each row, such as [b, d]")
            if rows.axis is not None and not rows.guesses:  # The body bore the guess out.
                results[port] = rows
    items = (
        body.rows.get(wire) or _by_size(outer, node, body.shape(wire), batch)
        for wire in program.outputs[carries:]
    )
    axes = tuple(rows and rows.axis for rows in given)
    return Step(node, "scan_rows", batch, axes, (*results, *map(_stacked, items)), (body,))
