import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from layouts import MASK, PHOTO, advice, classes, flat, listed, notes, numbers, refusal, tags, write, write_table
from spotsweep.preflight.starter import starter
from spotsweep.spec.config import Data
from spotsweep.spec.load import load

TAGS = [["dent", "rust"], ["rust"], [], ["dent"]] * 3
MULTILABEL = "data.task=multilabel"
REGRESSION = "data.task=regression"


def column(root, cells, header="label"):
    return flat(root, f"path,{header}", lambda i: '"{}"'.format(cells[i].replace('"', '""')), len(cells))


def in_order(listing):
    found = tags(listing)
    return [found[name] for name in sorted(found, key=lambda name: (len(name), name))]


def parquet(path, rows, features=None):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist([{"image": PHOTO} | row for row in rows], metadata=metadata), path)
    return path


def npz(root, labels):
    np.savez(root / "a.npz", x=np.zeros((len(labels), 4, 4), np.uint8), y=labels)
    return root / "a.npz"


CLEAR = {
    "bars": "|".join,
    "semicolons, with one at the end": lambda names: "".join(f"{name}; " for name in names),
    "JSON": json.dumps,
    "Python": repr,
    "a tuple": lambda names: repr(tuple(names)) if names else "",
    "NumPy": lambda names: str(np.array(names)),
    "brackets": lambda names: f"[{', '.join(names)}]",
}


@pytest.mark.parametrize("how", CLEAR)
def test_clear_lists_of_tags_need_no_setting(tmp_path, how):
    listing = listed(column(tmp_path, [CLEAR[how](names[::-1]) for names in TAGS]))
    assert (in_order(listing), listing.unreadable) == (TAGS, [])
    assert "the task is multilabel" in notes(listing)


@pytest.mark.parametrize("separator", [" ", ",", ", "])
def test_spaces_and_commas_are_asked_about(tmp_path, separator):
    source = column(tmp_path, [separator.join(names) for names in TAGS])
    as_tags, as_classes = (listed(source, *choice) for choice in advice(refusal(source)))
    assert in_order(as_tags) == TAGS
    assert classes(as_classes) == classes(listed(source, "data.check_labels=false"))
    assert (len(as_classes.items), len(as_classes.unreadable)) == (9, 3)


def test_a_label_is_sorted_json_without_repeats_or_escapes(tmp_path):
    assert listed(column(tmp_path, ["é|b c|é", "é"])).items[0].label == '["b c", "é"]'


def test_a_separator_settles_which_of_two_is_meant(tmp_path):
    source = column(tmp_path, ["a;b|c", "c", "a;b"])
    assert [in_order(listed(source, *choice))[0] for choice in advice(refusal(source))] == [["a;b", "c"], ["a", "b|c"]]
    assert "Put it in quotes" in refusal(source, "data.tag_separator=|")
    assert "Remove one" in refusal(source, "data.tag_separator=;", "data.task=classification")


def test_a_row_for_each_tag_keeps_names_whole(tmp_path):
    source = flat(tmp_path, "path,label", lambda i: f"hot dog\np{i},corn dog\np{i},hot dog" if i % 2 else "")
    assert in_order(listed(source)) == [[], ["corn dog", "hot dog"]] * 6


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("no", "Yes"), ("", "1")])
def test_a_column_for_each_tag(tmp_path, no, yes):
    source = flat(tmp_path, "path,rust,dent", lambda i: ",".join(yes if t in TAGS[i] else no for t in ("rust", "dent")))
    listing = listed(source)
    assert (in_order(listing), listing.class_order) == (TAGS, ["rust", "dent"])
    assert "Name one column" in refusal(source, "data.task=classification")
    assert "no column scratch in" in refusal(source, "data.label_column=[rust, scratch]")


def test_one_hot_columns_are_classes_unless_the_task_is_given(tmp_path):
    source = flat(tmp_path, "path,dry rot,wet rot", lambda i: f"{i % 2},{1 - i % 2}")
    assert classes(listed(source)) == ["dry rot", "wet rot"]
    assert in_order(listed(source, MULTILABEL))[:2] == [["wet rot"], ["dry rot"]]


