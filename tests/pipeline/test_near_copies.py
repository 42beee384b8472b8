import io
from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from spotsweep.data import prepare as preparing
from spotsweep.data.listing import Item, Listing
from spotsweep.data.prepare import prepare
from spotsweep.hashing import image_hash
from spotsweep.scoring.intervals import groups_matter
from spotsweep.spec.config import Data
from spotsweep.state.result import SweepResult
from spotsweep_flows.ui.display import summary
from support import concluded, picture, prepared, tiny, write_photos


def photo(seed, size=(96, 72)):
    return Image.fromarray(np.random.default_rng(seed).integers(20, 200, (12, 12, 3), dtype=np.uint8)).resize(size)


def item(name, image, label=None, split=None, group=None, quality=90):
    image.save(file := io.BytesIO(), "JPEG" if name.endswith(".jpg") else "BMP", quality=quality)
    contents = file.getvalue()
    return Item(name, label or name.split("/")[-2], split, name + image_hash(contents), lambda: contents, group)


def photos(count=30, start=0, **options):
    return [item(f"{'ab'[seed % 2]}/{seed}.jpg", photo(seed), **options) for seed in range(start, start + count)]


def copies(count=30, start=0, **options):
    seeds = range(start, start + count)
    return [item(f"{'ab'[seed % 3 % 2]}/web{seed}.jpg", photo(seed), quality=70, **options) for seed in seeds]


def split_up(items, placed=None, stored=None, **settings):
    data = Data(source="items", **settings)
    return prepare(Listing(items), data, pretrained=False, progress=lambda *_: None, placed=placed or {}, stored=stored)


def by_name(data, column="splits"):
    return dict(zip(data.manifest.names, getattr(data.manifest, column), strict=True))


def groups_in(data):
    members = defaultdict(set)
    for name, group in by_name(data, "groups").items():
        members[group].add(name)
    return sorted(sorted(names) for group, names in members.items() if group)


def test_altered_copies_are_grouped_whatever_their_labels_and_none_is_dropped():
    altered = [
        item("b/small.bmp", photo(0).resize((48, 36))),
        item("a/large.jpg", photo(1).resize((301, 227))),
        item("a/bright.bmp", ImageEnhance.Brightness(photo(2)).enhance(1.15)),
        item("b/poor.jpg", photo(3), quality=40),
    ]
    data = split_up(photos() + altered)
    expected = [sorted([copy.name, original.name]) for copy, original in zip(altered, photos(4), strict=True)]
    assert (groups_in(data), data.summary.skipped) == (sorted(expected), [])
    assert "8 images are near-copies, in 4 groups" in data.summary.notes[0]


def test_near_copies_share_a_split_that_depends_on_no_size_name_or_spelling():
    first = split_up(photos() + copies())
    assert (len(groups_in(first)), first.summary.leaks) == (30, {})
    renamed = (photos() + copies())[::-1]
    for number, image in enumerate(renamed):
        image.name = f"{number}.jpg"
        image.label = {"a": "z", "b": "y"}[image.label]
    other = split_up(renamed, image_size=8, fit="crop")
    assert other.manifest.placements() == first.manifest.placements()


def test_a_jpegs_thumbnail_is_the_same_at_any_size():
    file = item("a/1.jpg", photo(0, (301, 263)))
    thumbnails = set()
    for side in (8, 64, 100, 224):
        with preparing.DecodedCache.open("one", (side, side), "pad") as cache:
            images, _ = cache.decode([file], lambda *_: None)
            thumbnails.add(cache.thumbnails(images)[0].tobytes())
    assert len(thumbnails) == 1


def test_distinct_digits_keep_the_hash_that_they_had_before_near_copies_were_looked_for():
    assert prepared("digits").summary.hash == "3ebe6e8f06c30a3c"


def test_images_of_one_part_that_differ_in_a_spot_are_distinct():
    parts = [photo(0, (256, 256)) for _ in range(4)]
    for number, part in enumerate(parts):
        part.paste("black", (50 * number + 20, 100, 50 * number + 28, 108))
    assert not groups_in(split_up(photos(8, 1) + [item(f"a/part{n}.jpg", part) for n, part in enumerate(parts)]))


def test_a_chain_of_similar_images_is_no_group_but_a_copy_within_it_is():
    frames = [Image.blend(photo(0), photo(1), step / 40) for step in range(40)]
    chain = [item(f"{'ab'[step % 2]}/{step}.bmp", frame) for step, frame in enumerate(frames)]
    data = split_up([*chain, item("a/again.bmp", frames[20].point(lambda value: value + 3))])
    assert ["a/20.bmp", "a/again.bmp"] in groups_in(data)
    assert max(map(len, groups_in(data))) <= 6
    assert "resemble too many others" in data.summary.notes[-1]


