"""`cospan generate`: a language model writing text."""

import itertools
from typing import Annotated

import typer

import cospan as cs


def generate(
    model: Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face hub.")],
    prompt: Annotated[str, typer.Argument(help="The text to go on from.")],
    tokens: Annotated[int, typer.Option(help="The most tokens to write.")] = 32,
    temperature: Annotated[float | None, typer.Option(help="Sample, at this temperature.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among so many likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample among the tokens that hold this probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the model's chat template.")] = False,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the text.")] = False,
    device: Annotated[str | None, typer.Option(help='"cuda" runs on a GPU, through JAX or torch.')] = None,
) -> None:
    """Continue a prompt with a language model, and print the text as it comes."""
    from rich.console import Console

    progress = Console(stderr=True)
    loaded = cs.models.load(model, device=device)
    pieces = loaded.stream(
        prompt, tokens, ignore_eos, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, chat=chat
    )
    with progress.status("compiling, and reading the prompt"):
        first = next(pieces, "")
    for piece in itertools.chain([first], pieces):
        print(piece, end="", flush=True)
    print()