def test_each_table_must_have_every_tags_column(tmp_path):
    write(tmp_path, [f"images/{split}{i}.png" for split in "tv" for i in range(8)])
    write_table(tmp_path / "train.csv", "id,a,b,c", *(f"t{i},{i % 2},{i // 4},1" for i in range(8)))
    write_table(tmp_path / "val.csv", "id,a,b,c", *(f"v{i},{i % 2},{1 - i % 2},0" for i in range(8)))
    assert tags(listed(tmp_path))["images/v1.png"] == ["a"]
    write_table(tmp_path / "val.csv", "id,a,b", *(f"v{i},{i % 2},{i // 4}" for i in range(8)))
    assert "no column c in val.csv" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("header", "tagged", "blank"), [("tags", "a|b", ""), ("a,b", "1,1", ","), ("a,b", "1,1", "0,0")]
)
def test_a_test_split_with_no_tag_at_all_is_unlabelled(tmp_path, header, tagged, blank):
    source = flat(
        tmp_path, f"path,split,{header}", lambda i: f"train,{(tagged, blank)[i % 2]}" if i < 8 else f"test,{blank}"
    )
    listing = listed(source, MULTILABEL)
    assert (in_order(listing), listing.unreadable) == ([["a", "b"], []] * 4, [])
    assert "left out: 4, such as images/p8.png" in notes(listing)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["rust|dent", "Rust", "dent"], "line 3: is 'Rust' the tag 'rust' of"),
        (["[0.5, 2.5]", "[1.5, 2]"], "line 2: [0.5, 2.5] is not a list of tags"),
        (['[{"x": 1}, {"x": 2}]', "[]"], "is not a list of tags"),
    ],
)
def test_doubtful_tags_are_refused(tmp_path, cells, message):
    assert message in refusal(column(tmp_path, cells))


def test_lists_in_json_lines(tmp_path):
    write(tmp_path, [f"p{i}.png" for i in range(3)])
    cells = [["hot dog", "it's"], ["hot dog"], []]
    write_table(tmp_path / "a.jsonl", *(json.dumps({"file": f"p{i}.png", "tags": cells[i]}) for i in range(3)))
    assert in_order(listed(tmp_path)) == cells


def test_tags_in_parquet(tmp_path):
    names = ["rust", "dent"]
    ids = [{"labels": [names.index(tag) for tag in each]} for each in TAGS]
    flags = [{name: name in each for name in names} for each in TAGS]
    assert in_order(listed(parquet(tmp_path / "a.parquet", [{"tags": each} for each in TAGS]))) == TAGS
    for rows in (ids, flags):
        listing = listed(parquet(tmp_path / "a.parquet", rows, {"labels": {"feature": {"names": names}}}))
        assert (in_order(listing), listing.class_order) == (TAGS, names)
    (tmp_path / "a.parquet").rename(tmp_path / "train.parquet")
    parquet(tmp_path / "test.parquet", [dict.fromkeys(names)] * 2)
    assert in_order(listed(tmp_path)) == TAGS


def test_rows_of_bits_name_their_tags_by_position(tmp_path):
    bits = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    for source in (npz(tmp_path, bits), parquet(tmp_path / "a.parquet", [{"label": row} for row in bits])):
        assert in_order(listed(source)) == [["0", "2"], [], ["1"]]
    assert "such as -1" in refusal(npz(tmp_path, [[1, -1], [0, 1]]))


def test_a_file_in_several_class_folders_has_all_their_tags(tmp_path):
    write(tmp_path, ["dry rot/a.png", "rust/a.png", "rust/b.png"])
    write(tmp_path, ["dry rot/b.png"], MASK)
    assert listed(tmp_path).task == "classification"
    expected = {"dry rot/a.png": ["dry rot", "rust"], "dry rot/b.png": ["dry rot"], "rust/b.png": ["rust"]}
    assert tags(listed(tmp_path, MULTILABEL)) == expected


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.5", "-.25", "+3", "1E-3", "\N{MINUS SIGN}2", "-0"], [1.5, -0.25, 3.0, 0.001, -2.0, 0.0]),
        (["1,5", "1,234", "7"], [1.5, 1.234, 7.0]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1,234", "2.5", "1,000,000.5"], [1234.0, 2.5, 1000000.5]),
        (["1.234", "2.000,5", "3\N{NO-BREAK SPACE}000"], [1234.0, 2000.5, 3000.0]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["45%", "12,5 %", "0"], [45.0, 12.5, 0.0]),
    ],
)
def test_numbers_as_people_save_them(tmp_path, cells, values):
    assert [item.label for item in listed(column(tmp_path, cells), REGRESSION).items] == list(map(repr, values))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["7", "1,234"], "line 3: is 1,234 the number 1234 or 1.234?"),
        (["987", "1.234"], "line 3: is 1.234 the number 1234 or 1.234?"),
        (["1.5", "2,5"], "use the comma and the point differently"),
        (["45%", "0.5"], "line 3: 0.5 has no % sign"),
        (["1", "inf"], "line 3: the label 'inf' is not a finite number"),
        (["1", "1e999"], "line 3: the label '1e999' is not a finite number"),
        (["1", "2 kg"], "line 3: the label '2 kg'"),
        (["NA", ""], "no image has a number"),
    ],
)
def test_doubtful_numbers_are_refused(tmp_path, cells, message):
    assert message in refusal(column(tmp_path, cells), REGRESSION)


