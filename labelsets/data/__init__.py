"""The `Dataset` and its tables, classes, supervision levels and validation."""
