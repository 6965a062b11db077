"""Combine datasets, keeping the C⁺ of every image."""

from .concatenation import merge

__all__ = ["merge"]
