"""From a causal model on whole texts to its step with a key-value cache.

The step is the model's own program, with each axis of positions narrowed to the span that is needed: the new
tokens, the last of them, or all the keys. What depends on tokens and is needed at all the keys is cached.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

import cospan as cs
from cospan import Diagram, Dim, RecordType, TensorType, Wire, i64
from cospan.analysis.causality import LOW, PEAK, Causality, Claim
from cospan.frontend.replay import emit_node
from cospan.frontend.tracing import trace_graph
from cospan.ir.dce import needed
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.types.dims import Size, substitute
from cospan.types.tensors import DType

Span = Literal["new", "keys", "last"]
Part = tuple[int, tuple[Span, ...]]
"""A wire, with a span for each of its axes of positions."""

_BOTH_WAYS: tuple[tuple[Span, ...], ...] = (("new", "keys"), ("keys", "new"))
_WINDOW, _CAPACITY = Dim("window", min=1), Dim("capacity", min=1)


class Step(NamedTuple):
    diagram: Diagram
    """It takes the cache, the new tokens, the position of the first, which of them is the last, the
    positions to read from the cache, `arange(window)`, and a record from `prepare`, if there is one. It gives
    the cache, the last token's logits, and whether the masks hid every later token, as the logits assume."""
    cache: RecordType
    """Each field has room for `capacity` positions, on its last axis but one."""
    prepare: Diagram | None
    """From the model's other inputs to all that follows from them alone."""


def derive_step(program: Program, dim: Dim, stored: DType | None = None) -> Step:
    """The tokens are the last input, and the logits the first output. A `CheckError` says why it fails.

    The cache keeps as `stored` the wider floats that only products read, which are the keys and the values.
    """
    program = replace(program, outputs=program.outputs[:1])
    proof = Causality(program, dim, -1)
    proof.run()
    return _Derivation(proof, stored).step()


