"""Checkpoints: results of passes over the rows, kept in a folder so that a call can resume.

`tree.py` checkpoints within one long pass, and `journal.py` between the passes of an iterative fit.
Both store their results with `folder.py`. `provenance.py` tells whether the inputs are the same.
"""
