"""The `dask-rff` command. See docs/command-line.md.

`main.py` parses the arguments with `parser.py`, and calls one function of `commands.py`. That opens
the inputs with `sources.py`, and then either builds a model with `models.py` and `maps.py`, or
applies one with `results.py`. `reports.py` chooses the facts that are printed.
"""
