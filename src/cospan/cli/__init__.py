"""The `cospan` command."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

import cospan
from cospan import CospanError
from cospan.cli import parties, programs
from cospan.cli.generate import chat, generate

__all__ = ["main"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"cospan {cospan.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """A compiler for string diagrams."""


@app.command()
def demo(
    folder: Annotated[Path, typer.Option(help="Where to write the pictures.")] = Path("cospan-demo"),
) -> None:
    """Compose, check, draw, train and compile a small model. Nothing is downloaded."""
    from cospan.demo import run

    run(folder)


for _command in (
    generate,
    chat,
    programs.check,
    programs.draw,
    parties.party,
    parties.party_setup,
    parties.party_key,
):
    app.command()(_command)
app.command(context_settings={"ignore_unknown_options": True})(programs.run)  # An input may be -1.


def main() -> None:
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A pipe gets a code page, which lacks most letters.
    try:
        app(prog_name="cospan")
    except (CospanError, OSError, MemoryError, IndexError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
