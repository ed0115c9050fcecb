"""Choosing a whole model on the sample, and then fitting it to all rows."""
