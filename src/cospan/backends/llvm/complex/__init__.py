"""Complex numbers as pairs of floats, so that kernels know nothing of them."""
