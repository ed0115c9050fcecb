"""CSV and TSV files: their bytes, their records, where their table stands, and its columns."""
