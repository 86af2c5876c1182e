"""Decomposition: each primitive that a target lacks is replaced by what it is made of."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import cospan.library  # noqa: F401 (decompositions call NumPy on wires)
from cospan.check.lower import Keep
from cospan.frontend.decomposition import can_decompose, decomposition
from cospan.ir.op import MAX_NESTING
from cospan.ir.program import Node, Program
from cospan.ir.verify import verified
from cospan.support.errors import CheckError
from cospan.types.claims import Condition

Supports = Callable[[Node], bool]


def decompose(program: Program, supports: Supports, keep: Keep | None = None) -> Program:
    """The program without the nodes that `supports` rejects, at any depth; itself, if it has none.

    A node that has no decomposition stays, and `supports` is not asked about it.
    """
    return _Decomposer(supports, keep).program(program, 0)


class _Decomposer:
    def __init__(self, supports: Supports, keep: Keep | None) -> None:
        self.supports, self.keep = supports, keep
        self.done: dict[Program, Program] = {}
        """Nodes that shared a body go on sharing it."""

    def program(self, program: Program, depth: int) -> Program:
        if program not in self.done:
            is_plain = not any(node.bodies or can_decompose(node.op) for node in program.steps)
            self.done[program] = program if is_plain else self._rewritten(program, depth)
        return self.done[program]

    def _rewritten(self, program: Program, depth: int) -> Program:
        steps: list[Node] = []
        types, renamed = list(program.types), dict[int, int]()
        conditions: list[Condition] = []

        def splice(body: Program, node: Node) -> Sequence[int]:
            wires = dict(zip(body.inputs, node.inputs))
            for inner in body.steps:
                outputs = tuple(range(len(types), len(types) + len(inner.outputs)))
                types.extend(inner.types)
                wires.update(zip(inner.outputs, outputs))
                inputs, path = tuple([wires[wire] for wire in inner.inputs]), (*node.path, node.op.name)
                steps.append(replace(inner, inputs=inputs, outputs=outputs, origin=node.origin, path=path))
            return [wires[wire] for wire in body.outputs]

        for node in program.steps:
            if not renamed.keys().isdisjoint(node.inputs):
                node = replace(node, inputs=tuple([renamed.get(wire, wire) for wire in node.inputs]))
            if can_decompose(node.op) and not self.supports(node):
                if depth >= MAX_NESTING:
                    raise CheckError(f"the decomposition of {node.op.name} uses itself", node.origin)
                operands = [types[wire] for wire in node.inputs]
                body = decomposition(node.op, operands, node.types, node.origin, self.keep)
                body = self.program(body, depth + 1)
                renamed.update(zip(node.outputs, splice(body, node)))
                conditions += body.signature.conditions
                continue
            bodies = tuple([self.program(body, depth) for body in node.bodies])
            for new, old in zip(bodies, node.bodies):
                conditions += new.signature.conditions[len(old.signature.conditions) :]
            steps.append(node if bodies == node.bodies else replace(node, bodies=bodies))
        if steps == program.steps:
            return program
        # What a decomposition needs of the sizes is tested on entry, like any other condition.
        needed = tuple(dict.fromkeys((*program.signature.conditions, *conditions)))
        outputs = tuple([renamed.get(wire, wire) for wire in program.outputs])
        signature = replace(program.signature, conditions=needed)
        return verified(replace(program, steps=steps, outputs=outputs, types=types, signature=signature))
