"""What a sweep takes from the earlier ones that `search.warm_start` and `model.weights` name.

The sweep keeps a copy, so that it runs anywhere, and resumes, without them.
"""

from typing import Any, Literal

from pydantic import BaseModel

from spotsweep.data.dataset import DataSummary
from spotsweep.data.earlier import EarlierSplits
from spotsweep.spec.recipe import Model


class EarlierTrial(BaseModel):
    """This is a trial of an earlier sweep, as a sampler needs it."""

    params: dict[str, Any]  # The swept settings, by dotted key.
    settings: dict[str, Any]  # Likewise all of them.
    is_probe: bool
    regret: float  # How much worse than the winner it scored. Unlike a score, that means something on other data.


class EarlierWinner(BaseModel):
    """This is the model whose weights training starts from."""

    model: Model
    data: DataSummary
    code: list[str]  # The user's files that build it, by their names under `files/`.


class WarmStart(BaseModel):
    """This record is warm_start.json."""

    format: Literal[1] = 1
    sweeps: dict[str, str] = {}  # The id of each earlier sweep, by the key that names it.
    splits: EarlierSplits = EarlierSplits()
    trials: list[EarlierTrial] = []  # The winner comes first.
    winner: EarlierWinner | None = None
    notes: list[str] = []
