"""The task of predicting a number for each image."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from spotsweep.errors import BadInput
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.rules import NumberRule, Rule
from spotsweep.spec.config import Config
from spotsweep.tasks.base import TWO_CLASS_SETTINGS, Task
from spotsweep.tasks.regression.scores import NumberScores
from spotsweep.tasks.targets import LabelsBySplit, NumberScale, TargetSummary

COVERAGE = 0.9  # Of the conformal intervals.
MIN_CONFORMAL_IMAGES = 9  # With fewer, not even the largest error is sure to cover that share.
MAX_STRATA = 10
IMAGES_PER_STRATUM = 30


class Regression(Task):
    """The targets are the numbers, standardised by the training split, and a network has one output."""

    name = "regression"
    rule_type = NumberRule
    loss = "squared"
    metrics = ("rmse", "mae", "r2")
    headline = ("rmse", "mae", "r2", "coverage")
    refused = ("regularize.label_smoothing", "regularize.label_noise", "data.balance", *TWO_CLASS_SETTINGS)
    learning_rates: ClassVar[dict[str, float]] = {"sgd": 0.01}  # A squared loss has no bound on its gradient.

    @staticmethod
    def strata(labels: Sequence[str]) -> list[str]:
        """The strata are quantile bins. Equal values share one."""
        values = np.array(labels, float)
        count = min(MAX_STRATA, max(1, len(values) // IMAGES_PER_STRATUM))
        smaller = np.searchsorted(np.sort(values), values)
        return [str(stratum) for stratum in smaller * count // max(1, len(values))]

    @classmethod
    def summarise(cls, labels: LabelsBySplit, order: list[str]) -> TargetSummary:
        values = np.array(labels["train"], float)
        if len(np.unique(values)) < 2:
            raise BadInput("data.source: all the training images have the same number. Check data.label_column.")
        return TargetSummary(
            task=cls.name,
            classes=[],
            counts={split: [] for split in labels},
            sizes={split: len(labels[split]) for split in labels},
            scale=NumberScale(mean=values.mean(), std=values.std(), limits=(values.min(), values.max())),
        )

    @staticmethod
    def classes_in(label: str) -> list[str]:
        return []

    @staticmethod
    def show(label: str) -> float:
        return float(label)

    def describe(self) -> str:
        least, greatest = self._scale.limits
        return f"A number from {least:g} to {greatest:g}"

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        standardised = (np.array(labels, float) - self._scale.mean) / self._scale.std
        return standardised.astype(np.float32)[:, None]

    def fit_rule(
        self, objective: Objective, outputs: np.ndarray, targets: np.ndarray, balance: str, *, for_selection: bool
    ) -> NumberRule:
        """The interval's half-width is split conformal prediction's quantile of the absolute validation errors."""
        rule = NumberRule([], self._scale.mean, self._scale.std, np.array(self._scale.limits))
        errors = np.sort(np.abs(rule.predict(outputs) - self._decode(targets)))
        rank = min(len(errors), math.ceil(COVERAGE * (len(errors) + 1)))
        return replace(rule, half_width=float(errors[rank - 1]))

    def scores(
        self, objective: Objective, rule: Rule, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray
    ) -> NumberScores:
        assert isinstance(rule, NumberRule)
        return NumberScores(objective, rule, outputs, self._decode(targets), groups)

    def too_few_images(self, objective: Objective) -> str | None:
        sizes = self.summary.sizes
        have = sizes["val"] + (sizes["train"] if objective.is_cross_validated else 0)
        if have >= MIN_CONFORMAL_IMAGES:
            return None
        return (
            f"A {COVERAGE:.0%} interval takes {MIN_CONFORMAL_IMAGES} validation images, and there are {have}, so the "
            "intervals promise nothing. Add images, or set search.folds."
        )

    def _objective(self, config: Config, defaults: int) -> Objective:
        return Objective(metric=config.search.metric or "rmse")

    @property
    def _scale(self) -> NumberScale:
        assert self.summary.scale
        return self.summary.scale

    def _decode(self, targets: np.ndarray) -> np.ndarray:
        return self._scale.mean + self._scale.std * targets[:, 0].astype(np.float64)
