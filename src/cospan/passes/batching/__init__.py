"""Batching as a functor on graphs. Importing this package declares the `vmap` box."""

from cospan.passes.batching import box  # noqa: F401
