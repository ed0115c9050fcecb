"""Models that tune themselves on a sample, and then fit all rows."""
