"""Dividing the training and validation images into folds for cross-validation."""

from collections import Counter, defaultdict

from spotsweep.data.dataset import Manifest
from spotsweep.errors import BadInput
from spotsweep.tasks.base import Strata


def assign_folds(manifest: Manifest, count: int, strata: Strata = list) -> list[int]:
    """Return the fold of each row that is not a test image. Folds are stratified, and keep each group whole."""
    units = _units(manifest)
    labels = strata(manifest.labels[: sum(map(len, units))])
    class_sizes = Counter(labels)
    fold_sizes = [0] * count
    by_class: dict[str, list[int]] = defaultdict(lambda: [0] * count)
    folds = [0] * class_sizes.total()
    for rows in units:
        rarest = min((labels[row] for row in rows), key=lambda label: (class_sizes[label], label))
        _, _, fold = min(zip(by_class[rarest], fold_sizes, range(count), strict=True))
        for row in rows:
            folds[row] = fold
            fold_sizes[fold] += 1
            by_class[labels[row]][fold] += 1
    return folds


def check_folds(manifest: Manifest, count: int) -> None:
    if (units := len(_units(manifest))) < count:
        raise BadInput(f"search.folds: besides the test split there are only {units} images or groups. Use fewer.")


def _units(manifest: Manifest) -> list[list[int]]:
    """Return the rows of each group, and each other row alone: the largest first, then in the order of their hashes."""
    units: dict[str | int, list[int]] = defaultdict(list)
    for row, (split, group) in enumerate(zip(manifest.splits, manifest.groups, strict=True)):
        if split != "test":
            units[group or row].append(row)
    return sorted(units.values(), key=lambda rows: (-len(rows), min(manifest.identities[row] for row in rows)))
