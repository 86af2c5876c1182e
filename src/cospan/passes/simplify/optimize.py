"""The optimiser: dead code, the table of laws, constants, sharing, and then the matrix products."""

from collections.abc import Iterable, Mapping
from functools import lru_cache, partial

from cospan.graph.collector import paused_collector
from cospan.ir.builder import Value
from cospan.ir.dce import compacted, needed, read_counts
from cospan.ir.program import Node, Program
from cospan.ir.structure import BODIES
from cospan.passes.simplify.canonicalize import AROUND_A_MAP, FAMILIES
from cospan.passes.simplify.laws import EXACT, FAST_MATH, Table, listed
from cospan.passes.simplify.patterns import equation
from cospan.passes.simplify.products import MERGE, ORDER, Recipe, chain_recipes, merge_recipes
from cospan.passes.simplify.simplifier import FOLD, SHARE, Rewrite, Simplifier, is_plain
from cospan.passes.simplify.stats import RewriteStats
from cospan.support.errors import CospanError, suggestion

_NAMES = [law.name for law in listed(EXACT, FAST_MATH)] + [family.name for family in FAMILIES]
RULE_NAMES = (*dict.fromkeys(_NAMES), FOLD, SHARE, ORDER, MERGE)
"""Every rule that `skip` may name."""

_MAX_PASSES = 12


def optimize_program(
    program: Program,
    *,
    reorder: bool = False,
    fast_math: bool = False,
    join_matrices: bool = False,
    skip: Iterable[str] = (),
    stats: RewriteStats | None = None,
) -> Program:
    """An equal program that does less, with the same signature and no dead node. It takes linear time.

    Every bit of every result stays as it was, unless `reorder` lets products of floats be regrouped, or
    `fast_math` allows that and the laws of real numbers. `join_matrices` merges products even where that
    copies their operands at each call. A `stats` is told what each rule did.
    """
    skipped, reorder = skipped_rules(skip), reorder or fast_math
    with paused_collector(len(program.steps)):
        return _Optimiser(reorder, fast_math, join_matrices, skipped, stats or RewriteStats()).run(program)


def skipped_rules(skip: Iterable[str]) -> frozenset[str]:
    is_many = isinstance(skip, Iterable) and not isinstance(skip, str)
    skipped = frozenset(map(str, skip if is_many else [skip]))
    for name in skipped.difference(RULE_NAMES):
        raise CospanError(f"the optimiser has no rule {name!r}{suggestion(name, RULE_NAMES)}")
    return skipped


@lru_cache(1 << 12)
def _rewrites(fast_math: bool, skip: frozenset[str], kind: str, operands: tuple[str, ...]) -> list[Rewrite]:
    """Those that may apply to a value of this kind, given the kinds of its operands."""

    def equations(table: Table) -> list[Rewrite]:
        laws = map(equation, table.get(kind, ()))
        return [Rewrite(each.law.name, each) for each in laws if each.pattern.fits(operands)]

    families = [each for each in FAMILIES if each.kind == kind and (fast_math or not each.fast_math)]
    found = (*equations(EXACT), *families, *(equations(FAST_MATH) if fast_math else ()))
    return [each for each in found if each.name not in skip]


class _Optimiser:
    def __init__(
        self, reorder: bool, fast_math: bool, join_matrices: bool, skip: frozenset[str], stats: RewriteStats
    ) -> None:
        self.laws = partial(_rewrites, fast_math, skip)
        self.reorder, self.join_matrices, self.skip, self.stats = reorder, join_matrices, skip, stats
        self._bodies: dict[int, Program] = {}

    def run(self, program: Program) -> Program:
        live = needed(program.steps, program.outputs, partial(self.stats.drop, {}, program.types))
        program = program if len(live) == len(program.steps) else compacted(program, live)
        for _ in range(_MAX_PASSES):
            fired = self.stats.fired[AROUND_A_MAP]
            program = self._rebuild(program, "", {})
            if self.stats.fired[AROUND_A_MAP] == fired:
                break
        if ORDER not in self.skip and (recipes := chain_recipes(program, floats=self.reorder)):
            program = self._rebuild(program, ORDER, recipes)
        merges = self.reorder and MERGE not in self.skip
        if merges and (recipes := merge_recipes(program, self.join_matrices)):
            program = self._rebuild(program, MERGE, recipes)
        return program

    def _bodies_of(self, node: Node) -> tuple[Program, ...]:
        """Branches and loops are entered. A definition that was kept closed stays as it is."""
        return tuple(map(self._body, node.bodies)) if node.op.kind in BODIES else node.bodies

    def _body(self, body: Program) -> Program:
        """Equal layers share a body, and so do their optimised forms."""
        if id(body) not in self._bodies:
            rule, self.stats.rule = self.stats.rule, ""
            better = self.run(body)
            self._bodies[id(body)] = self._bodies[id(better)] = better
            self.stats.rule = rule
        return self._bodies[id(body)]

    def _rebuild(self, program: Program, rule: str, recipes: Mapping[int, Recipe]) -> Program:
        """Passes every node through the simplifier. A wire with a recipe is computed by that instead."""
        simplifier = Simplifier(self.laws, self.skip, self.stats)
        simplifier.is_plain = all(map(is_plain, {id(type): type for type in program.types}.values()))
        values = dict(zip(program.inputs, simplifier.inputs_of(program)))
        makers = {wire: node for node in program.steps for wire in node.outputs} if recipes else {}
        reads, before = read_counts(program), self.stats.fired.total()

        def copy(node: Node) -> None:
            operands = tuple([lookup(wire) for wire in node.inputs])
            bodies = self._bodies_of(node) if node.bodies else ()
            for wire, value in zip(node.outputs, simplifier.copy(node, operands, bodies)):
                values[wire] = value
                simplifier.readers[value.wire] += reads[wire]

        def lookup(wire: int) -> Value:
            if wire not in values:  # A recipe wants a weight that the old program fetched later.
                copy(makers[wire])
            return values[wire]

        for node in program.steps:
            first = node.outputs[0]
            if first in recipes:
                simplifier.stand_for(node)
                self.stats.rule = rule
                values[first] = recipes[first](lookup)
                self.stats.fire(rule, (node, program.types))
                simplifier.blame.update({values[wire].wire: rule for wire in node.inputs})
            elif first not in values:
                copy(node)
        same_bodies = all(self._bodies_of(node) == node.bodies for node in program.steps if node.bodies)
        if self.stats.fired.total() == before and same_bodies:
            return program
        rebuilt = simplifier.finish_rewriting([values[wire] for wire in program.outputs], program.signature)
        rebuilt.unlowered = program.unlowered
        return rebuilt if len(rebuilt.steps) == len(simplifier.steps) else compacted(rebuilt, rebuilt.steps)
