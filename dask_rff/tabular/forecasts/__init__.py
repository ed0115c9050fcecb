"""Predictions for later dates: a smoothed state for each series, plus a model of the other columns.

Start with `predictor.py`, which says what a forecast is, and then `fitting.py`.
"""
