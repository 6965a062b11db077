"""The training entry point, the tasks and the training loop."""
