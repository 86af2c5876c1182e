"""Equations between diagrams: rules, functors, proofs and the optimiser, and users' own primitives."""

from cospan.api.functors import Functor
from cospan.api.laws import laws
from cospan.api.optimizing import optimize
from cospan.api.primitives import primitive
from cospan.api.proofs import prove
from cospan.api.rules import Rule
from cospan.api.rules import rewrite as rewrite
from cospan.api.summary import summary as summary

__all__ = ["Functor", "Rule", "laws", "optimize", "primitive", "prove"]
