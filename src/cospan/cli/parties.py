"""`cospan party`, and the commands that prepare its files."""

import os
from pathlib import Path
from typing import Annotated

import typer

from cospan import CospanError


def party(
    config: Annotated[Path, typer.Option(help="The TOML file that names the program and the parties.")],
    name: Annotated[str, typer.Option(help="Which of the parties this process is.")],
) -> None:
    """Run one party of a placed program, over gRPC with mutual TLS. It reads only its own inputs."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would log every attempt to connect.
    from cospan.check.parameters import flatten
    from cospan.cli import arrays
    from cospan.dialects.secure.running.config import read_config
    from cospan.mpc.party import run_party

    member = read_config(config).member(name)
    if member.output is not None and (member.output.suffix != ".npz" or not member.output.parent.is_dir()):
        raise CospanError(
            f"cannot write results to {member.output}: it must be a .npz file in a folder that exists"
        )
    inputs = {position: arrays.read_file(path) for position, path in member.inputs.items()}
    params = None if member.params is None else arrays.read_named(member.params)
    outcome = run_party(config, name, inputs, params)
    results = flatten({f"arr_{position}": value for position, value in outcome.outputs.items()})
    report = f"{name} sent {sum(outcome.sent.values()):,} bytes"
    if results and member.output is not None:
        arrays.write(member.output, results)
        report += f", and wrote {member.output}"
    else:
        arrays.show(results)
    typer.echo(report, err=True)


def party_setup(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    program: Annotated[
        Path | None,
        typer.Option(help="A saved placed diagram. By default, alice's digits meet a network of bob's."),
    ] = None,
) -> None:
    """Write a config, keys and certificates, to try the parties of a program on this machine."""
    from cospan.mpc.trial import write_trial

    for line in write_trial(folder, program):
        print(line)


def party_key(
    name: Annotated[str, typer.Argument(help="The party's name.")],
    folder: Annotated[Path, typer.Option(help="Where to write NAME.key and NAME.crt.")] = Path("."),
) -> None:
    """Write a party's private key, and the certificate that it gives to the others."""
    from cospan.mpc.trial import write_identity

    key, certificate = folder / f"{name}.key", folder / f"{name}.crt"
    write_identity(name, key, certificate)
    print(f"keep {key} to yourself, and give {certificate} to the other parties")
