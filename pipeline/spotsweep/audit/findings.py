"""What an audit has found, and the sentences that sum it up."""

from dataclasses import dataclass

import pandas as pd

from spotsweep.audit.features import backbone_features
from spotsweep.audit.images import SourceImages
from spotsweep.audit.suspects import MIN_GROUPS, checked_classes, has_conflict, rank_labels, rare_classes
from spotsweep.data.decoded import ProgressCallback
from spotsweep.data.sources.advice import some_of
from spotsweep.formatting import counted
from spotsweep.spec.spec import Spec

COLUMNS = ["path", "label", "suggested", "score"]


@dataclass(frozen=True)
class Findings:
    """The ranked images of a source. The index of `ranked` gives each one's position in `source`."""

    source: SourceImages
    spec: Spec
    ranked: pd.DataFrame

    @property
    def table(self) -> pd.DataFrame:
        return self.ranked[COLUMNS].reset_index(drop=True)

    @property
    def suspects(self) -> pd.DataFrame:
        return self.ranked[self.ranked["suggested"] != self.ranked["label"]]

    @property
    def conflicts(self) -> list[pd.DataFrame]:
        """The sets of identical images whose labels differ."""
        conflicting = self.ranked[has_conflict(self.ranked)]
        return [copies for _, copies in conflicting.groupby("key", sort=False)]

    @property
    def unchecked(self) -> pd.DataFrame:
        return self.ranked[~self.ranked["label"].isin(checked_classes(self.ranked))]

    def summary(self) -> list[str]:
        images = counted(len(self.ranked), "image")
        lines = [f"Of {images}, a model that had not seen them puts {len(self.suspects):,} in another class."]
        if conflicts := self.conflicts:
            example = " and ".join(dict.fromkeys(conflicts[0].drop_duplicates("label")["path"]))
            lines.append(f"Identical images have different labels in {counted(len(conflicts), 'case')}: see {example}.")
        if rare := rare_classes(self.ranked):
            lines.append(
                f"A class needs {MIN_GROUPS} different images, or groups, for its labels to be checked. "
                f"These have fewer: {some_of(rare)}."
            )
        lines += [f"Skipped {name}: {reason}." for name, reason in self.source.unreadable]
        return lines


def describe_images(source: SourceImages) -> pd.DataFrame:
    """Return the table of the source's images that `rank_labels` takes."""
    columns = {
        "path": [image.item.name for image in source.images],
        "label": [image.item.label for image in source.images],
        "key": [image.key for image in source.images],
        "group": source.groups(),
    }
    return pd.DataFrame(columns)


def find_suspects(source: SourceImages, spec: Spec, progress: ProgressCallback) -> Findings:
    """Rank the source's labels with the spec's one pretrained model. `progress` follows the features."""
    images = describe_images(source)
    checked_classes(images)  # It may refuse the source, which should not have to wait for the features.
    return Findings(source, spec, rank_labels(images, backbone_features(source, spec, progress)))
