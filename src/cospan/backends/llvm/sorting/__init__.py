"""Quicksort in vectors, as shared libraries: of values, and of positions by their keys."""
