import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from layouts import MASK, PHOTO, advice, classes, flat, listed, notes, refusal, splits, write, write_table
from spotsweep.preflight.starter import starter
from spotsweep.spec.config import Data
from spotsweep.spec.load import load
from spotsweep.spec.spec import Spec

N = range(12)
PETS = [f"{('cat', 'dog')[i // 6]}/p{i}.png" for i in N]


def test_folders_and_a_table_that_differ_are_refused_and_each_line_settles_it(tmp_path):
    write(tmp_path, PETS)
    write_table(tmp_path / "the table.csv", "path,category", *(f"{PETS[i]},{('in', 'out')[i % 2]}" for i in N))
    found = [classes(listed(tmp_path, *choice)) for choice in advice(refusal(tmp_path))]
    assert found == [["in", "out"], ["cat", "dog"]]


def test_a_table_that_swaps_the_folders_names_does_not_agree_with_them(tmp_path):
    write(tmp_path, PETS)
    write_table(tmp_path / "labels.csv", "path,label", *(f"{PETS[i]},{('dog', 'cat')[i // 6]}" for i in N))
    assert "several places" in refusal(tmp_path)


def test_a_table_may_correct_a_few_folders(tmp_path):
    write(tmp_path, PETS)
    write_table(tmp_path / "labels.csv", "path,label", *(f"{PETS[i]},{('cat', 'dog')[i > 6]}" for i in N))
    listing = listed(tmp_path)
    assert listing.items[6].label == "cat"
    assert "not their folder's: 1, such as dog/p6.png" in notes(listing)


def test_a_table_of_a_few_images_does_not_replace_the_folders(tmp_path):
    write(tmp_path, PETS)
    write_table(tmp_path / "hard.csv", "path,label", "cat/p0.png,cat", "dog/p7.png,dog")
    assert len(listed(tmp_path, *advice(refusal(tmp_path))[1]).items) == 12


@pytest.mark.parametrize("folders", [("images", "images"), ("site_a", "site_b"), ("00", "01"), ("ann", "bo")])
def test_folders_that_only_hold_files_are_no_rival_to_a_table(tmp_path, folders):
    write(tmp_path, [f"{folders[i // 6]}/p{i}.png" for i in N] + ["figures/plot.png"])
    write_table(tmp_path / "meta.csv", "id,label,patient", *(f"p{i},{'ab'[i % 2]},{('ann', 'bo')[i // 6]}" for i in N))
    assert classes(listed(tmp_path)) == ["a", "b"]


def test_a_rows_label_chooses_among_images_of_one_name(tmp_path):
    pairs = [(label, i) for label in ("cat", "dog") for i in range(3)]
    write(tmp_path, [f"{label}/{i}.png" for label, i in pairs])
    write_table(tmp_path / "meta.csv", "file,label", *(f"{i}.png,{label}" for label, i in pairs))
    assert [item.name for item in listed(tmp_path).items] == [f"{label}/{i}.png" for label, i in pairs]


def test_a_table_far_from_its_images_is_read_from_a_folder_that_holds_both(tmp_path):
    write(tmp_path, [f"images/p{i}.png" for i in N])
    write_table(tmp_path / "meta/labels.csv", "path,label", *(f"p{i}.png,{i % 2}" for i in N))
    assert "a folder that holds both" in refusal(tmp_path / "meta/labels.csv")
    assert len(listed(tmp_path).items) == 12


def test_two_tables_are_refused_only_if_they_differ(tmp_path):
    flat(tmp_path, "path,label", lambda i: "ab"[i % 2])
    write_table(tmp_path / "ids.csv", "path,label", *(f"p{i},{i % 2}" for i in N))
    assert classes(listed(tmp_path)) == ["a", "b"]
    write_table(tmp_path / "ids.csv", "path,label", *(f"p{i},{i % 3}" for i in N))
    assert [len(classes(listed(tmp_path, *choice))) for choice in advice(refusal(tmp_path))] == [2, 3]


