"""Prepared data: what is known of it, and its arrays."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from spotsweep.spec.data_spec import DataSpec
from spotsweep.tasks.targets import TargetSummary

if TYPE_CHECKING:
    import numpy as np

SPLITS = ("train", "val", "test")


class SkippedFile(BaseModel):
    path: str
    reason: str


class DataCounts(BaseModel):
    """The `data` of result.json and of `check --json`."""

    train: int
    val: int
    test: int
    skipped: list[SkippedFile]
    hash: str
    leaks: dict[str, int] = Field(default={}, exclude_if=lambda leaks: not leaks)


class DataSummary(TargetSummary):
    """What is known of prepared data without its arrays. A sweep stores it in sweep.json."""

    hash: str  # Of the pixels, labels, groups and splits.
    size: tuple[int, int]
    channels: int
    fit: str
    mean: list[float]  # Of the training split, on a scale of 0 to 1.
    std: list[float]
    grouped: bool
    skipped: list[tuple[str, str]]
    notes: list[str]
    leaks: dict[str, int] = Field(default={})  # How many `Manifest.leaks` finds, for each split that has any.
    detected: dict[str, Any] = Field(default={})  # The keys of `data` that spell out how the source was read.
    pixel_range: tuple[float, float] | None = None  # The values of deep pixels that become black and white.

    @property
    def shape(self) -> DataSpec:
        return DataSpec(self.channels, self.size, len(self.outputs), self.mean, self.std)

    def rows(self, split: str) -> slice:
        start = sum(self.sizes[earlier] for earlier in SPLITS[: SPLITS.index(split)])
        return slice(start, start + self.sizes[split])

    def totals(self) -> DataCounts:
        skipped = [SkippedFile(path=path, reason=reason) for path, reason in self.skipped]
        return DataCounts(**self.sizes, skipped=skipped, hash=self.hash, leaks=self.leaks)


class Manifest(BaseModel):
    """A sweep's images, with a column for each fact about them, in the order of the arrays."""

    format: Literal[1] = 1
    identities: list[str]
    names: list[str]
    labels: list[str]
    splits: list[str]
    groups: list[str | None]  # Of the source, such as patients, and of near-copies.
    pixel_range: tuple[float, float] | None = None  # Without one, deep pixels were scaled by their type's full range.

    def leaks(self, split: str) -> list[int]:
        """Return the rows of a held-out split whose group is also in train or, for test, in val."""
        earlier = SPLITS[: SPLITS.index(split)]
        seen = {group for group, side in zip(self.groups, self.splits, strict=True) if group and side in earlier}
        return [row for row, group in enumerate(self.groups) if group in seen and self.splits[row] == split]

    def placements(self) -> dict[str, str]:
        """Return the split of each image's identity, and of each group."""
        groups = {f"group {group}": split for group, split in zip(self.groups, self.splits, strict=True) if group}
        return dict(zip(self.identities, self.splits, strict=True)) | groups

    def rows(self) -> list[tuple[str, str, str | None, str]]:
        """Return the identity, label, group and split of each row: all but its name, which may change."""
        return list(zip(self.identities, self.labels, self.groups, self.splits, strict=True))

    def describe_change(self, later: "Manifest") -> str:
        was = self._names()
        now = later._names()
        changes = {
            "new or altered": sorted(now[key] for key in now.keys() - was.keys()),
            "gone or altered": sorted(was[key] for key in was.keys() - now.keys()),
        }
        parts = [f"{len(names):,} {how}, such as {names[0]}" for how, names in changes.items() if names]
        return "; ".join(parts) or "the same images are split or sized in another way"

    def _names(self) -> dict[tuple[str, str], str]:
        return dict(zip(zip(self.identities, self.labels, strict=True), self.names, strict=True))


@dataclass(frozen=True)
class Dataset:
    """Prepared data whose arrays are on this machine."""

    summary: DataSummary
    folder: Path  # Holds images.npy and labels.npy: train's rows, then val's, then test's.

    def array(self, name: str, *splits: str) -> "np.ndarray":
        """Return the rows of one split, or of several that follow each other."""
        import numpy as np

        rows = slice(self.summary.rows(splits[0]).start, self.summary.rows(splits[-1]).stop)
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")[rows]
