"""The code of a missing value, apart from `codes.py` so that predictors need no encoder for it."""

# The code of a missing number or date. A missing category is a category of its own.
MISSING_CODE = -1
