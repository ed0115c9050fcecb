"""Feature maps z(x), whose inner products approximate a kernel, and their sums over rows.

Each map comes in two parts. A `FeatureMap` (in `base`) is the frozen function that tasks evaluate.
A `Features` (in `transformer`) is the scikit-learn transformer that users configure, and that
builds the frozen function from a sample of rows. `fourier`, `nystrom` and `identity` are the three
maps of the library, and `routes` holds the ways to accumulate their cross-product matrices.
"""
