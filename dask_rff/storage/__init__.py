"""Reading and writing Zarr stores, saved objects and checkpoints."""
