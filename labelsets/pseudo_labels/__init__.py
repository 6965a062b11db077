"""Pseudo-labels from any detector's output. Nothing here needs torch."""

from .results import complete_from_results

__all__ = ["complete_from_results"]
