"""NMF with covariates and the squared loss, solved from the cross-product matrices of a `Gram`."""
