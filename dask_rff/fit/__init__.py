"""The pipeline of every fit, which is in `pipeline.py`, and the methods that plug into it."""
