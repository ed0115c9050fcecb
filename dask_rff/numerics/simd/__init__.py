"""Inner loops that are compiled for this processor's vector registers when first used.

A *kernel* here is a compiled loop, and not a covariance function. docs/kernels.md describes the
small language in which they are written.

- The language: `values` (numbers and pointers), `code` (loops, branches and vector access) and
  `compiler` (compilation and calls).
- Features: `functions` (cosine, exponential and Matérn) and `kernels` (whole feature matrices).
- Cross-product matrices: `products` (in floating point) and `integers` (quantised).
"""
