"""`cospan check`, `cospan draw` and `cospan run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cospan import CospanError

Program = Annotated[
    str,
    typer.Argument(
        help="A .cospan, .safetensors, .onnx, .pt2 or .gguf file; a model's folder or its name on the hub; "
        "or module:name, or file.py:name."
    ),
]
Types = Annotated[
    list[str] | None,
    typer.Argument(help="A type for each input, such as 'f32[b, 64]'. Without them, types are inferred."),
]
Params = Annotated[
    Path | None,
    typer.Option(
        help="A .safetensors or .npz file of parameters, or a checkpoint, to use over the program's own."
    ),
]
Imports = Annotated[
    list[str] | None, typer.Option("--import", help="A module that declares primitives which the file uses.")
]


def _opened(program: str, imports: list[str] | None) -> tuple[Any, dict[str, Any]]:
    from cospan.cli import targets

    for module in imports or ():
        targets.imported(module)
    return targets.find(program)


def _types(texts: list[str] | None) -> list[Any]:
    from cospan.frontend.text.value_reader import read_type

    return [read_type(text, f"type {number}") for number, text in enumerate(texts or (), 1)]


def check(program: Program, types: Types = None, params: Params = None, imports: Imports = None) -> None:
    """Prove a program well typed, and print its signature and its parameters."""
    from cospan.cli import arrays

    diagram, values = _opened(program, imports)
    values |= arrays.read_params(params, diagram, _types(types), values)
    signature = diagram.check(*_types(types), params=values or None)
    print(signature)
    for path, type in signature.params.items():
        print(f"  {path}: {type}")


def draw(
    program: Program,
    types: Types = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .svg, .png, .pdf, .dot, .tex or .html file. By default NAME.svg."
        ),
    ] = None,
    depth: Annotated[int | None, typer.Option(help="How many levels of definitions to open.")] = None,
    params: Params = None,
    imports: Imports = None,
) -> None:
    """Draw a program, and print the name of the picture."""
    from cospan.cli import arrays, targets

    for text in types or ():
        if Path(text).suffix[1:].isalpha():
            raise CospanError(f"{text} is not a type; to write the picture there, say -o {text}")
    diagram, values = _opened(program, imports)
    values |= arrays.read_params(params, diagram, _types(types), values)
    path = output or Path(f"{targets.stem(program)}.svg")
    diagram.draw(path, *_types(types), params=values or None, depth=depth)
    print(path)


def run(
    program: Program,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(help="For each input a .npy file, a .npz file or a number; or one .npz file for all."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .npy or .npz file. By default, results are printed."),
    ] = None,
    native: Annotated[bool, typer.Option("--native", help="Compile it, and run machine code.")] = False,
    seed: Annotated[int | None, typer.Option(help="Draw the parameters that are not given.")] = None,
    params: Params = None,
    imports: Imports = None,
) -> None:
    """Run a program on arrays in files."""
    from rich.console import Console

    from cospan.check.arguments import type_of
    from cospan.check.parameters import loads
    from cospan.cli import arrays

    diagram, values = _opened(program, imports)
    args = arrays.read_arguments(diagram, inputs or [])
    values |= arrays.read_params(params, diagram, list(map(type_of, args)), values)
    if output is not None:
        arrays.require_room(output, diagram)
    if seed is not None:
        values = diagram.init(seed, *map(type_of, args)) | values
    if not values and loads(diagram.graph):
        raise CospanError("the program has parameters and no values for them: give --params, or --seed")
    with Console(stderr=True).status("compiling and running" if native else "running"):
        if native:
            results = diagram.compile(*map(type_of, args), params=values)(*args)
        else:
            results = diagram(*args, params=values)
    named = arrays.named_results(diagram, results)
    if output is None:
        arrays.show(named)
    else:
        arrays.write(output, named)
