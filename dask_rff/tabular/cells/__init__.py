"""The piecewise-constant term of a self-tuning model: boosted trees and grids."""
