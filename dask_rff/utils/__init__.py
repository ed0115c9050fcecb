"""The lowest layer: argument checks, array helpers, warnings and the names of saved fields."""
