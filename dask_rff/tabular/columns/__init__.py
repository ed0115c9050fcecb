"""What a self-tuning model adds to the encoding: exact codes, identifiers and free text."""
