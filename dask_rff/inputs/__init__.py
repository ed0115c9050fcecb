"""Open whatever users pass as X, y or weights, as arrays of rows with column names.

`opening.py` is the entry point for arrays and frames, and `tables.py` for table files. `columns.py`
matches columns by name, and `schema.py` holds the estimator base class that remembers them.
"""
