"""The Nyström diffusion map and its classifier, for tables of abundances such as read counts.

A row is rarefied if need be (`rarefaction`) and log-transformed (`abundances`). Its affinities to
a few hundred landmark rows then give its coordinates (`geometry`, `extension`), and a linear
classifier, the *head*, scores those (`head`, `penalized_head`, `reference_head`). `method` runs a
fit, and `transformer` and `classifier` are the estimators that users call.
"""
