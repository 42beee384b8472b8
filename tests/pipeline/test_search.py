import itertools
import math
import re
import statistics
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
import torch
from safetensors.torch import load_file

from spotsweep.errors import BadInput
from spotsweep.preflight.checks import dry_run_models, user_code
from spotsweep.search import journal, sampling
from spotsweep.search import searcher as searcher_module
from spotsweep.search.prior import Prior
from spotsweep.search.sampling import sample
from spotsweep.search.searcher import Searcher
from spotsweep.spec.load import load
from spotsweep.spec.spec import Spec
from spotsweep.state.claims import Claims
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from spotsweep.training.checkpoint import pack
from spotsweep.training.network import Network
from spotsweep.worker import checkpoints, tasks
from spotsweep.worker import resources as host
from spotsweep.worker.checkpoints import Checkpoints
from spotsweep.worker.runner import images_of
from support import begin, concluded, prepared, tiny, work, write_photos

RANGE = {"lr": {"log": [1e-5, 1e-1]}}
MOODY = """
from torch import nn
from helper import UNITS

class Moody(nn.Sequential):
    def forward(self, images):
        if self.training and self.mood == "raise":
            raise ValueError("bad mood")
        if self.mood == "branch" and images.sum() > 0:
            return super().forward(images) + 1
        return super().forward(images)

def build(channels, size, classes, mood):
    model = Moody(nn.Flatten(), nn.Linear(64, UNITS), nn.Linear(UNITS, classes + (mood == "wide")))
    model.mood = mood
    return model
"""


def moody(folder, *moods):
    (folder / "moody.py").write_text(MOODY)
    (folder / "helper.py").write_text("UNITS = 5")
    return {"name": "moody.py:build", "args": {"mood": {"choice": list(moods)}}}


def weights(sweep):
    return [trial.weights_sha256 for trial in sweep.trials().values()]


def after(calls):
    count = itertools.count()
    return lambda: next(count) >= calls


@pytest.mark.parametrize("strategy", ["random", "tpe", "gp"])
def test_a_strategy_gives_exactly_the_trials_asked_for_and_more_on_request(tmp_path, strategy):
    tree = tiny(optimizer=RANGE, train={"epochs": 1}, search={"strategy": strategy, "trials": 6})
    first = weights(work(begin(tmp_path, tree)))
    sweep = work(begin(tmp_path, tree | {"search": tree["search"] | {"trials": 8}}), "second")
    assert weights(sweep)[:6] == first
    assert len({trial.params["optimizer.lr"] for trial in sweep.trials().values()}) == len(sweep.trials()) == 8


def test_workers_that_sample_at_the_same_moment_get_different_points(monkeypatch):
    spec = Spec(tiny(optimizer={}, train={"epochs": {"int": [1, 9]}}, search={"strategy": "random", "trials": 8}))
    stale = {number: sample(spec, number, [], Prior(spec, 0, [])) for number in range(8)}
    assert len({str(trial.params) for trial in stale.values()}) < 8
    monkeypatch.setattr(searcher_module, "sample", lambda *asked: stale.pop(asked[1], None) or sample(*asked))
    strategy = Searcher(spec, optuna.storages.InMemoryStorage(), "sweep")
    assert len({str(strategy.propose(number)) for number in range(8)}) == 8


def searched(spec, score):
    """The swept values of each trial. `score` gives None for those that diverge."""
    strategy, tried = Searcher(spec, optuna.storages.InMemoryStorage(), "sweep"), []
    for number in range(len(spec.plan)):
        tried.append(strategy.propose(number)[1])
        value = score(tried[-1])
        strategy.tell({number: SimpleNamespace(state="diverged" if value is None else "complete", score=value)}, 1)
    return tried


@pytest.mark.parametrize("strategy", ["tpe", "gp"])
def test_a_search_steers_away_from_where_trials_diverge(strategy):
    spec = Spec(tiny(optimizer={"lr": {"log": [1e-4, 100]}}, search={"strategy": strategy, "trials": 14}))
    tried = searched(spec, lambda params: math.log(lr) if (lr := params["optimizer.lr"]) < 0.1 else None)
    assert sum(params["optimizer.lr"] > 1 for params in tried[5:]) <= 2


