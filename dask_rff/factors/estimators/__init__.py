"""The scikit-learn estimators of NMF."""
