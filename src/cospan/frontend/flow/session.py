"""One attempt at tracing a rewritten function: the choices that it is made with, and what it finds."""

import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cospan.support.errors import Origin, TraceError, caller

Site = tuple[object, ...]
"""Where an expression stands in the source."""


@dataclass
class Session:
    package: str = ""
    short: int = 32
    """How many rounds of nested loops are unrolled, where their counts are Python's ints."""
    rolls: bool = True
    """Whether longer ones stay loops. Those whose counts are not known always do."""
    is_typed: bool = True
    promoted: set[Site] = field(default_factory=set)
    """The expressions whose plain arrays become wires, since wires get written into them."""
    made: dict[int, tuple[NDArray[Any], Site]] = field(default_factory=dict)
    has_rolled: bool = False
    obstacle: str = ""
    """Why a loop is unrolled."""
    is_waiting: bool = False
    """Whether a long loop was cut short, since it needs types."""
    is_trying: bool = False
    """Whether the code that is running is under a `try` with handlers."""
    blocks: int = 0
    """How many branches and loops that are boxes lie around the code that is running."""
    sealed: dict[int, Any] = field(default_factory=dict)
    """The `State.sealed` of the innermost of them, or else of a function under `cs.jit`."""
    copies: int = 1
    """How often the code that is running is being unrolled."""
    draws: list[Origin | None] = field(default_factory=list)
    """Where the user's code calls a random generator."""
    expects_real: bool = False
    """Whether `eig` gives real numbers, as NumPy before 2.5 does where it can. The program tests that."""
    is_under_jit: bool = False
    """Whether a function under `cs.jit` has started this trace, as by `cs.grad`."""
    world: Any = None
    """The `effects.World`, under `cs.jit`."""
    mixes: int = 0
    """How often values have chosen between numbers of two dtypes."""
    frozen: list[tuple[Any, list[Any], Origin | None]] = field(default_factory=list)
    """Lists and dicts that a branch or a loop has copied, so that a change would miss the other."""
    stores: dict[Site, Any] = field(default_factory=dict)
    """The expressions whose lists get a store, each with its `stores.Layout`."""
    lists: dict[int, tuple[list[Any], Site]] = field(default_factory=dict)
    """By their ids, the lists that could get one."""
    samples: dict[Site, Any] = field(default_factory=dict)
    """An item that each of those has been given."""
    may_store: bool = False
    indices: list[str] = field(default_factory=list)
    raised: list[tuple[BaseException, Origin | None]] = field(default_factory=list)
    watch: Callable[[], None] = lambda: None
    """Starts `unseen`'s hook, which leaves its refusal below."""
    misread: TraceError | None = None

    @property
    def can_call_back(self) -> bool:
        return self.world is not None and self.world.count is not None

    def list_in(self, error: Exception) -> Site | None:
        """Where the list is made that a store would have spared this error."""
        return self.lists.get(id(getattr(error, "items", None)), (None, None))[1]

    def freeze(self, value: Any) -> Any:
        self.frozen += [(each, _contents(each), caller()) for each in containers_in(value)]
        return value

    def require_unchanged(self) -> None:
        for container, before, origin in self.frozen:
            if len(now := _contents(container)) != len(before) or any(map(operator.is_not, now, before)):
                kind = "dict or dataclass" if type(container) is dict else "list"
                cause = f"a branch or a loop decides which {kind} is changed"
                raise TraceError(f"{cause}: make it an array, or build a new one for each change", origin)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def is_record(value: object) -> bool:
    """Whether it is a dataclass, which ways that meet take apart like the dict of its fields."""
    return hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__")


def containers_in(value: Any) -> Iterator[Any]:
    value = vars(value) if is_record(value) else value
    if type(value) is dict or isinstance(value, list | tuple):
        yield from () if isinstance(value, tuple) else (value,)
        for part in value.values() if type(value) is dict else value:
            yield from containers_in(part)


session: ContextVar[Session | None] = ContextVar("session", default=None)


def this_session() -> Session:
    return session.get() or Session(rolls=False)


class Block(NamedTuple):
    """What the source says of a branch or a loop."""

    live: tuple[str, ...] = ()
    """The variables that it assigns, and that are read again."""
    dead: tuple[str, ...] = ()
    updated: tuple[str, ...] = ()
    """The variables that it seems to write in place."""
    target: str = "i"
    has_loops: bool = False


class Unsettled(TraceError):
    """A variable has different types on two ways that meet."""
