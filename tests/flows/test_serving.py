"""The registered model, as people and servers load it."""

import base64
import json
import os
import sys
import urllib.request

import numpy as np
import pandas as pd
import pytest
import timm

import spotsweep_flows
from spotsweep.errors import BadInput, SweepError
from spotsweep.filesystem import home
from spotsweep.spec.references import bundle_path
from spotsweep.state.records import FinalOutcome
from spotsweep.store import FolderStore
from spotsweep.tracking.server import connect
from spotsweep.training.checkpoint import as_safetensors
from support import (
    SLOW_MODEL,
    answers,
    assert_mirrored,
    begin,
    free_port,
    result_in,
    started,
    tiny,
    wait_for,
    work,
    write_photos,
    write_spec,
)

pytestmark = pytest.mark.usefixtures("prefect", "here")
TIMM = "timm/test_resnet.r160_in1k"
MODELS = {
    "cnn": {"name": "cnn", "width": 4},
    "timm": {"name": TIMM},
    "own": {"name": "own.py:build", "args": {"seconds": 0}},
}
WITHOUT_US = "import sys\nsys.modules.update(dict.fromkeys(['spotsweep', 'torch', 'timm']))\n"


@pytest.mark.parametrize("family", MODELS)
def test_every_way_of_predicting_gives_the_reported_accuracy(here, family):
    import mlflow

    (here / "own.py").write_text(SLOW_MODEL)
    FolderStore(home("cache", "weights")).put(
        bundle_path(TIMM), as_safetensors(timm.create_model(TIMM[5:]).state_dict())
    )
    write_photos(here / "photos" / "train", "abc", count=12, size=(40, 30), suffix=".jpg")
    files = sorted(
        write_photos(here / "photos" / "test", "acb", count=5, start=50, size=(24, 36), suffix=".jpg").glob("*/*")
    )
    data = {"source": "photos", "image_size": 16, "fit": "crop"}
    spec = write_spec(here, family, data=data, model=MODELS[family], optimizer={}, train={"epochs": 6, "batch_size": 8})
    result = spotsweep_flows.run(spec, out="out")
    ours, links = pd.DataFrame(spotsweep_flows.load("out").predict(files)), result.data["mlflow"]
    assert (
        0 < np.mean(ours.label == [file.parent.name for file in files]) == result.data["best"]["test"]["accuracy"] < 1
    )

    images = pd.DataFrame({"image": [base64.b64encode(file.read_bytes()).decode() for file in files]})
    folder = mlflow.artifacts.download_artifacts(connect().get_model_version(*links["model_uri"].split("/")[1:]).source)
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(folder).predict(images), ours)
    assert not [name for _, _, names in os.walk(folder) for name in names if name.endswith((".pkl", ".pt"))]
    if family != "timm":  # The network is ONNX by now, and a server takes long to start.
        return
    (here / "site").mkdir()
    (here / "site" / "sitecustomize.py").write_text(WITHOUT_US)
    port = free_port()
    serve = [
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        links["model_uri"],
        "-p",
        port,
        "--env-manager",
        "local",
    ]
    variables = {"PYTHONPATH": str(here / "site"), "MLFLOW_TRACKING_URI": links["tracking_uri"]}
    with started(*serve, env=variables | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}):  # noqa: PTH120
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/ping"))
        body = json.dumps({"dataframe_records": images.to_dict("records")}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        pd.testing.assert_frame_equal(pd.DataFrame(json.load(urllib.request.urlopen(request))["predictions"]), ours)


def test_a_run_whose_winner_cannot_be_exported_saves_its_report_and_fails(here):
    sweep = work(begin("out", tiny(name="unexported")))
    outcome = FinalOutcome(state="complete", export_error="no such operator")
    sweep.store.put(f"finals/{sweep.finals(sweep.trials())[0].name}/outcome.json", outcome.model_dump_json().encode())
    with pytest.raises(SweepError, match="no such operator") as raised:
        spotsweep_flows.run(write_spec(here, "unexported"), out="out")
    assert (raised.value.exit_code, assert_mirrored(result_in("out")).info.status) == (1, "FAILED")
    assert "no such operator" in (here / "out" / "report.html").read_text()
    with pytest.raises(BadInput, match="no such operator"):
        spotsweep_flows.load("out").predict([])
