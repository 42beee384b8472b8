"""The table of each image's label and prediction."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from spotsweep.data.sources.tables.formats import is_table
from spotsweep.scoring.rules import Rule
from spotsweep.tasks.base import Task
from spotsweep.tasks.scores import Scores

MAX_WRAPPERS = 4  # The names of a source's images leave out the folders that only wrap it.
NAMES_TRIED = 5


def header(rule: Rule) -> list[str]:
    return ["path", "split", "label", "predicted", *rule.ANSWER_COLUMNS[1:]]


def prediction_rows(
    task: Task, scores: Scores, paths: Sequence[str], splits: Sequence[str], labels: Sequence[str]
) -> Iterator[list[Any]]:
    """Yield the values of `header` for each image, by split and then by path."""
    rows = zip(paths, splits, labels, scores.rule.answers(scores.outputs), strict=True)
    for path, split, label, answer in sorted(rows, key=lambda row: (row[1] == "test", row[1], row[0])):
        yield [path, split, task.show(label), *answer]


def full_paths(source: str, names: Sequence[str]) -> list[str]:
    """Return the images' absolute paths. Those in an archive, an array or S3 keep their names within the source."""
    folder = Path(source).parent if is_table(source) else Path(source)
    if folder.is_absolute():
        for depth in range(MAX_WRAPPERS + 1):
            for name in [name for name in names[:NAMES_TRIED] if not Path(name).is_absolute()]:
                if found := next(folder.glob("*/" * depth + glob.escape(name)), None):
                    root = folder.joinpath(*found.relative_to(folder).parts[:depth])
                    return [str(root / name) for name in names]
    return list(names)
