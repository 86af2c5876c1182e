"""Errors, files, caches, progress bars and optional dependencies."""
