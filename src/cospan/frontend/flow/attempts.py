"""Tracing a rewritten function, again if it writes into a plain array or needs a loop to be unrolled."""

from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any

from cospan.frontend.aliasing import PlainWrite
from cospan.frontend.flow.lists import Unfit
from cospan.frontend.flow.objects import converted
from cospan.frontend.flow.session import Session, session, this_session
from cospan.frontend.flow.state import State, package_of
from cospan.frontend.flow.stores import promote
from cospan.frontend.flow.unseen import watched
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.type_rules import NeedsRank, UndecidedMismatch
from cospan.support.errors import TraceError

Function = Callable[..., Any]


class Waiting(NeedsRank):
    """A function with a long loop is traced when its types are known. It has so many outputs."""

    outputs = 1


def trace_rewritten(function: Function, trace: Callable[[Function], Graph[Op]], first: Session) -> Graph[Op]:
    """`trace` runs a function on wires. `first.promoted` gains what the attempts find."""
    inner = getattr(function, "func", getattr(function, "__func__", function))
    options = replace(first, package=package_of(inner) if isinstance(inner, FunctionType) else "")
    options.is_under_jit = this_session().world is not None or this_session().is_under_jit
    rewritten, state = converted(function), State([function])
    with_stores: Exception | None = None
    while True:
        token = session.set(
            attempt := replace(options, made={}, indices=[], raised=[], frozen=[], lists={}, samples={})
        )
        try:
            with watched(attempt):
                graph = trace(rewritten)
            attempt.require_unchanged()
        except Exception as error:
            state.restore()
            if isinstance(error, RecursionError):
                cause = (
                    "a function calls itself in a branch that depends on wires, and both branches are traced"
                )
                raise TraceError(f"{cause}: write a while loop") from None
            site = error.is_in(attempt.made) if isinstance(error, PlainWrite) else None
            if site is not None and site[1] not in options.promoted:
                options.promoted.add(site[1])
            elif promote(error, attempt):
                continue
            elif attempt.stores or attempt.list_in(error):  # With plain lists, its loops may still unroll.
                options.stores, options.may_store, with_stores = {}, False, error
            elif attempt.has_rolled and not isinstance(error, NeedsRank | UndecidedMismatch):
                # What follows a loop may need a number that it computes.
                options.rolls, options.obstacle = False, attempt.obstacle or str(error)
            elif isinstance(error, Unfit) and with_stores is not None:
                raise with_stores from None
            else:
                raise
            continue
        finally:
            session.reset(token)
        if attempt.is_waiting:
            state.restore()
            waiting = Waiting("the types of its inputs")
            waiting.outputs = len(graph.outputs)
            raise waiting
        return graph
