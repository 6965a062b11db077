"""General-purpose utilities that do not depend on datasets."""
