"""Resolve paths, split directories and mix files to a `Dataset`."""
