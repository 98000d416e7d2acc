"""The parameter space of a search, and its default ranges."""
