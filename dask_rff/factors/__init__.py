"""Non-negative matrix factorisation (NMF), with and without covariates."""
