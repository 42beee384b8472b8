"""The report claims only what it can show, and ends with a sweep file that runs."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits

from spotsweep.evaluation.importance import importances, varied_keys
from spotsweep.evaluation.next_sweep import next_sweep
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.evaluation.report import busy_seconds
from spotsweep.spec.load import parse_yaml
from spotsweep.spec.spec import Spec
from spotsweep.state.records import Epoch, Trial
from spotsweep.state.sweep import Sweep
from spotsweep.store import FolderStore
from support import SLOW_MODEL, begin, concluded, inputs_of, resolved, tiny, work, write_photos
from task_data import write_bands

DIGITS = load_digits()
NOISE = 0.01


def report_of(folder):
    """The report's text, without its tags."""
    page = Path(folder, "report.html").read_text()
    return " ".join(html.unescape(re.sub(r"<style.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


def trial(params, score=None, **fields):
    recipe = resolved(model={"name": "mlp"})
    return Trial(number=0, group=0, params=params, recipe=recipe, started=0, threads=1, score=score, **fields)


def test_a_lopsided_threshold_changes_the_cards_and_not_the_verdict(tmp_path):
    labels = np.where(np.random.default_rng(0).random(1797) < 0.97, DIGITS.target % 2, 1 - DIGITS.target % 2)
    np.savez(tmp_path / "a.npz", x=np.uint8(DIGITS.images * 15), y=np.array(["even", "odd"])[labels])
    data = {"source": str(tmp_path / "a.npz"), "val_fraction": 0.4, "positive": "odd"}
    tree = tiny(data=data, optimizer={"lr": 0.02}, train={"epochs": 8})
    lenient = concluded(tmp_path / "out", tree | {"evaluate": {"min_recall": 0.5}})
    fit = re.search(r"The model is well fitted.*? on validation", report_of(tmp_path / "out"))[0]
    strict = concluded(tmp_path / "out", tree | {"evaluate": {"min_recall": 0.98}})
    text, table = report_of(tmp_path / "out"), pd.read_csv(tmp_path / "out" / "predictions.csv")
    specificity = (table.query("split == 'val' and label == 'even'").predicted == "even").mean()
    assert specificity < 0.7 < lenient["best"]["score"] and fit in text
    assert f"Validation specificity {specificity:.1%}, at the threshold that is now served" in text
    assert "The positive class is odd" in text and "a recall of at least 98.0%" in text
    assert f"Test recall: {strict['best']['test']['recall']:.1%}" in text


def test_mistakes_are_counted_and_the_most_confident_are_shown_with_pictures_and_full_paths(tmp_path):
    write_bands(tmp_path / "wrapper" / "images", "classification", 300)
    data = {"source": str(tmp_path / "wrapper"), "test_fraction": 0.7, "balance": "oversample"}
    concluded(tmp_path / "out", tiny(data=data, optimizer={"lr": 1e-4}))
    wrong = pd.read_csv(tmp_path / "out" / "predictions.csv").query("split == 'test' and label != predicted")
    shown = re.findall(r'<img src="data:image/png[^"]*" alt="(/[^"]*)"', (tmp_path / "out" / "report.html").read_text())
    assert len(wrong) > 48 and all(Path(path).is_file() for path in shown)
    assert list(wrong.set_index("path").confidence[shown]) == list(wrong.confidence.nlargest(16))
    text = report_of(tmp_path / "out")
    (label, predicted), count = next(iter(wrong.value_counts(["label", "predicted"]).items()))
    assert f"makes {len(wrong)} mistakes" in text and f"{label} {predicted} {count} (" in text


def searched(count, effect, seed):
    random = np.random.default_rng(seed)
    draws = random.random((count, 3)).tolist()
    points = [{"lr": 10 ** (3 * lr - 4), "dummy": dummy, "flip": flip < 0.5} for lr, dummy, flip in draws]
    return [trial(point, effect(point) + random.normal(0, NOISE / 2)) for point in points]


@pytest.mark.parametrize("count", [8, 20, 60])
def test_a_setting_without_effect_seldom_gets_an_importance(count):
    def peak(point):
        return 0.9 - 0.05 * (np.log10(point["lr"]) + 2.5) ** 2

    keys = ["lr", "dummy", "flip"]
    idle = [importances(searched(count, lambda _: 0.9, seed), keys, 1, NOISE) for seed in range(60)]
    peaked = [importances(searched(count, peak, seed), keys, 1, NOISE).shares for seed in range(60)]
    assert np.mean([bool(found.shares or found.scores_differ) for found in idle]) <= 0.1
    assert np.mean([bool(shares.keys() - {"lr"}) for shares in peaked]) <= 0.1
    assert np.mean(["lr" in shares for shares in peaked]) >= (0.4 if count == 8 else 0.99)


def test_a_sure_effect_that_is_smaller_than_the_noise_does_not_count_and_divergence_does():
    trials = [trial({"lr": lr / 10, "flip": lr % 2 == 0}, 0.9 + lr * 1e-4) for lr in range(20)]
    assert not importances(trials, ["lr", "flip"], 1, NOISE).shares
    trials = [trial(each.params, 0.9 if each.params["lr"] < 1 else None) for each in trials]
    assert list(importances(trials, ["lr", "flip"], 1, NOISE).shares) == ["lr"]


def test_a_fixed_value_inside_a_block_is_not_a_hyperparameter():
    sgd, adam = {"o.name": "sgd", "o.momentum": 0.9, "o.warmup": 0}, {"o.name": "adam", "o.warmup": 0.1}
    trials = [trial(block | {"o.lr": lr}) for block in (sgd, adam) for lr in (1, 2)]
    assert varied_keys(trials, ["o", "o.lr"]) == ["o.name", "o.lr"]
    assert varied_keys([trial({"augment.flip": True}), trial({})], ["augment"]) == ["augment.flip"]


def test_trials_that_tie_are_said_to_and_a_diverged_one_is_plotted(tmp_path):
    optimizer = {"name": "sgd", "lr": {"choice": [0.1, 1e30]}, "schedule": {"choice": ["constant", "step"]}}
    concluded(tmp_path / "a", tiny(optimizer=optimizer | {"lr": 1e-12}))
    assert "Nothing mattered measurably" in report_of(tmp_path / "a")
    result = concluded(tmp_path / "b", tiny(optimizer=optimizer))
    assert "diverged" in [each["state"] for each in result["trials"]]
    assert "<figcaption>\n    optimizer.lr" in (tmp_path / "b" / "report.html").read_text()


def test_with_repeats_a_runner_up_is_behind_by_the_difference_of_the_means(tmp_path):
    result = concluded(tmp_path, tiny(search={"repeats": 3}))
    second, best = sorted(each["score"] for each in result["trials"])
    low, high = re.search(rf"{second:.1%} {best - second:.1%} (\S+)% to (\S+)%", report_of(tmp_path)).groups()
    assert float(low) < 100 * (best - second) < float(high)


def test_unequal_numbers_of_compared_trials_are_admitted(tmp_path):
    blocks = [{"name": "sgd"}, {"name": "adam", "lr": {"choice": [0.01, 0.02]}}]
    search = {"compare": "optimizer.name", "strategy": "grid"}
    concluded(tmp_path, tiny(optimizer={"choice": blocks}, search=search, train={"epochs": 1}))
    assert "had different numbers of trials" in report_of(tmp_path)
    assert list(pd.read_csv(tmp_path / "table.csv").search_trials) == [1, 2]


def test_idle_time_is_not_counted_and_a_paused_trial_is_not_running(tmp_path):
    def epochs(*ends):
        return [[Epoch(train_loss=0, val_loss=0, val_score=0, lr=0, seconds=10, time=end) for end in ends]]

    assert busy_seconds([trial({}, curves=epochs(100, 110, 90_000)), trial({}, curves=epochs(115))]) == 35
    sweep = work(begin(tmp_path, tiny(optimizer={"lr": {"log": [1e-3, 1e-2]}}, search={"trials": 1})))
    sweep = begin(tmp_path, tiny(optimizer={"lr": {"log": [1e-3, 1e-2]}}, search={"trials": 2}))
    sweep.save(trial({"optimizer.lr": 0.002}).model_copy(update={"number": 1}))
    save_outputs(sweep, None, sweep.store)
    assert "1 unfinished" in report_of(tmp_path) and "running" not in report_of(tmp_path)


@pytest.mark.parametrize(
    ("key", "axis", "won", "widened"),
    [
        ("optimizer.lr", {"log": [1e-4, 1e-2]}, 9e-3, {"log": [1e-4, 0.1]}),
        ("optimizer.lr", {"log": [1e-4, 1e-2]}, 1e-3, {"log": [1e-4, 1e-2]}),
        ("optimizer.lr", {"log": [1e-4, 1e-2], "steps": 3}, 1e-4, {"log": [1e-5, 1e-2], "steps": 3}),
        ("regularize.dropout", {"uniform": [0, 0.8]}, 0.79, {"uniform": [0, 0.9]}),
        ("regularize.dropout", {"uniform": [0, 0.8]}, 0.01, {"uniform": [0, 0.8]}),
        ("model.width", {"choice": [16, 32]}, 32, {"choice": [16, 32, 64]}),
        ("model.depth", {"int": [1, 3]}, 1, {"int": [1, 3]}),
        ("augment.flip", {"choice": [False, True]}, True, {"choice": [False, True]}),
    ],
)
def test_a_range_whose_edge_won_is_widened_as_far_as_the_setting_allows(key, axis, won, widened):
    section, leaf = key.split(".")
    spec = Spec({"data": {"source": "digits"}, section: {leaf: axis}})
    following = next_sweep(spec, trial({key: won}), {}, Path("/runs/a"))
    assert parse_yaml(following.text)[section][leaf] == widened
    assert not Spec(parse_yaml(following.text)).is_minimal and parse_yaml(following.text)["model"]["name"] == "cnn"
    assert len(following.changes) == (axis != widened)


def test_only_the_winners_block_is_widened_and_a_remedy_is_not_added_twice():
    blocks = [{"name": name, "lr": {"log": [1e-3, 0.1]}} for name in ("sgd", "adam")]
    spec = Spec(tiny(name="a-2", optimizer={"choice": blocks}, augment={"shift": {"uniform": [0, 0.2]}}))
    winner = trial({"optimizer.name": "adam", "optimizer.lr": 1e-3, "augment.shift": 0.1})
    tree = parse_yaml(next_sweep(spec, winner, {"augment.shift": 0.3, "augment.erase": 0.2}, Path("/a")).text)
    assert [block["lr"]["log"][0] for block in tree["optimizer"]["choice"]] == [1e-3, 1e-4]
    assert (tree["name"], tree["augment"]) == ("a-3", {"shift": {"uniform": [0, 0.2]}, "erase": {"choice": [0, 0.2]}})


def test_the_next_sweep_runs_from_any_folder_and_begins_with_the_winner(tmp_path):
    (tmp_path / "own.py").write_text(SLOW_MODEL)
    first = concluded(tmp_path / "a", tiny(model={"name": "own.py:build", "args": {"seconds": 0}}), tmp_path)
    pasted = html.unescape(re.search(r'id="next-sweep">(.*?)</pre>', (tmp_path / "a/report.html").read_text(), re.S)[1])
    assert pasted == (tmp_path / "a" / "next.yaml").read_text()
    (tmp_path / "own.py").unlink()
    (file := tmp_path / "pasted.yaml").write_text(pasted)
    inputs = inputs_of(file)
    sweep = Sweep.begin(
        FolderStore(tmp_path / "b"), inputs.spec, inputs.data, inputs.code, warm_start=inputs.warm_start
    )
    trials = work(sweep).trials()
    assert trials[0].weights_sha256 == first["trials"][first["best"]["number"]]["weights_sha256"]
    assert max(each.params["optimizer.lr"] for each in trials.values()) > 0.01


def test_a_users_own_files_in_the_sweep_folder_are_left_alone(tmp_path):
    sweep, names = work(begin(tmp_path, tiny(optimizer={}))), ["predictions.csv", "next.yaml", "model/README.md"]
    for name in names:
        sweep.store.put(name, b"mine")
    save_outputs(sweep, None, sweep.store)
    assert [sweep.store.get(name) for name in names] == [b"mine"] * 3


@pytest.fixture(scope="module")
def page():
    if not shutil.which("chromium"):
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()


def test_the_report_is_offline_and_keeps_names_as_text_in_a_browser(tmp_path, page):
    names = ["<script>alert(1)", "=1+1", "$a^$ & 猫", '"><img src=x onerror=alert(1)>']
    data = {"source": str(write_photos(tmp_path / "photos", names, count=20))}
    optimizer = {"name": {"choice": ["sgd", "adam"]}, "lr": {"log": [1e-5, 1e-3]}}
    result = concluded(tmp_path / "out", tiny(data=data, optimizer=optimizer, search={"trials": 6}))
    events = []
    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.on("request", lambda request: events.append(request.url))
    page.goto(url := (tmp_path / "out" / "report.html").as_uri())
    text = page.inner_text("body")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0) && !document.scripts.length")
    assert events == [url]
    assert all(name in text for name in names)
    assert f"{result['best']['test']['accuracy']:.1%}" in text[:400]
    assert "Which hyperparameters mattered" in text and "within noise" in text


@pytest.mark.parametrize("classes", [2, 18, 200])
def test_the_report_fits_a_phone_and_fills_a_wide_screen(tmp_path, page, classes):
    names = np.array([f"Tomato___Spider_mites_Two_spotted_spider_mite_{number}" for number in range(classes)])
    np.savez(tmp_path / "a.npz", x=np.uint8(DIGITS.images[:800] * 15), y=names[np.arange(800) % classes])
    concluded(tmp_path / "out", tiny(data={"source": str(tmp_path / "a.npz")}, train={"epochs": 1}))
    for width, least_chart in ((390, 340), (1920, 480)):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto((tmp_path / "out" / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert min(page.evaluate("[...document.querySelectorAll('.figures img')].map(img => img.width)")) >= least_chart
    assert page.locator(".legend", has_text="Tomato").count() == 2 * (1 if classes == 2 else 8)
    assert page.locator(".matrix td.text").all_inner_texts() == (list(names) if classes < 30 else [])
