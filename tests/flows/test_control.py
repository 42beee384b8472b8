"""Cancels, refusals and damaged folders. The commands are called in this process wherever that can show it."""

import itertools
import json
import shutil
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from simulation import Memory
from spotsweep.errors import BadInput, SweepError
from spotsweep.state.cancel import CancelWatch, request_cancel
from spotsweep.store import FolderStore
from spotsweep_flows.access import lock, presence
from spotsweep_flows.access.lock import locked
from spotsweep_flows.commands.cancel import cancel
from spotsweep_flows.commands.watching import list_sweeps, logs, status
from spotsweep_flows.controller import interrupt, notify
from spotsweep_flows.controller.run import run_sweep
from spotsweep_flows.controller.supervise import control
from support import begin, local_request, tiny, write_spec

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(interrupt, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(presence, "START_SECONDS", 0)
    monkeypatch.setattr(lock, "LOCK_WAIT_SECONDS", 0)


@pytest.fixture
def posts(monkeypatch):
    """The statuses that were sent to the webhook."""
    sent = []
    monkeypatch.setenv("HOOK", "http://127.0.0.1:9/hook")
    monkeypatch.setattr(
        notify.urllib.request, "urlopen", lambda post, **_: sent.append(json.loads(post.data)["status"]) or ExitStack()
    )
    return sent


def request_for(here, **sections):
    return local_request(write_spec(here, notify={"webhook_env": "HOOK"}, **sections), "runs/a")


class Idle:
    """A fleet whose workers end at once."""

    def __init__(self, preparations=(), is_out_of_budget=False):
        self.preparations = lambda: dict(preparations)
        self.is_out_of_budget = lambda: is_out_of_budget
        self.supervisors = dict


def run_controller(sweep, fleet):
    control(sweep, fleet, lambda _, work: work(), check=lambda: None)


@pytest.mark.parametrize("was_cancelled", [False, True])
def test_however_its_writes_fall_among_a_runs_calls_a_cancel_stands(was_cancelled):
    for moments in itertools.combinations_with_replacement(range(12), 2):
        store, writes = Memory("sweep", {}), []
        if was_cancelled:
            request_cancel(store)
        began = time.time()
        request_cancel(Memory("sweep", store.objects, writes.append))
        due, calls = list(zip(moments, writes, strict=True)), itertools.count()

        def among(action, due=due, calls=calls):
            call = next(calls)
            while due and due[0][0] <= call:
                due.pop(0)[1]()
            return action()

        watched = Memory("sweep", store.objects, among)
        CancelWatch(watched, watched, began).sync_marker()
        for _, write in due:
            write()
        assert store.get("cancel"), moments


@pytest.mark.parametrize("skew", [-3600, 0, 3600])
def test_a_run_clears_an_earlier_cancel_and_obeys_a_later_one_whatever_the_cancellers_clock(monkeypatch, skew):
    store, now = Memory("sweep", {}), time.time

    def cancel_from_afar():
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now() + skew)
            request_cancel(store)

    cancel_from_afar()
    watch = CancelWatch(store, store, time.time())
    watch.sync_marker()
    assert not store.get("cancel")
    cancel_from_afar()
    watch.sync_marker()
    assert store.get("cancel")


def test_a_cancel_in_the_local_folder_reaches_a_sweep_that_had_no_address_yet():
    store, began = Memory("s3://bucket/sweeps/a", {}), time.time()
    with locked(Path("out")):
        cancel("out")
        CancelWatch(store, FolderStore("out"), began).sync_marker()
    assert store.get("cancel")


def test_a_cancel_waits_for_a_run_that_has_no_folder_yet_but_refuses_a_mistyped_name(here):
    with pytest.raises(BadInput, match="holds no sweep"):
        cancel("typo")
    assert list(here.iterdir()) == []
    with presence.starting():
        (canceller := threading.Thread(target=cancel, args=["out"])).start()
        time.sleep(0.3)
        with locked(Path("out")):
            canceller.join()
    assert Path("out/cancel").exists()


def test_a_cancel_ends_the_decoding_and_status_and_list_say_so(here, prefect, posts, monkeypatch, capsys):
    def decode_for_ever(*_, **__):
        list_sweeps()
        cancel("runs/a")
        time.sleep(60)

    monkeypatch.setattr("spotsweep.data.prepare.prepare", decode_for_ever)
    with pytest.raises(SweepError, match="was cancelled"):
        run_sweep(request_for(here))
    assert "runs/a  starting" in capsys.readouterr().out
    status("runs/a")
    list_sweeps()
    assert (capsys.readouterr().out.count("cancelled"), posts) == (2, ["cancelled"])


def test_a_cancel_ends_the_push_and_skips_the_upload():
    sweep, done = begin("out", tiny()), []

    def push():
        sweep.cancel()
        time.sleep(60)
        done.append("push")

    run_controller(sweep, Idle({"push": push, "upload": lambda: done.append("upload")}))
    assert done == []


def test_a_run_waits_for_a_cancelled_one_to_let_go_of_the_folder():
    with ExitStack() as first:
        first.enter_context(locked(Path("out")))
        cancel("out")
        threading.Timer(0.3, first.close).start()
        with locked(Path("out")) as descriptor:
            assert descriptor


def test_workers_that_end_with_work_left_are_an_error_unless_a_limit_was_reached():
    sweep = begin("out", tiny())
    run_controller(sweep, Idle(is_out_of_budget=True))
    with pytest.raises(SweepError, match="ended early, with 0 of 2 trials done"):
        run_controller(sweep, Idle())


def test_a_refused_run_posts_nothing_and_leaves_the_sweep_cancelled(here, prefect, posts):
    sweep = begin("runs/a", tiny())
    with locked(Path("runs/a")), pytest.raises(BadInput, match="Another run"):
        run_sweep(request_for(here))
    cancel("runs/a")
    with pytest.raises(BadInput, match="holds another sweep"):
        run_sweep(request_for(here, seed=1))
    assert (posts, sweep.is_cancelled()) == ([], True)
    shutil.rmtree("runs")
    Path("empty").mkdir()
    with pytest.raises(BadInput, match=r"data\.source"):
        run_sweep(request_for(here, data={"source": "empty"}))
    assert posts == ["failed"]


@pytest.mark.parametrize("name", ["sweep.json", "remote.json"])
@pytest.mark.parametrize("text", [b"", b"[1]", b'{"method": "bayes"}', b'{"format": 1, "on": 1}', b"\xff{"])
def test_a_foreign_file_is_refused_untouched_and_list_goes_on(here, capsys, name, text):
    begin("runs/b", tiny())
    Path("runs/a").mkdir()
    Path("runs/a", name).write_bytes(text)
    list_sweeps()
    output = capsys.readouterr()
    assert "runs/b  stopped" in output.out and "Skipped runs/a" in output.err
    for command in (
        status,
        logs,
        cancel,
        lambda out: run_sweep(local_request(write_spec(here), out)),
    ):
        with pytest.raises(BadInput, match="runs/a"):
            command("runs/a")
    assert [file.name for file in Path("runs/a").iterdir()] == [name]


def test_an_error_in_a_folder_that_has_been_deleted_names_that_as_the_cause():
    with pytest.raises(SweepError, match="out was moved or deleted"), locked(Path("out")):
        sweep = begin("out", tiny())
        shutil.rmtree("out")
        sweep.save_summary()
    assert not Path("out").exists()
