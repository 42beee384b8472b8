"""`evaluate` and `compare`: scoring finished models."""

import json
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from spotsweep.data.sources.advice import some_of
from spotsweep.evaluation.predictions import full_paths, header, prediction_rows
from spotsweep.formatting import counted, metric_name, score
from spotsweep.serving.csv import write_rows
from spotsweep.spec.references import locate
from spotsweep.tasks.per_class import REPORTED_RATES
from spotsweep_flows.access.output_file import writing
from spotsweep_flows.api import load
from spotsweep_flows.commands.options import AccountName, AsJson, Force, Overrides, SweepAddress
from spotsweep_flows.ui.console import say, show, table
from spotsweep_flows.ui.display import MAX_CLASSES_SHOWN, MAX_SKIPPED_SHOWN

LabelledData = Annotated[str, Parameter(help="Labelled images, in any form that `init` takes.")]
Out = Annotated[
    Path | None,
    Parameter(alias="-o", allow_leading_hyphen=True, help="Also write each image's label and prediction, as CSV."),
]
First = Annotated[str, Parameter(name="A", help="One sweep's folder, or its s3:// address.")]
Second = Annotated[str, Parameter(name="B", help="The other sweep. Its metric decides.")]
OptionalData = Annotated[str | None, Parameter(help="Labelled images to compare on. By default, B's own.")]


def evaluate(
    folder: SweepAddress,
    data: LabelledData,
    /,
    *,
    out: Out = None,
    overrides: Overrides = (),
    as_json: AsJson = False,
    force: Force = False,
    on: AccountName = "aws",
) -> None:
    result = load(folder, on)
    source = locate(data, Path.cwd())
    output = writing(out, [Path(source)], lambda _: None if force else "exists") if out else nullcontext()
    with output as file:
        found = result.score_source(source, overrides)
        if file:
            manifest = found.manifest
            paths = full_paths(source, manifest.names)
            write_rows(file, [header(found.scores.rule)])
            write_rows(file, prediction_rows(found.task, found.scores, paths, manifest.splits, manifest.labels))
    scores = found.as_dict()
    if as_json:
        print(json.dumps(scores, indent=1))
    else:
        _describe(scores, list(dict.fromkeys([scores["metric"], *found.task.headline])))
        for line in _caveats(scores):
            say(line)


def _describe(scores: dict[str, Any], headline: list[str]) -> None:
    mistakes = f", with {counted(scores['mistakes'], 'mistake')}" if "mistakes" in scores else ""
    say(f"{counted(scores['images'], 'image')}{mistakes}.")
    metrics = [name for name in dict.fromkeys([*headline, *scores["test"]]) if not name.endswith("_uncalibrated")]
    rows = [[name, score(scores["test"][name], name), _interval(scores, name)] for name in metrics]
    show(table(["metric", "score", "95% interval"], rows))
    if by_class := {name: own for name, own in scores.get("by_class", {}).items() if own["images"]}:
        weakest = sorted(by_class, key=lambda name: by_class[name]["test"]["f1"])[:MAX_CLASSES_SHOWN]
        rows = [
            [name, by_class[name]["images"], *(score(by_class[name]["test"][rate]) for rate in REPORTED_RATES)]
            for name in weakest
        ]
        say("")
        show(table(["weakest first", "images", *REPORTED_RATES], rows))
    if confusions := scores.get("confusions"):
        say("")
        show(table(["label", "taken for", "images"], [list(confusion.values())[:3] for confusion in confusions]))


def _interval(scores: dict[str, Any], metric: str) -> str:
    return " to ".join(score(end, metric) for end in scores["intervals"].get(metric, ()))


def _caveats(scores: dict[str, Any]) -> Iterator[str]:
    """Yield what the user must know to trust the scores."""
    metric = scores["metric"]

    def on_the_others(subset: dict[str, Any] | None) -> str:
        if not subset:
            return "No other image is left to score."
        value = score(subset["test"][metric], metric)
        return f"On the other {subset['images']:,}, {metric_name(metric)} is {value} ({_interval(subset, metric)})."

    yield from scores["notes"]
    if positive := scores.get("positive"):
        yield f"f1, precision, recall and specificity are those of the positive class, {positive}."
    for skipped in scores["skipped"][:MAX_SKIPPED_SHOWN]:
        yield f"Skipped {skipped['path']}: {skipped['reason']}."
    if len(scores["skipped"]) > MAX_SKIPPED_SHOWN:
        yield f"Skipped {len(scores['skipped']) - MAX_SKIPPED_SHOWN:,} more; --json lists them all."
    if absent := scores["absent_classes"]:
        yield f"The data has no image of {some_of(absent, 5)}. Means of recall and AUC leave that out."
    if new := scores["new_classes"]:
        others = on_the_others(scores["known_classes"])
        yield f"The model does not know {some_of(new, 5)}. Those images count as mistakes. {others}"
    if any(scores["seen"].values()):
        yield (
            f"These scores may be too high: the model was trained on {scores['seen']['train']:,} of the images and "
            f"chosen on {scores['seen']['val']:,}, counting near-copies and images of the same group. "
            f"{on_the_others(scores['unseen'])}"
        )


def compare(
    first: First,
    second: Second,
    data: OptionalData = None,
    /,
    *,
    overrides: Overrides = (),
    as_json: AsJson = False,
    on: AccountName = "aws",
) -> None:
    comparison = load(second, on).compare_with(load(first, on), data, overrides)
    found = comparison.as_dict()
    if as_json:
        print(json.dumps(found, indent=1))
        return
    assert comparison.test
    say(f"From {first} to {second}, {comparison.test.explain(sides=2)}")
    if better := {"first": first, "second": second}.get(found["better"]):
        say(f"{better} is the better model.")
