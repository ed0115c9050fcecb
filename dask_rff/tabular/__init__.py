"""The self-tuning models: a kernel plus boosted trees and grids. Start at `method.py`."""
