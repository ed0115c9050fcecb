"""Find the communities behind simulated counts of taxa, and where each of them lives."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from dask_rff import KernelNMF, NystromFeatures, importance, plot

rng = np.random.default_rng(0)
sites = pd.DataFrame(rng.uniform(0, 1, (2000, 2)), columns=["depth", "salinity"])
habitat = np.where(sites["depth"] < 0.4, 0, 1 + (sites["salinity"] > 0.5))
communities = np.array([[9, 6, 1, 0, 0, 1], [0, 1, 8, 7, 1, 0], [1, 0, 0, 2, 9, 6]])
counts = pd.DataFrame(rng.poisson(communities[habitat])).add_prefix("taxon ")

model = KernelNMF(NystromFeatures(200, gamma=60, whiten=False), rank="auto").fit(sites, counts)
agreement = adjusted_rand_score(habitat, model.clusters(sites))
print(f"Rank {model.rank_}; adjusted Rand index against the habitats {agreement:.2f}")
print(pd.Series(importance(model, sites), sites.columns, name="importance").round(1))

figure, axes = plt.subplots(2, 2, figsize=(10, 6.5), layout="constrained")
plot.spectrum(model, ax=axes[0, 0])
plot.basis(model, ax=axes[0, 1])
plot.embedding(model, sites, sites["salinity"], components=(1, 2), ax=axes[1, 1])
plot.effect(model, sites, "depth", ax=axes[1, 0])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "factors.png", dpi=90)
