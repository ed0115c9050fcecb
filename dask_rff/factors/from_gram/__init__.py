"""NMF with covariates and the squared loss, solved from a `Gram` alone."""
