"""The estimators: coefficients on a feature map, and the diffusion models."""
