import io
import re
import tarfile
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from spotsweep.errors import BadInput
from spotsweep_worker import image
from spotsweep_worker.boot import user_data
from support import ROOT

FOLDER = ROOT / "containers" / "spotsweep_worker"


def needed_by(requirement, found):
    if (name := canonicalize_name(requirement.name), *requirement.extras) not in found:
        found.add((name, *requirement.extras))
        for each in map(Requirement, requires(name) or []):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in {"", *requirement.extras}):
                needed_by(each, found)


def test_every_package_of_the_image_is_pinned_and_none_is_prefect_or_mlflow():
    wanted, found = re.search(r"constraints.txt \\\n(.*) \\", (FOLDER / "Dockerfile").read_text())[1], set()
    for name in wanted.replace('"', "").split():
        needed_by(Requirement(name), found)
    pinned = dict(re.findall(r"^([\w-]+)==(\S+)", (FOLDER / "constraints.txt").read_text(), re.MULTILINE))
    assert {name for name, *_ in found} <= pinned.keys() - {"prefect", "mlflow"}


def test_the_build_context_holds_the_workers_code_and_not_the_flows():
    with tarfile.open(fileobj=io.BytesIO(image.context())) as context:
        names = context.getnames()
    assert "app/spotsweep_worker/__main__.py" in names and not any("flows" in name for name in names)
    assert image.content_tag("x86_64") == image.content_tag("x86_64") != image.content_tag("arm64")


def test_a_missing_engine_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    with pytest.raises(BadInput, match="no container engine"):
        image.engine()


def test_user_data_fits_and_keeps_text_as_text():
    script = user_data("s3://b/sweeps/$(reboot)", "image", "us-east-1", 1, 2e9, True)
    assert script.startswith("#!/bin/bash\n") and len(script.encode()) < 16 * 1024
    assert "export FOLDER='s3://b/sweeps/$(reboot)'" in script
