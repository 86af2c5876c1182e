"""Convolution without a matrix of patches, on images whose channels are last."""
