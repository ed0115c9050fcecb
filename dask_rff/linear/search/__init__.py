"""Cross-validation of a whole grid from one read of the rows."""
