"""The PyTorch route, for GPUs and int8. `route` and `sizes` do not need the extra `torch`."""
