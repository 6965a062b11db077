"""Split presets: JSON files that list the classes of each part."""
