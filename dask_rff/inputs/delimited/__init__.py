"""CSV and TSV files: their bytes, their records, and the meaning of their cells."""
