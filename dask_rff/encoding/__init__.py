"""`TableEncoder`: turning a table with text, dates and missing values into a numeric matrix.

`estimator.py` is the public class. It fits an `Encoding` (`table.py`), which holds one frozen
encoder for each input column (`columns.py`) and, optionally, a target encoding (`means.py`).
"""
