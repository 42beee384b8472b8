"""The splits that a sweep takes over from earlier ones, so that nothing they have seen is held out from it."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Self

from pydantic import BaseModel

from spotsweep.data.dataset import SPLITS, Manifest


def least_held_out(splits: Iterable[str | None]) -> str | None:
    return min(filter(None, splits), key=SPLITS.index, default=None)


def file_stem(name: str) -> str:
    """Return an image's path without its extension, which converting the file changes."""
    return name.removesuffix(PurePosixPath(name).suffix)


class EarlierSplits(BaseModel):
    """These are the splits of every image and group that earlier sweeps have had, even those that are now gone."""

    images: dict[str, str] = {}  # By identity.
    groups: dict[str, str] = {}
    identities: dict[str, str] = {}  # By `file_stem`. They find an image whose file was saved again.
    test_is_halved: bool = False

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        images = _by_key(zip(manifest.identities, manifest.splits, strict=True))
        groups = _by_key(zip(manifest.groups, manifest.splits, strict=True))
        identities = dict(zip(map(file_stem, manifest.names), manifest.identities, strict=True))
        return cls(images=images, groups=groups, identities=identities)

    def merged(self, later: "EarlierSplits") -> "EarlierSplits":
        """Return the splits of both. Where they disagree, the less held-out one is the safe one."""
        return EarlierSplits(
            images=_by_key([*self.images.items(), *later.images.items()]),
            groups=_by_key([*self.groups.items(), *later.groups.items()]),
            identities=self.identities | later.identities,
            test_is_halved=later.test_is_halved,
        )

    def with_new_validation(self, manifest: Manifest) -> "EarlierSplits":
        """Return the splits for weights that were trained on the validation images too.

        Those images join the training split, and half of the manifest's test split takes their place.
        """
        units = defaultdict(list)
        for identity, _, group, split in sorted(manifest.rows(), key=lambda row: (row[1], row[0])):
            if split == "test":
                units[group or identity].append(identity)
        halved = list(units)[1::2]  # They are in the order of their labels, so each class is halved.
        images = _val_as_train(self.images.items())
        images += [(identity, "val") for unit in halved for identity in units[unit]]
        groups = _val_as_train(self.groups.items())
        groups += [(unit, "val") for unit in halved if unit in self.groups]
        changes = {"images": _by_key(images), "groups": _by_key(groups), "test_is_halved": True}
        return self.model_copy(update=changes)


def _val_as_train(placements: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(key, "train" if split == "val" else split) for key, split in placements]


def _by_key(placements: Iterable[tuple[str | None, str]]) -> dict[str, str]:
    """Return the least held-out split of each key."""
    most_held_out_first = sorted(placements, key=lambda placement: SPLITS.index(placement[1]), reverse=True)
    return {key: split for key, split in most_held_out_first if key}
