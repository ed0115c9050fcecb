"""The ways in which a task can compute: BLAS, Fourier sums or PyTorch."""
