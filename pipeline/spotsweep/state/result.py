"""The contents of result.json."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from spotsweep.data.dataset import DataCounts
from spotsweep.state.records import Profile, Trial, TrialState

Status = Literal["finished", "budget", "cancelled", "failed", "stopped"]
Scores = dict[str, float | None]  # A score that is undefined is None.


class TrialSummary(BaseModel):
    """The result lists each trial in this short form."""

    number: int
    state: TrialState
    params: dict[str, Any]
    epochs: int
    score: float | None
    weights_sha256: str | None
    error: str | None

    @classmethod
    def of(cls, trial: Trial) -> "TrialSummary":
        return cls.model_validate(trial, from_attributes=True)


class BestTrial(BaseModel):
    """This is the trial with the best validation score."""

    number: int
    params: dict[str, Any]
    score: float | None


class ScoresWithoutLeaks(BaseModel):
    """These are the scores on the test images that have no near-copy, and no image of their group, in another split."""

    images: int
    test: Scores
    intervals: dict[str, list[float | None]]


class Winner(BestTrial):
    """The winner is the best of the trials that have been scored on the test split."""

    test: Scores
    intervals: dict[str, list[float | None]]
    temperature: float | None = None  # This and the threshold are those of classes,
    threshold: float | None = None
    thresholds: dict[str, float] | None = None  # these of tags,
    half_width: float | None = None  # and this of a number's intervals.
    members: int
    bias_and_variance: Scores | None
    curvature: Scores
    export_error: str | None
    overtaken_by: int | None = None
    without_leaks: ScoresWithoutLeaks | None = None
    profile: Profile | None = None  # Of the served model: for an ensemble, of all its members together.


class Architecture(Profile):
    """An architecture that was tried, with the number and validation score of its best trial."""

    model: dict[str, Any]
    trial: int
    state: TrialState  # A pruned trial's score is from fewer epochs, or from a subsample.
    score: float | None


class ServedModel(BaseModel):
    """The folder `model/` is assembled from this record."""

    finals: list[str]  # The names of the finals whose networks are served.
    settings: dict[str, Any]  # The contents of model.json.


class MlflowLinks(BaseModel):
    """These links locate the sweep's run and its model in MLflow."""

    tracking_uri: str
    run_id: str
    model_uri: str | None
    url: str


class Spending(BaseModel):
    """This record says what a sweep's instances have done and cost so far."""

    on: str
    launches: int
    running: int
    interruptions: int
    cost_usd: float
    hours: float
    image: str | None


class SweepResult(BaseModel):
    """This is a sweep's result after its latest run. Fields that earlier versions did not write have defaults."""

    format: Literal[1] = 1
    status: Status
    error: str | None = None
    task: str = "classification"
    metric: str
    classes: list[str]
    data: DataCounts
    trials: list[TrialSummary]
    best: Winner | BestTrial | None = Field(union_mode="left_to_right")
    architectures: list[Architecture] = []
    mlflow: MlflowLinks | None = None
    cloud: Spending | None = None
    model: ServedModel | None = None

    @property
    def winner(self) -> Winner | None:
        """The winner is the best trial once it has been tested, and None until then."""
        return self.best if isinstance(self.best, Winner) else None

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def as_bytes(self) -> bytes:
        return self.model_dump_json(indent=1, ensure_ascii=True).encode()
