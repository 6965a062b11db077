"""Faster and Mask R-CNN on padded batches. `engine.data.batch` defines the shape letters."""
