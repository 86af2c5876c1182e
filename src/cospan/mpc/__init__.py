"""Secure computation: diagrams that run on secret shares, and the choice of their fixed-point dtype."""

from cospan.dialects.secure.calling import Protocol
from cospan.dialects.secure.cost import Cost
from cospan.dialects.secure.running.dealing import Shares
from cospan.dialects.secure.running.network import PartyError
from cospan.mpc.accuracy import compare, precision
from cospan.mpc.party import run_party
from cospan.mpc.protecting import lower, protect, reveal
from cospan.types.fixed import OutOfRange

__all__ = [
    "Cost",
    "OutOfRange",
    "PartyError",
    "Protocol",
    "Shares",
    "compare",
    "lower",
    "precision",
    "protect",
    "reveal",
    "run_party",
]