def test_many_fractions_need_no_setting_and_missing_ones_are_skipped(tmp_path):
    cells = [f"{i * 0.37:.2f}" for i in range(20)]
    listing = listed(column(tmp_path, [*cells, "", "NA", "nan", "#N/A"]))
    assert (numbers(listing), listing.unreadable) == (list(map(float, cells)), [])
    assert "missing were left out: 4" in notes(listing)
    assert len(classes(listed(column(tmp_path, cells), *advice(notes(listing))[0]))) == 20
    assert "line 22: the label 'broken'" in refusal(column(tmp_path, cells + ["broken"] * 8))


def test_an_image_may_repeat_its_number_but_not_change_it(tmp_path):
    assert numbers(listed(flat(tmp_path, "path,y", lambda i: f"{i}.5\np{i},{i}.50", 3), REGRESSION)) == [0.5, 1.5, 2.5]
    assert "p0.png has two labels, 0.5 and 0.7" in refusal(flat(tmp_path, "path,y", lambda i: f"{i}.5\np{i},{i}.7"))


def test_numbers_in_arrays_parquet_and_folders(tmp_path):
    values = [0.1 * i + 0.05 for i in range(15)]
    assert numbers(listed(npz(tmp_path, [*values, np.nan]))) == values
    assert "'inf' is not a finite number" in refusal(npz(tmp_path, [1.0, 2.0, np.inf]), REGRESSION)
    rows = [{"mass": value, "wet": True} for value in [*values, None]]
    assert numbers(listed(parquet(tmp_path / "a.parquet", rows), REGRESSION)) == values
    write(tmp_path / "ages", ["007/a.png", "7.5/b.png", "30/c.png"])
    assert numbers(listed(tmp_path / "ages", REGRESSION)) == [7, 30, 7.5]


@pytest.mark.parametrize(
    ("header", "cells", "other"),
    [
        ("age", [str(20 + i % 15) for i in range(30)], "classification"),
        ("label", [str(7 * i) for i in range(20)], "classification"),
        ("label", [f"{100 + i} {200 + i % 3}" for i in range(20)], "multilabel"),
        ("label", ["1", "2", "3", "1,2", "2,3"], "multilabel"),
    ],
)
def test_numbers_that_may_be_ids_are_asked_about(tmp_path, header, cells, other):
    source = column(tmp_path, cells, header)
    assert [listed(source, *choice).task for choice in advice(refusal(source))] == ["regression", other]


def test_grades_are_classes_with_a_note_on_regression(tmp_path):
    source = column(tmp_path, ["0", "0.33", "0.67", "1"] * 3)
    listing = listed(source)
    assert (listing.task, classes(listing)) == ("classification", ["0", "0.33", "0.67", "1"])
    assert numbers(listed(source, *advice(notes(listing))[0])) == [0, 0.33, 0.67, 1] * 3


def test_long_tailed_class_ids_stay_classes(tmp_path):
    cells = [str(i) for i in range(40) for _ in range(1 + 40 // (i + 1))]
    assert listed(column(tmp_path, cells, "landmark_id")).task == "classification"


@pytest.mark.parametrize("cell", ["{0}.5", "a|t{0}"])
def test_patients_stay_together_although_no_two_labels_are_alike(tmp_path, cell):
    listing = listed(flat(tmp_path, "path,label,patient", lambda i: f"{cell.format(i)},p{i // 3}"))
    assert {item.group for item in listing.items} == {"p0", "p1", "p2", "p3"}


@pytest.mark.parametrize(
    ("header", "cells", "overrides"),
    [
        ("tags", ["a b", "a", "b"], [MULTILABEL]),
        ("tags", ["a|b", "a", ""], []),
        ("a,no", ["1,1", "0,1", "0,0"], []),
        ("mass", ["1.5", "2.5", "3.5"], []),
    ],
)
def test_the_starter_file_reads_the_labels_in_the_same_way(tmp_path, header, cells, overrides):
    source = flat(tmp_path / "data", f"path,{header}", cells.__getitem__, 3)
    first = listed(source, *overrides)
    (tmp_path / "sweep.yaml").write_text(starter(first, Data(source=str(source)), "a", False, overrides))
    data = load(tmp_path / "sweep.yaml").config.data
    again = listed(source, f"data={data.model_dump_json()}")
    assert (data.task, [item.label for item in again.items]) == (first.task, [item.label for item in first.items])
