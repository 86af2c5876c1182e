"""Interval analysis: the range of the values on each wire."""
