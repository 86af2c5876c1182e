"""Optimisers, schedules and training. An update is a diagram, so a whole step compiles to one native call."""

from cospan.optim.fitting import fit
from cospan.optim.optimizers import SGD, AdamW, Optimizer, clip_by_norm, clip_by_value, training_step
from cospan.optim.runs import Run
from cospan.optim.schedules import cosine_decay, exponential_decay, linear_decay
from cospan.optim.watching import Progress

__all__ = [
    "SGD",
    "AdamW",
    "Optimizer",
    "Progress",
    "Run",
    "clip_by_norm",
    "clip_by_value",
    "cosine_decay",
    "exponential_decay",
    "fit",
    "linear_decay",
    "training_step",
]
