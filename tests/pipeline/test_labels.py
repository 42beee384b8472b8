import pytest

from spotsweep.errors import BadInput
from support import picture, prepared, write_photos

LABELS = ["NA", "007", "a, b"]
ROWS = [(f"images/{kind}{seed:03}.png", label) for kind, label in enumerate(LABELS) for seed in range(4)]


def table(rows=ROWS, header="path,label", separator=",", name=lambda path: path):
    lines = (separator.join([name(path), f'"{label}"' if separator in label else label]) for path, label in rows)
    return "\n".join([header.replace(",", separator), *lines]) + "\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "images").mkdir()
    for path, label in ROWS:
        picture(LABELS.index(label), int(path[-7:-4])).save(tmp_path / path)

    def read(text, source="labels.csv", **settings):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return prepared(tmp_path / source, **settings)

    return read


SAVED = {
    "semicolons": table(separator=";"),
    "tabs": table(separator="\t"),
    "a BOM and CRLF": "\ufeff" + table().replace("\n", "\r\n"),
    "old Mac line ends": table().replace("\n", "\r"),
    "blank rows": table().replace("\n", "\n,\n\n"),
    "a title": "Insects, spring\n\n" + table(),
    "a sep line": "sep=;\n" + table(separator=";"),
    "backslashes": table(name=lambda path: ".\\" + path.replace("/", "\\")),
    "another machine's paths": table(name=lambda path: "C:\\Users\\me\\" + path.replace("/", "\\")),
    "bare ids": table(header="id,class", name=lambda path: path[7:-4]),
    "ids without their zeros": table(header="id,class", name=lambda path: str(int(path[7:-4]))),
    "spaces and capitals": table(header=" File Name , Label ", name=lambda path: f" {path.upper()} "),
    "empty columns": table().replace("\n", ",,\n"),
    "a repeated header": table(ROWS[:5]) + table(ROWS[5:]),
    "no header": table().partition("\n")[2],
    "a title and no header": "Insects\n" + table().partition("\n")[2],
    "unusual column names": table(header="Foto,Art"),
    "a path and a label on each line": "".join(f"{path} {label}\n" for path, label in ROWS),
    "Label Studio's uploads": table(header="image,choice", name=lambda path: f"/data/upload/1/0a1b2c3d-{path[7:]}"),
    "Label Studio's local files": table(header="image,choice", name=lambda path: f"/data/local-files/?d={path}"),
    "another order": table(ROWS[::-1]),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_spreadsheets_file_reads_as_a_clean_one(read, how):
    clean, saved = read(table()).summary, read(SAVED[how]).summary
    assert (saved.hash, saved.skipped, sorted(saved.classes)) == (clean.hash, [], sorted(LABELS))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table().replace("NA", "é").encode("cp1252"), "CSV UTF-8"),
        (table().encode("utf-16"), "CSV UTF-8"),
        (table().replace('"', ""), "line 10: has more cells"),
        (table().replace("NA", "na", 1), "line 3: is 'NA' the class 'na'"),
        (table(ROWS[:8]).replace("NA", '"NA', 1), "quotation mark"),
        (table(header="path,class,category"), "could each hold the labels"),
        (table(name=lambda path: path.replace("images", "elsewhere")), "no such file"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(BadInput, match=cause):
        read(text)


def test_a_folder_with_a_labels_file_is_read_by_it(read):
    assert read(table(), source="").summary.hash == read(table()).summary.hash


def test_an_id_that_two_files_share_is_refused(read, tmp_path):
    picture(0, 99).save(tmp_path / "images" / "0000.jpg")
    with pytest.raises(BadInput, match="could be"):
        read(SAVED["bare ids"])


def test_columns_name_splits_and_groups(read):
    rows = [
        f'{path},"{label}",{["Train", "train", "valid", "test"][n % 4]},p{n}' for n, (path, label) in enumerate(ROWS)
    ]
    data = read(
        "\n".join(["Foto,Art,split,patient", *rows]), image_column="Foto", label_column="Art", group_by="patient"
    )
    assert data.summary.counts == {"train": [2] * 3, "val": [1] * 3, "test": [1] * 3}
    assert data.summary.grouped


@pytest.mark.parametrize("layout", ["one table", "a table for each split", "a table in each split"])
def test_tables_beside_train_and_test_folders_keep_those_splits(tmp_path, layout):
    tables = {}
    for split, start in (("train", 0), ("test", 50)):
        for file in sorted(write_photos(tmp_path / split, start=start).rglob("*.png")):
            name = {"one table": "truth.csv", "a table for each split": f"{split}.csv"}.get(
                layout, f"{split}/metadata.csv"
            )
            tables.setdefault(tmp_path / name, ["file_name,label"]).append(f"{file.name},{file.parent.name.upper()}")
    for path, lines in tables.items():
        path.write_text("\n".join(lines))
    assert prepared(tmp_path).summary.counts == {"train": [9, 9], "val": [1, 1], "test": [10, 10]}
    assert prepared(tmp_path).summary.classes == ["ANT", "BEE"]


def test_an_id_is_not_taken_for_a_file_when_another_column_names_one(read):
    with pytest.raises(BadInput, match="image_column"):
        read(table(header="id,Foto,label", name=lambda path: f"1,{path}"))


def test_images_that_the_table_leaves_out_are_counted(read):
    assert "no label were left out: 4, such as images/2000.png" in read(table(ROWS[:8])).summary.notes[0]
