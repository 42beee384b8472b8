"""The copy of a sweep that MLflow shows."""
