"""The PyTorch route, for GPUs and int8. Only `route` can be imported without the extra `torch`."""
