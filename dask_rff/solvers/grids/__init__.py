"""The sparse part of a self-tuned model: trees and grids, whose cells each hold a value."""
