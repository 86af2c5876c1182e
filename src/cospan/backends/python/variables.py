"""The local variables of one generated function, which get their names once all of it is written."""

import ast
import heapq
from collections import defaultdict
from collections.abc import Sequence

from cospan.backends.python.syntax import Names, name, names_in


class Variables:
    """A variable takes the name of a dead one that had the same wish, which frees that array."""

    def __init__(self) -> None:
        self._wishes: dict[str, str] = {}

    def new(self, wish: str | None = None) -> ast.Name:
        """A stand-in, which no identifier can be mistaken for."""
        self._wishes[stand_in := f"#{len(self._wishes)}"] = wish or "h"
        return name(stand_in)

    def settle(self, inputs: Sequence[ast.Name], body: Sequence[ast.stmt], outer: Names) -> list[str]:
        """Writes the names into the trees, and gives those of the inputs."""
        lines: list[ast.AST] = [ast.Tuple(list(inputs)), *body]
        mentions = [[node for node in names_in(line) if node.id in self._wishes] for line in lines]
        last = {node.id: number for number, nodes in enumerate(mentions) for node in nodes}
        scope, chosen = Names(outer=outer), dict[str, str]()
        spare: dict[str, list[str]] = defaultdict(list)

        def release(stand_ins: Sequence[str]) -> None:
            for stand_in in stand_ins:
                heapq.heappush(spare[self._wishes[stand_in]], chosen[stand_in])

        for number, (line, nodes) in enumerate(zip(lines, mentions)):
            used = dict.fromkeys(node.id for node in nodes)
            dying = [stand_in for stand_in in used if last[stand_in] == number]
            # An assignment reads all that it needs before it writes, which a loop does not.
            early = dict.fromkeys(s for s in dying if s in chosen and isinstance(line, ast.Assign))
            release(list(early))
            for stand_in in used:
                if stand_in not in chosen:
                    wish = self._wishes[stand_in]
                    chosen[stand_in] = heapq.heappop(spare[wish]) if spare[wish] else scope.new(wish)
            release([stand_in for stand_in in dying if stand_in not in early])
        for node in (node for nodes in mentions for node in nodes):
            node.id = chosen.get(node.id, node.id)
        return [node.id for node in inputs]
