"""A program's results as SymPy expressions."""