def test_gp_also_learns_the_keys_inside_a_choice_of_blocks():
    blocks = {"choice": [{"name": name, "lr": {"log": [1e-6, 100]}} for name in ("sgd", "adam")]}
    spec = Spec(tiny(optimizer=blocks, search={"strategy": "gp", "trials": 24}))

    def miss(params):
        return abs(math.log10(params["optimizer.lr"]) + 5) + 9 * (params["optimizer.name"] == "adam")

    tried = [params for params in searched(spec, lambda params: -miss(params))[14:] if miss(params) < 9]
    assert statistics.median(map(miss, tried)) < 1  # Drawn at random, it is 3.


def test_no_point_is_tried_twice_however_rarely_it_is_drawn(monkeypatch):
    monkeypatch.setattr(sampling, "DRAWS", 1)
    spec = Spec(tiny(optimizer={}, train={"epochs": {"int": [1, 21]}}, search={"strategy": "random", "trials": 20}))
    assert len({params["train.epochs"] for params in searched(spec, lambda _: 0)}) == 20


@pytest.mark.parametrize(("limit", "workers"), [("max", 2), (str(2**30), 1)])
def test_workers_keep_within_a_containers_memory(tmp_path, monkeypatch, limit, workers):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(host, "CONTAINER_MEMORY", tmp_path / "memory.max")
    monkeypatch.setattr(host, "cores", lambda: 2)
    assert host.cpu_workers((8, 8)) == workers


def finals(sweep):
    """All but the latencies, which are measured."""
    return {key: re.sub(rb'"latency_ms":[^}]*', b"", sweep.store.get(key)) for key in sweep.store.list("finals")}


def test_stopping_again_and_again_changes_no_weights(tmp_path):
    tree = tiny(augment={"shift": 0.2}, regularize={"dropout": 0.2}, search={"repeats": 2}, evaluate={"bagging": 2})
    sweep = begin(tmp_path / "a", tree)
    for attempt in itertools.takewhile(lambda _: sweep.pending(), itertools.count()):
        work(sweep, f"m{attempt}", after(17))
        Claims(sweep.store).declare_machine_ended(f"m{attempt}")
    calm = work(begin(tmp_path / "b", tree))
    assert attempt > 5 and not sweep.store.list("checkpoints")
    assert [(t.weights_sha256, t.score, t.epochs) for t in sweep.trials().values()] == [
        (t.weights_sha256, t.score, 4) for t in calm.trials().values()
    ]
    assert finals(sweep) == finals(calm) != {}


def test_weights_do_not_depend_on_the_number_of_lanes_or_on_stops(tmp_path):
    optimizer = {"name": {"choice": ["adamw", "nesterov", "muon", "adagrad"]}}
    tree = tiny(optimizer=optimizer, regularize={"dropout": 0.2}, search={"repeats": 2}, evaluate={"bagging": 2})
    sweep = work(begin(tmp_path / "a", tree), "first", after(60), lanes=4)
    assert len(sweep.store.list("checkpoints")) > 1
    Claims(sweep.store).declare_machine_ended("first")
    alone = work(begin(tmp_path / "b", tree))
    assert weights(work(sweep, "second", lanes=3)) == weights(alone)
    assert finals(sweep) == finals(alone) != {}


@pytest.mark.parametrize(
    ("search", "is_patient"), [({}, True), ({"strategy": "random"}, False), ({"workers": 8}, False)]
)
def test_lanes_leave_tpe_results_to_learn_from(tmp_path, monkeypatch, search, is_patient):
    known, propose = {}, Searcher.propose

    def noting(strategy, number):
        known[number] = sum(trial.state == "complete" for trial in sweep.trials().values())
        return propose(strategy, number)

    monkeypatch.setattr(Searcher, "propose", noting)
    sweep = begin(tmp_path, tiny(optimizer=RANGE, search={"trials": 14} | search))
    work(sweep, lanes=8)
    assert all(known[number] >= max(5, number / 2) for number in range(5, 14)) == is_patient
    assert any(known[number] < number - 1 for number in range(5, 14))  # They still run several at once.


