"""The PyTorch route, device="cuda": features and their products on a GPU.

`route` is the entry point, and `sizes` bounds a task's memory. Those two work without PyTorch,
which is an optional dependency. `devices` manages GPUs and their streams, `features` evaluates the
maps, and `products` computes cross-products, predictions and gradients.

The same code runs on PyTorch's CPU device, which is how the tests run it without a GPU.
"""
