"""The training pipeline: sweep file, data, training, search, evaluation and tracking."""

__version__ = "0.3.0"
