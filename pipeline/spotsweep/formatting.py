"""Formatting values for people to read."""

import math
import re
from typing import Any

# A password follows `user:` or `password=`. A reference to a variable is no secret, so it does not match.
PASSWORD_IN_URL = re.compile(r"(://[^\s:/@]*):(?!\$\{\w+\}@)\S*@")
PASSWORD_IN_QUERY = re.compile(r"(password=)(?!\$\{)[^\s&]*", re.IGNORECASE)
METRIC_NAMES = {"auc": "AUC", "map": "mean average precision", "rmse": "RMSE", "mae": "MAE", "r2": "R²"}
METRIC_NAMES |= {"brier": "Brier score", "mse": "squared error", "coverage": "coverage of the 90% intervals"}
DECIMAL_METRICS = ("auc", "loss", "r2", "ece", "brier")
METRICS_WITH_UNITS = ("rmse", "mae")


def describe(params: dict[str, Any]) -> str:
    """Format settings as `name=sgd lr=0.0312`. A key shows its section only where two keys would read the same."""
    leaves = [key.rpartition(".")[2] for key in params]
    pairs = []
    for (key, value), leaf in zip(params.items(), leaves, strict=True):
        name = key if leaves.count(leaf) > 1 else leaf
        pairs.append(f"{name}={brief(value)}")
    return " ".join(pairs)


def brief(value: object) -> str:
    """Format a value as YAML spells it, with a float rounded to three significant digits."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric) or metric.replace("_", " ").replace("f1", "F1")


def score(value: float | None, metric: str = "") -> str:
    """Format a score in its own units, as a decimal, or as a percentage, whichever is usual for the metric."""
    if value is None or math.isnan(value):
        return "undefined"
    metric = metric.removeprefix("baseline_")
    if metric in METRICS_WITH_UNITS:
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:.4f}" if metric in DECIMAL_METRICS else f"{value:.1%}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in `1 trial` or `1,200 trials`."""
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"


def without_password(text: str) -> str:
    text = PASSWORD_IN_URL.sub(r"\1@", text)
    return PASSWORD_IN_QUERY.sub(r"\1", text)


def compact(count: int) -> str:
    """Return a count as `21.6 million`, if it is that large."""
    return f"{count / 1e6:.3g} million" if count >= 1e6 else f"{count:,}"
