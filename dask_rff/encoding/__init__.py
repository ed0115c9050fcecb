"""Making numbers of a table's text, dates and gaps."""
