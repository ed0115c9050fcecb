"""The Fourier-sum route, method="nufft": Z'Z in O(N + D²) time for up to three inputs.

A product of two Fourier features is a sum of cosines at the sum and the difference of their
frequencies. So every entry of Z'Z and Y'Z comes from Fourier sums Σ c exp(i ω·x) over the rows,
which a non-uniform FFT computes without ever forming Z.

`lattice` is that transform, `gridded` turns it into moments, `accumulator` applies it to the rows
of a pass, `costs` estimates whether it is faster than BLAS, and `route` chooses it and predicts.
"""
