"""Whatever users pass as X, y or weights, opened once into rows and a schema."""
