"""`save` and `load`, which store models and summaries without pickle.

`store.py` has the two public functions. `objects.py` converts an object to a tree of plain values
and arrays, and back. `checks/` validates what is loaded. `storage/archive.py` writes the files.
"""
