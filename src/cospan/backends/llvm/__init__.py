"""The native back end: a program becomes fused loops, then machine code, then one call."""
