"""Metrics, the decision rule, confidence intervals and significance tests. They need only NumPy and SciPy."""
