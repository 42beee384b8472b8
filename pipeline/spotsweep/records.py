"""What a sweep folder stores. `Header.format` is the version of all of it."""

from typing import Any, Literal, Self

from pydantic import BaseModel

from spotsweep.data.dataset import Summary
from spotsweep.errors import BadInput, suggest
from spotsweep.spec.config import Config
from spotsweep.spec.recipe import Recipe

State = Literal["running", "complete", "pruned", "diverged", "failed"]


class Objective(BaseModel):
    """What makes one model better than another, and how it decides."""

    metric: str  # A `search.metric`, or the rate that a working point leaves free: recall or specificity.
    positive: int | None
    max_fpr: float | None = None
    min_recall: float | None = None

    @classmethod
    def of(cls, config: Config, data: Summary) -> Self:
        max_fpr, min_recall, positive = config.evaluate.max_fpr, config.evaluate.min_recall, config.data.positive
        needing_two = {"evaluate.max_fpr": max_fpr, "evaluate.min_recall": min_recall, "data.positive": positive}
        for key, value in needing_two.items():
            if value and len(data.classes) != 2:
                raise BadInput(f"{key}: is for two classes, and the data has {len(data.classes)}. Remove it.")
        if positive and positive not in data.classes:
            raise BadInput(f"data.positive: there is no class {positive!r}. {suggest(positive, data.classes)}")
        if (max_fpr or min_recall) and config.search.metric:
            raise BadInput("search.metric: a working point ranks trials by the other error. Remove the metric.")
        if (max_fpr or min_recall or config.search.metric == "auc") and sum(map(bool, data.counts["val"])) < 2:
            raise BadInput("data.source: this objective needs two classes in the validation split. Add images.")
        rarer = int(data.counts["train"][1] <= data.counts["train"][0])
        default = "balanced_accuracy" if data.is_imbalanced else "accuracy"
        return cls(
            metric="recall" if max_fpr else "specificity" if min_recall else config.search.metric or default,
            positive=data.classes.index(positive) if positive else rarer if len(data.classes) == 2 else None,
            max_fpr=max_fpr,
            min_recall=min_recall,
        )

    @property
    def sign(self) -> int:
        """A score times this is a merit, of which more is better."""
        return -1 if self.metric == "loss" else 1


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
