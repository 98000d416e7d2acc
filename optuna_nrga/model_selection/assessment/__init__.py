"""Nested cross-validation of a search, with baselines and confidence intervals."""
