"""From a `Dataset` to batches of tensors."""
