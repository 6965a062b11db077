"""Semantic segmentation from masks, boxes, scribbles, points and tags."""
