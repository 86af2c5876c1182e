"""Derivatives as functors on graphs. Importing this package fills the table of rules and declares boxes."""

from cospan.transform.derivatives import boxes, curves, elementwise, layout, reductions, stable  # noqa: F401
