"""What a sweep folder stores. `Header.format` is the version of all of it."""

from typing import Any, Literal

from pydantic import BaseModel

from spotsweep.data.dataset import Summary
from spotsweep.objective import Objective
from spotsweep.spec.recipe import Recipe

State = Literal["running", "complete", "pruned", "diverged", "failed"]


class Header(BaseModel):
    format: Literal[1] = 1
    id: str
    created: float
    version: str  # Of the code that began the sweep.
    spec: dict[str, Any]
    files: dict[str, str]  # The checksum of each of the user's files.
    data: Summary
    objective: Objective


class Epoch(BaseModel):
    train_loss: float
    val_loss: float
    val_score: float
    lr: float
    seconds: float
    time: float


class Trial(BaseModel):
    number: int
    group: int
    params: dict[str, Any]
    recipe: Recipe
    started: float
    threads: int
    state: State = "running"
    curves: list[list[Epoch]] = []  # One for each repeat that has begun.
    kept: list[int] = []  # The index of the kept epoch, for each repeat that has ended.
    score: float | None = None  # The best epoch's so far, averaged over the repeats; likewise val_loss.
    val_loss: float | None = None
    weights_sha256: str | None = None
    error: str | None = None
    ended: float | None = None

    @property
    def epochs(self) -> int:
        return sum(map(len, self.curves))

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for curve in self.curves for epoch in curve)


class Final(BaseModel):
    """A network that is tested after the search: the winner, a member of its bag, or a retrained rival."""

    kind: Literal["winner", "member", "rival"]
    index: int
    trial: Trial

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.index}-{self.trial.number}-{str(self.trial.weights_sha256)[:12]}"


class FinalOutcome(BaseModel):
    state: State
    error: str | None = None
    export_error: str | None = None
    curvature: dict[str, float | None] = {}


def is_tested(result: dict[str, Any]) -> bool:
    """Whether a result.json has a winner with test scores."""
    return "test" in (result["best"] or {})
