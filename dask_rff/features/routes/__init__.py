"""Routes: the ways in which a task can compute Z'Z, predictions and gradients for its rows.

`base` defines the interface, and `options` chooses a route from a model's arguments. `blas` is the
default, by matrix products on the CPU. `fourier_sums` uses a non-uniform FFT for Fourier features
of up to three inputs, and `pytorch` uses a GPU. `signs` wraps the accumulator of any of them.
"""
