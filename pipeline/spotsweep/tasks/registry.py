"""The tasks, by the names that `data.task` takes."""

from spotsweep.tasks.base import Task
from spotsweep.tasks.classification.task import Classification
from spotsweep.tasks.multilabel.task import MultiLabel
from spotsweep.tasks.regression.task import Regression
from spotsweep.tasks.targets import TargetSummary

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, MultiLabel, Regression)}


def task_of(summary: TargetSummary) -> Task:
    return TASKS[summary.task](summary)
