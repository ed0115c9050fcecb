"""NMF that needs the rows themselves: the Poisson loss, or no covariates."""
