"""The smooth term of a self-tuning model: a GLM on Matérn Nyström features."""
