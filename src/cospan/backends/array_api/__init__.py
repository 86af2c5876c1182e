"""Running programs on other libraries' arrays: torch, JAX, CuPy, and any that follows the Array API."""
