"""A mixture of experts, of which each token runs only those that its router chooses."""

import re
from collections.abc import Mapping
from typing import cast

import numpy as np
from numpy.typing import NDArray

import cospan as cs
from cospan import Diagram, FormatError, Wire
from cospan.backends.llvm.lowering.weights import frozen
from cospan.models.decoder import weight
from cospan.nn import Linear

Array = NDArray[np.generic]

_PARTS = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2}
_ONE_EXPERT = re.compile(rf"(.*\.experts)\.(\d{{1,9}})\.({'|'.join(_PARTS)})\.weight")


def mixture(width: int, hidden: int, count: int, chosen: int, activation: Diagram, rescale: bool) -> Diagram:
    """Each expert is a gated MLP. With `rescale`, the shares of a token's chosen experts add up to 1."""
    if chosen > count:
        raise FormatError(f"a token cannot choose {chosen} of {count} experts")

    def route(scores: Wire) -> tuple[Wire, Wire]:
        shares, picks = cs.top_k(cs.softmax(scores), k=chosen)
        return picks, shares / shares.sum(axis=-1, keepdims=True) if rescale else shares

    def experts(x: Wire, picks: Wire, shares: Wire) -> Wire:
        widen = weight("gate_up_proj", count, 2 * hidden, width)
        narrow = weight("down_proj", count, width, hidden)

        def expert(nothing: tuple[()], choice: tuple[Wire, Wire]) -> tuple[tuple[()], Wire]:
            token, pick = choice
            gate, up = cs.split(cs.linear(token, widen[pick]), 2, axis=-1)
            return nothing, cs.linear(activation(gate) * up, narrow[pick])

        # A loop reads one expert in place, where a gather for all tokens would copy one for each.
        picks = picks.swapaxes(0, 1)
        tokens = np.broadcast_to(x.swapaxes(0, 1)[:, :, None], (*picks.shape, width))
        results = cast(Wire, cs.scan(expert, (), (tokens.reshape(-1, width), picks.reshape(-1)))[1])
        return (results.reshape(tokens.shape).swapaxes(0, 1) * shares[..., None]).sum(axis=-2)

    router = Linear(width, count, False, name="gate") >> cs.trace(route, outputs=2)
    return (cs.Copy() >> cs.Id() @ router >> cs.trace(experts).named("experts")).named("mlp")


def stacked(stored: Mapping[str, Array]) -> dict[str, Array]:
    """The weights under transformers' names. A checkpoint may keep each expert's matrices apart."""
    weights: dict[str, Array] = {}
    layers: dict[str, dict[tuple[int, int], Array]] = {}
    for name, array in stored.items():
        path = name.replace(".block_sparse_moe.", ".mlp.")
        if found := _ONE_EXPERT.fullmatch(path):
            layers.setdefault(found[1], {})[int(found[2]), _PARTS[found[3]]] = array
        else:
            weights[path] = array
    for layer, matrices in layers.items():
        experts = range(-(-len(matrices) // 3))
        if missing := [expert for expert in experts for part in range(3) if (expert, part) not in matrices]:
            raise FormatError(f"the checkpoint is missing a matrix of {layer}.{missing[0]}")
        for name, parts in (("gate_up_proj", (0, 1)), ("down_proj", (2,))):
            pieces = [matrices[expert, part] for expert in experts for part in parts]
            if len({(piece.shape, piece.dtype) for piece in pieces}) > 1 or pieces[0].ndim != 2:
                raise FormatError(f"the experts in {layer} are not matrices of one shape and dtype")
            weights[f"{layer}.{name}"] = frozen(pieces).reshape(len(experts), -1, pieces[0].shape[1])
    return weights
