"""One contract for both stores, and what only S3 can get wrong."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.stub import Stubber

from spotsweep.store import FolderStore
from spotsweep_aws.account import Aws, Timing
from spotsweep_aws.rehearsal.connect import dummy_session
from spotsweep_aws.s3 import S3Store, cache_address
from spotsweep_aws.stack import TEMPLATE
from support import prepared, write_photos

BUCKET = "s3://spotsweep-rehearsal-spotsweep"


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_the_store_contract(request, tmp_path, kind):
    store = FolderStore(tmp_path) if kind == "folder" else S3Store(f"{BUCKET}/a", request.getfixturevalue("moto"))
    assert (store.get("x/1"), store.list("x")) == (None, {})
    for key in ("x/2", "x/1", "x/deep/3", "xy/4"):
        store.put(key, b"old")
    before = store.list("x")
    store.put("x/1", b"new")
    assert list(before) == ["x/1", "x/2", "x/deep/3"]
    assert [key for key, version in store.list("x").items() if version != before[key]] == ["x/1"]
    with ThreadPoolExecutor(8) as threads:
        won = list(threads.map(lambda rival: store.create("claim", bytes([rival])), range(8)))
    assert (sum(won), store.get("claim")) == (1, bytes([won.index(True)]))
    store.delete("x/1")
    store.delete("x/1")
    assert store.get("x/1") is None


@pytest.mark.parametrize(("stored", "is_ours"), [(b"ours", True), (b"theirs", False)])
def test_a_conflict_is_retried_and_a_lost_reply_is_read_back(monkeypatch, stored, is_ours):
    aws = Aws(dummy_session())
    store = S3Store("s3://bucket/a", aws)
    monkeypatch.setattr(store, "get", lambda _: stored)
    with Stubber(aws.client("s3")) as stubs:
        stubs.add_client_error("put_object", "ConditionalRequestConflict", http_status_code=409)
        stubs.add_client_error(
            "put_object", "PreconditionFailed", http_status_code=412, response_meta={"RetryAttempts": 1}
        )
        assert store.create("claim", b"ours") == is_ours


def test_prepared_data_is_uploaded_again_only_before_it_expires(moto, tmp_path):
    kept = int(re.search(r"Prefix: spotsweep-cache/, ExpirationInDays: (\d+)", TEMPLATE.read_text())[1])
    (folder := tmp_path / "arrays").mkdir()
    store, seen = S3Store(cache_address(BUCKET[5:], "a"), moto), []
    for days in (0, 1, kept - 10):
        (folder / "images.npy").write_bytes(bytes([days]))
        moto.timing = Timing(now=lambda days=days: time.time() + 86400 * days)
        store.upload(folder)
        seen += store.get("images.npy")
    assert seen == [0, 0, days]


def test_sources_in_s3_read_as_they_do_on_disk_and_follow_changes(moto, tmp_path):
    photos, store = write_photos(tmp_path / "photos"), S3Store(BUCKET, moto)
    files = [file.relative_to(photos).as_posix() for file in photos.rglob("*.png")]
    for name in files:
        store.put(f"photos/{name}", (photos / name).read_bytes())
    store.put("photos/index.csv", "\n".join(["path,label", *(f"{name},{name[:3]}" for name in files)]).encode())
    store.put("photos.zip", (tmp_path / shutil.make_archive(tmp_path / "a", "zip", photos)).read_bytes())

    def summary(name):
        return prepared(
            f"{BUCKET}/{name}", fetch=lambda url: S3Store(url, moto).fetch(tmp_path / "cache" / name.replace("/", "_"))
        ).summary

    assert {summary(name).hash for name in ("photos", "photos/", "photos.zip", "photos/index.csv")} == {
        prepared(photos).summary.hash
    }
    store.delete(f"photos/{files[0]}")
    assert sum(map(sum, summary("photos").counts.values())) == 19