class _Derivation:
    def __init__(self, proof: Causality, stored: DType | None) -> None:
        self.proof, self.types, self.program = proof, proof.types, proof.program
        self.sizes: dict[Span, Size] = {"new": proof.dim, "keys": _WINDOW, "last": 1}
        self.others, self.ids = self.program.inputs[:-1], self.program.inputs[-1]
        self.nodes, self.held = self._apart_from_others()
        self.head = self._head()
        self.computed: dict[Node, list[tuple[Span, ...]]] = {}
        self.cached: list[int] = []
        self._find_spans()
        self.narrowed = {
            wire: stored for wire in self._multiplied() if stored and self._narrows(wire, stored)
        }

    def _apart_from_others(self) -> tuple[list[Node], list[int]]:
        """The nodes of the step, and the wires that they read which are the same at every step."""
        fixed, nodes = set(self.others), []
        for node in self.proof.steps:
            if fixed.isdisjoint(node.inputs) or any(map(self.proof.axes, (*node.inputs, *node.outputs))):
                nodes.append(node)
            else:
                fixed.update(node.outputs)
        nodes = needed(nodes, self.program.outputs)
        return nodes, sorted(
            {*self.others, *(wire for node in nodes for wire in node.inputs if wire in fixed)}
        )

    def _head(self) -> set[Node]:
        """The nodes from the product that gives the logits on, which only the last token needs."""
        proof, vocabulary = self.proof, self.types[self.program.outputs[0]].shape[-1]
        first = len(self.nodes)
        for index, node in reversed(list(enumerate(self.nodes))):
            wires = (*node.inputs, *node.outputs)
            if node.bodies or not all(proof.is_plain(wire) and len(proof.axes(wire)) < 2 for wire in wires):
                break
            if node.op.kind == "matmul" and node.types[0].shape[-1] == vocabulary:
                first = index
        return set(self.nodes[first:])

    def _operands(self, node: Node, spans: Sequence[Span]) -> list[Part]:
        lines = zip(node.inputs, self.proof.lines[node])
        return [(wire, tuple("keys" if end is None else spans[end] for end in line)) for wire, line in lines]

    def _find_spans(self) -> None:
        """Goes back from the results, to find which parts of each wire are needed."""
        proof = self.proof
        wanted: dict[int, set[tuple[Span, ...]]] = defaultdict(set)
        wanted[self.program.outputs[0]].add(("last",))
        for wire in proof.peaks:
            wanted[wire].add(("new",))
        for claim in (claim for claims, _ in proof.claims for claim in claims):
            wanted[claim.wire] |= set(_BOTH_WAYS)
        for node in reversed(self.nodes):
            found = set()
            for wire, spans in [(own, each) for own in node.outputs for each in wanted[own]]:
                if spans == ("keys",) and wire in proof.varying:
                    if not proof.is_plain(wire) or len(proof.axes(wire)) != 1 or self._has_other_dims(wire):
                        raise proof.refusal(node, f"gives {self.types[wire]}, which cannot be cached")
                    self.cached.append(wire)
                    spans = ("new",)
                found.add(("new",) if spans == ("last",) and node not in self.head else spans)
            self.computed[node] = [("new",)] if node.bodies and found - {()} else sorted(found)
            for wire, spans in (part for own in self.computed[node] for part in self._operands(node, own)):
                wanted[wire].add(spans)
        self.cached += [self.ids] * (("keys",) in wanted[self.ids])

    def _multiplied(self) -> set[int]:
        """The wires that reach nothing but products, through changes of layout at most."""
        others = set(self.program.outputs)
        for node in reversed(self.nodes):
            if node.op.kind != "matmul" and not (
                node.op.has(Trait.LAYOUT) and others.isdisjoint(node.outputs)
            ):
                others.update(node.inputs)
        return set(self.cached) - others

    def _narrows(self, wire: int, stored: DType) -> bool:
        return self.types[wire].dtype.is_float and self.types[wire].dtype.bits > stored.bits

    def _has_other_dims(self, wire: int) -> bool:
        return sum(not isinstance(size, int) for size in self.types[wire].shape) > 1

    def _cache_type(self, wire: int) -> TensorType:
        type, (axis,) = self.types[wire], self.proof.axes(wire)
        *others, last = [1, *type.shape[:axis], *type.shape[axis + 1 :]]
        return TensorType(self.narrowed.get(wire, type.dtype), (*others, _CAPACITY, last))

    def step(self) -> Step:
        cache = RecordType({str(wire): self._cache_type(wire) for wire in self.cached})
        types = [cache, self.types[self.ids], i64[()], i64[1], i64[_WINDOW]]
        prepare = None
        if self.others:
            types.append(RecordType({str(wire): self.types[wire] for wire in self.held}))
            given = [self.types[wire] for wire in self.others]
            prepare = Diagram(trace_graph(self._prepare, given, definition=True), "prepare").typed(*given)
        step = Diagram(trace_graph(self._step, types, definition=True), "step").typed(*types)
        return Step(step, cache, prepare)

    def _prepare(self, *others: Wire) -> dict[str, Wire]:
        values = dict(zip(self.others, others))
        for node in needed(self.proof.steps, self.held):
            values.update(zip(node.outputs, emit_node(node, [values[wire] for wire in node.inputs])))
        return {str(wire): values[wire] for wire in self.held}

    def _step(
        self, cache: Wire, ids: Wire, start: Wire, last: Wire, keys: Wire, held: Wire | None = None
    ) -> tuple[dict[str, Wire], Wire, Wire]:
        proof, written = self.proof, {}
        places: dict[Span, Wire] = {"new": start + cs.positions(ids), "keys": keys, "last": start + last}
        values: dict[Part, Wire] = {(self.ids, ("new",)): ids}
        if held is not None:
            values |= {(wire, ()): held[str(wire)] for wire in self.held}

        def read(part: Part) -> Wire:
            if part not in values:
                wire, (span,) = part
                new, (axis,) = values[wire, ("new",)], proof.axes(wire)
                if span == "last":
                    values[part] = cs.gather(new, last, axis=axis)
                else:
                    stored = cs.moveaxis(new[None], axis + 1, -2)
                    stored = cs.cast(stored, dtype=self.narrowed[wire]) if wire in self.narrowed else stored
                    stored = written[str(wire)] = cs.update_slice(cache[str(wire)], stored, start, axis=-2)
                    stored = cs.moveaxis(cs.slice(stored, axis=-2, size=_WINDOW), -2, axis + 1)
                    stored = (
                        cs.cast(stored, dtype=self.types[wire].dtype) if wire in self.narrowed else stored
                    )
                    values[part] = cs.reshape(stored, stored.shape[1:])
            return values[part]

        for node in self.nodes:
            for spans in self.computed[node]:
                results = self._emit(node, spans, list(map(read, self._operands(node, spans))), places)
                for wire, result in zip(node.outputs, results):
                    values[wire, spans if proof.axes(wire) else ()] = result

        def is_true(claim: Claim, axis: int) -> Wire:
            """Of the new tokens as queries, and as keys."""
            holds = []
            for spans in _BOTH_WAYS:
                rank, axes = len(self.types[claim.wire].shape), proof.axes(claim.wire)
                at = [places[s][(..., *[None] * (rank - 1 - own))] for s, own in zip(spans, axes)]
                mask = read((claim.wire, spans))
                is_hidden = mask <= LOW if claim.fill == "low" else cs.equal(mask, claim.fill == "one")
                holds.append((is_hidden | (at[axis] <= at[1 - axis])).all())
            return holds[0] & holds[1]

        is_exact = start >= 0
        for claims, axis in proof.claims:
            is_exact &= cs.stack([is_true(claim, axis) for claim in claims]).any()
        for peak in (read((wire, ("new",))) for wire in proof.peaks):
            is_exact &= ((peak > PEAK) | cs.equal(peak, -np.inf)).all()
        return written, cs.reshape(read((self.program.outputs[0], ("last",))), (-1,)), is_exact

    def _emit(
        self, node: Node, spans: Sequence[Span], args: list[Wire], places: dict[Span, Wire]
    ) -> list[Wire]:
        op, proof = node.op, self.proof
        if not spans or node.bodies:
            return emit_node(node, args)
        at = dict(zip(proof.axes(node.outputs[0]), spans))
        if op.kind == "arange":
            return [places[spans[0]]]
        if proof.is_prefix(node):
            if op["axis"] in proof.axes(node.inputs[0]):
                return args
            return [cs.gather(args[0], places[at[op["axis"]]] + op["start"], axis=op["axis"])]
        if op.kind in ("reshape", "broadcast_to"):
            shape = list(node.types[0].shape)
            for axis, span in at.items():
                shape[axis] = substitute(shape[axis], {str(proof.dim): self.sizes[span]})
            node = replace(node, op=op.replace(shape=tuple(shape)))
        return emit_node(node, args)
