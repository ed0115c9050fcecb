"""NMF that must iterate over the rows themselves: for the Poisson loss, or without covariates.

method.py                   The pipeline: a fit on the sample, and then passes over all rows
on_sample.py, spectral.py   The fit on the sample, and its starts
poisson.py, squared.py      The updates for each loss
observations.py, block.py   Rows of Y with their missing entries; with their features and batches
rank.py                     The rank, by cross-validation
pilot.py, dispersion.py     The weights of overdispersed counts, and a first guess of batch effects
selection.py, maps.py       The bandwidth and the shrinkage, from held-out rows
explained.py                How much of each part X explains
new_rows.py, scores.py      The amounts of new rows, and how well they are fitted
"""
