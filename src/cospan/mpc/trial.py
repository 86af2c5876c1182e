"""The files for trying a program's parties on one machine: a config, identities, and an example."""

from __future__ import annotations

import shlex
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import cospan as cs
from cospan import datasets, nn, optim
from cospan.api.diagram import Diagram
from cospan.check.naming import name_layers
from cospan.check.parameters import loads
from cospan.dialects.secure.flow import asked_places, places_named
from cospan.dialects.secure.running.certificates import new_identity
from cospan.dialects.secure.running.config import DEFAULT_TIMEOUT
from cospan.mpc.protecting import protect
from cospan.support.errors import CospanError
from cospan.support.files import replacing, write_atomically
from cospan.types.placements import Host, Placement, Replicated

_TRAINING_DIGITS = 1297


def write_identity(name: str, key: Path, certificate: Path) -> None:
    """Only this user can read the key. One that exists is never replaced."""
    private, public = new_identity(Host(name).name)
    if key.exists():
        raise CospanError(f"{key} exists already: remove it first, if a new key is meant")
    write_atomically(key, private, 0o600)
    write_atomically(certificate, public)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _names(places: Iterable[Placement | None]) -> set[str]:
    return {party for place in places if place is not None for party in place.parties}


def write_trial(folder: Path, program: Path | None) -> list[str]:
    """Writes the files, and gives the lines that say what to do next."""
    if folder.exists() and any(folder.iterdir()):
        raise CospanError(f"{folder} is not empty: choose a new folder")
    diagram, files = _digits_example() if program is None else (cs.load(program)[0], {})
    needed = write_config(folder, diagram)
    for name, content in files.items():
        with replacing(folder / name) as temporary:
            if isinstance(content, dict):
                np.savez(temporary, **content)
            else:
                np.save(temporary, content)
    config = shlex.quote(str(folder / "config.toml"))
    lines = [f"Write {folder / name}" for name in needed if name not in files]
    parties = sorted(_names(places_named(diagram.graph)))
    return [
        *lines,
        "Run these at the same time:",
        *(f"  cospan party --config {config} --name {name}" for name in parties),
    ]


def write_config(folder: Path, diagram: Diagram) -> list[str]:
    """Writes the program, a config on free ports and each party's identity. Gives the files that it reads."""
    parties = sorted(_names(places_named(diagram.graph)))
    if len(parties) < 2:
        raise CospanError("this program is not placed among several parties: wrap it in cs.mpc.protect")
    owners = _names(
        getattr(load["type"], "placement", None) for load in loads(name_layers(diagram.graph)).values()
    )
    givers = list(map(_names, asked_places(diagram.graph)))
    folder.mkdir(parents=True, exist_ok=True)
    cs.save(diagram, folder / "program.cospan")
    lines = [
        'program = "program.cospan"',
        f"timeout = {DEFAULT_TIMEOUT}",
        f"connect_timeout = {DEFAULT_TIMEOUT}",
    ]
    needed: list[str] = []
    for name, port in zip(parties, _free_ports(len(parties))):
        (folder / name).mkdir(mode=0o700)
        write_identity(name, folder / name / "private.key", folder / f"{name}.crt")
        inputs = {
            position: f"{name}/input-{position}.npy" for position, names in enumerate(givers) if name in names
        }
        params = [f"{name}/params.npz"] if name in owners else []
        needed += [*inputs.values(), *params]
        lines += ["", f"[parties.{name}]", f'address = "127.0.0.1:{port}"', f'certificate = "{name}.crt"']
        lines += [f'key = "{name}/private.key"', *(f'inputs.{k} = "{path}"' for k, path in inputs.items())]
        lines += [*(f'params = "{path}"' for path in params), f'output = "{name}/results.npz"']
    write_atomically(folder / "config.toml", "\n".join([*lines, ""]).encode())
    return needed


def _digits_example() -> tuple[Diagram, dict[str, Any]]:
    """Bob trains a network on some digits, and alice learns what it makes of her own."""
    images, labels = datasets.digits()
    pixels = images.reshape(-1, 64)
    network = nn.Linear(64, 32, name="fc1") >> cs.relu >> nn.Linear(32, 10, name="fc2")
    known = pixels[:_TRAINING_DIGITS], labels[:_TRAINING_DIGITS]
    loss = network @ cs.Id() >> nn.cross_entropy
    params = optim.fit(loss, known, optim.AdamW(0.01), epochs=20, batch_size=128, progress=False).params
    trio, dtype = Replicated("alice", "bob", "carol"), cs.fixed64(24, 16)
    classify = network >> cs.argmax(axis=-1)
    diagram = protect(classify, inputs=["alice"], output="alice", on=trio, dtype=dtype, owner="bob")
    return diagram, {"alice/input-0.npy": pixels[_TRAINING_DIGITS:], "bob/params.npz": dict(params)}
