"""One party of a plan, whose messages cross the network."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cospan.dialects.secure.messages import KEY, fresh_key
from cospan.dialects.secure.plan import Plan
from cospan.dialects.secure.running.network import Network, PartyError
from cospan.dialects.secure.running.script import Context, Layout
from cospan.dialects.secure.running.segments import Array

MAX_ANNOUNCEMENT_BYTES = 1 << 24


def announce(network: Network, facts: Any) -> dict[str, Any]:
    """Tells public facts to everyone, and gives those of every party, this one included."""
    text = json.dumps(facts).encode()
    for party in network.others:
        network.send(party, len(text).to_bytes(8, "little") + text)
    told = {network.name: json.loads(text)}
    for party in network.others:
        length = int.from_bytes(network.receive(party, 8), "little")
        if length > MAX_ANNOUNCEMENT_BYTES:
            raise PartyError(f"{party} describes its inputs in more than {MAX_ANNOUNCEMENT_BYTES:,} bytes")
        told[party] = json.loads(network.receive(party, length))
    return dict(sorted(told.items()))


def as_bytes(array: Array) -> memoryview:
    """In row-major order, with the least significant byte first."""
    words = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    return words.astype(f"<u{array.itemsize}", copy=False).view(np.uint8).data


def _receive(network: Network, sender: str, layout: Layout) -> Array:
    dtype, shape = layout
    words = np.frombuffer(network.receive(sender, math.prod(shape) * dtype.itemsize), f"<u{dtype.itemsize}")
    return words.astype(f"u{dtype.itemsize}", copy=False).view(dtype).reshape(shape)


def _agreed_keys(plan: Plan, network: Network) -> list[Array]:
    """The first of each group draws its key, and tells it to the rest of that group alone."""
    groups = [sorted(group) for group in plan.groups if network.name in group]
    drawn = {number: fresh_key() for number, group in enumerate(groups) if group[0] == network.name}
    for number, key in drawn.items():
        for party in groups[number][1:]:
            network.send(party, as_bytes(key))
    layout: Any = KEY.dtype.numpy, KEY.shape
    return [drawn[k] if k in drawn else _receive(network, group[0], layout) for k, group in enumerate(groups)]


def run_alone(
    plan: Plan, network: Network, inputs: Sequence[Array], on_sent: Callable[[str, int], None]
) -> list[Array]:
    """This party's results, from its own inputs. `on_sent(receiver, bytes)` follows each message."""

    def send(receiver: str, arrays: Sequence[Array]) -> None:
        for array in arrays:
            network.send(receiver, as_bytes(array))
        on_sent(receiver, sum(array.nbytes for array in arrays))

    running = plan.script(network.name).run([*_agreed_keys(plan, network), *inputs], Context({}, send))
    try:
        awaited = next(running)
        while True:
            if awaited is None:  # Waiting for the others would only cost time.
                awaited = next(running)
            else:
                awaited = running.send([_receive(network, awaited.sender, each) for each in awaited.layouts])
    except StopIteration as finished:
        return list(finished.value[1:])