def test_a_table_with_unclear_columns_is_refused_and_may_still_give_the_groups(tmp_path):
    write(tmp_path, PETS)
    write_table(tmp_path / "meta.csv", "file,sex,site,patient", *(f"p{i},{'mf'[i % 2]},{i % 3},{i // 2}" for i in N))
    listings = [listed(tmp_path, *choice) for choice in advice(refusal(tmp_path))]
    assert list(map(classes, listings)) == [["f", "m"], ["0", "1", "2"], ["cat", "dog"]]
    assert listings[-1].items[5].group == "2"


def test_tables_that_hold_no_labels_leave_the_folders_alone(tmp_path):
    write(tmp_path, PETS)
    write(tmp_path, ["credits.csv"], "photographer;licence\nCafé Studio;CC-BY\n".encode("cp1252"))
    write_table(tmp_path / "sizes.csv", "file,width,md5", *(f"{PETS[i]},{100 + i % 2},{i}f" for i in N))
    write_table(tmp_path / "classes.csv", "id,label", "0,cat", "1,dog")
    write_table(tmp_path / "preds.csv", "path,label", *(f"{PETS[i]},{'ab'[i % 2]}" for i in N))
    write_table(tmp_path / "run7.csv", "path,label,probability", *(f"{PETS[i]},{'ab'[i % 2]},0.9" for i in N))
    assert "The labels come from the class folders." in listed(tmp_path).notes


def test_a_labels_file_that_cannot_be_read_is_not_passed_over(tmp_path):
    write(tmp_path, [f"part_{i % 2}/p{i}.png" for i in N])
    write(tmp_path, ["meta.xls"], b"old Excel")
    assert "Save the labels as .xlsx" in refusal(tmp_path)
    write(tmp_path, ["meta.csv"], "\n".join(["path,label", *(f"p{i},{'éa'[i % 2]}" for i in N)]).encode("utf-16"))
    assert "CSV UTF-8" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.label_column=kind"], "data.label_column: no table"),
        (["data.image_column=Foto"], "data.image_column: no table"),
        (["data.labels=truth.csv"], "there is no truth.csv"),
        (["data.label_pattern=^(x)"], "finds no label for 12 of 12"),
        (["data.label_pattern=(x"], "not a regular expression"),
        (["data.labels=folders", "data.label_column=kind"], "Remove one"),
        (["data.source=digits", "data.label_column=kind"], "does not apply"),
    ],
)
def test_a_setting_is_never_ignored(tmp_path, overrides, message):
    write(tmp_path, PETS)
    assert message in refusal(tmp_path, *overrides)


def test_a_cameras_prefixes_are_not_classes(tmp_path):
    write(tmp_path, [f"{('IMG', 'DSC')[i % 2]}_{i}.jpg" for i in N])
    assert "found no labels for its 12 images" in refusal(tmp_path)


def test_each_format_gives_the_same_items(tmp_path):
    header = ["file_name", "label", "is_valid"]
    rows = [[f"images/p {i}.png", i % 3, i > 8] for i in N]
    write(tmp_path, [row[0] for row in rows])
    write_table(tmp_path / "a.csv", *(",".join(map(str, row)) for row in [header, *rows]))
    write_table(tmp_path / "b.jsonl", *(json.dumps(dict(zip(header, row, strict=True))) for row in rows))
    write_table(tmp_path / "c.txt", *(f"{path} {label}" for path, label, _ in rows))
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in [header, *rows]:
        sheet.append(row)
    book.save(tmp_path / "d.xlsx")
    for name in ("a.csv", "b.jsonl", "c.txt", "d.xlsx"):
        items = listed(tmp_path / name).items
        assert [(item.name, item.label) for item in items] == [(path, str(label)) for path, label, _ in rows]
        assert name == "c.txt" or [item.split for item in items] == ["train"] * 9 + ["val"] * 3


