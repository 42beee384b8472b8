"""Scores as the values of JSON."""

import math
from typing import Any

import numpy as np

from spotsweep.tasks.scores import Scores


def jsonable(node: Any) -> Any:
    """Convert a value to JSON's types. A number that is not finite becomes None."""
    if isinstance(node, dict):
        return {key: jsonable(value) for key, value in node.items()}
    if isinstance(node, list | tuple | np.ndarray):
        return [jsonable(value) for value in node]
    if isinstance(node, float | np.floating):
        return float(node) if math.isfinite(node) else None
    return node


def subset_scores(scores: Scores, is_kept: np.ndarray) -> dict[str, Any] | None:
    """Return the scores of some of the images, or None if those are all of them, or none."""
    if is_kept.all() or not is_kept.any():
        return None
    kept = scores.subset(is_kept)
    return jsonable({"images": len(kept), "test": kept.by_metric, "intervals": kept.intervals})
