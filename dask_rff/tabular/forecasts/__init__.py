"""Predictions for dates after the last training date."""
