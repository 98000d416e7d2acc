"""Delimited text files. pandas parses them, with options inferred from the first lines."""
