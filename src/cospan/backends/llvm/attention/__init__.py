"""Attention by tiles of keys, with a running softmax, so that no matrix of scores is ever held."""
