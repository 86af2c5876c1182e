"""Writing a diagram as a Python module that needs only NumPy."""
