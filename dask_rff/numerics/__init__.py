"""Numerical building blocks on arrays in memory, which every family of models shares.

- Sufficient statistics: `moments`, `products`, `packed`, `residuals` and `targets`.
- Ridge systems: `equations`, `whitening`, `lapack`, `precision` and `trials`.
- Rows and samples: `draws`, `splitter`, `paired_test`, `reduction`, `cleaning` and
  `microaggregation`.
- Compiled inner loops: `simd`.
"""
