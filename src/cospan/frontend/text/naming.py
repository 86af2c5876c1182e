"""The identifiers of a text: the user's own where there are any, and else numbered temporaries."""

import re
from collections.abc import Iterable, Sequence

from cospan.frontend.text.tokens import NAME, RESERVED
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op


class Names:
    """Hands out identifiers that are all different, and as near as they can be to the ones asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*RESERVED, *taken}
        self.counts: dict[str, int] = {}

    def near(self, wanted: str) -> str:
        stem = name = wanted if NAME.fullmatch(wanted) else _identifier(wanted)
        while name in self.taken:
            self.counts[stem] = self.counts.get(stem, 1) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name

    def temporary(self, hint: str) -> str:
        """Each kind is numbered apart, so that one more box changes few lines."""
        stem = f"_{hint if NAME.fullmatch(hint) else _identifier(hint)}"
        stem += "_" if stem[-1].isdigit() else ""
        self.counts[stem] = self.counts.get(stem, 0) + 1
        return self.near(f"{stem}{self.counts[stem]}")


def _identifier(text: str) -> str:
    word = re.sub(r"\W+", "_", text).strip("_")[:40]
    return word if NAME.fullmatch(word) else f"v{word}"


def own_name(graph: Graph[Op], wire: int) -> str | None:
    name = graph.wire_names.get(wire)
    return None if not name or name.startswith("_") else name


def wire_names(graph: Graph[Op], steps: Sequence[Step[Op]], literals: set[int], names: Names) -> list[str]:
    """An identifier for each wire but the `literals`."""
    hints = dict.fromkeys(graph.inputs, "in")
    for op, _, outputs, _ in steps:
        for wire in outputs:
            hints.setdefault(wire, op.name)
    if len(hints) < graph.wire_count:
        hints |= {wire: "wire" for wire in range(graph.wire_count) if wire not in hints}
    text = [""] * graph.wire_count
    for wire, hint in hints.items():
        if wire not in literals:
            own = own_name(graph, wire)
            text[wire] = names.near(own) if own else names.temporary(hint)
    return text