def test_one_hot_columns_may_be_as_numpy_saves_them_and_have_a_total(tmp_path):
    flat(tmp_path, "path,a,b,notes", lambda i: f"{i % 2:.18e},{1 - i % 2:.18e},")
    with (tmp_path / "labels.csv").open("a") as table:
        table.write("Total,6,6,")
    listing = listed(tmp_path)
    assert [item.label for item in listing.items] == ["b", "a"] * 6
    assert [name for name, _ in listing.unreadable] == ["Total"]


def test_a_table_in_each_splits_folder_may_have_any_name(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / split, [f"{i}.jpg" for i in N])
        write_table(tmp_path / split / "_classes.csv", "filename, a, b", *(f"{i}.jpg, {i % 2}, {1 - i % 2}" for i in N))
    listing = listed(tmp_path)
    assert (classes(listing), splits(listing), listing.items[-1].name) == (["a", "b"], {"train", "val"}, "valid/11.jpg")


@pytest.mark.parametrize(
    ("name", "named"),
    [("a.dcm", "DICOM"), ("IM0001", "DICOM"), ("a.nii.gz", "NIfTI"), ("a.svs", "whole-slide"), ("a.CR2", "RAW")],
)
def test_formats_that_are_not_read_are_named(tmp_path, name, named):
    write(tmp_path, [f"ill/{name}", f"well/{name}"], bytes(128) + b"DICM")
    assert named in refusal(tmp_path)


def test_the_coarsest_column_that_can_be_split_gives_the_groups(tmp_path):
    flat(tmp_path, "path,label,lesion_id,Patient ID,study", lambda i: f"{i % 2},{i // 2},p{i // 4},s{i // 6}")
    listing = listed(tmp_path)
    assert {item.group for item in listing.items} == {"p0", "p1", "p2"}
    assert "too few values of study" in notes(listing)
    assert {item.group for item in listed(tmp_path, *advice(notes(listing))[0]).items} == {None}
    assert len({item.group for item in listed(tmp_path, "data.group_by=lesion_id").items}) == 6


