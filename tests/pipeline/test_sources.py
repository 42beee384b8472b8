import gzip
import hashlib
import http.server
import io
import json
import os
import shutil
import tarfile
import threading
import unicodedata
import zipfile
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spotsweep.data.sources import archives, downloads
from spotsweep.errors import BadInput, SweepError
from spotsweep.spec.references import locate
from support import picture, prepared, write_photos


def totals(data):
    return [sum(counts) for counts in data.summary.counts.values()]


def arrays(count=10, start=0, grey=False):
    labels = np.arange(2 * count, dtype=np.uint8) % 2
    images = np.stack([picture(int(label), start + index // 2) for index, label in enumerate(labels)])
    return (images[..., 0].copy() if grey else images), labels


def test_clutter_is_neither_class_nor_image(tmp_path):
    clean, messy = write_photos(tmp_path / "clean"), write_photos(tmp_path / "messy" / "My Photos")
    write_photos(messy, [".ipynb_checkpoints", "__MACOSX", "ant/.ipynb_checkpoints"], start=50)
    for name in ("ant/._a.jpg", "ant/Thumbs.db", "bee/.DS_Store", "README", "bee/notes.txt"):
        (messy / name).write_bytes(b"junk")
    (messy / "ant" / "0-1.png").rename(messy / "ant" / "0-1.PNG")
    (messy / "ant" / "0-2.png").rename(messy / "ant" / "download")
    (messy / "ant" / "loop").symlink_to(messy / "ant")
    sources = [messy, *(shutil.make_archive(tmp_path / "a", kind, messy.parent) for kind in ("zip", "gztar"))]
    for source in sources:
        summary = prepared(source).summary
        assert (summary.hash, summary.skipped) == (prepared(clean).summary.hash, [])


def test_loops_of_links_bring_in_nothing(tmp_path):
    expected = prepared(photos := write_photos(tmp_path / "photos")).summary.hash
    write_photos(tmp_path / "other", start=50)
    for link, target in {"a": "b", "b": "a", "ant/self.png": "self.png", "bee/up": "../.."}.items():
        (photos / link).symlink_to(target)
    summary = prepared(photos).summary
    assert (summary.hash, [name for name, _ in summary.skipped]) == (expected, ["ant/self.png"])
    with pytest.raises(BadInput, match="does not exist"):
        locate("a", photos)


def test_an_unreadable_folder_is_refused_only_if_it_may_hold_data(tmp_path, monkeypatch):
    def scandir(path, scandir=os.scandir):
        if str(path).endswith(("lost+found", "private")):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    (write_photos(tmp_path) / "lost+found").mkdir()
    expected = prepared(tmp_path).summary.hash
    (tmp_path / "private").mkdir()
    with pytest.raises(BadInput, match=r"private cannot be read \(Permission denied\). Make it readable"):
        prepared(tmp_path)
    rows = [f"{file.name},{file.parent.name}" for file in tmp_path.glob("[ab]*/*.png")]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    assert prepared(tmp_path / "labels.csv").summary.hash == expected


def test_sweeps_and_the_cache_inside_the_data_are_not_data(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTSWEEP_HOME", str(tmp_path / "photos" / "home"))
    (write_photos(tmp_path / "photos") / "ant" / "sweep.json").write_text("{}")  # Another tool's.
    expected = prepared(tmp_path / "photos").summary
    prepared(shutil.make_archive(tmp_path / "a", "zip", write_photos(tmp_path / "other", start=50)))
    for folder, files in {"runs/a": "sweep.json manifest.json", "bee/cloud": "remote.json .lock"}.items():
        sweep = write_photos(tmp_path / "photos" / folder, start=70)
        for name in [*files.split(), "table.csv"]:
            (sweep / name).write_text("name,label\n")
    assert prepared(tmp_path / "photos").summary == expected


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("cats_train", "cats-val", "cats test"),
        ("Training", "valid", "Testing"),
        ("seg_train/seg_train", "validation_set", "test2017"),
    ],
)
def test_named_splits_are_used_as_named(tmp_path, names):
    for name, count, start in zip(names, (5, 2, 3), (0, 10, 20), strict=True):
        write_photos(tmp_path / name, count=count, start=start)
    assert totals(prepared(tmp_path)) == [10, 4, 6]


def test_a_missing_split_is_carved_from_train(tmp_path):
    write_photos(tmp_path / "train", count=20)
    write_photos(tmp_path / "test", count=3, start=50)
    assert totals(prepared(tmp_path)) == [36, 4, 6]


def test_an_unlabelled_test_folder_is_left_out(tmp_path):
    write_photos(tmp_path / "train")
    write_photos(tmp_path, ["test"], start=50)
    data = prepared(tmp_path)
    assert (data.summary.classes, totals(data)) == (["ant", "bee"], [16, 2, 2])
    assert "no class folder" in data.summary.notes[0]


@pytest.mark.parametrize("folders", [("fold1", "fold2"), ("set/train", "set/test", "samples"), ("train", "extra")])
def test_folders_that_may_or_may_not_be_classes_are_refused(tmp_path, folders):
    for index, folder in enumerate(folders):
        write_photos(tmp_path / folder, start=10 * index)
    with pytest.raises(BadInput, match=r"a class, or are the classes inside|extra lies beside train"):
        prepared(tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    assert prepared(write_photos(tmp_path, ["bus", "train"])).summary.classes == ["bus", "train"]


def test_a_class_keeps_its_label_where_another_is_absent(tmp_path):
    write_photos(tmp_path / "train", "abc")
    shutil.rmtree(write_photos(tmp_path / "val", "abc", count=2, start=50) / "b")
    assert sorted(prepared(tmp_path).dataset.array("labels", "val")) == [0, 0, 2, 2]


def test_a_held_out_class_that_train_lacks_is_refused(tmp_path):
    write_photos(tmp_path / "train")
    write_photos(tmp_path / "val", ["ant", "bees"], start=50)
    with pytest.raises(BadInput, match=r"'bees' is in val but not in train\. Did you mean bee"):
        prepared(tmp_path)


def test_classes_keep_their_names_and_sort_naturally(tmp_path):
    names = ["0", "1", "2", "10", "crème brûlée"]
    write_photos(tmp_path, [unicodedata.normalize("NFD", name) for name in names], count=3)
    assert prepared(tmp_path).summary.classes == names


def test_a_few_unreadable_files_are_skipped_and_more_stop_the_run(tmp_path):
    write_photos(tmp_path)
    (tmp_path / "ant" / "cut.png").write_bytes((tmp_path / "ant" / "0-0.png").read_bytes()[:200])
    for index in range(4):
        (tmp_path / "bee" / f"empty{index}.jpg").touch()
    skipped = dict(prepared(tmp_path).summary.skipped)
    assert (len(skipped), skipped["bee/empty0.jpg"]) == (5, "empty file")
    assert "damaged" in skipped["ant/cut.png"]
    (tmp_path / "bee" / "sixth.jpg").touch()
    with pytest.raises(BadInput, match="6 of 26 images cannot be read"):
        prepared(tmp_path)


@pytest.mark.parametrize("name", ["../escaped.png", "/escaped.png", "a\\..\\..\\escaped.png"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), b"x")
    with pytest.raises(BadInput, match="points outside"):
        prepared(tmp_path / "a.zip")


def test_links_in_an_archive_are_not_made(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("ant")
        link.type, link.linkname = tarfile.SYMTYPE, str(write_photos(tmp_path / "private"))
        archive.addfile(link)
    assert not list(archives.unpack(tmp_path / "a.tar").iterdir())


def test_a_damaged_or_oversized_archive_is_refused(tmp_path, monkeypatch):
    archive = tmp_path / shutil.make_archive(tmp_path / "a", "gztar", write_photos(tmp_path / "photos"))
    (tmp_path / "cut.tgz").write_bytes(archive.read_bytes()[:3000])
    with pytest.raises(BadInput, match="cannot be unpacked"):
        prepared(tmp_path / "cut.tgz")
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    with pytest.raises(BadInput, match="unpacks to more than"):
        prepared(archive)


def test_numpy_arrays_in_their_usual_layouts_match_the_files(tmp_path):
    expected = prepared(write_photos(tmp_path / "photos", "01")).summary.hash
    images, labels = arrays()
    layouts = [
        {"images": images, "labels": labels},
        {"images": images.astype(np.uint16), "labels": labels},
        {"X": images.transpose(0, 3, 1, 2) / 255, "y": np.eye(2)[labels]},
        {"arr_0": images.astype(np.uint16) * 257, "arr_1": labels.astype(str)[:, None]},
    ]
    for index, layout in enumerate(layouts):
        np.savez_compressed(tmp_path / f"{index}.npz", **layout)
        assert prepared(tmp_path / f"{index}.npz").summary.hash == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.array([None] * 20)}, "pickled"),
        ({"x": arrays()[0] * 1j}, "as numbers"),
        ({"y": np.zeros(3)}, "3 labels"),
        ({"y_coarse": np.zeros(20)}, "Keep one"),
    ],
)
def test_doubtful_arrays_are_refused(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **(dict(zip("xy", arrays(), strict=True)) | change))
    with pytest.raises(BadInput, match=message):
        prepared(tmp_path / "a.npz")


