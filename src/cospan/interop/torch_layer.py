"""The module that `cs.to_torch` gives. Importing this imports torch."""

from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, cast

import numpy as np

import cospan.pipeline as pipeline
from cospan.api.diagram import Diagram
from cospan.api.keywords import input_names
from cospan.backends.array_api.finding import family_of, has_foreign, library_of, torch_library
from cospan.backends.array_api.torch_compiler import Staged
from cospan.backends.array_api.torch_library import torch
from cospan.check.arguments import as_array, in_order
from cospan.check.check import check, has_deferred
from cospan.check.naming import contains, name_layers
from cospan.check.parameters import spare_of
from cospan.check.statistics import running_statistics
from cospan.ir.op import Op
from cospan.passes.training import may_train
from cospan.support.errors import CheckError
from cospan.types.tensors import TensorType, as_dtype


class DiagramModule(torch.nn.Module):  # type: ignore[name-defined,misc]
    """Its `state_dict` has the diagram's paths as keys. After `train()` it runs `diagram.training()`."""

    def __init__(self, diagram: Diagram, params: Mapping[str, Any]) -> None:
        super().__init__()
        self._diagram = diagram
        self._stage()
        self._places = {path: path.split(".") for path in _used_paths(diagram, params)}
        statistics = running_statistics(check(diagram.graph, (), params, tolerant=True))
        for path in self._places:
            self._register(path, _tensor(params[path]), path in statistics)
        self._register_spare(spare_of(name_layers(diagram.graph)), params)

    def _register_spare(self, spare: Mapping[str, str | TensorType], params: Mapping[str, Any]) -> None:
        """So that the `state_dict` has the keys of the module that the diagram came from."""
        for path, what in sorted(spare.items(), key=lambda entry: isinstance(entry[1], str)):
            if path in self._places:
                continue
            if isinstance(what, TensorType):
                value = params[path] if path in params else np.zeros(cast(Any, what.shape), what.dtype.numpy)
                self._register(path, _tensor(value), False)
            elif what in self._places or what in spare:
                tied = reduce(getattr, what.split("."), self)
                self._register(path, tied, not isinstance(tied, torch.nn.Parameter))

    def _register(self, path: str, tensor: Any, is_statistic: bool) -> None:
        *parents, name = path.split(".")
        holder = self
        try:
            for parent in parents:
                if parent not in holder._modules:
                    holder.add_module(parent, torch.nn.Module())
                holder = holder._modules[parent]
            if isinstance(tensor, torch.nn.Parameter):
                holder.register_parameter(name, tensor)
            elif tensor.is_floating_point() and not (is_statistic and self._staged_training):
                holder.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=not is_statistic))
            else:
                holder.register_buffer(name, tensor)
        except KeyError as error:
            raise CheckError(f"torch cannot have a parameter at {path!r}: {error.args[0]}") from None

    def forward(self, *args: Any, **keywords: Any) -> Any:
        args, params = in_order(input_names(self._diagram.graph), args, keywords) if keywords else args, {}
        for path, parts in self._places.items():
            found = self
            for part in parts:
                found = getattr(found, part)
            params[path] = found
        if not self.training or self._staged_training is None:
            return self._staged(args, params)
        seed, held = torch.randint(1 << 62, ()), {path: x.detach() for path, x in params.items()}
        like = next((x for x in (*args, *params.values()) if torch.is_tensor(x)), seed)
        *results, statistics = self._staged_training((*args, seed.to(like.device), held), params)
        for path, value in statistics.items():
            params[path].data.copy_(value.detach())  # Autograd has no use for the old value.
        return results[0] if len(results) == 1 else tuple(results)

    def _stage(self) -> None:
        diagram = self._diagram
        self._staged = _staged(diagram)
        self._staged_training = _staged(diagram.training()) if may_train(diagram.graph) else None

    def extra_repr(self) -> str:
        return repr(self._diagram)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if not name.startswith("_staged")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stage()


def _used_paths(diagram: Diagram, params: Mapping[str, Any]) -> list[str]:
    """Checks the parameters. While a function waits for its types, any of them may turn out to be used."""
    graph = check(diagram.graph, (), params, tolerant=True).graph if has_deferred(diagram.graph) else None
    if graph is not None and has_deferred(graph):
        return list(params)
    return list(diagram.check(params=params).params)


def _tensor(value: Any) -> Any:
    if family_of(value) == "torch":
        return value.detach().clone()
    library, array = torch_library(torch.device("cpu")), as_array(value)
    return library.leaving(library.from_numpy(array), as_dtype(array.dtype))


def _staged(diagram: Diagram) -> Staged:
    branches = contains(diagram.graph, _branches_on_values)
    return Staged(partial(_run, diagram), reads_values=branches)


def _run(diagram: Diagram, args: tuple[Any, ...], params: Mapping[str, Any]) -> Any:
    values = (*args, params)
    library = library_of(values) if has_foreign(values) else torch_library(torch.get_default_device())
    return pipeline.call_on(library, diagram.graph, diagram.name, args, params)


def _branches_on_values(op: Op) -> bool:
    return op.kind in ("cond", "while_loop")
