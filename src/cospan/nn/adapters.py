"""Low-rank adapters (LoRA): adding them, merging them into their weights, and PEFT's files of them."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan import CheckError, CospanError, Diagram, FormatError, TensorType
from cospan.api.diagram import declared_types
from cospan.check.arguments import as_array
from cospan.check.check import elaborate, has_deferred
from cospan.check.checker import Checker
from cospan.check.naming import name_layers
from cospan.check.parameters import flatten, loads
from cospan.check.parts import name_layers_among
from cospan.check.paths import nearest
from cospan.frontend.text.storage import read_tensors, write_tensors
from cospan.graph.hypergraph import Graph
from cospan.graph.wiring import single
from cospan.ir.op import Op, make_op
from cospan.ir.structure import call_op, joined_path
from cospan.passes.editing.adapters import (
    DOWN,
    TABLE_DOWN,
    TABLE_UP,
    UP,
    Adapter,
    Size,
    adaptable,
    with_adapters,
    with_adapters_at,
    without_adapters,
)
from cospan.passes.editing.selection import DECLARE
from cospan.passes.rewriting.deferred import traced
from cospan.passes.rewriting.nested import keep_names, survey
from cospan.support.files import replacing, write_atomically
from cospan.support.settings import amount, whole
from cospan.types.tensors import DType, Type, as_dtype

Params = dict[str, NDArray[Any]]

_CONFIG, _WEIGHTS, _ROOT = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_FACTORS = DOWN, UP, TABLE_DOWN, TABLE_UP
_TRANSPOSES = ("transpose", "matrix_transpose")
_OTHER_METHODS = """
    use_dora use_qalora use_bdlora lora_bias modules_to_save layer_replication trainable_token_indices
    target_parameters alora_invocation_tokens arrow_config kasa_config monteclora_config
