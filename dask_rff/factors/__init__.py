"""Non-negative matrix factorisation (NMF), with and without covariates.

Every model here is Y ≈ B W'. Y (N×P) is the data. W ≥ 0 (P×Q) is the *basis*, whose Q columns are
the *parts*. B (N×Q) holds each row's *amount* of each part. With covariates, B = Z C' for the
features Z (N×D) and the coefficients C (Q×D). Without them, each row's amounts are free.

estimators/          What users call
from_gram/           Covariates and the squared loss: solved from cross-products, in one pass
from_rows/           The Poisson loss, or no covariates: solved by iterating over the rows
basis.py, descent.py What those two share
standard_errors.py   Sandwich standard errors of C
"""
