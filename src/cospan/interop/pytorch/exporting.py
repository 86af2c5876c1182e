"""A module through `torch.export`, at example sizes that stand for the dims."""

from __future__ import annotations

import io
import logging
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from itertools import chain
from traceback import walk_tb
from typing import Any, cast

import numpy as np
import torch

from cospan.interop.pytorch.functions import marking, resolve
from cospan.interop.pytorch.modes import reshaping, results_of
from cospan.interop.pytorch.operators.recurrent import without_unrolling
from cospan.interop.pytorch.program import Program, Tree, by_name, of_exported, positional_names, tree_of
from cospan.support.errors import CheckError, TraceError
from cospan.types.dims import Dim, substitute, symbols
from cospan.types.patterns import is_generic, share_bounds, symbols_of
from cospan.types.tensors import DType, RecordType, TensorType, Type, as_type

_IMAGES, _VOLUMES, _SEQUENCES = (224, 256, 64, 16), (32, 64, 224, 16), (12, 4096, 64, 4)
"""Example lengths, in the order of trying: a module may need a least length, or have a limit."""


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy.name)


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """Nested arguments, with each type or example changed."""
    value = value.fields if isinstance(value, RecordType) else value
    if isinstance(value, Mapping):
        return {name: with_tensors(part, change) for name, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [with_tensors(part, change) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return change(value) if isinstance(value, Type | torch.Tensor | np.ndarray) else value


def types_in(arguments: Any) -> tuple[TensorType, ...]:
    given: list[Any] = []
    with_tensors(arguments, given.append)
    types = []
    for type in share_bounds(list(map(as_type, given))):
        if not isinstance(type, TensorType) or is_generic(type) or type.dtype.is_fixed:
            raise CheckError(f"from_torch needs the dtype and the axes of each tensor, not {type}")
        types.append(type)
    return tuple(types)


def _numbered(value: Any, found: list[Any], *numbers: type) -> Tree:
    def leaf(each: Any) -> int | None:
        if not isinstance(each, (torch.Tensor, *numbers)):
            return None
        found.append(each)
        return len(found) - 1

    return tree_of(value, leaf)


class Call:
    """The user's call of a module, as a function from a flat list of tensors to another."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.module, self.arguments = module, (tuple(args), dict(keywords))
        self.types = types_in(self.arguments)
        self.outputs: Tree = None
        first = next(chain(module.parameters(), module.buffers()), None)
        self.device = torch.device("cpu") if first is None else first.device

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining, results = iter(tensors), list[torch.Tensor]()
        args, keywords = with_tensors(self.arguments, lambda _: next(remaining))
        with _Habits():
            returned = self.module(*args, **keywords)
        self.outputs = _numbered(returned, results, int, float, torch.SymInt, torch.SymFloat)
        return results

    @property
    def inputs(self) -> dict[str, Tree]:
        trees: Any = _numbered(with_tensors(self.arguments, lambda _: torch.empty(0)), [])
        return by_name(positional_names(self.module.forward), *trees)

    def shapes(self, sizes: Mapping[str, int]) -> list[list[int]]:
        return [[int(substitute(size, sizes)) for size in type.shape] for type in self.types]


class _Root(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.module, self.run = call.module, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(*tensors)


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    before = [(each, each.training) for each in module.modules()]
    module.eval()
    try:
        yield
    finally:
        module.train(before[0][1])  # It may undo more of what eval() did.
        for each, mode in before:
            each.training = mode


@contextmanager
def _quiet() -> Iterator[None]:
    """An attempt that fails prints graphs and logs, which the error has no need of."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _examples(types: Sequence[TensorType]) -> list[dict[str, int]]:
    """No two dims get the same length, so that torch cannot take one for the other."""
    batches = {str(type.shape[0]) for type in types if len(type.shape) > 1}
    of_images = {
        str(dim) for type in types if len(type.shape) > 3 for size in type.shape for dim in symbols(size)
    }
    found: list[dict[str, int]] = []
    # The module may be run at these sizes, and three axes as long as an image's take gigabytes.
    has_volume = any(len(type.shape) > 4 and all(map(symbols, type.shape[-3:])) for type in types)
    for image, sequence in zip(_VOLUMES if has_volume else _IMAGES, _SEQUENCES):
        sizes: dict[str, int] = {}
        for name, dim in symbols_of(types).items():
            length = 3 if name in batches else image if name in of_images else sequence
            step = 2 if name in batches else 32 if length >= 64 else 16 if length >= 32 else 2
            while length in sizes.values():
                length += step
            length = max(length, dim.min or 0)
            sizes[name] = length if dim.max is None else min(length, dim.max)
        found += [] if sizes in found else [sizes]
    return found


def exported(call: Call, tries: Sequence[dict[str, int]] = ()) -> tuple[Program, dict[str, int]]:
    """The program, and the values that the dims had. The module must be evaluating."""
    free = torch.export.Dim.AUTO
    axes = tuple({k: free for k, size in enumerate(t.shape) if isinstance(size, Dim)} for t in call.types)
    failures = []
    for sizes in tries or _examples(call.types):
        examples = tuple(
            torch.empty(shape, dtype=torch_dtype(type.dtype), device=call.device)
            for type, shape in zip(call.types, call.shapes(sizes))
        )
        try:
            with _quiet(), torch.enable_grad(), without_unrolling(), marking() as backwards:
                found = torch.export.export(_Root(call), examples, dynamic_shapes=(axes,) if sizes else None)
        except Exception as error:  # It runs the user's code, which may raise anything.
            failures.append(error)
            if "DataDependent" in type(error).__name__:
                break
        else:
            resolve(found.graph_module, backwards)
            return _unwrapped(of_exported(found), call), sizes
    cause = f"{type(failures[0]).__name__}: {str(failures[0]).strip().partition(chr(10))[0]:.400}"
    where = f"{type(call.module).__name__} on {', '.join(map(str, call.types))}"
    raise TraceError(f"torch.export cannot follow {where}", details=[cause]) from failures[0]


class _Habits(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """What an export cannot follow: `x.data`, and LayerDrop's `if torch.rand([]) < p`, even where p is 0."""

    drawn = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        is_test = function in (torch.Tensor.lt, torch.Tensor.__lt__) and args[0] is self.drawn
        if is_test and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = function(*args, **kwargs or {})
        self.drawn = result if function is torch.rand and not result.ndim else None
        return result


def _host_randomness() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def exported_training(call: Call, sizes: dict[str, int], own: Program) -> tuple[Program | None, list[str]]:
    """The program as the module trains, and why parts of it do not. `own` is the one that evaluates.

    A module whose training cannot be exported evaluates, and those in it still train.
    """
    paths = {module: path for path, module in call.module.named_modules()}
    trying, causes = Call(call.module, *call.arguments), list[str]()
    host = _host_randomness()
    try:
        for module in paths:  # Not by train(), which may change weights. A batch norm's box knows both modes.
            module.training = not isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
        while True:
            try:
                program, _ = exported(trying, [sizes])
                if host != _host_randomness():
                    return None, [*causes, "it draws random numbers outside torch"]
                if not program.guards() <= own.guards():
                    return None, [*causes, "it branches on a size"]
                if (path := reshaping(own, program)) is None:
                    break
                culprit, cause = call.module.get_submodule(path), "changes the shapes that layers get"
            except TraceError as error:
                frames = [frame for frame, _ in walk_tb(cast(Exception, error.__cause__).__traceback__)]
                selves = (frame.f_locals.get("self") for frame in reversed(frames))
                modules = (each for each in selves if isinstance(each, torch.nn.Module) and each in paths)
                culprit = next((each for each in modules if each.training), call.module)
                cause = f"cannot be exported ({error.details[0]:.80})"
            causes.append(f"{repr(paths[culprit]) if paths[culprit] else 'it'} {cause}")
            if not culprit.training:
                return None, causes
            for module in paths:
                module.training &= type(module) is not type(culprit)
    finally:
        for module in paths:
            module.training = False
    return program, causes + ["it has other results"] * (results_of(program) != results_of(own))


def _unwrapped(program: Program, call: Call) -> Program:
    def own(path: str) -> str:
        return path.removeprefix("module.")

    module, state = call.module, call.module.state_dict()
    weights = dict(module.named_parameters(remove_duplicate=False))
    frozen = [path for path, weight in weights.items() if not weight.requires_grad]
    return replace(
        program,
        name=type(module).__name__,
        stored={name: own(path) for name, path in program.stored.items()},
        state={path: value for path, value in state.items() if isinstance(value, torch.Tensor)},
        constants={own(path): value for path, value in (program.state | program.constants).items()},
        buffers={*map(own, program.buffers), *(() if len(frozen) == len(weights) else frozen)},
        inputs=call.inputs,
        outputs=call.outputs,
        prefix="module.",
        cumulative={path for path, each in module.named_modules() if getattr(each, "momentum", 0) is None},
    )
