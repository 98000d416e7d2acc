"""Kernel functions, and the caches that provide their values to the solver."""
