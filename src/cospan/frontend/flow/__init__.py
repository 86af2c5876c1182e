"""Python's own loops, branches and built-ins on wires: a function is rewritten to call them, and traced."""