def test_paths_that_name_a_person_give_the_groups(tmp_path):
    write(tmp_path, [f"{('ill', 'well')[i // 6]}/Patient_{i // 2}_view{i % 2}.png" for i in N])
    listing = listed(tmp_path)
    written_down = listed(tmp_path, f"data.group_by='{listing.settings['group_by']}'")
    for each in (listing, written_down):
        assert sorted(item.group for item in each.items) == [str(i // 2) for i in N]
    assert {item.group for item in listed(tmp_path, *advice(notes(listing))[0]).items} == {None}


def test_a_column_whose_values_do_not_repeat_gives_no_groups(tmp_path):
    listing = listed(flat(tmp_path, "path,label,patient", lambda i: f"{i % 2},{i}"))
    assert {item.group for item in listing.items} == {None}


def test_groups_that_cannot_be_matched_to_the_images_are_reported(tmp_path):
    write(tmp_path, [f"{label}/p{i}.png" for label in ("cat", "dog") for i in N])
    write_table(tmp_path / "meta.csv", "file,patient", *(f"p{i}.png,{i // 2}" for i in N))
    assert "The groups in meta.csv were not used" in notes(listed(tmp_path))


def test_parquet_gives_groups_too(tmp_path):
    rows = [{"image": PHOTO, "label": i % 2, "patient_id": i // 4} for i in N]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [item.group for item in listed(tmp_path).items] == list("000011112222")


@pytest.mark.parametrize("mask", ["{0}/p{1}_mask.png", "{0}/p{1}.png", "{0}/p{1}_roi.png", "masks/{0}/p{1}.png"])
def test_masks_are_left_out(tmp_path, mask):
    pairs = [(("ok", "bad")[i % 2], i) for i in N]
    write(tmp_path, ["{}/p{}.jpg".format(*pair) for pair in pairs])
    write(tmp_path, [mask.format(*pair) for pair in pairs], MASK)
    listing = listed(tmp_path)
    assert [item.name[-3:] for item in listing.items] == ["jpg"] * 12
    assert len(listed(tmp_path, *advice(notes(listing))[0]).items) == 24
    written = listed(tmp_path, f"data.exclude={listing.settings['exclude']}", "data.keep_masks=true")
    assert len(written.items) == 12


@pytest.mark.parametrize("contents", [PHOTO, MASK], ids=["photos", "drawings"])
def test_a_class_called_mask_is_not_masks(tmp_path, contents):
    write(tmp_path, [f"{folder}/{i}.png" for folder in ("mask", "face") for i in N], contents)
    assert len(listed(tmp_path).items) == 24


@pytest.mark.parametrize(
    ("glob", "left"), [("cat", 6), ("p1*", 9), ("dog/p[67].png", 10), ("**/dog/**", 6), ("c*.png", 12), ("/p1.png", 12)]
)
def test_excluded_images_are_dropped_from_a_table_too(tmp_path, glob, left):
    write(tmp_path, PETS)
    write_table(tmp_path / "labels.csv", "path,label", *(f"{PETS[i]},{i % 2}" for i in N))
    listing = listed(tmp_path / "labels.csv", f"data.exclude={glob}")
    assert (len(listing.items), listing.unreadable) == (left, [])
    assert ("matches no file" in notes(listing)) == (left == 12)


@pytest.mark.parametrize(
    "values",
    [
        ["0", "0.33", "0.67", "1"],
        [str(number) for number in range(30)],
        ["dog", "hot dog", "red car", "red bus", "blue car"],
        ["ace of spades", "ace of hearts", "two of spades", "joker"],
        ["A+", "A-", "-1", "1", "a", "A", "b", "B"],
    ],
)
def test_ids_grades_and_names_of_several_words_are_classes(tmp_path, values):
    assert classes(listed(flat(tmp_path, "path,label", lambda i: values[i % len(values)], count=30))) == sorted(values)


@pytest.mark.parametrize("pair", [("b", "B"), ("cat", "cat."), ("sea lion", "Sea_lion"), ("1", "1.0")])
def test_two_spellings_are_refused_in_folders_and_in_tables(tmp_path, pair):
    write(
        tmp_path / "folders", [f"{('train', 'test')[i % 2]}/{name}/{i}.png" for i in N for name in (pair[i % 2], "x")]
    )
    assert "Spell each class one way" in refusal(tmp_path / "folders")
    assert "Spell each class one way" in refusal(flat(tmp_path / "table", "path,label", lambda i: pair[i % 2]))


def test_the_starter_file_spells_out_what_was_understood(tmp_path):
    source = flat(tmp_path / "data", "path,Art,Ort,patient", lambda i: f"{i % 2},{i % 3},{i // 2}")
    write(source, [f"images/p{i}_mask.png" for i in N], MASK)
    overrides = ["data.label_column=Art", "data.exclude=p0.png", "train.epochs=3", "seed=7"]
    text = starter(listed(source, *overrides), Data(source=str(source)), "a", False, overrides)
    (tmp_path / "sweep.yaml").write_text(text)
    config = load(tmp_path / "sweep.yaml").config
    assert (config.train.epochs, config.seed) == (3, 7)
    assert config.data.model_dump(exclude_defaults=True, exclude={"source"}) == {
        "labels": "labels.csv",
        "label_column": "Art",
        "task": "classification",
        "group_by": "patient",
        "exclude": ["p0.png", "*_mask*.png"],
    }


def test_the_keys_that_settle_a_refusal_do_not_make_another_sweep():
    settled = {"source": "a", "labels": "folders", "exclude": ["b"], "keep_masks": True, "check_labels": False}
    settled |= {"task": "multilabel", "tag_separator": "|"}
    assert Spec({"data": settled}).identity == Spec({"data": {"source": "a"}}).identity
