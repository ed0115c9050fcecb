"""Parse text as numbers, dates, durations, booleans or categories, in files and frames alike.

A `FormatInferrer` scans a column and returns its `ColumnFormat`, whose `read` parses the cells.
`numbers.py`, `dates.py` and `iso_dates.py` hold the patterns and parsers of each type.
"""
