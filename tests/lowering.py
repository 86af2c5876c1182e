"""The program that the interpreter would get."""

from cospan import pipeline
from cospan.dialects.dialect import Source


def lowered(diagram, types, params):
    return pipeline.lowered(Source(diagram.graph, types, params or {}))
