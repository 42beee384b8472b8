"""What every task provides. Code outside this package asks a task, and never which task it is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import ClassVar, Self

import numpy as np

from spotsweep.errors import BadInput
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.rules import Rule
from spotsweep.spec.config import Config, TaskName
from spotsweep.spec.recipe import Recipe
from spotsweep.spec.resolve import DEFAULTS_VERSION
from spotsweep.spec.space import flatten
from spotsweep.spec.spec import Spec
from spotsweep.tasks.scores import Scores
from spotsweep.tasks.targets import LabelsBySplit, TargetSummary

Strata = Callable[[Sequence[str]], list[str]]

TWO_CLASS_SETTINGS = ("data.positive", "evaluate.max_fpr", "evaluate.min_recall")


class Task(ABC):
    """A task turns labels into targets, names the loss, fits the rule that decodes outputs, and scores them.

    A label is the text that a listing and a manifest hold. Targets are the array that a network is trained on. The
    task's sections of the report, and of the model's README, are the templates in its folder.
    """

    name: ClassVar[TaskName]
    rule_type: ClassVar[type[Rule]]
    loss: ClassVar[str]  # The name of its default loss in `training.losses`.
    metrics: ClassVar[tuple[str, ...]]  # Those that `search.metric` may name.
    headline: ClassVar[tuple[str, ...]]  # The scores that are always printed.
    refused: ClassVar[tuple[str, ...]]  # The settings that make no sense for it.
    learning_rates: ClassVar[dict[str, float]] = {}  # The defaults of the optimizers whose usual one does not suit it.
    enough_validation: ClassVar[int] = 400  # With fewer validation images, the starter sweep is cross-validated.
    is_auditable: ClassVar[bool] = False

    def __init__(self, summary: TargetSummary) -> None:
        self.summary = summary
        self.classes = summary.classes

    @staticmethod
    @abstractmethod
    def strata(labels: Sequence[str]) -> list[str]:
        """Return the stratum of each label. Splits and folds give each stratum its share."""

    @classmethod
    @abstractmethod
    def summarise(cls, labels: LabelsBySplit, order: list[str]) -> TargetSummary:
        """Describe the labels, or raise if they cannot be learnt. `order` is the source's own order of classes."""

    @staticmethod
    @abstractmethod
    def classes_in(label: str) -> list[str]:
        """Return the classes or the tags that a label names."""

    @staticmethod
    def show(label: str) -> str | float:
        """Return a label as a prediction spells it."""
        return label

    @abstractmethod
    def describe(self) -> str:
        """Say in a few words what is predicted, as in `10 classes`."""

    @abstractmethod
    def encode(self, labels: Sequence[str]) -> np.ndarray:
        """Return the labels' targets."""

    def dense(self, targets: np.ndarray) -> np.ndarray:
        """Return the targets with a column for each output of the network."""
        return targets

    def random_targets(self, random: np.random.Generator, targets: np.ndarray, share: float) -> np.ndarray:
        """Give a share of the images the targets of others, for `regularize.label_noise`. Rare ones stay rare."""
        replaced = random.random((len(targets), 1)) < share
        return np.where(replaced, random.permutation(targets), targets)

    @abstractmethod
    def fit_rule(
        self, objective: Objective, outputs: np.ndarray, targets: np.ndarray, balance: str, *, for_selection: bool
    ) -> Rule:
        """Fit the served model's rule on validation, or the rule under which epochs and trials are compared."""

    @abstractmethod
    def scores(
        self, objective: Objective, rule: Rule, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray
    ) -> Scores:
        """Apply a rule to outputs whose targets are known. Images with the same value in `groups` are related."""

    @abstractmethod
    def _objective(self, config: Config, defaults: int) -> Objective: ...

    def objective(self, spec: Spec, defaults: int = DEFAULTS_VERSION) -> Objective:
        """Return the objective that a sweep file asks for, or raise BadInput if the file does not suit this data."""
        if (metric := spec.config.search.metric) and metric not in self.metrics:
            raise BadInput(f"search.metric: {metric} is not for {self.name}. Choose from: {', '.join(self.metrics)}.")
        given = _given_settings(spec)
        for key in self.refused:
            if key in given:
                raise BadInput(f"{key}: does not apply to {self.name}. Remove it.")
        objective = self._objective(spec.config, defaults)
        return objective.model_copy(update={"is_cross_validated": bool(spec.config.search.folds)})

    def selection_scores(self, objective: Objective, outputs: np.ndarray, targets: np.ndarray, balance: str) -> Scores:
        """Score validation outputs as the search does."""
        rule = self.fit_rule(objective, outputs, targets, balance, for_selection=True)
        return self.scores(objective, rule, outputs, targets, np.arange(len(targets)))

    def objective_value(self, objective: Objective, outputs: np.ndarray, targets: np.ndarray, balance: str) -> float:
        """Return the validation score, signed so that more is better. An undefined score counts as 0."""
        score = self.selection_scores(objective, outputs, targets, balance).score(objective.metric)
        return 0.0 if math.isnan(score) else objective.sign * score

    def served_scores(
        self, objective: Objective, rule: Rule, outputs: np.ndarray, labels: Sequence[str], groups: np.ndarray
    ) -> Scores:
        """Score a finished model. An image of a class that the model does not know counts as a mistake."""
        task = self.knowing(chain.from_iterable(map(self.classes_in, labels)))
        rule, outputs = rule.over(task.classes, outputs)
        return task.scores(objective, rule, outputs, task.encode(labels), groups)

    def knowing(self, classes: Iterable[str]) -> Self:
        """Return this task with more classes after its own, to score models that do not know them all."""
        return type(self)(self.summary.model_copy(update={"classes": list(dict.fromkeys([*self.classes, *classes]))}))

    def notes(self) -> list[str]:
        """Return what the user should know about the targets."""
        notes = []
        for split, counts in self.summary.counts.items():
            if absent := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
                others = " and others" if len(absent) > 5 else ""
                notes.append(f"{split} has no image of {', '.join(absent[:5])}{others}.")
        return notes

    def too_few_images(self, objective: Objective) -> str | None:
        """Return why the validation split is too small for what the model promises, or None if it is not."""
        return None


def _given_settings(spec: Spec) -> set[str]:
    """Return the keys that differ from their defaults at any point of the search space."""
    defaults = _settings(Config(data={"source": "digits"}), Recipe())  # type: ignore[arg-type]
    given: set[str] = set()
    for recipe in spec.corners:
        given.update(key for key, value in _settings(spec.config, recipe).items() if value != defaults.get(key))
    return given


def _settings(config: Config, recipe: Recipe) -> dict[str, object]:
    return flatten(config.model_dump() | recipe.model_dump()) | {"data.balance": recipe.balance}
