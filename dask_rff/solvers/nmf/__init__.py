"""Matrix factorisation with covariates: a non-negative basis, and coefficients of either kind."""
