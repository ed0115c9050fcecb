"""Layers of regional kernels and trees, which fit a self-tuning model to every row of a long table.

    score(x) = global(x) + Σ step[layer] · local[layer, region(x)](x)

The *global* model is that of the sample. A *layer* cuts the rows into *regions*, and fits each
region to the residuals of all of its rows. Start reading at `fitting.py`.
"""
