"""Hyperparameter search with Optuna: proposing trials, pruning them, and saying which settings mattered."""

import warnings

import optuna

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
