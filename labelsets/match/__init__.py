"""Propose which class names of several datasets are equivalent or related (the thesis' label inconsistency)."""

from .proposals import Matches, match
from .terms import Proposal

__all__ = ["Matches", "Proposal", "match"]