def write_idx(folder):
    for split, count, start in (("train", 10, 0), ("t10k", 3, 50)):
        for kind, array in zip(("images", "labels"), arrays(count, start, grey=True), strict=True):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


def test_an_idx_folder(tmp_path):
    write_idx(tmp_path)
    data = prepared(tmp_path)
    assert (totals(data), data.summary.channels) == ([18, 2, 6], 1)
    assert sorted(map(bytes, data.dataset.array("images", "test"))) == sorted(map(bytes, arrays(3, 50, grey=True)[0]))


def test_parquet_in_hugging_faces_layout(tmp_path):
    for split, count, start in (("train", 10, 0), ("test", 3, 50)):
        write_photos(tmp_path / "photos" / split, count=count, start=start)
        files = sorted((tmp_path / "photos" / split).rglob("*.png"))
        rows = [{"image": {"bytes": f.read_bytes(), "path": f.name}, "label": int(f.name[0])} for f in files]
        info = json.dumps({"info": {"features": {"label": {"names": ["ant", "bee"], "_type": "ClassLabel"}}}})
        (tmp_path / "data").mkdir(exist_ok=True)
        table = pa.Table.from_pylist([*rows, {"image": None, "label": -1}], metadata={"huggingface": info})
        pq.write_table(table, tmp_path / "data" / f"{split}-00000-of-00001.parquet", row_group_size=7)
    assert prepared(tmp_path / "data").summary.hash == prepared(tmp_path / "photos").summary.hash


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    (served := tmp_path / "served").mkdir()
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=served)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("SPOTSWEEP_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("SPOTSWEEP_HOME", str(tmp_path / "home"))
        yield served
        server.shutdown()


def trust(monkeypatch, name, contents):
    checksums = {file: hashlib.sha256(data).hexdigest() for file, data in contents.items()}
    monkeypatch.setitem(downloads.DOWNLOADS, name, replace(downloads.DOWNLOADS[name], sha256=checksums))


def test_a_named_data_set_is_checked_and_downloaded_once(mirror, monkeypatch):
    write_idx(mirror)
    with pytest.raises(SweepError, match="checksum"):
        prepared("fashion-mnist")
    trust(monkeypatch, "fashion-mnist", {file.name: gzip.decompress(file.read_bytes()) for file in mirror.iterdir()})
    first = prepared("fashion-mnist").summary
    shutil.rmtree(mirror)
    assert (first.classes, prepared("fashion-mnist").summary) == (["T-shirt/top", "Trouser"], first)


def test_cifar10_is_read_from_its_binary_batches(mirror, monkeypatch):
    with tarfile.open(archive := mirror / "cifar-10-binary.tar.gz", "w:gz") as tar:
        for name, seeds in (("data_batch_1", range(20)), ("test_batch", [51])):
            rows = b"".join(
                bytes([s % 2]) + np.asarray(picture(s % 2, s, (32, 32))).transpose(2, 0, 1).tobytes() for s in seeds
            )
            (member := tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")).size = len(rows)
            tar.addfile(member, io.BytesIO(rows))
    trust(monkeypatch, "cifar10", {archive.name: archive.read_bytes()})
    data = prepared("cifar10")
    assert data.manifest.labels[-1] == "automobile"
    assert (data.dataset.array("images", "test")[0] == np.asarray(picture(1, 51, (32, 32)))).all()
