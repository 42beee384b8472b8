"""The task of giving each image one class."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from spotsweep.errors import BadInput, suggest
from spotsweep.scoring.objective import Objective
from spotsweep.scoring.rules import ClassRule, Rule
from spotsweep.spec.config import Config
from spotsweep.tasks.base import TWO_CLASS_SETTINGS, Task
from spotsweep.tasks.classification.calibration import fit_calibration, operating_point_bias
from spotsweep.tasks.classification.scores import ClassScores
from spotsweep.tasks.targets import LabelsBySplit, TargetSummary, in_order

IMBALANCED = 3  # The ratio of the largest class to the smallest.


class Classification(Task):
    """The targets are class indices, and a network gives one logit for each class."""

    name = "classification"
    rule_type = ClassRule
    loss = "cross_entropy"
    metrics = ("accuracy", "balanced_accuracy", "f1", "macro_f1", "auc", "loss")
    headline = ("accuracy",)
    refused = ("train.loss",)
    enough_validation = 200  # It has only a temperature to fit, and no interval or threshold for each class.
    is_auditable = True

    @staticmethod
    def strata(labels: Sequence[str]) -> list[str]:
        return list(labels)

    @classmethod
    def summarise(cls, labels: LabelsBySplit, order: list[str]) -> TargetSummary:
        counts = {split: Counter(labels[split]) for split in labels}
        classes = in_order(set(counts["train"]), order)
        for split, present in counts.items():
            if untrained := [label for label in present if label not in counts["train"]]:
                advice = suggest(untrained[0], classes)
                raise BadInput(f"data.source: the class {untrained[0]!r} is in {split} but not in train. {advice}")
        if len(classes) < 2:
            found = f"only the class {classes[0]!r}" if classes else "no labelled images"
            raise BadInput(f"data.source: has {found}, once copies are removed. It takes two classes or more.")
        by_split = {split: [counts[split][label] for label in classes] for split in labels}
        return TargetSummary(task=cls.name, classes=classes, counts=by_split)

    @staticmethod
    def classes_in(label: str) -> list[str]:
        return [label]

    def describe(self) -> str:
        uneven = f", the largest with {self._imbalance:.0f} times the images of the smallest"
        return f"{len(self.classes):,} classes{uneven if self._imbalance >= IMBALANCED else ''}"

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([indices[label] for label in labels], np.int64)

    def dense(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None] == np.arange(len(self.classes))

    def random_targets(self, random: np.random.Generator, targets: np.ndarray, share: float) -> np.ndarray:
        """Every class is as likely to be drawn."""
        replaced = random.random(len(targets)) < share
        return np.where(replaced, random.integers(len(self.classes), size=len(targets)), targets)

    def fit_rule(
        self, objective: Objective, outputs: np.ndarray, targets: np.ndarray, balance: str, *, for_selection: bool
    ) -> ClassRule:
        log_prior = np.log(self._prior)
        prior_share = 0.0
        if balance != "none":
            _, prior_share = fit_calibration(outputs, targets, log_prior)
        offset = log_prior * prior_share
        if objective.has_operating_point:
            bias = operating_point_bias(objective, outputs, targets, for_selection)
        else:
            # Balanced accuracy is highest when the prior is taken out.
            removed_share = 1.0 if objective.metric == "balanced_accuracy" else 0.0
            bias = offset - log_prior * removed_share
        temperature = 1.0 if for_selection else fit_calibration(outputs + offset, targets)[0]
        return ClassRule(self.classes, bias, offset, temperature)

    def scores(
        self, objective: Objective, rule: Rule, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray
    ) -> ClassScores:
        assert isinstance(rule, ClassRule)
        uneven_prior = self._prior if self._imbalance >= IMBALANCED else None
        return ClassScores(objective, rule, outputs, targets, groups, uneven_prior)

    def too_few_images(self, objective: Objective) -> str | None:
        if not objective.has_operating_point:
            return None
        bounded_class, _, min_images = objective.guarantee()
        have = self._validation_counts(objective.is_cross_validated)[bounded_class]
        if have >= 2 * min_images:
            return None
        target = f"min_recall {objective.min_recall}" if objective.min_recall else f"max_fpr {objective.max_fpr}"
        count = f"validation images of {self.classes[bounded_class]}, and there are {have}"
        if have < min_images:
            return f"{target} cannot be shown: that takes {min_images} {count}. The threshold promises nothing."
        return (
            f"{target} is less than 95% sure, because the images that set the threshold also choose the winner. "
            f"Keeping the two apart takes {2 * min_images} {count}."
        )

    def _objective(self, config: Config, defaults: int) -> Objective:
        self._check_settings(config)
        return Objective(
            metric=self._metric(config, defaults),
            positive=self._positive_class(config),
            max_fpr=config.evaluate.max_fpr,
            min_recall=config.evaluate.min_recall,
        )

    @property
    def _prior(self) -> np.ndarray:
        counts = self.summary.counts["train"]
        return np.array(counts) / sum(counts)

    @property
    def _imbalance(self) -> float:
        return max(self.summary.counts["train"]) / min(self.summary.counts["train"])

    def _validation_counts(self, is_cross_validated: bool) -> list[int]:
        """Return how many images of each class a trial is scored on."""
        counts = self.summary.counts
        if is_cross_validated:
            return [train + val for train, val in zip(counts["train"], counts["val"], strict=True)]
        return counts["val"]

    def _check_settings(self, config: Config) -> None:
        positive = config.data.positive
        values = (positive, config.evaluate.max_fpr, config.evaluate.min_recall)
        for key, value in zip(TWO_CLASS_SETTINGS, values, strict=True):
            if value and len(self.classes) != 2:
                raise BadInput(f"{key}: is for two classes, and the data has {len(self.classes)}. Remove it.")
        if positive and positive not in self.classes:
            raise BadInput(f"data.positive: there is no class {positive!r}. {suggest(positive, self.classes)}")
        has_operating_point = bool(config.evaluate.max_fpr or config.evaluate.min_recall)
        if has_operating_point and config.search.metric:
            raise BadInput(
                "search.metric: evaluate.max_fpr ranks trials by recall, and evaluate.min_recall by specificity. "
                "Remove the metric."
            )
        val_classes = np.count_nonzero(self._validation_counts(bool(config.search.folds)))
        if (has_operating_point or config.search.metric == "auc") and val_classes < 2:
            raise BadInput("data.source: this objective needs two classes in the validation split. Add images.")

    def _metric(self, config: Config, defaults: int) -> str:
        if config.evaluate.max_fpr:
            return "recall"
        if config.evaluate.min_recall:
            return "specificity"
        if config.search.metric:
            return config.search.metric
        if self._imbalance < IMBALANCED:
            return "accuracy"
        if defaults == 1:
            return "balanced_accuracy"
        return "macro_f1" if len(self.classes) == 2 else "f1"  # With more than two classes, `f1` is their mean.

    def _positive_class(self, config: Config) -> int | None:
        """Return the index of `data.positive`, or else of the rarer of two classes. More classes have none."""
        if config.data.positive:
            return self.classes.index(config.data.positive)
        if len(self.classes) != 2:
            return None
        train_counts = self.summary.counts["train"]
        return 1 if train_counts[1] <= train_counts[0] else 0
