"""From outputs to predictions, in scoring and in serving. Served models carry a copy: import nothing of ours."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

MIN_PROBABILITY = 1e-12  # A model gives this to a class that it does not know.
TAG_SEPARATOR = "|"


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def log_sigmoid(logits: np.ndarray) -> np.ndarray:
    return -np.logaddexp(0, -logits.astype(np.float64))


@dataclass(frozen=True, eq=False)
class Rule(ABC):
    """A rule turns a batch of outputs into predictions. Its fields are fitted on validation, and are in model.json."""

    ANSWER_COLUMNS: ClassVar[tuple[str, ...]] = ("label", "confidence")
    LABEL_TYPE: ClassVar[str] = "string"  # As MLflow names it.
    HEADER: ClassVar[dict[str, Any]] = {}  # What else model.json needs, to be read with this kind of rule.

    classes: list[str]

    @property
    def columns(self) -> list[str]:
        return [*self.ANSWER_COLUMNS, *(f"p_{name}" for name in self.classes)]

    def rows(self, outputs: np.ndarray) -> list[list[Any]]:
        """Return the values of `columns` for each image."""
        pairs = zip(self.answers(outputs), self.probabilities(outputs).tolist(), strict=True)
        return [answer + probabilities for answer, probabilities in pairs]

    def settings(self) -> dict[str, Any]:
        return self.HEADER | asdict(self)

    @classmethod
    def combine(cls, members: Sequence[np.ndarray]) -> np.ndarray:
        """Return the outputs of a model that has one network or several."""
        return members[0] if len(members) == 1 else cls._average(np.stack(members))

    @staticmethod
    @abstractmethod
    def _average(members: np.ndarray) -> np.ndarray:
        """Return an ensemble's outputs, given its members' as (member, image, output)."""

    @abstractmethod
    def answers(self, outputs: np.ndarray) -> list[list[Any]]:
        """Return the values of ANSWER_COLUMNS for each image."""

    @abstractmethod
    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Return the calibrated probability of each of the `classes`."""

    @abstractmethod
    def over(self, classes: list[str], outputs: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return this rule and these outputs with a column for each of `classes`, which may include unknown ones."""

    def _placed(self, values: np.ndarray, classes: list[str], fill: Any) -> np.ndarray:
        """Move the last axis of `values` from this rule's classes to `classes`, and fill in the others."""
        columns = {name: column for column, name in enumerate(classes)}
        placed = np.full((*values.shape[:-1], len(classes)), fill, values.dtype)
        placed[..., [columns[name] for name in self.classes]] = values
        return placed


@dataclass(frozen=True, eq=False)
class ClassRule(Rule):
    """This rule decides for the largest of the logits plus `bias`."""

    bias: np.ndarray  # It moves the decisions, but not the probabilities.
    offset: np.ndarray  # Turns logits that were trained on balanced classes into those for the classes as they occur.
    temperature: float = 1.0

    @staticmethod
    def _average(members: np.ndarray) -> np.ndarray:
        """Return logits whose softmax is the mean of the members' probabilities."""
        return np.logaddexp.reduce(log_softmax(members), axis=0) - np.log(len(members))

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return (logits + self.bias).argmax(1)

    def calibrated_logits(self, logits: np.ndarray) -> np.ndarray:
        return (logits + self.offset) / self.temperature

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(self.calibrated_logits(outputs)))

    def answers(self, outputs: np.ndarray) -> list[list[Any]]:
        decided = zip(self.decide(outputs), self.probabilities(outputs), strict=True)
        return [[self.classes[label], float(probabilities[label])] for label, probabilities in decided]

    def over(self, classes: list[str], outputs: np.ndarray) -> tuple[Self, np.ndarray]:
        highest = (outputs + self.offset).max(1, keepdims=True)
        unknown = highest + self.temperature * math.log(MIN_PROBABILITY)
        bias = self._placed(self.bias, classes, -np.inf)
        offset = self._placed(self.offset, classes, 0)
        return replace(self, classes=classes, bias=bias, offset=offset), self._placed(outputs, classes, unknown)


@dataclass(frozen=True, eq=False)
class TagRule(Rule):
    """This rule calibrates each tag's logit as `scale * logit + offset`, and gives the tags above their thresholds."""

    HEADER: ClassVar[dict[str, Any]] = {"format": 3, "task": "multilabel"}

    scale: np.ndarray
    offset: np.ndarray
    thresholds: np.ndarray  # Of the calibrated probabilities.

    @staticmethod
    def _average(members: np.ndarray) -> np.ndarray:
        """Return logits whose sigmoid is the mean of the members' probabilities."""
        return np.logaddexp.reduce(log_sigmoid(members), axis=0) - np.logaddexp.reduce(log_sigmoid(-members), axis=0)

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return self.probabilities(logits) > self.thresholds

    def calibrated_logits(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * logits + self.offset

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(log_sigmoid(self.calibrated_logits(outputs)))

    def answers(self, outputs: np.ndarray) -> list[list[Any]]:
        """The confidence is the probability that every tag is decided rightly, if tags are independent."""
        probabilities = self.probabilities(outputs)
        decisions = self.decide(outputs)
        confidences = np.where(decisions, probabilities, 1 - probabilities).prod(1).tolist()
        labels = [join_tags([self.classes[tag] for tag in np.flatnonzero(row)]) for row in decisions]
        return [list(answer) for answer in zip(labels, confidences, strict=True)]

    def over(self, classes: list[str], outputs: np.ndarray) -> tuple[Self, np.ndarray]:
        scale = self._placed(self.scale, classes, 1)
        offset = self._placed(self.offset, classes, 0)
        thresholds = self._placed(self.thresholds, classes, 0.5)
        rule = replace(self, classes=classes, scale=scale, offset=offset, thresholds=thresholds)
        return rule, self._placed(outputs, classes, math.log(MIN_PROBABILITY))


def join_tags(tags: Sequence[str]) -> str:
    return TAG_SEPARATOR.join(sorted(tags))


@dataclass(frozen=True, eq=False)
class NumberRule(Rule):
    """This rule turns a standardised output into the target's own units, with a conformal interval around it."""

    ANSWER_COLUMNS: ClassVar[tuple[str, ...]] = ("label", "lower", "upper")
    LABEL_TYPE: ClassVar[str] = "double"
    HEADER: ClassVar[dict[str, Any]] = {"format": 3, "task": "regression"}

    mean: float
    std: float
    limits: np.ndarray  # The least and the greatest target that the model has learnt from. No prediction lies outside.
    half_width: float = 0.0

    @staticmethod
    def _average(members: np.ndarray) -> np.ndarray:
        return members.mean(0)

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        return np.clip(self.mean + self.std * outputs[:, 0].astype(np.float64), *self.limits)

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return np.empty((len(outputs), 0))

    def answers(self, outputs: np.ndarray) -> list[list[Any]]:
        return [[value, value - self.half_width, value + self.half_width] for value in self.predict(outputs).tolist()]

    def over(self, classes: list[str], outputs: np.ndarray) -> tuple[Self, np.ndarray]:
        return self, outputs


RULES: dict[str, type[Rule]] = {"classification": ClassRule, "multilabel": TagRule, "regression": NumberRule}


def load_rule(settings: dict[str, Any]) -> Rule:
    """Return the rule that the contents of a model.json describe."""
    kind = RULES[settings.get("task", "classification")]
    values = {field.name: settings[field.name] for field in fields(kind)}
    values |= {field.name: np.array(values[field.name], float) for field in fields(kind) if field.type is np.ndarray}
    return kind(**values)
