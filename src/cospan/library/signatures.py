"""How a call with NumPy's signature becomes the operands and the options of a box."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np

from cospan.frontend import numpy_calls
from cospan.frontend.definitions import definition, keyword_defaults
from cospan.frontend.dispatch import FUNCTIONS
from cospan.frontend.wire import Wire, emit, emit_many
from cospan.ir.op import REQUIRED, NumpyFloat, NumpyInt, lookup
from cospan.support.errors import TraceError, suggestion
from cospan.types.tensors import DtypeVar, as_dtype

R = TypeVar("R")

_NOT_GIVEN = np._NoValue
_ABOUT_MEMORY = frozenset(("copy", "subok", "like", "device", "optimize", "overwrite_input", "writeable"))
"""Options that choose where or how quickly NumPy works, and never what it gives."""

_HARMLESS: dict[str, tuple[Any, ...]] = {
    "order": ("C", "K"),
    "where": (True,),
    "casting": ("same_kind",),
    "kind": ("quicksort", "mergesort", "heapsort", "stable", "introselect"),
    "stable": (True, False),
    "method": ("linear",),
    "reflect_type": ("even",),
    "edge_order": (1,),
    "retstep": (False,),
    "returned": (False,),
}
"""The values of options that a function without them behaves as."""

_INSTEAD = {
    "out": "a wire cannot be written into an array, so write total = total + x for total += x",
    "where": "write np.where(mask, result, other)",
    "order": "wires are in C order, so transpose first",
}


class Function(Generic[R]):
    """An operation as users call it, with a signature such as `"a weights?; axis ddof|correction out"`.

    Operands come before the `;`, and options after it. `?` marks an optional operand, `*` any number of
    them, and `[]` a list of them. `|` gives other spellings. `dtype!` is met by casting the operands.
    Any other option that is not in `defaults` is one of NumPy's that cospan lacks: it is refused by name,
    unless it changes nothing.
    """

    def __init__(self, name: str, signature: str, run: Callable[..., R], defaults: Mapping[str, Any]) -> None:
        self.name, self.signature, self.run, self.defaults = name, signature, run, defaults
        self.operands, self.parameters, self.spellings, self.needed = _parsed(signature)
        self.variadic = signature.startswith("*")
        self.takes_list = signature.startswith("[")
        self.casts = "dtype!" in signature
        self.required = [name for name, default in defaults.items() if default is REQUIRED]
        self._plain_count = None if self.required or self.takes_list else self.needed

    def __call__(self, *args: Any, **keywords: Any) -> R:
        if not keywords and len(args) == self._plain_count and not any(arg is None for arg in args):
            return self.run(*args)
        if self.variadic:
            operands, given = list(args), self.named((), keywords)
        else:
            given = self.named(args, keywords)
            operands = [given.pop(name, None) for name in self.operands]
            while operands and operands[-1] is None:
                operands.pop()
        absent = [name for port, name in enumerate(self.operands[: self.needed]) if _lacks(operands, port)]
        for name in absent or [name for name in self.required if name not in given]:
            raise TraceError(f"{self.name} needs the argument {name!r}")
        if self.takes_list:
            operands = self._listed(operands[0])
        if self.casts and (dtype := given.pop("dtype", None)) is not None:
            operands = [x if isinstance(x, str) else box("cast_same_kind", x, dtype=dtype) for x in operands]
        return self.run(
            *operands, **{name: value for name, value in given.items() if self._takes(name, value)}
        )

    def as_numpy(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return numpy_calls.call(self, name, args, options)

    @property
    def usage(self) -> str:
        """The call as Python would show it, without the options of NumPy's that are refused."""
        shown = [f"*{self.operands[0]}"] if self.variadic else self.operands[: self.needed]
        shown += [] if self.variadic else [f"{name}=None" for name in self.operands[self.needed :]]
        needs_star, has_star = False, self.variadic
        for name in self.parameters[len(self.operands) :]:
            if name not in self.defaults and not (name == "dtype" and self.casts):
                needs_star = True
                continue
            if needs_star and not has_star:
                shown.append("*")
                has_star = True
            default = self.defaults.get(name)
            shown.append(name if default is REQUIRED else f"{name}={default!r}")
        return f"{self.name}({', '.join(shown)})"

    def named(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by the first spelling of their parameters."""
        if len(args) > len(self.parameters):
            raise TraceError(
                f"{self.name} takes ({', '.join(self.parameters)}), but gets {len(args)} arguments"
            )
        given = {name: value for name, value in zip(self.parameters, args) if value is not _NOT_GIVEN}
        for spelling, value in keywords.items():
            name = self.spellings.get(spelling)
            if name is None or (self.variadic and name in self.operands):
                hint = suggestion(spelling, self.spellings)
                raise TraceError(f"{self.name} has no option {spelling!r}{hint}")
            if name in given:
                raise TraceError(f"{self.name} is given {name!r} twice")
            if value is not _NOT_GIVEN:
                given[name] = value
        return given

    def _takes(self, name: str, value: Any) -> bool:
        if name in self.defaults:
            return True
        harmless = isinstance(value, str | int) and value in _HARMLESS.get(name, ())
        if value is None or harmless or name in _ABOUT_MEMORY:
            return False
        shown = f"{name}={value!r}" if isinstance(value, str | int | float) else f"{name}="
        instead = f": {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise TraceError(f"{self.name} does not support {shown}{instead}")

    def _listed(self, arrays: Any) -> list[Any]:
        if not isinstance(arrays, list | tuple | Wire | np.ndarray):
            raise TraceError(f"{self.name} needs a list of arrays, but gets {type(arrays).__name__}")
        return list(arrays)


@cache
def _parsed(signature: str) -> tuple[list[str], list[str], dict[str, str], int]:
    """The operands, all parameters, the parameter of each spelling, and how many operands are needed."""
    operands, _, options = (part.split() for part in signature.partition(";"))
    spellings = [word.strip("?*[]!").split("|") for word in (*operands, *options)]
    parameters = [names[0] for names in spellings]
    meanings = {name: names[0] for names in spellings for name in names}
    needed = sum(word[-1] != "?" and word[0] != "*" for word in operands)
    return parameters[: len(operands)], parameters, meanings, needed


def _lacks(operands: list[Any], port: int) -> bool:
    return port >= len(operands) or operands[port] is None


def plain(value: Any, is_data: bool = False, from_numpy: bool = False) -> Any:
    """An option as an attribute holds it: Python's numbers, and tuples. Ints are sizes unless `is_data`."""
    if isinstance(value, np.ndarray | np.generic):
        value, from_numpy = value.tolist(), True
    if type(value) in (list, tuple, range):
        return tuple(plain(part, is_data, from_numpy) for part in value)
    if from_numpy and type(value) is float:
        return NumpyFloat(value)
    return NumpyInt(value) if from_numpy and is_data and type(value) is int else value


def attributes(options: Mapping[str, Any]) -> dict[str, Any]:
    attrs = {name: plain(value, name == "constant_values") for name, value in options.items()}
    if attrs.get("dtype") is not None and not isinstance(attrs["dtype"], Wire | DtypeVar):
        attrs["dtype"] = as_dtype(attrs["dtype"])
    return attrs


def box(kind: str, *operands: Any, **options: Any) -> Wire:
    """Emits one box, from options as a user gives them."""
    return emit(kind, *operands, **attributes(options))


def offer(function: Function[R], also: str = "") -> Function[R]:
    FUNCTIONS.update(dict.fromkeys((function.name, *also.split()), function))
    return function


def _public_name(function: Callable[..., Any]) -> str:
    return function.__name__.strip("_")


def offer_box(kind: str, signature: str, also: str = "") -> Function[Any]:
    """Lets users call a primitive or a definition as it is."""
    operation = lookup(kind)

    def run(*operands: Any, **options: Any) -> Any:
        if operation.outputs == 1:
            return box(kind, *operands, **options)
        return tuple(emit_many(kind, *operands, **attributes(options)))

    return offer(Function(kind, signature, run, operation.defaults), also)


def offered(signature: str, also: str = "", name: str = "") -> Callable[[Callable[..., R]], Function[R]]:
    """Lets users call a function that chooses which boxes to emit. It runs before types are known."""

    def register(run: Callable[..., R]) -> Function[R]:
        return offer(Function(name or _public_name(run), signature, run, keyword_defaults(run)), also)

    return register


def defined(
    signature: str, also: str = "", outputs: int = 1, traits: int = 0
) -> Callable[[Callable[..., R]], Function[R]]:
    """Makes a function a definition, whose body runs once types are known, and lets users call it."""

    def register(body: Callable[..., R]) -> Function[R]:
        definition(name=_public_name(body), outputs=outputs, traits=traits)(body)
        return offer_box(_public_name(body), signature, also)

    return register


def define_for_axes(axes: int, signatures: Mapping[Callable[..., Wire], str]) -> None:
    """Defines each body under its name for so many spatial axes, such as `conv2d`."""
    for body, signature in signatures.items():
        body.__name__ += f"{axes}d"
        defined(signature)(body)
