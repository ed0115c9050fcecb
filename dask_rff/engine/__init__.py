"""Every Dask graph that the library builds: sampling, reducing and mapping rows.

The same graphs run on local threads and on a `distributed` cluster. The package uses these terms:

driver
    The process that calls `fit`. It never holds all rows.
chunk
    A piece of an input, as Dask or its store divides it.
span
    The consecutive rows that one task processes: several small chunks, or part of a large one.
pass
    One visit to every row: a function of each span, and a merge of its results.
partial
    The result of one span, or of several consecutive spans once they are merged.

To follow a pass, read `dataset.py`, `spans.py`, `rows.py`, `passes.py` and `runner.py` in order.
"""
