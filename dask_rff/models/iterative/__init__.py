"""Models that are fitted by repeated passes, each of which sums a loss and its gradient."""
