"""The records that a sweep folder stores. `SweepMetadata.format` is the version of them all."""

from enum import StrEnum
from itertools import chain
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from spotsweep.data.dataset import DataSummary
from spotsweep.git import GitState
from spotsweep.scoring.objective import Objective
from spotsweep.spec.resolve import ResolvedRecipe

TrialState = Literal["running", "complete", "pruned", "diverged", "failed"]


class SweepMetadata(BaseModel):
    """This record is sweep.json. It holds all that was settled when the sweep began."""

    format: Literal[1] = 1
    id: str
    created: float
    version: str  # Of the code that began the sweep.
    spec: dict[str, Any]
    files: dict[str, str]  # The checksum of each of the user's files.
    data: DataSummary
    objective: Objective
    defaults: int = 1  # The version of the defaults that the sweep began with.
    git: GitState | None = None  # Of the project that held the sweep file.


class Epoch(BaseModel):
    """This record holds what was measured in one epoch of training."""

    train_loss: float
    val_loss: float
    val_score: float
    lr: float
    seconds: float
    time: float


class Trial(BaseModel):
    """A trial is one point of the search space, with how far its training has got."""

    model_config = ConfigDict(serialize_by_alias=True)

    number: int
    group: int
    params: dict[str, Any]
    recipe: ResolvedRecipe
    started: float
    threads: int
    state: TrialState = "running"
    curves: list[list[Epoch]] = []  # One for each repeat that has begun.
    best_epochs: list[int] = Field(default=[], alias="kept")  # An index for each repeat that has ended.
    screening: Epoch | None = None  # How a probe of `search.probe_backbones` did on a subsample.
    score: float | None = None  # That of the best epoch so far, averaged over the repeats. Likewise val_loss.
    val_loss: float | None = None
    weights_sha256: str | None = None
    error: str | None = None
    ended: float | None = None

    @property
    def epochs(self) -> int:
        return sum(map(len, self.curves))

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in chain.from_iterable(self.curves))


class FinalKind(StrEnum):
    """The kind of a final says why its network is scored on the test split."""

    WINNER = "winner"  # The best trial's own weights.
    ENSEMBLE_MEMBER = "member"  # Its recipe on a bootstrap resample, for `evaluate.bagging`.
    RETRAIN = "rival"  # A group's best recipe on a fresh seed, for `search.compare`.
    PROFILE = "profile"  # Another architecture that was tried. Only its size and speed are measured.


class Final(BaseModel):
    """A final is a network that is scored on the test split once the search is over."""

    kind: FinalKind
    index: int
    trial: Trial
    refit: bool = False  # Whether it trains on the validation images too.

    @property
    def name(self) -> str:
        checksum = str(self.trial.weights_sha256)[:12]
        name = f"{self.kind}-{self.index}-{self.trial.number}-{checksum}"
        return f"{name}-refit" if self.refit else name


class Profile(BaseModel):
    """The size and speed of an exported network."""

    parameters: int
    file_bytes: int
    latency_ms: float  # For one image, on one CPU thread, under ONNX Runtime.


class FinalOutcome(BaseModel):
    """This record says how a final's training and export ended."""

    state: TrialState
    error: str | None = None  # Why it could not be tested.
    export_error: str | None = None  # Why it could not be exported, though it was tested.
    curvature: dict[str, float | None] = {}
    profile: Profile | None = None
