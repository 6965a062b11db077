"""Boxes, polygons and masks, in numpy."""
