"""Drawings, thumbnails, charts and HTML pages."""
