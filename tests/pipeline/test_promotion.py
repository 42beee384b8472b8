import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from spotsweep.data.dataset import Manifest
from spotsweep.data.sources.detect import read_source
from spotsweep.evaluation.comparison import Model, compare, task_difference, unseen_images
from spotsweep.evaluation.outputs import save_outputs
from spotsweep.scoring.rules import ClassRule
from spotsweep.serving.predict import load_classifier
from spotsweep.tracking.server import connect
from spotsweep.tracking.tracker import Tracker
from support import begin, classes_task, tiny, work, write_photos

pytestmark = pytest.mark.usefixtures("here")


def trained(source, lr, name="sweep", **data):
    data = {"source": str(Path(source).absolute()), "test_fraction": 0.4, **data}
    tree = tiny(name=name, data=data, optimizer={"lr": lr}, train={"epochs": 4, "batch_size": 16})
    sweep = work(begin(f"out-{len(list(Path().glob('out-*')))}", tree))
    return sweep, *save_outputs(sweep, None, sweep.store)


def items_of(sweep):
    return read_source(sweep.spec.config.data, None).items


def promoted(sweep, result, files, items=None):
    model_uri = Tracker(sweep, print).finish(result, files).model_uri
    from spotsweep.tracking.promotion import promote

    return promote(model_uri, sweep, items or items_of(sweep))


def champion(name):
    return int(connect().get_registered_model(name).aliases["champion"])


def manifest(labels, splits=None, groups=None, start=0):
    identities = [str(start + row) for row in range(len(labels))]
    splits, groups = splits or ["test"] * len(labels), groups or [None] * len(labels)
    return Manifest(identities=identities, names=identities, labels=list(labels), splits=splits, groups=groups)


def test_the_alias_stays_for_another_task_and_for_lost_images_and_moves_on_evidence(here):
    write_photos("welds", ["good", "bad"], count=30)
    assert "it is the first" in promoted(*trained("welds", 1e-9, "shared"))

    write_photos("fruit", ["good", "bad"], count=30, start=100)
    said = promoted(*trained("fruit", 0.01, "shared"))
    assert "another task" in said and "mlflow.model_name" in said and champion("shared") == 1

    write_photos("welds", ["good", "bad", "cracked"], count=30)
    better = trained("welds", 0.01, "shared")
    listed = items_of(better[0])
    shutil.move("welds", "moved")
    assert "lost or changed 36 test images" in promoted(*better, listed) and champion("shared") == 1

    for file in Path(shutil.move("moved", "welds")).glob("*/*"):
        file.rename(file.with_name(f"renamed-{file.name}"))
    assert "better at 95% confidence" in promoted(*better) and champion("shared") == 3


def test_a_small_lead_leaves_the_champion_and_says_how_many_images_it_takes():
    write_photos("photos", count=30)
    promoted(*trained("photos", 1e-9, "close", test_fraction=0.07))
    said = promoted(*trained("photos", 0.01, "close", test_fraction=0.07))
    assert re.search(r"to 1 on 4 images .* 95% confidence .* about \d+ more images", said)
    assert champion("close") == 1


def test_an_image_that_has_changed_under_its_name_is_left_out():
    write_photos("photos", count=20)
    sweep = trained("photos", 0.01)[0]
    model, items = Model(load_classifier(sweep.store.root / "model"), sweep.manifest, "photos"), items_of(sweep)
    shutil.copy(Path("photos", sweep.manifest.names[0]), Path("photos", sweep.manifest.names[-1]))
    comparison = compare(model, model, items, sweep.task, sweep.metadata.objective)
    assert (comparison.test.images, comparison.missing, comparison.test.lead.is_better) == (15, 1, False)


class Knowing:
    def __init__(self, labels):
        self.classes = sorted(set(labels))
        self.rule = ClassRule(self.classes, bias=0, offset=0)


def model_of(labels, source="elsewhere", start=0):
    return Model(Knowing(labels), manifest(labels, start=start), source)


MOSTLY_GOOD = "g" * 90 + "b" * 10


@pytest.mark.parametrize(
    ("second", "difference"),
    [
        (model_of(MOSTLY_GOOD + "gb" * 20), None),
        (model_of("bbb" + MOSTLY_GOOD[3:]), None),
        (model_of("c" * 40 + MOSTLY_GOOD[40:]), None),
        (model_of(MOSTLY_GOOD, source="here", start=1000), None),
        (model_of(MOSTLY_GOOD, start=1000), "too few images in common"),
        (model_of("b" * 50 + "g" * 50, start=-50), "too few images in common"),
        (model_of(np.roll(list(MOSTLY_GOOD), 50).tolist(), source="here"), "other labels to 20 of 100"),
        (model_of("g" * 90 + "c" * 10), "lacks the class 'b'"),
    ],
    ids=["grown", "corrected", "split", "turned over", "unrelated", "one class shared", "relabelled", "lost class"],
)
def test_what_counts_as_the_same_task(second, difference):
    found = task_difference(replace(model_of(MOSTLY_GOOD), source="here"), second, classes_task([1]).knowing("gbc"))
    assert found is None if difference is None else difference in found


def test_a_group_that_either_model_has_seen_is_left_out_whichever_sweep_named_it():
    ungrouped = manifest("aaaaa", ["train", "test", "test", "test", "test"])
    grouped = manifest("aaaaa", groups=["x", "x", "y", "y", None])
    expected = {"2": "group y", "3": "group y", "4": "4"}
    assert unseen_images(ungrouped, grouped) == unseen_images(grouped, ungrouped) == expected
