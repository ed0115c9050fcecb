"""Feature maps. Each file holds a frozen function of rows and the transformer that fits it."""
