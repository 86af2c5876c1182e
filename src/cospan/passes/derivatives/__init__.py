"""Derivatives as functors on graphs. Importing this package fills the table of rules and declares boxes."""

from cospan.passes.derivatives import batch_norm, boxes, definitions, windows  # noqa: F401
