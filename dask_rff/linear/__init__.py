"""Models that are linear in the features: ridge, other losses, and their cross-validation."""
