"""Argument checks, array helpers, warnings and saved names, which every other package uses."""
