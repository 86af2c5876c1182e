"""Rewriting diagrams by users' rules."""