def test_a_checkpoint_cut_in_half_falls_back_to_the_one_before(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checkpoints, "EPOCH_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "COST_SHARE", 1e9)
    sweep = work(begin(tmp_path / "a", tiny()), should_stop=after(20))
    _, newest = sorted((tmp_path / "a" / "checkpoints").glob("*/*"))
    newest.write_bytes(newest.read_bytes()[: newest.stat().st_size // 2])
    Claims(sweep.store).declare_machine_ended("machine")
    assert weights(work(sweep, "second")) == weights(work(begin(tmp_path / "b", tiny())))
    assert "resumes at step 12" in capsys.readouterr().out


def test_no_more_than_a_minute_is_lost_with_the_volume_and_five_without(tmp_path):
    now, disk, folder = 0, FolderStore(tmp_path / "disk"), FolderStore(tmp_path / "s3")
    saving, worst = Checkpoints("run", disk, folder, lambda: now), {disk: 0, folder: 0}
    for now in range(0, 2000, 5):
        for store in worst:
            worst[store] = max(worst[store], now - (Checkpoints("run", store, store).load() or 0))
        if saving.due():
            saving.save(now, partial(pack, now), everywhere=False)
    assert worst[disk] <= 60 < worst[folder] <= 300


def test_a_claim_is_not_taken_from_an_owner_that_may_be_alive(tmp_path):
    sweep = work(begin(tmp_path, tiny()), "first", after(5))
    assert [trial.state for trial in work(sweep, "second").trials().values()] == ["running", "complete"]


def test_a_trial_that_diverges_or_raises_is_recorded_and_never_wins(tmp_path):
    tree = tiny(model=moody(tmp_path, "calm", "raise"), optimizer={"name": "sgd", "lr": {"choice": [0.1, 1e12]}})
    result = concluded(tmp_path / "out", tree, tmp_path)
    outcomes = {tuple(trial["params"].values()): (trial["state"], trial["error"]) for trial in result["trials"]}
    assert outcomes["raise", 0.1] == ("failed", "ValueError: bad mood")
    assert outcomes["calm", 1e12][0] == "diverged"
    assert result["best"]["params"] == {"model.args.mood": "calm", "optimizer.lr": 0.1}


@pytest.mark.parametrize("pruner", ["median", "halving", "hyperband"])
def test_a_pruner_cuts_weak_trials(tmp_path, pruner):
    search = {"strategy": "random", "trials": 10, "pruner": pruner}
    sweep = work(begin(tmp_path, tiny(optimizer=RANGE, train={"epochs": 4, "batch_size": 512}, search=search)))
    pruned, complete = (sweep.ranked(sweep.trials(), state) for state in ("pruned", "complete"))
    assert pruned and all(trial.epochs < 4 and trial.score < complete[0].score for trial in pruned)


def test_pruning_never_crosses_between_compared_values():
    search = {"compare": "optimizer.name", "pruner": "halving", "trials": 4}
    spec = Spec(tiny(optimizer={"name": {"choice": ["adam", "sgd"]}, **RANGE}, search=search))
    strategy, verdicts = Searcher(spec, optuna.storages.InMemoryStorage(), "sweep"), []
    for number, merit in enumerate([0.9, 0.1, 0.5, 0.5]):
        strategy.propose(number)
        verdicts.append(strategy.should_prune(number, 1, merit))
    assert verdicts == [False, False, True, False]


def test_a_comparison_retrains_each_winner_on_fresh_seeds(tmp_path):
    optimizer = {
        "choice": [{"name": "sgd", "lr": {"log": [1e-4, 1e-3]}}, {"name": "adam", "lr": {"log": [0.01, 0.03]}}]
    }
    result = concluded(tmp_path, tiny(optimizer=optimizer, search={"compare": "optimizer.name", "trials": 4}))
    header, sgd, adam = (line.split(",") for line in (tmp_path / "table.csv").read_text().splitlines())
    assert [trial["params"]["optimizer.name"] for trial in result["trials"]] == ["sgd", "adam"] * 2
    assert header[:6] == ["optimizer.name", "metric", "mean", "std", "n", "divergences"]
    assert float(adam[2]) > float(sgd[2]) and float(adam[3]) > 0 and adam[4:6] == ["3", "0"]


def test_at_its_deadline_a_worker_tests_the_best_trial_so_far(tmp_path):
    sweep = work(begin(tmp_path, tiny()), "first", after(35))
    work(sweep, "second", wrap_up_at=0)
    assert (list(sweep.pending()), sweep.pending(finals_only=True)) == (["trial-1"], {})
    assert sweep.store.list("finals")


def test_only_the_leading_trials_keep_their_logits(tmp_path):
    sweep = work(begin(tmp_path, tiny(optimizer=RANGE, train={"epochs": 1}, search={"trials": 9})))
    leaders = sweep.ranked(sweep.trials(), "complete")[:6]
    assert set(sweep.store.list("logits")) == {f"logits/{trial.number:05}.safetensors" for trial in leaders}


def test_a_long_sweep_does_not_read_its_whole_state_for_each_trial(tmp_path, monkeypatch):
    listed, list_keys = Counter(), FolderStore.list
    monkeypatch.setattr(FolderStore, "list", lambda store, folder: listed.update([folder]) or list_keys(store, folder))
    monkeypatch.setattr(tasks, "SURVEY_SHARE", 1e-9)  # As if that took long.
    search = {"strategy": "random", "trials": 20}
    work(begin(tmp_path, tiny(optimizer=RANGE, train={"epochs": 1, "batch_size": 2000}, search=search)))
    assert max(listed.values()) < 10


def test_a_sampler_learns_from_the_best_and_the_latest_of_a_long_history():
    history = [optuna.trial.create_trial(value=-abs(number - 100.0)) for number in range(1000)]
    _, known = sampling._sampler("tpe", 0, history)
    assert sorted(map(history.index, known[:25])) == sorted(map(history.index, history[88:113]))
    assert known[25:] == history[-175:]


def test_the_winners_curvature_is_that_of_its_hessian(tmp_path):
    tree = tiny(model={"name": "mlp", "depth": 1, "width": 3, "activation": "tanh"}, optimizer={})
    found = concluded(tmp_path, tree)["best"]["curvature"]
    sweep = Sweep(FolderStore(tmp_path))
    network = Network(sweep.trials()[0].recipe, sweep.metadata.data.shape, tmp_path)
    network.model.load_state_dict(load_file(tmp_path / "model" / "0.safetensors"))
    train, rows = (
        images_of(prepared("digits").dataset, ("train",), torch.device("cpu")),
        np.arange(int(found["images"])),
    )
    sizes = {name: parameter.shape for name, parameter in network.named_parameters()}

    def loss(point):
        parts = point.split([size.numel() for size in sizes.values()])
        parameters = {name: part.view(size) for (name, size), part in zip(sizes.items(), parts, strict=True)}
        logits = torch.func.functional_call(network, parameters, train.take(rows))
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(train.labels[rows]))

    point = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
    gradient, hessian = torch.func.grad(loss)(point), torch.func.hessian(loss)(point)
    assert found["gradient_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert found["top_eigenvalue"] == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=0.02)
    assert found["optimal_step"] == pytest.approx((gradient @ gradient / (gradient @ hessian @ gradient)).item(), 1e-3)


def test_best_yaml_gives_the_winners_weights(tmp_path):
    first = concluded(
        tmp_path / "a",
        tiny(model=moody(tmp_path, "calm"), augment={"zoom": {"uniform": [0, 0.2]}}, search={"trials": 3}),
        tmp_path,
    )
    (again,) = work(begin(tmp_path / "b", load(tmp_path / "a" / "best.yaml").tree, tmp_path / "a")).trials().values()
    assert again.weights_sha256 == first["trials"][first["best"]["number"]]["weights_sha256"]


def test_a_changed_sweep_is_refused_with_the_difference(tmp_path):
    data = {"source": str(write_photos(tmp_path / "photos"))}
    begin(tmp_path / "out", tiny(data=data))
    begin(tmp_path / "out", tiny(data=data, cloud={"max_hours": 9}, evaluate={"bagging": 2}))
    write_photos(tmp_path / "photos", ["ant"], count=1, start=70)
    with pytest.raises(BadInput, match=r"train.epochs: was 2, now 3\n.*1 new or altered, such as ant/0-70.png"):
        begin(tmp_path / "out", tiny(data=data, train={"epochs": 3}))


@pytest.mark.parametrize(("mood", "cause"), [("branch", "cannot be exported"), ("wide", r"logits of shape \(2, 10\)")])
def test_a_model_that_could_not_be_served_is_refused_before_training(tmp_path, mood, cause):
    spec = Spec(tiny(model=moody(tmp_path, mood)))
    (tmp_path / "moody.py").write_text(MOODY.replace("images.sum() > 0", "len(images) == 2"))
    with pytest.raises(BadInput, match=cause):
        dry_run_models(spec, begin(tmp_path / "out", tiny()).metadata.data, user_code(spec, tmp_path))


def test_rival_writers_see_one_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SNAPSHOT_EVERY", 7)
    journals = [journal.Journal(FolderStore(tmp_path)) for _ in range(4)]

    def write(writer):
        for index in range(15):
            journals[writer].append_logs([{"entry": [writer, index]}])

    threads = [threading.Thread(target=write, args=[writer]) for writer in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    logs = journal.Journal(FolderStore(tmp_path)).read_logs(0)
    assert sorted(log["entry"] for log in logs) == [[writer, index] for writer in range(4) for index in range(15)]
    assert all(each.read_logs(0) == logs[: len(each.read_logs(0))] for each in journals)
