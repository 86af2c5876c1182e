"""`d.compile()` with no types: code that is compiled when it is first called."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cospan.api.specializing import Guess
from cospan.backends.backend import Params
from cospan.backends.executable import Compiled
from cospan.backends.llvm.explain import Explanation
from cospan.check.arguments import as_array, type_of
from cospan.check.parameters import flatten
from cospan.dialects.ragged.values import of_examples
from cospan.ir.program import Signature
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, counted
from cospan.types.results import Result
from cospan.types.tensors import Type

_REMEMBERED = 256


def snapshot(params: Params) -> dict[str, Any]:
    """The parameters as they are now, which every later compilation must get."""
    values = flatten(params or {})
    return {path: np.array(as_array(x)) if hasattr(x, "shape") else x for path, x in values.items()}


class CompiledOnCall(Compiled):
    """It compiles for each combination of dtypes and ranks that it meets. `signature` is the latest."""

    def __init__(self, signature: Signature, compile: Callable[[Sequence[Type]], Compiled]) -> None:
        super().__init__(signature)
        self._compile = compile
        self._variants: list[Compiled] = []
        self._chosen: BoundedCache[tuple[Type, ...], Compiled] = BoundedCache(_REMEMBERED)

    def _variant(self, args: Sequence[Any]) -> Compiled:
        if len(args) != len(self.signature.inputs):
            raise CheckError(
                f"this takes {counted(len(self.signature.inputs), 'argument')}, but gets {len(args)}"
            )
        types = tuple([x if isinstance(x, Type) else type_of(x) for x in of_examples(args)])
        if (found := self._chosen.get(types)) is None:
            found = next((each for each in self._variants if each._fits(args)), None)
            if found is None:
                guess = Guess(types, [f"x{port}" for port in range(len(args))])
                self._variants.append(
                    found := guess.settled(lambda: self._compile(guess.types)._fitting(args))
                )
            self._chosen[types] = found
        self.signature = found.signature
        return found

    def apply(self, args: Sequence[Any], params: Params = None) -> Result:
        return self._variant(args)(*args)

    def explain(self, *args: Any) -> Explanation:
        if not args and not self._variants:
            raise CheckError("this is compiled at its first call: give explain() arguments")
        return (self._variant(args) if args else self._variants[-1]).explain(*args)