@pytest.mark.parametrize(
    ("names", "grouped"),
    [
        ([f"x_jpg.rf.{number:032x}.jpg" for number in range(3)], True),
        (["x.jpg", "output/a_original_x.jpg_0b3f2c1e-5a6d-4e7f-8a9b-0c1d2e3f4a5b.jpg"], True),
        (["x_aug1.jpg", "x_aug_2.jpg"], True),
        (["x.jpg", "x_flipped.jpg", "x_rot90_flipLR.jpg", "x_new30degFlipTB.jpg", "rotated_by_15_x.jpg"], True),
        (["x.jpg", "x (1).jpg", "x - Copy.jpg", "x - Copy (2).jpg", "x copy 2.jpg", "Copy of x.jpg"], True),
        (["x.jpg", "x_1.jpg", "x_2.jpg", "x2.jpg", "x-3.jpg"], False),
        (["x (1).jpg", "x (2).jpg"], False),
        (["x.jpg", *(f"x ({number}).jpg" for number in range(1, 8))], False),
        (["black_rot_1.jpg", "black_rot_2.jpg"], False),
        ([f"a_aug{number}.jpg" for number in range(9)], False),
    ],
)
def test_files_that_are_named_as_copies_are_grouped(names, grouped):
    files = [item(f"a/{name}", picture(0, seed), "a") for seed, name in enumerate(names)]
    others = [item(f"{'ab'[n % 2]}/{n}.jpg", picture(1, n)) for n in range(8)] + [item("b/x.jpg", picture(2, 0))]
    assert groups_in(split_up(files + others)) == ([sorted(file.name for file in files)] if grouped else [])


def test_a_new_near_copy_follows_the_image_that_a_schedule_has_placed():
    before = split_up(photos())
    after = split_up(photos() + copies(), before.manifest.placements())
    assert by_name(before).items() <= by_name(after).items()
    assert (len(groups_in(after)), after.summary.leaks) == (30, {})


def test_placed_near_copies_stay_apart_and_are_counted():
    items = photos() + copies(1)
    placed = {image_hash(items[0].load()): "train", image_hash(items[-1].load()): "test"}
    data = split_up(items, placed)
    assert (by_name(data)["a/0.jpg"], by_name(data)["a/web0.jpg"], data.summary.leaks) == ("train", "test", {"test": 1})


def test_named_splits_are_left_alone_and_their_leaks_counted():
    val = photos(4, 30, split="val") + copies(1, 0, split="val")
    test = photos(4, 40, split="test") + copies(2, 1, split="test") + copies(1, 30, split="test")
    data = split_up(photos(20, split="train") + val + test)
    assert Counter(data.manifest.splits) == {"train": 20, "val": 5, "test": 7}
    assert data.summary.totals().leaks == {"val": 1, "test": 3}
    assert "Leaks in test: 3 of 7 images" in data.summary.notes[2]


def patients(**options):
    items = photos(**options)
    for number, image in enumerate(items):
        image.group = f"p{number % 10}"
    return items


def test_default_groups_stay_together_and_cost_no_image_of_a_named_split():
    assert split_up(patients()).summary.leaks == {}
    found, asked = (
        split_up(patients(split="train") + photos(2, 50, split="test", group="p0"), group_by=group_by).summary
        for group_by in (None, "patient")
    )
    assert (found.leaks, len(found.skipped)) == ({"test": 2}, 0)
    assert (asked.leaks, len(asked.skipped)) == ({}, 3)


def test_a_sweep_that_began_without_groups_keeps_its_rows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "assign_groups", lambda *_: [])
        stored = split_up(photos() + copies())
    again = split_up(patients() + copies(), stored=stored.manifest)
    assert (again.summary.hash, again.manifest) == (stored.summary.hash, stored.manifest)
    assert "may divide near-copies" in again.summary.notes[0]
    assert split_up(patients() + copies()).summary.hash != stored.summary.hash


@pytest.mark.parametrize(("pairs", "resamples"), [(5, False), (100, True)])
def test_a_handful_of_groups_needs_no_bootstrap(pairs, resamples):
    groups = np.concatenate([np.arange(2 * pairs) // 2, np.arange(2 * pairs, 1000)])
    assert groups_matter(groups) == resamples


def test_the_test_score_is_also_given_without_the_leaks(tmp_path):
    write_photos(tmp_path / "photos" / "train", count=20)
    test = write_photos(tmp_path / "photos" / "test", count=4, start=50)
    for seed in range(2):  # Mislabelled, so that a model that has learnt the classes gets them wrong.
        picture(0, seed).point(lambda value: value + 5).save(test / "bee" / f"leak{seed}.png")
    tree = tiny(data={"source": str(test.parent)}, optimizer={"lr": 0.01}, train={"epochs": 8, "batch_size": 8})
    result = concluded(tmp_path / "out", tree)
    clean = result["best"]["without_leaks"]
    assert (result["data"]["leaks"], result["best"]["test"]["accuracy"]) == ({"test": 2}, 0.8)
    assert (clean["images"], clean["test"]["accuracy"]) == (8, 1)
    assert "Without them, accuracy is <b>100.0%" in (tmp_path / "out" / "report.html").read_text()
    assert "Without the 2 leaked test images: accuracy 1.0000" in summary("a", SweepResult(**result))
