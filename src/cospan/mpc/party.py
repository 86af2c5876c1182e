"""Taking part in a run among separate processes."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from cospan.api.saving import load
from cospan.dialects.secure.running.config import read_config
from cospan.dialects.secure.running.party import Outcome, take_part
from cospan.mpc.protecting import plan_of
from cospan.support.errors import FormatError


def run_party(
    config: str | os.PathLike[str],
    name: str,
    inputs: Mapping[int, Any] | None = None,
    params: Mapping[str, Any] | None = None,
) -> Outcome:
    """Takes part in the run that a config file describes, with this party's own inputs by position.

    Raises `PartyError` if another party is missing, has another program, stops or stalls.
    """
    settings = read_config(config)
    diagram, saved = load(settings.program)
    if saved:
        raise FormatError(
            f"{settings.program} holds parameters, but every party reads it: save it without them"
        )
    network, planner = settings.network(name), partial(plan_of, diagram)
    return take_part(network, diagram.graph, diagram.to_text(), planner, inputs or {}, params or {})
