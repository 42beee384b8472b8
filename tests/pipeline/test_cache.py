import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from spotsweep.data import cache
from spotsweep.filesystem import holding, home, is_held
from spotsweep_flows.access.accounts import AwsAccount
from support import prepared, write_photos


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTSWEEP_HOME", str(tmp_path / "home"))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "lock")


@pytest.mark.parametrize("packed", [False, True])
def test_sources_with_ever_new_names_do_not_fill_the_cache(tmp_path, packed):
    def files_after(day):
        photos = write_photos(tmp_path / f"day{day}", count=3, start=10 * day)
        prepared(shutil.make_archive(photos, "zip", photos) if packed else photos)
        return len(list(home("cache").rglob("*")))

    counts = [files_after(day) for day in range(12)]
    assert counts[0] < counts[8] == counts[11]


def test_copies_from_s3_do_not_fill_the_cache(monkeypatch):
    monkeypatch.setattr("spotsweep_flows.access.accounts.AwsAccount.connect", lambda *_, **__: nullcontext(Mock()))
    monkeypatch.setattr("spotsweep_aws.s3.S3Store.fetch", lambda _, folder: (folder / "a.png").touch())
    for day in range(cache.SOURCES_KEPT + 2):
        AwsAccount().fetch(f"s3://images/{day}", "spotsweep")
    assert len(list(home("cache", "s3").glob("*/a.png"))) == cache.SOURCES_KEPT


def test_the_least_recently_used_folder_goes_unless_a_run_holds_it():
    folder = home("cache", "things")
    with holding(cache.cache_folder(folder / "held").with_suffix(".lock"), shared=True):
        for name in "abcdae":
            cache.cache_folder(folder / name)
    assert names_in(folder) == [name + suffix for name in [*"acde", "held"] for suffix in ("", ".lock")]


def test_what_earlier_versions_and_kills_left_is_cleared_away():
    folder = home("cache", "decoded")
    for name in ("old.db", "old.db-journal", "old.lock", "orphan.lock", "trash/half", ".staging/half", ".half.tmp"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    for name in "abcd":
        cache.write_cached(folder / name, b"", room=99)
        cache.cache_folder(folder / f"{name}2")
    assert not [name for name in names_in(folder) if name[0] not in "abcd"]


def test_rivals_that_fill_and_evict_see_whole_files_or_none():
    folder = home("cache", "things")

    def churn(rival):
        for index in range(40):
            cache.write_cached(file := folder / str((rival + index) % 7), file.name.encode() * 999, room=2)
            assert cache.read_cached(file) in (None, file.name.encode() * 999)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert len(names_in(folder)) <= 2


def test_whoever_waits_for_a_lock_that_is_deleted_locks_a_new_one(tmp_path):
    def wait_and_look():
        with holding(lock):
            return is_held(lock)

    with ThreadPoolExecutor() as threads, holding(lock := tmp_path / "a.lock"):
        waiter = threads.submit(wait_and_look)
        time.sleep(0.1)
        lock.unlink()
    assert waiter.result()
