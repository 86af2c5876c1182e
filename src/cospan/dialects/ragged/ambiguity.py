"""Refusing a program of a fixed number of rows, in which an axis as long may or may not be the batch.

A guess is harmless if its axis only ever lines up with the batch, since both readings then pick each row's
own entry. Any other guess stands only if the program has no meaning without it.
"""

from cospan.analysis.axes import labels_of
from cospan.dialects.ragged.analysis import Analysis, Step, follow_rows
from cospan.ir.program import Node
from cospan.support.errors import CheckError

Guesses = frozenset[int]


def require_one_meaning(analysis: Analysis) -> None:
    known = [batch for batch in analysis.batches.values() if isinstance(batch, int)]
    for guess, node in _Reliance(analysis).decisive.items() if known else ():
        try:
            follow_rows(analysis.program, without={*analysis.wrong_guesses, guess})
        except CheckError:
            continue
        cause = f"gets an axis of {known[0]} that may be the batch, or may only be as long"
        hint = 'pass what has an entry for each row as an input, and name the batch, as in f32["b", j0]'
        raise CheckError(f"{node.op.kind} {cause}: {hint}", node.origin)


class _Reliance:
    """Finds the guesses that decide a result, each with a node at which it does."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.decisive: dict[int, Node] = {}
        self.founded: set[int] = set()
        self.pooled: dict[int, dict[int, Guesses]] = {}
        """For an ordinary tensor, the axes that came from the batch, and the guesses that each rests on."""
        for step in analysis.steps:
            self._follow_pooled(step)
            self._follow_rows(step)
            for wire in set(step.node.outputs).intersection(analysis.program.outputs):
                self._rely_on(step.node, *self.pooled.get(wire, {}).values())
            for body in step.bodies:
                self.decisive |= _Reliance(body).decisive

    def _rely_on(self, node: Node, *guesses: Guesses) -> None:
        for guess in frozenset[int]().union(*guesses) - self.founded:
            self.decisive.setdefault(guess, node)

    def _follow_pooled(self, step: Step) -> None:
        node, found = step.node, dict[int, Guesses]()
        if self.pooled.keys().isdisjoint(node.inputs):
            return
        labels = labels_of(node.op, list(map(self.analysis.shape, node.inputs)), node.types[0].shape)
        for port, wire in enumerate(node.inputs):
            for axis, guesses in self.pooled.get(wire, {}).items():
                if step.axes and step.axes[port] == axis:
                    self.founded.update(*(rows.guesses for rows in step.results if rows and not guesses))
                elif step.how == "dense" and labels and isinstance(label := labels[port][axis], int):
                    other = found.get(label, guesses)
                    found[label] = other | guesses if other and guesses else frozenset()
                else:
                    self._rely_on(node, guesses)
        if len(found) > 1:
            self._rely_on(node, *found.values())
        self.pooled[node.outputs[0]] = found

    def _follow_rows(self, step: Step) -> None:
        varying = self.analysis.rows
        if step.how == "merge" or any(rows and rows.role == "share" for rows in step.results):
            given = (varying[wire] for wire in step.node.inputs if wire in varying)
            claims = [rows.guesses for rows in given if rows.axis is not None]
            self._rely_on(step.node, *(claims if all(claims) else ()))
        for wire, rows in zip(step.node.outputs, step.results):
            if rows and rows.axis is not None and wire not in varying:
                self.pooled[wire] = {rows.axis: rows.guesses - self.founded}
