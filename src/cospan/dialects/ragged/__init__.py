"""Turns a program over ragged tensors into one over packed, dense ones."""