"""


def lora(
    diagram: Diagram, patterns: str | Sequence[str], rank: int = 8, alpha: float | None = None
) -> Diagram:
    """The diagram with an adapter on each weight that the layers at these paths multiply by.

    It adds `alpha / rank * B @ A` to the weight, and `alpha` is the rank unless given. The new parameters
    are `lora_A.weight` and `lora_B.weight` under the layer: `init(params=)` makes them, with `B` at zero.
    An embedding's are `lora_embedding_A`, which is the one at zero, and `lora_embedding_B`.
    """
    rank = whole("rank", rank)
    size = rank, float(rank if alpha is None else amount("alpha", alpha))
    paths: list[Any] = list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]
    if not paths or not all(isinstance(path, str) for path in paths):
        raise CheckError(f"lora takes a path such as 'h.*.attn', or a list of them, not {patterns!r:.80}")
    return Diagram(with_adapters(_diagram(diagram, "lora").graph, dict.fromkeys(paths, size)), diagram.name)


def _diagram(value: object, verb: str) -> Diagram:
    if not isinstance(value, Diagram):
        hint = ": pass its .diagram" if hasattr(value, "diagram") else ""
        raise CheckError(f"{verb} takes a diagram, not {type(value).__name__}{hint}")
    return value


class _Adapted:
    """A diagram with adapters, and its parameters."""

    def __init__(
        self, diagram: Diagram, params: Mapping[str, object], types: Sequence[object], verb: str
    ) -> None:
        graph = traced(_diagram(diagram, verb).graph)
        if types:
            graph = elaborate(Checker(draft=True).graph(graph, declared_types(diagram, types)))
        if has_deferred(graph):
            raise CheckError(f"{verb} needs the types of the inputs, since a function waits for them")
        self.params = {path: as_array(value) for path, value in flatten(params).items()}
        self.graph, self.named = graph, name_layers_among(graph, self.params)
        self.adapters: list[Adapter] = []
        without_adapters(graph, self.named, self.adapters.append)
        if not self.adapters:
            raise CheckError(f"{verb} finds no adapter: pass the diagram that nn.lora gave")

    def value(self, adapter: Adapter, source: Graph[Op]) -> NDArray[Any]:
        paths = (adapter.full(path) for path in loads(source))
        own = {path: self.params[path] for path in paths if path in self.params}
        box = call_op(source, name="lora", prefix=adapter.prefix or None)
        return np.asarray(Diagram(single(box, 0, 1))(params=own or self.params))


def _paths(named: Graph[Op]) -> set[str]:
    return {path.removeprefix("/") for path in loads(named)}


def _is_flipped(weight: Graph[Op]) -> bool | None:
    """Whether a weight is its parameter transposed. None if more than that and casts lie between them."""
    load, *views = (step.label for step in weight.steps)
    flips = [op for op in views if op.kind != "cast"]
    if load.kind != "load" or not load["type"].dtype.is_float or (flips and len(load["type"].shape) != 2):
        return None
    if any(op.kind not in _TRANSPOSES or op.attrs.get("axes") not in (None, (1, 0)) for op in flips):
        return None
    return len(flips) % 2 == 1


def _widest(stored: NDArray[Any], declared: Type) -> DType:
    """A model that computes in f32 keeps what rounding to its stored halves would lose."""
    assert isinstance(declared, TensorType)
    return max(as_dtype(stored.dtype), as_dtype(declared.dtype), key=lambda dtype: dtype.bits)


def merge_lora(diagram: Diagram, params: Mapping[str, object], *types: object) -> tuple[Diagram, Params]:
    """The diagram without its adapters, and the parameters with each added into its weight.

    A weight that is packed, or that other layers share, becomes a new parameter in floats.
    """
    model, new = _Adapted(diagram, params, types, "merge_lora"), Params()
    others = _paths(without_adapters(model.named, model.named, lambda _: make_op("nat", value=0)))
    owners: dict[str, set[str]] = {}
    for each in model.adapters:
        for path in loads(each.weight):
            owners.setdefault(each.full(path), set()).add(each.full(each.stem))

    def merged(adapter: Adapter) -> Op | None:
        weight, down, up = (model.value(adapter, each) for each in (adapter.weight, adapter.down, adapter.up))
        wide: Any = np.float64 if max(weight.itemsize, down.itemsize) > 4 else np.float32
        up, down = (x.astype(wide).reshape(*x.shape[: adapter.stacked + 1], -1) for x in (up, down))
        change = up @ down
        change *= adapter.op["alpha"] / up.shape[-1]
        total = weight.astype(wide) + (change.T if adapter.is_transposed else change).reshape(weight.shape)
        mine = {adapter.full(adapter.stem)}

        def is_free(path: str) -> bool:
            return path not in others and owners.get(path, mine) == mine

        (name, load), flipped = next(iter(loads(adapter.weight).items())), _is_flipped(adapter.weight)
        if flipped is not None and is_free(path := adapter.full(name)):
            dtype = _widest(model.params[path], load["type"])
            new[path] = np.ascontiguousarray(total.T if flipped else total, dtype.numpy)
            return None
        name, dtype = (
            joined_path(adapter.stem, "weight"),
            _widest(weight, survey(adapter.weight, ()).outputs[0]),
        )
        while not is_free(adapter.full(name)):
            name += "_merged"
        new[adapter.full(name)] = np.ascontiguousarray(total, dtype.numpy)
        return make_op("load", path=name, type=TensorType(dtype, total.shape), any_float=True)

    graph = keep_names(model.graph, without_adapters(model.graph, model.named, merged))
    gone = _paths(model.named) - others
    kept = {path: value for path, value in model.params.items() if path not in gone or path in new}
    return Diagram(graph, diagram.name), kept | new


def save_lora(
    folder: str | os.PathLike[str],
    diagram: Diagram,
    params: Mapping[str, object],
    *types: object,
    prefix: str | None = None,
) -> None:
    """Writes the adapters alone, as the folder that PEFT loads.

    `prefix` is what transformers has before the paths. By default only GPT-2 has one, "transformer.".
    """
    model = _Adapted(diagram, params, types, "save_lora")
    if prefix is None:
        prefix = "transformer." if {"wte.weight", "ln_f.weight"} <= _paths(model.named) else ""
    tensors, sizes = Params(), dict[str, Size]()
    for adapter in model.adapters:
        path = adapter.full(adapter.stem)
        module = path if path == "lm_head" else prefix + path
        down, up = (np.ascontiguousarray(model.value(adapter, each)) for each in (adapter.down, adapter.up))
        tensors |= {_ROOT + joined_path(module, name): x for name, x in zip(adapter.names, (down, up))}
        sizes[module] = down.shape[adapter.stacked], adapter.op["alpha"]
    products = [each for each in model.adapters if DOWN in each.names]
    ((rank, alpha), _), *_ = Counter(sizes.values()).most_common()
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": "|".join(map(re.escape, sizes)),  # A list would match the ends of other names too.
        "rank_pattern": {f"^{re.escape(name)}": own for name, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {f"^{re.escape(name)}": own for name, (_, own) in sizes.items() if own != alpha},
        "fan_in_fan_out": all(each.is_transposed and not _is_flipped(each.weight) for each in products),
        "lora_dropout": 0.0,
        "bias": "none",
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replacing(Path(folder, _WEIGHTS)) as temporary:
        write_tensors(tensors, temporary, {"format": "pt"})
    write_atomically(Path(folder, _CONFIG), json.dumps(config, indent=2).encode())


def _config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise FormatError(f"{path} is not of a LoRA adapter")
    refused = [name for name in _OTHER_METHODS.split() if config.get(name)]
    refused += ["bias"] * (config.get("bias", "none") != "none")
    # The other ways to start an adapter change the weights under it.
    starts = (True, False, "gaussian", "eva", "orthogonal")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in starts)
    for name in refused:
        raise FormatError(f"{path} has {name}={config[name]!r:.80}, which cospan does not support")
    return config


def _alpha(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    chosen = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
    alpha = amount("lora_alpha", next(chosen, config.get("lora_alpha", 8)))
    return alpha * math.sqrt(rank) if config.get("use_rslora") else float(alpha)


def load_lora(
    folder: str | os.PathLike[str], diagram: Diagram, params: Mapping[str, object]
) -> tuple[Diagram, Params]:
    """The diagram with the adapters in a folder of PEFT's, and the parameters with theirs."""
    config, (tensors, _) = _config(Path(folder, _CONFIG)), read_tensors(Path(folder, _WEIGHTS))
    graph, given = traced(_diagram(diagram, "load_lora").graph), flatten(params)
    if has_deferred(graph):
        raise CheckError(f"load_lora cannot find the layers while a function waits for its types: {DECLARE}")
    known = adaptable(graph)
    sizes, factors, wanted = dict[str, Size](), Params(), set[str]()
    for key, tensor in tensors.items():
        found = re.fullmatch(rf"{re.escape(_ROOT)}(?:(.+)\.)?({'|'.join(map(re.escape, _FACTORS))})", key)
        if key.endswith(".base_layer.weight"):  # PEFT saves a table beside its adapter, in case it grew.
            path = key.removeprefix(_ROOT).replace(".base_layer.", ".")
            factors |= {own: tensor for own in (path, path.partition(".")[2]) if own in given}
            continue
        if not found or tensor.ndim < 2 or not tensor.size:
            raise FormatError(
                f"{folder} has the tensor {key!r}, which is no factor of an adapter on a product"
            )
        # A class of transformers may put a name before the paths of its checkpoint.
        module = found[1] or ""
        path = module if module in known else module.partition(".")[2]
        if path not in known:
            cause = f"this one has no weight for {module!r}{nearest(module, known)}"
            raise CheckError(f"the adapter in {folder} is of another model: {cause}")
        factors[joined_path(path, found[2])] = tensor
        if found[2] in (DOWN, TABLE_DOWN):
            wanted.add(joined_path(path, UP if found[2] == DOWN else TABLE_UP))
            rank = tensor.shape[min(known[path], tensor.ndim - 1)]
            try:
                sizes[path] = rank, _alpha(config, module, rank)
            except (re.error, AttributeError, CospanError) as error:
                raise FormatError(f"{folder} has no alpha that can be read: {error}") from None
    if not sizes:
        raise FormatError(f"{folder} has no adapter")
    adapted = with_adapters_at(graph, sizes)
    types = {path.removeprefix("/"): load["type"] for path, load in loads(name_layers(adapted)).items()}
    for path in sorted({*factors, *wanted}):
        there, here = (
            factors[path].shape if path in factors else "absent",
            getattr(types.get(path), "shape", "absent"),
        )
        if there != here:
            cause = f"{path!r} is {there} there, and {here} here"
            raise CheckError(f"the adapter in {folder} is of another model: {cause}")
    return Diagram(adapted, diagram.name), given | factors
