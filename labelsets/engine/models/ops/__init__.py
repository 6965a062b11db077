"""Tensor operations that the models share."""
