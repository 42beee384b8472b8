"""`predict -o` and `init -o` destroy nothing."""

import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from spotsweep.errors import BadInput
from spotsweep.serving.classifier import Classifier
from spotsweep_flows.cli import app
from support import ROOT, begin, prepared, tiny, write_photos, write_spec

HEADER = "path,label,confidence,p_ant,p_bee"


@pytest.fixture(autouse=True)
def stored(here):
    """A finished sweep, and the predictions.csv that version 0.2.0 wrote with it."""
    with tarfile.open(ROOT / "tests" / "stored" / "format-1.tar.gz") as archive:
        archive.extractall(here, filter="data")
    write_photos(here / "new", count=5, start=900)


def predict(out, *more, images="new"):
    app(["predict", "finished", images, "-o", str(out), *more], exit_on_error=False)


def init(*arguments):
    app(["init", *arguments], exit_on_error=False)


def files():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def assert_refused(message, command, *arguments, **options):
    before = files()
    with pytest.raises(BadInput, match=message):
        command(*arguments, **options)
    assert files() == before


def is_written(file):
    lines = Path(file).read_text().splitlines()
    return lines[0].startswith(HEADER) and len(lines) == 11


def test_earlier_predictions_and_empty_files_are_replaced_and_keep_their_permissions():
    Path("empty").touch(0o600)
    for out in ("predictions.csv", "predictions.csv", "empty", "a/new/folder.csv"):
        predict(out)
        assert is_written(out)
    assert Path("empty").stat().st_mode & 0o777 == 0o600


EDITS = {
    "their own labels": lambda _: "path,label\nant/0-0.png,ant\n",
    "a corrected label": lambda text: text.replace(",ant,", ",bee,", 1),
    "a new class": lambda text: text.replace(",ant,", ",wasp,", 1),
    "a column of notes": lambda text: text.replace("\n", ",checked\n"),
    "saved by a spreadsheet": lambda text: text.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_users_file_is_replaced_only_by_force(edit):
    Path("labels.csv").write_bytes(EDITS[edit](Path("predictions.csv").read_text()).encode())
    assert_refused("not as `predict` wrote it.*--force", predict, "labels.csv")
    predict("labels.csv", "--force")
    assert is_written("labels.csv")


@pytest.mark.parametrize("reader", ["sweep.yaml", "runs/next/sweep.json"])
def test_predictions_that_a_sweep_reads_are_the_users_labels(here, reader):
    predict("labels.csv", images="photos")
    if reader == "sweep.yaml":
        write_spec(here, data={"source": "labels.csv"})
    else:
        begin(here / "runs" / "next", tiny(data={"source": str(here / "labels.csv")}))
    assert_refused(f"is the data.source of .*{reader}", predict, "labels.csv")


def test_not_even_force_replaces_an_input_or_an_image():
    shutil.copy("new/ant/0-900.png", "download")
    Path("link.csv").symlink_to("new/ant/0-900.png")
    os.link("new/ant/0-901.png", "hard.csv")
    for out in ("new/ant/0-900.png", "link.csv", "hard.csv", "new", "finished.yaml/a.csv"):
        assert_refused("Name a", predict, out, "--force")
    assert_refused("is also an input", predict, "download", "--force", images="download")
    assert_refused("is also an input", init, "predictions.csv", "-o", "predictions.csv", "--force")


def test_a_run_that_fails_leaves_the_earlier_file(monkeypatch):
    Path("broken.png").touch()
    assert_refused("No image could be read", predict, "predictions.csv", images="broken.png")

    def fail(*_):
        raise BadInput("in mid-run")

    monkeypatch.setattr(Classifier, "rows", fail)
    assert_refused("in mid-run", predict, "predictions.csv")
    assert_refused("in mid-run", predict, "other.csv")


def test_a_link_is_written_through():
    for target in ("predictions.csv", "not/yet.csv"):
        (link := Path(f"to-{Path(target).name}")).symlink_to(target)
        predict(link)
        assert link.is_symlink() and is_written(target)


def test_pipes_and_descriptors_are_written_to(capfd):
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as threads:
        reader = threads.submit(is_written, "pipe")
        predict("pipe")
    assert reader.result() and Path("pipe").is_fifo()
    print("before")
    for out in ("/dev/stdout", "/dev/fd/1", "-", "/dev/null"):
        predict(out)
    printed = capfd.readouterr().out
    assert printed.startswith("before\n") and printed.count(HEADER) == 3


@pytest.mark.parametrize("out", ["labels.csv", "train.csv", "guesses.csv", "ant/labels.csv"])
def test_predictions_in_the_data_are_not_taken_for_labels(here, out):
    expected = prepared(here / "new").summary
    predict(f"new/{out}")
    assert prepared(here / "new").summary == expected


def test_predictions_are_labels_once_they_are_named_or_corrected(here):
    predict("labels.csv", images="photos")
    assert prepared(here / "labels.csv").summary.classes
    (here / "photos" / "labels.csv").write_text(EDITS["a corrected label"](Path("labels.csv").read_text()))
    assert "The labels come from labels.csv." in prepared(here / "photos", labels="labels.csv").summary.notes
    with pytest.raises(BadInput, match="several places"):  # The model was often wrong, so the folders differ.
        prepared(here / "photos")


def test_init_replaces_a_file_only_by_force(capfd):
    assert_refused("finished.yaml exists.*--force", init, "new", "-o", "finished.yaml")
    assert_refused("no labelled images", init, "finished", "-o", "finished.yaml", "--force")
    init("new", "-o", "/dev/stdout")
    printed = capfd.readouterr().out
    init("new", "-o", "finished.yaml", "--force")
    assert Path("finished.yaml").read_text() == printed
