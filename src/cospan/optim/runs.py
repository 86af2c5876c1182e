"""Where a training run stands, as a value, a picture and a checkpoint file."""

from __future__ import annotations

import io
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (safetensors asks NumPy for bfloat16 by name)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from cospan import CospanError, FormatError
from cospan.library.updates import COPIES
from cospan.optim.batches import checksum_of
from cospan.optim.optimizers import f32_copies
from cospan.support.files import replacing, write_atomically

FilePath = str | os.PathLike[str]

STEP, VALIDATION_LOSS = "step", "val_loss"

FROZEN = "checksums of frozen parameters"
"""The setting that a checkpoint has in place of them."""

_FORMAT = "cospan checkpoint 1"
_KEPT = "kept"
_CURVE_POINTS = 200


def smoothed(losses: NDArray[np.float64], points: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The middle step and the mean loss of at most `points` stretches of a run."""
    starts = np.linspace(0, len(losses), min(points, len(losses)) + 1).astype(int)
    return (starts[:-1] + starts[1:] + 1) / 2, np.add.reduceat(losses, starts[:-1]) / np.diff(starts)


def as_history(columns: Mapping[str, Sequence[float]]) -> dict[str, NDArray[Any]]:
    history = {name: np.array(x, np.int64 if name == STEP else np.float64) for name, x in columns.items()}
    if any(x.shape != (len(history[STEP]),) for x in history.values()):
        raise ValueError("its metrics do not have one value for each time that they were measured")
    return history


def is_checkpoint(metadata: Mapping[str, str]) -> bool:
    return metadata.get("format") == _FORMAT


def _checksum(tensors: Mapping[str, NDArray[Any]]) -> str:
    """Safetensors notices a file of the wrong length, but not one with wrong bytes."""
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The parameters by path, the optimiser's state, and each step's loss. A notebook shows its curve."""

    params: dict[str, NDArray[Any]]
    state: dict[str, Any]
    losses: NDArray[np.float64]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What a resumed run must share: what orders the batches, and what stands for the data and the loss."""
    history: dict[str, NDArray[Any]] = field(default_factory=dict)
    """`"val_loss"` and each metric by name, as they were measured after the steps in `"step"`."""
    frozen: tuple[str, ...] = ()
    """The paths of the parameters that no step changes, which a checkpoint leaves out."""

    @property
    def steps(self) -> int:
        return len(self.losses)

    def __repr__(self) -> str:
        return f"<Run: {self.steps} steps" + (f", last loss {self.losses[-1]:.4g}>" if self.steps else ">")

    def save(self, path: FilePath) -> None:
        """Writes a checkpoint, which is a safetensors file. A reader sees the old file or the new one."""
        tensors = {"losses": self.losses, "step": self.state["step"]}
        slots = {name: arrays for name, arrays in self.state.items() if name != "step"}
        sums = {name: checksum_of(self.params[name]) for name in self.frozen}
        trained = {name: array for name, array in self.params.items() if name not in sums}
        for group, arrays in {"params": trained, **slots}.items():
            tensors |= {f"{group}/{name}": array for name, array in arrays.items()}
        tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
        metadata = {
            "format": _FORMAT,
            "settings": json.dumps({**self.settings, **({FROZEN: sums} if sums else {})}),
            "history": json.dumps({name: values.tolist() for name, values in self.history.items()}),
            COPIES: _KEPT,
            "crc32": _checksum(tensors),
        }
        with replacing(path) as temporary:
            try:
                save_file(tensors, temporary, metadata)
            except SafetensorError as error:
                raise OSError(f"cannot write {path}: {error}") from None

    @staticmethod
    def load(path: FilePath) -> Run:
        """The run in a checkpoint."""
        if Path(path).is_dir():
            raise IsADirectoryError(f"a checkpoint is a file, but {path} is a folder")
        groups: dict[str, Any] = {}
        try:
            with safe_open(path, "np") as file:
                metadata = file.metadata() or {}
                if not is_checkpoint(metadata):
                    raise ValueError(f"its format is not {_FORMAT!r}")
                tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            if metadata.get("crc32") != _checksum(tensors):
                raise ValueError("it is damaged, as its arrays do not match their checksum")
            for key, tensor in tensors.items():
                group, is_nested, name = key.partition("/")
                if is_nested:
                    groups.setdefault(group, {})[name] = tensor
                else:
                    groups[group] = tensor
            params, losses = dict(groups.pop("params")), groups.pop("losses")
            if losses.shape != (int(groups["step"]),):
                raise ValueError("it does not have one loss for each step")
            if COPIES not in groups and metadata.get(COPIES) != _KEPT:  # The first release kept none.
                groups |= f32_copies(params)
            history = as_history(json.loads(metadata.get("history", "{}")))
            return Run(params, groups, losses, dict(json.loads(metadata["settings"])), history)
        except (SafetensorError, ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
            raise FormatError(f"{path} is not a checkpoint that can be read: {error}") from None

    def plot(self, path: FilePath) -> None:
        """Writes the curves of the loss and the metrics as .svg, .png or .pdf."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".png", ".pdf"):
            raise CospanError(f"a loss curve is written as .svg, .png or .pdf, not as {suffix!r}")
        write_atomically(path, self._curve(suffix[1:]))

    def _repr_svg_(self) -> str:
        return self._curve("svg").decode()

    def _curve(self, format: str) -> bytes:
        import matplotlib.figure
        import matplotlib.style

        with matplotlib.style.context(["default", {"svg.hashsalt": "cospan", "svg.fonttype": "none"}]):
            names = [name for name in self.history if name not in (STEP, VALIDATION_LOSS)]
            figure = matplotlib.figure.Figure((6, 2.8 + 1.4 * len(names)), layout="constrained")
            panels = figure.subplots(
                1 + len(names), sharex=True, squeeze=False, height_ratios=[2, *[1] * len(names)]
            )
            for axes, name in zip(panels[:, 0], ("loss", *names)):
                axes.spines[["top", "right"]].set_visible(False)
                axes.set_ylabel(name, parse_math=False)
            for axes, name in zip(panels[1:, 0], names):
                axes.plot(self.history[STEP], self.history[name], "C1.-")
            panels[-1, 0].set_xlabel("step")
            axes = panels[0, 0]
            if self.steps:
                axes.plot(*smoothed(self.losses, _CURVE_POINTS), label="training")
                if self.losses.max() > 20 * self.losses.min() > 0:
                    axes.set_yscale("log")
            if VALIDATION_LOSS in self.history:
                axes.plot(self.history[STEP], self.history[VALIDATION_LOSS], "C1.-", label="validation")
                axes.legend(frameon=False)
            buffer = io.BytesIO()
            undated = {"Date": None} if format == "svg" else None
            figure.savefig(buffer, format=format, dpi=150, metadata=undated)
        return buffer.getvalue()
