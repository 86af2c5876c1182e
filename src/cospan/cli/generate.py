"""`cospan generate` and `cospan chat`: a language model writing text."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

import cospan as cs

Model = Annotated[str, typer.Argument(help="A folder, a .gguf file, or a name on the Hugging Face hub.")]
Temperature = Annotated[float | None, typer.Option(help="Sample, at this temperature.")]
TopK = Annotated[int | None, typer.Option(help="Sample among so many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample among the tokens that hold this probability.")]
MinP = Annotated[
    float | None, typer.Option(help="Sample among the tokens this likely, beside the likeliest.")
]
Penalty = Annotated[float | None, typer.Option(help="Above 1, it makes tokens that occurred less likely.")]
Stop = Annotated[list[str] | None, typer.Option(help="A text to end before. It may be given several times.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Device = Annotated[str | None, typer.Option(help='"cuda" runs on a GPU, through JAX or torch.')]


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to go on from.")],
    tokens: Annotated[int, typer.Option(help="The most tokens to write.")] = 32,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    stop: Stop = None,
    seed: Seed = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the model's chat template.")] = False,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the text.")] = False,
    device: Device = None,
) -> None:
    """Continue a prompt with a language model, and print the text as it comes."""
    pieces = cs.models.load(model, device=device).stream(
        prompt, tokens, ignore_eos, chat=chat, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
        repetition_penalty=repetition_penalty, stop=stop, seed=seed,
    )  # fmt: skip
    _show(pieces, [])


def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="What the model is told before the first turn.")] = None,
    tokens: Annotated[int, typer.Option(help="The most tokens in an answer.")] = 512,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    stop: Stop = None,
    seed: Seed = None,
    device: Device = None,
) -> None:
    """Talk with a language model, a line a turn. Ctrl-C cuts an answer short, and Ctrl-D ends the talk."""
    loaded = cs.models.load(model, device=device)
    loaded.encode("?", chat=True)  # A model with no template is refused before anyone types.
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns: list[dict[str, str]] = []
    for line in _lines():
        turns.append({"role": "user", "content": line})
        wanted = min(tokens, loaded.context // 2)
        while (room := loaded.context + 1 - len(loaded.encode(opening + turns))) < wanted and len(turns) > 1:
            print("(the earliest turn no longer fits, and is forgotten)", file=sys.stderr)
            del turns[:2]
        pieces = loaded.stream(
            opening + turns, min(tokens, max(room, 0)), temperature=temperature, top_k=top_k, top_p=top_p,
            min_p=min_p, repetition_penalty=repetition_penalty, stop=stop, seed=seed,
        )  # fmt: skip
        answer: list[str] = []
        with suppress(KeyboardInterrupt):
            _show(pieces, answer)
        del pieces  # An unfinished stream would keep its cache from the next turn.
        turns.append({"role": "assistant", "content": "".join(answer)})


def _lines() -> Iterator[str]:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line


def _show(pieces: Iterator[str], shown: list[str]) -> None:
    from rich.console import Console

    with Console(stderr=True).status("reading the prompt"):
        first = next(pieces, "")
    try:
        for piece in itertools.chain([first], pieces):
            shown.append(piece)
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
