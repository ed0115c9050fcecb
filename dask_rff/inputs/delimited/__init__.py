"""Read CSV and TSV files, and sheets of workbooks, as typed columns. `opening.py` is the entry.

Opening has four steps: `content.py` gives the bytes in UTF-8, `layout.py` finds the separator and
the header, `scan.py` cuts the rows into blocks, and `inference.py` infers each column's format.
Workers then parse single blocks with the `TextReader` of `reader.py`.
"""
