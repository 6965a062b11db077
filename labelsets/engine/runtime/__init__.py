"""Devices, processes and CUDA graphs."""
