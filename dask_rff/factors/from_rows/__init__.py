"""NMF that must iterate over the rows themselves: for the Poisson loss, or without covariates.

method.py                   The pipeline: a fit on the sample, and then passes over all rows
on_sample.py                The fit on the sample, from one or more starts
selection.py, spectral.py   The choice of the rank, the bandwidth and the prior; the starts
poisson.py, squared.py      The updates for each loss
observations.py             Rows of Y, with their missing entries
new_rows.py                 What a fitted `KernelNMF` computes from rows whose Y is known
"""
