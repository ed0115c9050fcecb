"""`save` and `load`: objects to trees of plain values and back, with checks of what is loaded."""
